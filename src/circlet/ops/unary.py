"""Functions of one value."""

import math
from typing import Any

import numpy as np

from circlet.ir import Array, Node, Tensor, is_integer
from circlet.ops.builder import Builder
from circlet.ops.elementwise import define, times
from circlet.ops.registry import composite
from circlet.ops.traits import NONNEGATIVE


def erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _rsqrt_gradient(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return g.mul(dy, g.affine(g.div(node.output, node.operands[0]), -0.5))


def _erf_gradient(g: Builder, node: Node, dy: Tensor) -> Tensor:
    bell = g.emit("exp", g.affine(g.emit("square", node.operands[0]), -1))
    return g.mul(dy, g.affine(bell, 2 / math.sqrt(math.pi)))


define("abs", np.abs, times("sign"))
define("square", np.square, lambda g, node, dy: g.mul(dy, g.affine(node.operands[0], 2)))
define("sqrt", np.sqrt, lambda g, node, dy: g.div(g.affine(dy, 0.5), node.output))
define("rsqrt", lambda x: 1 / np.sqrt(x), _rsqrt_gradient)
define("exp", np.exp, lambda g, node, dy: g.mul(dy, node.output))
define("log", np.log, lambda g, node, dy: g.div(dy, node.operands[0]))
define("sin", np.sin, times("cos"))
define("cos", np.cos, lambda g, node, dy: times("sin")(g, node, g.affine(dy, -1)))
define("erf", erf, _erf_gradient)
define("sign", np.sign, None)
define("floor", np.floor, None)
define("round", np.rint, None)


def _define_operator(name: str, **traits: Any) -> None:
    @composite(name, is_elementwise=True, **traits)
    def decompose(g: Builder, x: Tensor) -> Tensor:
        return g.emit(name.lower(), x)


NEAR_POLE = {"pole": 0, "integer_form": "table", "stays_float": "a small input could round to zero"}

for _name in ("ERF", "FLOOR", "ROUND"):
    _define_operator(_name)
for _name in ("SIN", "COS"):
    _define_operator(_name, integer_form="table")
_define_operator(
    "EXP",
    bounds=NONNEGATIVE,
    scaling="own",
    integer_form="table",
    stays_float="TFLite Micro has it only in float32",
)
_define_operator("SQRT", takes_root=True, bounds=NONNEGATIVE, has_mild_pole=True, **NEAR_POLE)
_define_operator("RSQRT", takes_root=True, bounds=NONNEGATIVE, scaling="own", **NEAR_POLE)
_define_operator("LOG", unbounds=True, scaling="own", has_mild_pole=True, **NEAR_POLE)


@composite("NEG", is_elementwise=True, unbounds=True, integer_form="table")
def negative(g: Builder, x: Tensor) -> Tensor:
    return g.sub(g.constant(0, x.dtype), x) if is_integer(x) else g.affine(x, -1)


@composite("CEIL", is_elementwise=True)
def ceiling(g: Builder, x: Tensor) -> Tensor:
    return negative(g, g.emit("floor", negative(g, x)))


@composite("ABS", is_elementwise=True, bounds=NONNEGATIVE, scaling="either", integer_form="table")
def absolute(g: Builder, x: Tensor) -> Tensor:
    if x.dtype.kind == "u":
        return x
    return g.emit("maximum", x, negative(g, x)) if is_integer(x) else g.emit("abs", x)


@composite("SQUARE", is_elementwise=True, bounds=NONNEGATIVE, integer_form="table")
def square(g: Builder, x: Tensor) -> Tensor:
    return g.mul(x, x) if is_integer(x) else g.emit("square", x)


@composite("SIGN", is_elementwise=True)
def sign(g: Builder, x: Tensor) -> Tensor:
    return g.cast(g.emit("sign", g.cast(x, np.float32)), x.dtype)
