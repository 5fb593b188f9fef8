"""Reductions and running sums."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter, axis_in
from circlet.formats.onnx.operators.layout import listed
from circlet.formats.onnx.operators.table import translates
from circlet.ir import INT64, Tensor

LARGEST = float(np.finfo(np.float32).max)
LOGICAL = {"REDUCE_MAX": "REDUCE_ANY", "REDUCE_MIN": "REDUCE_ALL"}

Reducer = Callable[[Emitter, Tensor, list[int], bool], Tensor]


def _plain(op: str, e: Emitter, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return e.reduce(LOGICAL.get(op, op) if x.dtype.kind == "b" else op, x, axes, keep)


def _sum_of_squares(e: Emitter, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return e.reduce("SUM", e.mul(x, x), axes, keep)


def root(e: Emitter, squares: Tensor) -> Tensor:
    """The square root of a sum of squares, with the gradient 0 at 0 instead of NaN."""
    is_zero = e.binary("EQUAL", squares, 0)
    return e.select(is_zero, 0, e.op("SQRT", e.select(is_zero, 1, squares)))


def _log_sum_exp(e: Emitter, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    # A finite shift, so that a fully masked row gives -inf and not NaN.
    shift = e.binary("MAXIMUM", e.reduce("REDUCE_MAX", x, axes), -LARGEST)
    total = e.reduce("SUM", e.op("EXP", e.sub(x, shift)), axes, keep)
    return e.add(e.op("LOG", total), e.reshape(shift, total.shape))


REDUCERS: dict[str, Reducer] = {
    "ReduceSum": functools.partial(_plain, "SUM"),
    "ReduceMean": functools.partial(_plain, "MEAN"),
    "ReduceMax": functools.partial(_plain, "REDUCE_MAX"),
    "ReduceMin": functools.partial(_plain, "REDUCE_MIN"),
    "ReduceProd": functools.partial(_plain, "REDUCE_PROD"),
    "ReduceL1": lambda e, x, axes, keep: e.reduce("SUM", e.op("ABS", x), axes, keep),
    "ReduceL2": lambda e, x, axes, keep: root(e, _sum_of_squares(e, x, axes, keep)),
    "ReduceLogSum": lambda e, x, axes, keep: e.op("LOG", e.reduce("SUM", x, axes, keep)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceSumSquare": _sum_of_squares,
}


def _reduce(
    reducer: Reducer,
    e: Emitter,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = listed(e, given, axes, "axes") or ([] if noop_with_empty_axes else range(x.rank))
    return reducer(e, x, sorted({axis_in(axis, x.rank) for axis in chosen}), bool(keepdims))


for _op_type, _reducer in REDUCERS.items():
    translates(_op_type)(functools.partial(_reduce, _reducer))


def _position_of(
    op: str, e: Emitter, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis = axis_in(axis, x.rank)
    if select_last_index:
        x = e.op("REVERSE_V2", x, e.indices([axis]))
    position = e.op(op, x, e.indices(axis), output_type=INT64)
    if select_last_index:
        position = e.sub(x.shape[axis] - 1, position)
    return e.unsqueeze(position, axis) if keepdims else position


translates("ArgMax")(functools.partial(_position_of, "ARG_MAX"))
translates("ArgMin")(functools.partial(_position_of, "ARG_MIN"))


@translates("CumSum")
def cumsum(e: Emitter, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    position = e.indices(axis_in(e.integers(axis, "axis")[0], x.rank))
    return e.op("CUMSUM", x, position, exclusive=bool(exclusive), reverse=bool(reverse))
