"""Resizing and mirroring: each output position reads input positions known when compiling."""

import numpy as np

from circlet.ir import INT32, Array, Tensor
from circlet.ops.builder import Builder
from circlet.ops.registry import composite, require
from circlet.support import limits
from circlet.support.errors import UnsupportedError

HEIGHT, WIDTH = -3, -2
MAX_SIDE = 2**23
"""Beyond this, float32 cannot hold the centre of a pixel."""
HALF = np.float32(0.5)


def _new_sides(g: Builder, x: Tensor, size: Tensor) -> list[tuple[int, int]]:
    """(axis, new size) in the order of work, with the slower pass on the smaller image."""
    require(x.rank == 4 and x.size, f"input {x.shape} is not a batch of NHWC images")
    sides = g.integers(size, "size")
    require(len(sides) == 2 and min(sides) > 0, f"size {sides} is not a height and a width")
    if max(*sides, *x.shape[1:3]) > MAX_SIDE:
        raise UnsupportedError(f"resizing {x.shape} to {sides} is too large")
    passes = [(WIDTH, sides[1]), (HEIGHT, sides[0])]
    return passes if sides[0] > x.shape[HEIGHT] else passes[::-1]


def _sources(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Where each output lies on the input's axis. LiteRT's rounding to float32 picks the pixel."""
    corner = int(align_corners and new > 1)
    scale = np.float32(old - corner) / np.float32(new - corner)
    limits.check_table(new)
    positions = np.arange(new, dtype=np.float32)
    return np.asarray((positions + HALF if half_pixel_centers else positions) * scale)


def _pick(g: Builder, x: Tensor, positions: Array, axis: int) -> Tensor:
    """The slices at whole `positions`; those outside the axis take its ends."""
    indices = np.clip(positions, 0, x.shape[axis] - 1).astype(INT32)
    if np.array_equal(indices, np.arange(x.shape[axis])):
        return x
    return g.take(x, indices, axis)


def interpolate(g: Builder, x: Tensor, positions: Array, axis: int) -> Tensor:
    """Linear interpolation at real `positions` along an axis that counts from the end."""
    below = np.floor(positions)
    fractions = (positions - below).reshape(-1, *[1] * (-axis - 1))
    lower = _pick(g, x, below, axis)
    if not fractions.any():
        return lower
    upper = _pick(g, x, np.ceil(positions), axis)
    return g.add(g.mul(lower, g.constant(1 - fractions)), g.mul(upper, g.constant(fractions)))


@composite("RESIZE_BILINEAR", works_along=(1, 2, 3), resizes=True, scaling="same")
def resize_bilinear(
    g: Builder,
    x: Tensor,
    size: Tensor,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Tensor:
    both = align_corners and half_pixel_centers
    require(not both, "align_corners and half_pixel_centers exclude each other")
    for axis, side in _new_sides(g, x, size):
        positions = _sources(x.shape[axis], side, align_corners, half_pixel_centers)
        x = interpolate(g, x, positions - HALF if half_pixel_centers else positions, axis)
    return x


@composite("RESIZE_NEAREST_NEIGHBOR", works_along=(1, 2, 3), resizes=True, selects=True)
def resize_nearest_neighbor(
    g: Builder,
    x: Tensor,
    size: Tensor,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Tensor:
    for axis, side in _new_sides(g, x, size):
        positions = _sources(x.shape[axis], side, align_corners, half_pixel_centers)
        if align_corners:
            # Halves round up. In float32, this addition could itself round to the next pixel.
            positions = positions.astype(np.float64) + 0.5
        x = _pick(g, x, np.floor(positions), axis)
    return x


@composite("MIRROR_PAD", movement="pad", per_axis_inputs=(1,))
def mirror_pad(g: Builder, x: Tensor, paddings: Tensor, *, mode: int = 0) -> Tensor:
    require(mode in (0, 1), f"its mode {mode} is unknown")
    require(paddings.shape == (x.rank, 2), f"paddings {paddings.shape} do not fit shape {x.shape}")
    amounts = g.integers(paddings, "paddings")
    repeats_edge = mode == 1
    # The last axis moves the shortest runs, so it goes while the tensor is smallest.
    for axis in reversed(range(x.rank)):
        before, after = amounts[2 * axis : 2 * axis + 2]
        if before == after == 0:
            continue
        size = x.shape[axis]
        room = size if repeats_edge else size - 1
        fits = 0 <= before <= room and 0 <= after <= room
        require(fits, f"an axis of {size} cannot be mirrored by {before} and {after}")
        indices = np.arange(size, dtype=INT32)
        indices = np.pad(indices, (before, after), "symmetric" if repeats_edge else "reflect")
        x = g.take(x, indices, axis)
    return x
