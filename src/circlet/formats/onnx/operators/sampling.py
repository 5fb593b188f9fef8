"""Sampling an image at computed positions, as a weighted gather.

Gradients reach the image through the gather, and the positions through the weights.
"""

import math
from typing import NamedTuple

import numpy as np

from circlet.formats.onnx.emitter import Emitter, translates
from circlet.ir import FLOAT32, INT32, Tensor
from circlet.ir.dtypes import EXACT_IN_FLOAT
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError

A = -0.75
"""The slope in Keys' cubic filter."""
FILTERS: dict[str, list[list[float]]] = {
    "linear": [[-1, 1], [1, 0]],
    "cubic": [[A, A + 2, -A - 2, -A], [-2 * A, -A - 3, 2 * A + 3, A], [A, 0, -A, 0], [0, 1, 0, 0]],
}
"""Each column is the weight of a neighbour, as a polynomial in the position's fraction. The rows
go from the highest power down."""


class Taps(NamedTuple):
    """Both are float32 [image, position, tap]."""

    pixels: Tensor
    weights: Tensor


def _neighbours(e: Emitter, positions: Tensor, mode: str) -> Taps:
    if mode == "nearest":
        ones = e.broadcast(e.constant(1, FLOAT32), positions.shape)
        return Taps(e.op("ROUND", positions), ones)
    below = e.op("FLOOR", positions)
    fraction = e.sub(positions, below)
    weights, *rows = (e.constant(row, FLOAT32) for row in FILTERS[mode])
    for row in rows:
        weights = e.add(e.mul(weights, fraction), row)
    offsets = np.arange(weights.shape[-1]) - (weights.shape[-1] // 2 - 1)
    return Taps(e.add(below, e.constant(offsets, FLOAT32)), weights)


def _inside(e: Emitter, taps: Taps, size: int, padding: str, align_corners: bool) -> Taps:
    """The same sums, from pixels that the image has."""
    pixels, weights = taps
    if padding == "reflection" and size > 1:
        # The mirror stands on the last pixel, or on its outer edge.
        period = 2 * (size - align_corners)
        folded = e.binary("FLOOR_MOD", pixels, period)
        pixels = e.binary("MINIMUM", folded, e.sub(period - (not align_corners), folded))
    nearest = e.binary("MINIMUM", e.binary("MAXIMUM", pixels, 0), size - 1)
    if padding == "zeros":
        weights = e.select(e.binary("EQUAL", nearest, pixels), weights, 0)
    return Taps(nearest, weights)


def _combined(e: Emitter, outer: Taps, inner: Taps, inner_size: int) -> Taps:
    """Every pair of taps, with one index for both axes."""

    def pairs(op: str, first: Tensor, second: Tensor) -> Tensor:
        table = e.binary(op, e.unsqueeze(first, 3), e.unsqueeze(second, 2))
        return e.reshape(table, (*table.shape[:2], math.prod(table.shape[2:])))

    pixels = pairs("ADD", e.scaled(outer.pixels, inner_size), inner.pixels)
    return Taps(pixels, pairs("MUL", outer.weights, inner.weights))


@translates("GridSample")
def grid_sample(
    e: Emitter,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = mode.removeprefix("bi")
    require(mode in ("nearest", *FILTERS), f"{mode!r} is not a mode")
    require(padding_mode in ("zeros", "border", "reflection"), f"{padding_mode!r} is no padding")
    fits = x.rank == grid.rank > 2 and grid.shape[-1] == x.rank - 2 and x.shape[0] == grid.shape[0]
    require(fits and x.size, f"grid {grid.shape} does not fit input {x.shape}")
    images, channels, *sizes = x.shape
    if x.dtype != FLOAT32 or math.prod(sizes) > EXACT_IN_FLOAT[1]:
        raise UnsupportedError("it samples only float images of fewer than 2^24 pixels")
    e.mark(grid, "fixed")
    points = e.reshape(grid, (images, math.prod(grid.shape[1:-1]), len(sizes)))
    taps = None
    # A point lists its coordinates from the last axis to the first.
    for size, coordinates in zip(sizes, e.split_evenly(points, len(sizes), 2)[::-1], strict=True):
        positions = e.scaled(e.add(coordinates, 1), (size - bool(align_corners)) / 2)
        positions = positions if align_corners else e.sub(positions, 0.5)
        along = _inside(e, _neighbours(e, positions, mode), size, padding_mode, bool(align_corners))
        taps = _combined(e, taps, along, size) if taps else along
    assert taps is not None
    pixels = e.reshape(e.move_axis(x, 1, -1), (images, math.prod(sizes), channels))
    picked = e.op("GATHER", pixels, e.cast(taps.pixels, INT32), axis=1, batch_dims=1)
    sums = e.reduce("SUM", e.mul(picked, e.unsqueeze(taps.weights, 3)), [2], keep=False)
    return e.move_axis(e.reshape(sums, (*grid.shape[:-1], channels)), -1, 1)
