"""Moving blocks of an image between its space, depth and batch axes, and reversing sequences."""

import math

import numpy as np

from circlet.ir import INT32, Tensor
from circlet.ops.builder import Builder, axis_from_end
from circlet.ops.registry import composite, require
from circlet.support import limits

SWAP_MIDDLE_AXES = (0, 2, 1, 3)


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
