"""Operators that move values, to places known beforehand or named by a tensor of indices."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import LARGEST_FOLDED, Emitter, along, axis_in, translates
from circlet.formats.onnx.messages import TensorProto
from circlet.formats.onnx.protos import array_of, dtype_of
from circlet.ir import FLOAT32, INT32, Tensor
from circlet.ops.builder import broadcast_shape
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError

REFLECT = 0  # in Circle's MirrorPadMode

LONGEST_RANGE = 1 << 26


def listed(
    e: Emitter, given: Tensor | None, attribute: Sequence[int] | None, meaning: str
) -> list[int] | None:
    """Integers that old opsets hold in an attribute, and new ones in an input."""
    if given is not None:
        return e.integers(given, meaning)
    return None if attribute is None else list(attribute)


@translates("Identity")
def identity(e: Emitter, x: Tensor) -> Tensor:
    return x


@translates("Reshape")
def reshape(e: Emitter, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = e.integers(shape, "shape")
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    require(min(sizes, default=0) >= -1 and sizes.count(-1) <= 1, f"{sizes} is not a shape")
    if -1 in sizes:
        known = -math.prod(sizes)
        require(known and x.size % known == 0, f"shape {x.shape} cannot become {tuple(sizes)}")
        sizes[sizes.index(-1)] = x.size // known
    return e.reshape(x, sizes)


@translates("Flatten")
def flatten(e: Emitter, x: Tensor, *, axis: int = 1) -> Tensor:
    require(abs(axis) <= x.rank, f"axis {axis} does not exist in a tensor of rank {x.rank}")
    return e.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@translates("Squeeze")
def squeeze(
    e: Emitter, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] | None = None
) -> Tensor:
    chosen = listed(e, given, axes, "axes")
    if chosen is None:
        chosen = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = {axis_in(axis, x.rank) for axis in chosen}
    return e.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@translates("Unsqueeze")
def unsqueeze(
    e: Emitter, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] | None = None
) -> Tensor:
    chosen = listed(e, given, axes, "axes") or []
    sizes = list(x.shape)
    for axis in sorted(axis_in(axis, x.rank + len(chosen)) for axis in chosen):
        sizes.insert(axis, 1)
    return e.reshape(x, sizes)


@translates("Transpose")
def transpose(e: Emitter, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return e.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@translates("Concat")
def concat(e: Emitter, *parts: Tensor, axis: int) -> Tensor:
    return e.concatenate(parts, axis_in(axis, parts[0].rank))


@translates("Split")
def split_(
    e: Emitter,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] | None = None,
    num_outputs: int | None = None,
) -> Sequence[Tensor]:
    axis = axis_in(axis, x.rank)
    sizes, total = listed(e, given, split, "sizes"), x.shape[axis]
    if not sizes:
        count = e.output_count if num_outputs is None else num_outputs
        require(0 < count <= max(total, e.output_count), f"{x.shape} has no {count} parts")
        each = math.ceil(total / count)
        sizes = [each] * (count - 1) + [total - each * (count - 1)]
    require(min(sizes) >= 0 and sum(sizes) == total, f"parts {sizes} do not add up to {total}")
    return e.split(x, sizes, axis)


def slice_positions(start: int, end: int, step: int, size: int) -> range:
    require(step, "its step is 0")
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


@translates("Slice")
def slice_(
    e: Emitter,
    x: Tensor,
    given_starts: Tensor | None = None,
    given_ends: Tensor | None = None,
    given_axes: Tensor | None = None,
    given_steps: Tensor | None = None,
    *,
    starts: Sequence[int] | None = None,
    ends: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> Tensor:
    firsts = listed(e, given_starts, starts, "starts") or []
    lasts = listed(e, given_ends, ends, "ends") or []
    chosen = listed(e, given_axes, axes, "axes") or range(len(firsts))
    steps = listed(e, given_steps, None, "steps") or [1] * len(firsts)
    ranges = {
        axis_in(axis, x.rank): slice_positions(start, end, step, x.shape[axis])
        for axis, start, end, step in zip(chosen, firsts, lasts, steps, strict=True)
    }
    return e.take(x, ranges)


@translates("Expand")
def expand(e: Emitter, x: Tensor, shape: Tensor) -> Tensor:
    return e.broadcast(x, broadcast_shape(x.shape, tuple(e.integers(shape, "shape"))))


@translates("Tile")
def tile(e: Emitter, x: Tensor, repeats: Tensor) -> Tensor:
    return e.op("TILE", x, e.indices(e.integers(repeats, "repeats")))


def _pad_with_value(
    e: Emitter, x: Tensor, amounts: list[tuple[int, int]], fill: Tensor | None, value: float
) -> Tensor:
    if fill is None or not fill.size:
        return e.pad(x, amounts, value)
    if (known := e.value(fill)) is not None:
        return e.pad(x, amounts, known.item())
    inside = e.pad(e.broadcast(e.constant(1, np.float32), x.shape), amounts)
    return e.select(e.binary("GREATER", inside, 0), e.pad(x, amounts), e.reshape(fill, ()))


def _pad_with_copies(e: Emitter, x: Tensor, amounts: list[tuple[int, int]], mode: str) -> Tensor:
    x = e.pad(x, [(min(before, 0), min(after, 0)) for before, after in amounts])
    added = np.maximum(amounts, 0)
    if mode == "reflect" and (added.max(1) < x.shape).all():
        return e.op("MIRROR_PAD", x, e.indices(added), mode=REFLECT)
    for axis in np.flatnonzero(added.any(1)).tolist():
        limits.check_table(x.shape[axis] + sum(added[axis].tolist()))
        sources = np.pad(np.arange(x.shape[axis]), added[axis], mode)  # type: ignore[call-overload]
        x = e.op("GATHER", x, e.indices(sources), axis=axis)
    return x


@translates("Pad")
def pad(
    e: Emitter,
    x: Tensor,
    given: Tensor | None = None,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] | None = None,
    value: float = 0.0,
) -> Tensor:
    flat = listed(e, given, pads, "pads") or []
    chosen = range(x.rank) if axes is None else e.integers(axes, "axes")
    require(len(flat) == 2 * len(chosen), f"pads {flat} do not fit {len(chosen)} axes")
    amounts = [(0, 0)] * x.rank
    for index, axis in enumerate(chosen):
        amounts[axis_in(axis, x.rank)] = (flat[index], flat[index + len(chosen)])
    if mode == "constant":
        return _pad_with_value(e, x, amounts, fill, value)
    if mode not in ("reflect", "edge", "wrap"):
        raise UnsupportedError(f"its mode {mode} is not supported")
    return _pad_with_copies(e, x, amounts, mode)


@translates("DepthToSpace")
def depth_to_space(e: Emitter, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    if mode == "DCR":
        spread = e.op("DEPTH_TO_SPACE", e.move_axis(x, 1, -1), block_size=blocksize)
        return e.move_axis(spread, -1, 1)
    require(mode == "CRD", f"{mode!r} is not a mode")
    channels = depth // blocksize**2
    blocks = e.reshape(x, (batch * channels, blocksize, blocksize, height, width))
    spread = e.transpose(blocks, (0, 3, 1, 4, 2))
    return e.reshape(spread, (batch, channels, height * blocksize, width * blocksize))


@translates("SpaceToDepth")
def space_to_depth(e: Emitter, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    if mode == "DCR":
        stacked = e.op("SPACE_TO_DEPTH", e.move_axis(x, 1, -1), block_size=blocksize)
        return e.move_axis(stacked, -1, 1)
    require(mode == "CRD", f"{mode!r} is not a mode")
    rows, columns = height // blocksize, width // blocksize
    blocks = e.reshape(x, (batch * channels, rows, blocksize, columns, blocksize))
    stacked = e.transpose(blocks, (0, 2, 4, 1, 3))
    return e.reshape(stacked, (batch, channels * blocksize**2, rows, columns))


@translates("Trilu")
def trilu(e: Emitter, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise ModelError(f"its input {x.shape} is not a matrix")
    limits.check_table(max(x.shape[-2:]))
    rows, columns = (e.constant(np.arange(size), np.int64) for size in x.shape[-2:])
    diagonals = e.sub(columns, e.unsqueeze(rows, 1))
    limit = 0 if k is None else e.reshape(k, ())
    return e.select(e.binary("GREATER_EQUAL" if upper else "LESS_EQUAL", diagonals, limit), x, 0)


def split_to_sequence(
    e: Emitter, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = axis_in(axis, x.rank)
    total, sizes = x.shape[axis], e.integers(split, "sizes") if split else [1]
    if split is None or split.rank == 0:
        require(sizes[0] > 0, f"its parts have the size {sizes[0]}")
        limits.check_pieces(total // sizes[0], "parts")
        sizes = [min(sizes[0], total - start) for start in range(0, total, sizes[0])]
    require(min(sizes) >= 0 and sum(sizes) == total, f"parts {sizes} do not add up to {total}")
    parts = e.split(x, sizes, axis)
    # ONNX ignores keepdims beside a size. onnxruntime does not, and PyTorch counts on that.
    if keepdims or (split and (split.rank or sizes[:1] != [1])):
        return parts
    return [e.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]


def sequence_at(e: Emitter, parts: Sequence[Tensor], position: Tensor) -> Tensor:
    (index,) = e.integers(position, "position")
    require(-len(parts) <= index < len(parts), f"a sequence of {len(parts)} has no part {index}")
    return parts[index]


@translates("Constant")
def constant(
    e: Emitter,
    *,
    value: TensorProto | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    if value is not None:
        return e.constant(array_of(value))
    for reals in (value_float, value_floats):
        if reals is not None:
            return e.constant(reals, FLOAT32)
    for integers in (value_int, value_ints):
        if integers is not None:
            return e.constant(integers, np.int64)
    raise ModelError("it has no value")


@translates("ConstantOfShape")
def constant_of_shape(e: Emitter, shape: Tensor, *, value: TensorProto | None = None) -> Tensor:
    fill = np.zeros((), FLOAT32) if value is None else array_of(value).reshape(())
    sizes = e.integers(shape, "shape")
    if 0 in sizes:
        return e.constant(np.zeros(sizes, fill.dtype))
    if math.prod(sizes) > LARGEST_FOLDED:  # a kernel fills it, and none takes float16
        return e.broadcast(e.widened(e.constant(fill)), sizes)
    return e.broadcast(e.constant(fill), sizes)


@translates("Shape")
def shape_of(e: Emitter, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return e.constant(x.shape[start:end], np.int64)


@translates("Size")
def size_of(e: Emitter, x: Tensor) -> Tensor:
    return e.constant(x.size, np.int64)


@translates("Range")
def range_(
    e: Emitter, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    first, end, step = (e.known(tensor, "bounds").item() for tensor in (start, limit, delta))
    require(step, "its step is 0")
    # Real bounds are divided in their own precision, which decides the count at a tie.
    real = start.dtype.type if start.dtype.kind == "f" else float
    count = max(math.ceil(real(end - first) / real(step)), 0)
    if count > LONGEST_RANGE:
        raise UnsupportedError(f"a range of {count} numbers is too long")
    limits.check_table(count)
    return e.constant(first + step * np.arange(count), start.dtype)


@translates("EyeLike")
def eye_like(e: Emitter, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    limits.check_table(rows, columns)
    return e.constant(np.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype)))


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
