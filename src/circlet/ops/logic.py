"""Comparisons, logic, selection and casts. Gradients stop at the first two, and at integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.ir import BOOL, FLOAT32, Array, Node, Tensor, is_integer
from circlet.ir.dtypes import storage_of
from circlet.ops.builder import Builder
from circlet.ops.elementwise import Elementwise, define
from circlet.ops.registry import PRIMITIVES, Primitive, composite, primitive, require
from circlet.support.errors import UnsupportedError

define("less", np.less, None, None, takes_integers=True, is_test=True)
define("equal", np.equal, None, None, takes_integers=True, is_test=True)


@primitive("retype")
class Retype(Primitive):
    """Between a bool and the float 0 or 1, which are the same word."""

    is_view = True

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32 if node.operands[0].dtype == BOOL else BOOL

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0].astype(node.output.dtype)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> None:
        return None

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True


class Cast(Elementwise):
    """To or from an integer type. With `bounds`, a value outside them is a fault."""

    def dtype(self, node: Node) -> np.dtype[Any]:
        dtype: np.dtype[Any] = node.attrs["dtype"]
        return dtype


PRIMITIVES["cast"] = Cast(lambda x, dtype, bounds: x.astype(dtype), [None])


def truth(g: Builder, x: Tensor) -> Tensor:
    """A bool as the float 0 or 1."""
    require(x.dtype == BOOL, f"{x.name!r} must be bool, not {x.dtype}")
    return g.emit("retype", x)


def _comparable(g: Builder, x: Tensor) -> Tensor:
    return truth(g, x) if x.dtype == BOOL else x


FEW_SCALES = "its int8 kernel takes only some scales"


def _define_comparison(name: str, test: str, swaps: bool, or_equal: bool) -> None:
    @composite(name, is_elementwise=True, stays_float=FEW_SCALES)
    def decompose(g: Builder, a: Tensor, b: Tensor) -> Tensor:
        a, b = (_comparable(g, x) for x in ((b, a) if swaps else (a, b)))
        holds = g.emit(test, a, b)
        return g.emit("retype", g.add(holds, g.emit("equal", a, b)) if or_equal else holds)


_define_comparison("EQUAL", "equal", swaps=False, or_equal=False)
_define_comparison("LESS", "less", swaps=False, or_equal=False)
_define_comparison("LESS_EQUAL", "less", swaps=False, or_equal=True)
_define_comparison("GREATER", "less", swaps=True, or_equal=False)
_define_comparison("GREATER_EQUAL", "less", swaps=True, or_equal=True)


@composite("NOT_EQUAL", is_elementwise=True, stays_float=FEW_SCALES)
def not_equal(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return logical_not(g, g.emit("EQUAL", a, b))


@composite("LOGICAL_NOT", is_elementwise=True)
def logical_not(g: Builder, x: Tensor) -> Tensor:
    return g.emit("retype", g.affine(truth(g, x), -1, 1))


@composite("LOGICAL_AND", is_elementwise=True)
def logical_and(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return g.emit("retype", g.mul(truth(g, a), truth(g, b)))


@composite("LOGICAL_OR", is_elementwise=True)
def logical_or(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return g.emit("retype", g.emit("maximum", truth(g, a), truth(g, b)))


@composite("SELECT_V2", is_elementwise=True, scaling="same")
def select_v2(g: Builder, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    require(yes.dtype == no.dtype, f"its choices are {yes.dtype} and {no.dtype}")
    holds = truth(g, condition)
    if is_integer(yes):
        chosen, other = (g.cast(x, yes.dtype) for x in (holds, g.affine(holds, -1, 1)))
        return g.add(g.mul(yes, chosen), g.mul(no, other))
    result = g.add(g.keep(_comparable(g, yes), holds), g.keep(_comparable(g, no), holds, False))
    return g.emit("retype", result) if yes.dtype == BOOL else result


@composite("SELECT", scaling="same")
def select(g: Builder, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    if condition.rank == 1:  # it then chooses whole rows
        condition = g.reshape(condition, (condition.size, *[1] * (yes.rank - 1)))
    return select_v2(g, condition, yes, no)


@composite("CAST", is_elementwise=True, casts=True)
def cast(g: Builder, x: Tensor, *, out_data_type: np.dtype[Any] = FLOAT32) -> Tensor:
    """Between float32, bool and the integers. A value that the new type cannot hold is an error."""
    if x.storage.kind == "float" and x.dtype != FLOAT32 and x.is_constant:
        x = g.emit("dequantize", x)
    if not x.storage.is_word or not storage_of(np.dtype(out_data_type)).is_word:
        raise UnsupportedError(f"a cast from {x.dtype} to {out_data_type} is not supported")
    return g.cast(x, out_data_type)
