"""Arithmetic on two values."""

import functools
from typing import Any

import numpy as np

from circlet.ir import Array, Node, Tensor, is_integer
from circlet.ops.activation import activate
from circlet.ops.builder import Builder, broadcast_shape
from circlet.ops.elementwise import define, unchanged
from circlet.ops.registry import composite


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _floor_divide(a: Array, b: Array) -> Array:
    return np.asarray(np.floor(a / b) if a.dtype.kind == "f" else a // b)


def _divisor_gradient(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return g.affine(g.mul(g.div(dy, node.operands[1]), node.output), -1)


def _modulus_gradient(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return g.affine(g.mul(dy, g.emit("floor_div", *node.operands)), -1)


def _second_wins(g: Builder, node: Node) -> Tensor:
    """Of equal values the first takes the gradient."""
    a, b = node.operands
    return g.emit("less", a, b) if node.op == "maximum" else g.emit("less", b, a)


def _base_gradient(g: Builder, node: Node, dy: Tensor) -> Tensor:
    base, exponent = node.operands
    slope = g.mul(exponent, g.emit("pow", base, g.affine(exponent, 1, -1)))
    return g.mul(dy, g.keep(slope, g.emit("equal", exponent, g.scalar(0)), where=False))


def _exponent_gradient(g: Builder, node: Node, dy: Tensor) -> Tensor:
    base = node.operands[0]
    logarithm = g.keep(g.emit("log", base), g.emit("less", g.scalar(0), base))
    return g.mul(dy, g.mul(node.output, logarithm))


def _angle_gradient(g: Builder, node: Node, dy: Tensor, index: int) -> Tensor:
    y, x = node.operands
    radius_squared = g.add(g.mul(x, x), g.mul(y, y))
    return g.mul(dy, g.div(g.affine(y, -1) if index else x, radius_squared))


define("add", np.add, unchanged, unchanged, takes_integers=True)
define("sub", np.subtract, unchanged, lambda g, node, dy: g.affine(dy, -1), takes_integers=True)
define(
    "mul",
    np.multiply,
    lambda g, node, dy: g.mul(dy, node.operands[1]),
    lambda g, node, dy: g.mul(dy, node.operands[0]),
    takes_integers=True,
)
define(
    "div",
    _divide,
    lambda g, node, dy: g.div(dy, node.operands[1]),
    _divisor_gradient,
    takes_integers=True,
)
define("floor_div", _floor_divide, None, None, takes_integers=True)
define("floor_mod", np.mod, unchanged, _modulus_gradient, takes_integers=True)
for _name in ("maximum", "minimum"):
    define(
        _name,
        getattr(np, _name),
        lambda g, node, dy: g.keep(dy, _second_wins(g, node), where=False),
        lambda g, node, dy: g.keep(dy, _second_wins(g, node)),
        takes_integers=True,
    )
define("pow", np.power, _base_gradient, _exponent_gradient)
define("atan2", np.arctan2, *(functools.partial(_angle_gradient, index=i) for i in (0, 1)))
define(
    "affine",
    lambda x, alpha, beta: alpha * x + beta,
    lambda g, node, dy: g.affine(dy, node.attrs["alpha"]),
)


def _define_operator(name: str, **traits: Any) -> None:
    @composite(name, is_elementwise=True, **traits)
    def decompose(
        g: Builder, a: Tensor, b: Tensor, *, fused_activation_function: str = "NONE"
    ) -> Tensor:
        return activate(g, g.emit(name.lower(), a, b), fused_activation_function)


SMALL_DIVISOR = "a divisor could round to zero"
BASIC = {"applies_activation": True, "scaling": "own"}

_define_operator(
    "ADD", arithmetic="shift", learned_operands="all", integer_form="arithmetic", **BASIC
)
_define_operator(
    "SUB",
    arithmetic="shift",
    learned_operands="first",
    integer_form="arithmetic",
    unbounds=True,
    **BASIC,
)
_define_operator(
    "MUL", arithmetic="scale", learned_operands="all", integer_form="arithmetic", **BASIC
)
_define_operator(
    "DIV", arithmetic="scale", learned_operands="first", pole=1, stays_float=SMALL_DIVISOR, **BASIC
)
for _name in ("FLOOR_DIV", "FLOOR_MOD"):
    _define_operator(_name, pole=1, stays_float=SMALL_DIVISOR)
for _name in ("MAXIMUM", "MINIMUM"):
    _define_operator(_name, arithmetic="bound", scaling="same")
_define_operator("ATAN2")


@composite("ADD_N", is_elementwise=True)
def add_n(g: Builder, first: Tensor, *more: Tensor) -> Tensor:
    return functools.reduce(g.add, more, first)


@composite("SQUARED_DIFFERENCE", is_elementwise=True, scaling="own")
def squared_difference(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return g.emit("SQUARE", g.sub(a, b))


SPECIAL_POWERS = {2.0: "SQUARE", 0.5: "SQRT", -0.5: "RSQRT"}


@composite("POW", pole=0, takes_root=True, is_elementwise=True)
def power(g: Builder, base: Tensor, exponent: Tensor) -> Tensor:
    """Integers take only a constant exponent from 1 to 4."""
    known = g.value(exponent) if exponent.size == 1 else None
    value = known.item() if known is not None else None
    shape = broadcast_shape(base.shape, exponent.shape)
    if value in SPECIAL_POWERS and not is_integer(base):
        return g.reshape(g.emit(SPECIAL_POWERS[value], base), shape)
    if value in (1, 2, 3, 4):
        return g.reshape(functools.reduce(g.mul, [base] * int(value)), shape)
    return g.emit("pow", base, exponent)
