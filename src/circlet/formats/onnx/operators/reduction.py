"""Reductions, running sums and normalizations, whose scales and shifts train but not statistics."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter, axis_in, translates
from circlet.formats.onnx.operators.elementwise import power
from circlet.formats.onnx.operators.movement import listed
from circlet.ir import FLOAT16, INT64, Tensor
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError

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


def _standardized(
    e: Emitter, x: Tensor, axes: Sequence[int], epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and the inverse of the standard deviation."""
    mean = e.reduce("MEAN", x, axes)
    centred = e.sub(x, mean)
    variance = e.reduce("MEAN", e.op("SQUARE", centred), axes)
    inverse = e.op("RSQRT", e.add(variance, epsilon))
    return e.mul(centred, inverse), mean, inverse


def _per_channel(e: Emitter, values: Tensor, x: Tensor) -> Tensor:
    """`values` shaped to broadcast against channels-first data."""
    channels = x.shape[1] if x.rank > 1 else 1
    require(values.shape[:1] == (channels,), f"{values.name!r} does not fit input {x.shape}")
    return e.reshape(values, (*values.shape, *[1] * (x.rank - 1 - values.rank)))


def _scale_and_shift(e: Emitter, x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    e.mark(scale, "weight")
    e.mark(shift, "bias")
    scaled = e.mul(x, scale)
    return e.add(scaled, shift) if shift else scaled


@translates("BatchNormalization")
def batch_normalization(
    e: Emitter,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or e.output_count > 1:
        raise UnsupportedError("it is in training mode; export the model in evaluation mode")
    e.mark(mean, "fixed")
    e.mark(variance, "fixed")
    e.mark(scale, "weight")
    e.mark(shift, "bias")
    factor = e.mul(scale, e.op("RSQRT", e.add(variance, epsilon)))
    offset = e.sub(shift, e.mul(mean, factor))
    return e.add(e.mul(x, _per_channel(e, factor, x)), _per_channel(e, offset, x))


@translates("LayerNormalization")
def layer_normalization(
    e: Emitter,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[Tensor]:
    y, mean, inverse = _standardized(e, x, range(axis_in(axis, x.rank), x.rank), epsilon)
    return _scale_and_shift(e, y, scale, shift), mean, inverse


@translates("RMSNormalization")
def rms_normalization(
    e: Emitter,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    mean_square = e.reduce("MEAN", e.op("SQUARE", x), range(axis_in(axis, x.rank), x.rank))
    return _scale_and_shift(e, e.mul(x, e.op("RSQRT", e.add(mean_square, epsilon))), scale, None)


@translates("InstanceNormalization")
def instance_normalization(
    e: Emitter, x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    y, _, _ = _standardized(e, x, range(2, x.rank), epsilon)
    factors, offsets = _per_channel(e, scale, x), _per_channel(e, shift, x)
    if _is_fixed(e, scale) and _is_fixed(e, shift) and is_neutral(e, scale, shift):
        return y  # so that a scale and shift after it count as the normalization's own
    return _scale_and_shift(e, y, factors, offsets)


def _is_fixed(e: Emitter, tensor: Tensor) -> bool:
    halves = [x for x in e.operands_of(tensor, "DEQUANTIZE") if x.dtype == FLOAT16]
    return any(x.role == "fixed" for x in (tensor, *halves))


def is_neutral(e: Emitter, scale: Tensor, shift: Tensor) -> bool:
    factors, offsets = e.value(scale), e.value(shift)
    if factors is None or offsets is None:
        return False
    return bool((factors == 1).all() and not offsets.any())


@translates("GroupNormalization")
def group_normalization(
    e: Emitter,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    require(x.shape[1] % num_groups == 0, f"{x.shape[1]} channels make no {num_groups} groups")
    groups = e.reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    y, _, _ = _standardized(e, groups, [2], epsilon)
    if e.opset >= 21:  # before, there was one scale for each group
        y = e.reshape(y, x.shape)
    y = _scale_and_shift(e, y, _per_channel(e, scale, y), _per_channel(e, shift, y))
    return e.reshape(y, x.shape)


@translates("LpNormalization")
def lp_normalization(e: Emitter, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require(p in (1, 2), f"p is {p}, not 1 or 2")
    sums = e.reduce("SUM", e.op("ABS" if p == 1 else "SQUARE", x), [axis_in(axis, x.rank)])
    norm = sums if p == 1 else root(e, sums)
    return e.div(x, e.select(e.binary("EQUAL", norm, 0), 1, norm))


@translates("LRN")
def local_response_normalization(
    e: Emitter, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(size > 0, f"its size is {size}")
    if x.rank == 4 and size % 2:
        options = {"radius": size // 2, "bias": bias, "alpha": alpha / size, "beta": beta}
        y = e.op("LOCAL_RESPONSE_NORMALIZATION", e.move_axis(x, 1, -1), **options)
        return e.move_axis(y, -1, 1)
    limits.check_pieces(size, "channels in its window")
    margins = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    squares = e.pad(e.op("SQUARE", x), margins)
    sums = e.take(squares, {1: range(x.shape[1])})
    for first in range(1, size):
        sums = e.add(sums, e.take(squares, {1: range(first, first + x.shape[1])}))
    return e.div(x, power(e, e.add(e.mul(sums, alpha / size), bias), beta))
