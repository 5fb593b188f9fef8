"""Reading float arithmetic as products and polynomials, however its operators are nested."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.ops.activation import activation_of
from circlet.passes.editor import Editor

DEEPEST_TERM = 5
"""In operators. Bounding it keeps a sweep linear."""
BINARY = {"ADD", "SUB", "MUL", "DIV", "POW", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "MEAN"}


def is_float(node: Node, *ops: str) -> bool:
    """Whether it is one of `ops`, well formed, and with a float32 input and result."""
    if node.op not in ops or len(node.outputs) != 1:
        return False
    if len(node.operands) != (2 if node.op in BINARY else 1):
        return False
    return node.output.dtype == node.operands[0].dtype == FLOAT32


def source(e: Editor, tensor: Tensor, *ops: str) -> Node | None:
    """Its producer, if that is one of `ops` on floats, without a fused activation."""
    node = e.producer(tensor)
    return node if node and is_float(node, *ops) and activation_of(node) == "NONE" else None


def number(e: Editor, tensor: Tensor) -> float | None:
    return e.scalar(tensor) if tensor.size == 1 else None


def is_about(value: float, exact: float) -> bool:
    """Up to the rounding of a few float32 constants."""
    return math.isclose(value, exact, rel_tol=1e-6)


def both_orders(pair: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    first, second = pair
    return [(first, second), (second, first)]


def beside(e: Editor, node: Node | None, value: float) -> Tensor | None:
    """The other operand of a commutative operator, if one of them is `value`."""
    for x, other in both_orders(node.operands) if node else ():
        if number(e, other) == value:
            return x
    return None


def in_place_of(e: Editor, node: Node, result: Tensor) -> Tensor:
    """`result`, followed by the activation that was fused into `node`."""
    activation = activation_of(node)
    return result if activation == "NONE" else e.op(activation, result, out=e.like(result))


class Monomial(NamedTuple):
    coefficient: float
    factors: list[Tensor]


def product_of(e: Editor, node: Node, depth: int = DEEPEST_TERM) -> Monomial:
    """What a MUL, DIV or NEG multiplies, through those before it that nothing else reads."""
    coefficient, operands = -1.0 if node.op == "NEG" else 1.0, node.operands
    if node.op == "DIV":
        divisor = number(e, operands[1])
        if not divisor:
            return Monomial(1.0, [node.output])
        coefficient, operands = 1 / divisor, operands[:1]
    parts = [factors_of(e, operand, depth - 1) for operand in operands]
    coefficient *= math.prod(part.coefficient for part in parts)
    return Monomial(coefficient, [factor for part in parts for factor in part.factors])


def factors_of(e: Editor, tensor: Tensor, depth: int = DEEPEST_TERM) -> Monomial:
    if (value := number(e, tensor)) is not None:
        return Monomial(value, [])
    node = source(e, tensor, "MUL", "DIV", "NEG")
    if node and depth and e.has_one_reader(tensor):
        return product_of(e, node, depth)
    return Monomial(1.0, [tensor])


def polynomial(e: Editor, tensor: Tensor, x: Tensor, depth: int = DEEPEST_TERM) -> Array | None:
    """The tensor's coefficients as a polynomial in `x`, lowest power first."""
    if tensor is x:
        return np.array([0.0, 1.0])
    if (value := number(e, tensor)) is not None:
        return np.array([value]) if math.isfinite(value) else None
    node = source(e, tensor, "ADD", "MUL", "DIV", "SQUARE", "POW")
    if node is None or not depth:
        return None
    first = polynomial(e, node.operands[0], x, depth - 1)
    second = None if first is None else polynomial(e, node.operands[-1], x, depth - 1)
    if first is None or second is None:
        return None
    algebra = np.polynomial.polynomial
    if node.op == "ADD":
        return np.asarray(algebra.polyadd(first, second))
    if node.op in ("MUL", "SQUARE"):
        return np.asarray(algebra.polymul(first, second))
    if len(second) != 1:
        return None
    if node.op == "DIV":
        return first / second if second[0] else None
    return np.asarray(algebra.polypow(first, int(second[0]))) if second[0] in (2, 3) else None


def reduced_axes(e: Editor, mean: Node) -> set[int] | None:
    rank, axes = mean.operands[0].rank, e.integers(mean.operands[1])
    if not axes or not all(-rank <= axis < rank for axis in axes):
        return None
    return {axis % rank for axis in axes}
