"""Operators that move values to places which a tensor of indices names."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter, along, axis_in
from circlet.formats.onnx.operators.table import translates
from circlet.ir import FLOAT32, INT32, Tensor
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError


def _from_front(e: Emitter, indices: Tensor, sizes: int | Sequence[int]) -> Tensor:
    """Int32 indices for Circle, which has no negative ones."""
    require(indices.dtype.kind == "i", f"its indices are {indices.dtype}")
    limits = np.asarray(sizes)
    if (values := e.value(indices)) is not None:
        require(((-limits <= values) & (values < limits)).all(), "an index is out of range")
        return e.indices(np.where(values < 0, values + limits, values))
    indices = e.cast(indices, INT32)
    return e.select(e.binary("LESS", indices, 0), e.add(indices, e.indices(limits)), indices)


def _counting(e: Emitter, axis: int, shape: Sequence[int]) -> Tensor:
    """Each element's own position along `axis`."""
    limits.check_table(shape[axis])
    return e.broadcast(e.indices(along(np.arange(shape[axis]), axis, len(shape))), shape)


def _coordinates(e: Emitter, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Full coordinates, from indices along one axis."""
    require(indices.rank == x.rank, f"indices {indices.shape} do not fit data {x.shape}")
    parts = [_counting(e, other, indices.shape) for other in range(x.rank)]
    parts[axis_in(axis, x.rank)] = _from_front(e, indices, x.shape[axis])
    return e.stack(parts, x.rank)


@translates("Gather")
def gather(e: Emitter, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_in(axis, x.rank)
    return e.op("GATHER", x, _from_front(e, indices, x.shape[axis]), axis=axis)


@translates("GatherElements")
def gather_elements(e: Emitter, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return e.op("GATHER_ND", x, _coordinates(e, x, indices, axis))


@translates("GatherND")
def gather_nd(e: Emitter, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(0 <= batch_dims < min(x.rank, indices.rank), f"it has no {batch_dims} batch axes")
    inner = _from_front(e, indices, x.shape[batch_dims : batch_dims + indices.shape[-1]])
    outer = [_counting(e, axis, (*indices.shape[:-1], 1)) for axis in range(batch_dims)]
    return e.op("GATHER_ND", x, e.concatenate([*outer, inner], indices.rank - 1))


def _scatter(e: Emitter, x: Tensor, coordinates: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "add"):
        raise UnsupportedError(f"its reduction {reduction} is not supported")
    shape = e.indices(x.shape)
    sums = e.op("SCATTER_ND", coordinates, updates, shape)
    if reduction == "add":
        return e.add(x, sums)
    ones = e.broadcast(e.constant(1, FLOAT32), updates.shape)
    writes = e.op("SCATTER_ND", coordinates, ones, shape)
    if updates.dtype == FLOAT32:
        # ONNX forbids repeated indices, but files do repeat them with equal updates.
        sums = e.div(sums, e.binary("MAXIMUM", writes, 1))
    return e.select(e.binary("GREATER", writes, 0), sums, x)


@translates("ScatterND")
def scatter_nd(
    e: Emitter, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    coordinates = _from_front(e, indices, x.shape[: indices.shape[-1]])
    return _scatter(e, x, coordinates, updates, reduction)


@translates("ScatterElements", "Scatter")
def scatter_elements(
    e: Emitter,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    return _scatter(e, x, _coordinates(e, x, indices, axis), updates, reduction)


@translates("OneHot")
def one_hot(
    e: Emitter, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    count = math.trunc(e.known(depth, "depth").item())
    axis = axis_in(axis, indices.rank + 1)
    chosen = e.unsqueeze(e.cast(indices, INT32), axis)
    if e.opset >= 11:
        chosen = e.select(e.binary("LESS", chosen, 0), e.add(chosen, count), chosen)
    limits.check_table(count)
    classes = e.indices(along(np.arange(count), axis, chosen.rank))
    off, on = e.unstack(values)
    return e.select(e.op("EQUAL", chosen, classes), on, off)


@translates("ReverseSequence")
def reverse_sequence(
    e: Emitter, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    return e.op("REVERSE_SEQUENCE", x, lengths, seq_dim=time_axis, batch_dim=batch_axis)
