"""Operators that cut, join, repeat or reverse tensors, or move blocks of them between axes."""

import itertools
import math

import numpy as np

from circlet.ir import INT32, Tensor
from circlet.ops.builder import Builder, axis_from_end
from circlet.ops.registry import composite, require
from circlet.support import limits

SWAP_MIDDLE_AXES = (0, 2, 1, 3)


@composite("SLICE", movement="cut", per_axis_inputs=(1, 2))
def slice_(g: Builder, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    starts, sizes = g.integers(begin, "start"), g.integers(size, "size")
    require(len(starts) == len(sizes) == x.rank, f"{starts} and {sizes} do not fit shape {x.shape}")
    ranges = []
    for start, count, whole in zip(starts, sizes, x.shape, strict=True):
        stop = whole if count == -1 else start + count
        require(0 <= start <= stop <= whole, f"{starts} and {sizes} do not fit shape {x.shape}")
        ranges.append(range(start, stop))
    return g.slices(x, ranges)


@composite("STRIDED_SLICE", movement="cut", per_axis_inputs=(1, 2, 3))
def strided_slice(
    g: Builder,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    starts, stops, steps = (g.integers(bound, "bounds") for bound in (begin, end, strides))
    require(len(starts) == len(stops) == len(steps), "its bounds have different lengths")
    bits = [1 << index for index in range(len(starts))]
    named = sum(not (ellipsis_mask | new_axis_mask) & bit for bit in bits)
    require(named <= x.rank and ellipsis_mask.bit_count() <= 1, f"its bounds do not fit {x.shape}")

    ranges: list[range] = []
    shape: list[int] = []
    for bit, start, stop, step in zip(bits, starts, stops, steps, strict=True):
        if ellipsis_mask & bit:
            skipped = x.shape[len(ranges) :][: x.rank - named]
            ranges += map(range, skipped)
            shape += skipped
        elif new_axis_mask & bit:
            shape.append(1)
        elif shrink_axis_mask & bit:
            whole, index = x.shape[len(ranges)], 0 if begin_mask & bit else start
            require(-whole <= index < whole, f"index {index} is outside an axis of size {whole}")
            ranges.append(range(index % whole, index % whole + 1))
        else:
            require(step != 0, "it has a stride of 0")
            whole = x.shape[len(ranges)]
            first = None if begin_mask & bit else start
            if offset:
                stop += range(whole)[first::step].start
            ranges.append(range(whole)[first : None if end_mask & bit else stop : step])
            shape.append(len(ranges[-1]))
    rest = x.shape[len(ranges) :]
    return g.reshape(g.slices(x, [*ranges, *map(range, rest)]), [*shape, *rest])


def _pieces(g: Builder, x: Tensor, axis: int, sizes: list[int]) -> list[Tensor]:
    fits = min(sizes, default=-1) >= 0 and sum(sizes) == x.shape[axis]
    require(fits, f"an axis of size {x.shape[axis]} cannot be split into {sizes}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [g.slice(x, axis, start, stop) for start, stop in bounds]


@composite("SPLIT", data_input=1, movement="cut", axis_inputs=(0,))
def split(g: Builder, axis: Tensor, x: Tensor, *, num_splits: int = 1) -> list[Tensor]:
    along = g.axis(axis, x.rank)
    require(1 <= num_splits <= max(x.shape[along], 1), f"it cannot make {num_splits} pieces")
    limits.check_pieces(num_splits, "parts")
    return _pieces(g, x, along, [x.shape[along] // num_splits] * num_splits)


@composite("SPLIT_V", movement="cut", axis_inputs=(2,))
def split_v(g: Builder, x: Tensor, size_splits: Tensor, axis: Tensor) -> list[Tensor]:
    along, sizes = g.axis(axis, x.rank), g.integers(size_splits, "list of sizes")
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.shape[along] - sum(sizes) - 1
    return _pieces(g, x, along, sizes)


@composite("UNPACK", movement="cut")
def unpack(g: Builder, x: Tensor, *, axis: int = 0) -> list[Tensor]:
    along = axis_from_end(axis, x.rank) + x.rank
    shape = (*x.shape[:along], *x.shape[along + 1 :])
    limits.check_pieces(x.shape[along], "parts")
    return [g.reshape(piece, shape) for piece in _pieces(g, x, along, [1] * x.shape[along])]


@composite("PACK", movement="join")
def pack(g: Builder, first: Tensor, *more: Tensor, axis: int = 0) -> Tensor:
    require(all(x.shape == first.shape for x in more), "its inputs have different shapes")
    along = axis_from_end(axis, first.rank + 1) + first.rank + 1
    shape = (*first.shape[:along], 1, *first.shape[along:])
    return g.concatenate([g.reshape(x, shape) for x in (first, *more)], along)


@composite("REVERSE_V2", movement="reorder", axis_inputs=(1,))
def reverse(g: Builder, x: Tensor, axes: Tensor) -> Tensor:
    flipped = {axis_from_end(axis, x.rank) + x.rank for axis in g.integers(axes, "list of axes")}
    return g.slices(
        x, [range(n)[:: -1 if axis in flipped else 1] for axis, n in enumerate(x.shape)]
    )


@composite("TILE", movement="repeat", per_axis_inputs=(1,))
def tile(g: Builder, x: Tensor, multiples: Tensor) -> Tensor:
    counts = g.integers(multiples, "list of multiples")
    require(len(counts) == x.rank and min(counts, default=0) >= 0, f"{counts} do not fit {x.shape}")
    spread = g.reshape(x, [n for size in x.shape for n in (1, size)])
    repeated = g.broadcast(
        spread, tuple(n for pair in zip(counts, x.shape, strict=True) for n in pair)
    )
    return g.reshape(repeated, np.multiply(counts, x.shape, dtype=object).tolist())


@composite("BROADCAST_TO", movement="repeat")
def broadcast_to(g: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return g.broadcast(x, g.shape_from(shape))


def _require_images(x: Tensor, block_size: int) -> None:
    require(x.rank == 4, f"input {x.shape} is not a batch of NHWC images")
    require(block_size >= 1, f"its block size {block_size} is not positive")


@composite("SPACE_TO_DEPTH", movement="regroup")
def space_to_depth(g: Builder, x: Tensor, *, block_size: int = 1) -> Tensor:
    _require_images(x, block_size)
    images, height, width, channels = x.shape
    fits = height % block_size == width % block_size == 0
    require(fits, f"blocks of {block_size} do not tile input {x.shape}")
    down, across = height // block_size, width // block_size
    block_rows = g.reshape(x, (images * down, block_size, across, block_size * channels))
    blocks = g.transpose(block_rows, SWAP_MIDDLE_AXES)
    return g.reshape(blocks, (images, down, across, block_size**2 * channels))


@composite("DEPTH_TO_SPACE", movement="regroup")
def depth_to_space(g: Builder, x: Tensor, *, block_size: int = 1) -> Tensor:
    _require_images(x, block_size)
    images, down, across, depth = x.shape
    channels, rest = divmod(depth, block_size**2)
    require(not rest, f"{depth} channels do not fill blocks of {block_size} by {block_size}")
    blocks = g.reshape(x, (images * down, across, block_size, block_size * channels))
    block_rows = g.transpose(blocks, SWAP_MIDDLE_AXES)
    return g.reshape(block_rows, (images, down * block_size, across * block_size, channels))


def _block_and_margins(
    g: Builder, x: Tensor, block_shape: Tensor, margins: Tensor, meaning: str
) -> tuple[list[int], list[tuple[int, int]]]:
    """The block's size and the (before, after) along each axis between batch and channels."""
    require(x.rank in (3, 4), f"input {x.shape} must have 3 or 4 axes")
    block = g.integers(block_shape, "block shape")
    fits = len(block) == x.rank - 2 and min(block) >= 1
    require(fits, f"block shape {block} does not fit input {x.shape}")
    require(margins.shape == (len(block), 2), f"{meaning} {margins.shape} do not fit block {block}")
    amounts = g.integers(margins, meaning)
    require(min(amounts) >= 0, f"{meaning} {amounts} are negative")
    return block, list(zip(amounts[::2], amounts[1::2], strict=True))


def _block_axes_first(spatial_axes: int) -> list[int]:
    """Permutes (batch, count, block, count, block, channels) to (blocks, batch, counts, ...)."""
    last = 2 * spatial_axes + 1
    return [*range(2, last, 2), 0, *range(1, last, 2), last]


@composite("SPACE_TO_BATCH_ND", movement="pad")
def space_to_batch(g: Builder, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    block, margins = _block_and_margins(g, x, block_shape, paddings, "paddings")
    x = g.pad(x, [*margins, (0, 0)])
    batch, *sides, channels = x.shape
    tiled = []
    for side, size in zip(sides, block, strict=True):
        require(side % size == 0, f"blocks of {block} do not tile the padded input {x.shape}")
        tiled += [side // size, size]
    x = g.transpose(g.reshape(x, (batch, *tiled, channels)), _block_axes_first(len(block)))
    return g.reshape(x, (math.prod(block) * batch, *tiled[::2], channels))


@composite("BATCH_TO_SPACE_ND", movement="regroup")
def batch_to_space(g: Builder, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    block, margins = _block_and_margins(g, x, block_shape, crops, "crops")
    stacked, *counts, channels = x.shape
    batch, rest = divmod(stacked, math.prod(block))
    require(not rest, f"a batch of {stacked} does not fill blocks of {block}")
    order = np.argsort(_block_axes_first(len(block))).tolist()
    x = g.transpose(g.reshape(x, (*block, batch, *counts, channels)), order)
    sides = [count * size for count, size in zip(counts, block, strict=True)]
    x = g.reshape(x, (batch, *sides, channels))
    for axis, (side, (before, after)) in enumerate(zip(sides, margins, strict=True), start=1):
        require(before + after <= side, f"crops {before} and {after} exceed an axis of {side}")
        x = g.slice(x, axis, before, side - after)
    return x


@composite("REVERSE_SEQUENCE")
def reverse_sequence(
    g: Builder, x: Tensor, lengths: Tensor, *, seq_dim: int = 0, batch_dim: int = 0
) -> Tensor:
    batch_axis, time_axis = (axis_from_end(axis, x.rank) + x.rank for axis in (batch_dim, seq_dim))
    require(batch_axis != time_axis, "its batch and sequence axes are the same")
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    require(lengths.shape == (batch,), f"lengths {lengths.shape} do not fit a batch of {batch}")
    lengths = g.checked_indices(lengths, steps + 1, at_run_time=True)
    ends = g.reshape(g.cast(lengths, INT32), (batch, 1))
    limits.check_table(steps)
    times = np.arange(steps, dtype=INT32)
    unmoved, mirrored = g.constant(times, INT32), g.sub(ends, g.constant(times + 1, INT32))
    sources = g.emit("SELECT_V2", g.emit("LESS", unmoved, ends), mirrored, unmoved)

    others = [axis for axis in range(x.rank) if axis not in (batch_axis, time_axis)]
    order = [batch_axis, time_axis, *others]
    reversed_rows = g.take(g.transpose(x, order), sources, axis=1, batch_dims=1)
    return g.transpose(reversed_rows, np.argsort(order).tolist())
