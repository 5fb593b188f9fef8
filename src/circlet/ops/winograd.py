"""Winograd's 3x3 convolution: a quarter of the multiplications, or four ninths with small tiles.

Images are cut into tiles and evaluated at a few points; there the convolution is one matrix product
per point; and the results are interpolated back.
"""

import math

import numpy as np

from circlet.ir import WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import Axis
from circlet.ops import winograd_blocks
from circlet.ops.builder import Builder
from circlet.ops.product import emit_product
from circlet.ops.product_loops import Loops
from circlet.ops.registry import Context
from circlet.ops.window import Window
from circlet.ops.winograd_tiles import POINTS, TAPS, matrices, tile_counts

# Costs, in multiply-adds of one vector.
TRANSFORM_COST = 4
"""For each point of a tile, on the way in and again on the way out."""
SHORT_SUM_COST = 3
"""Starting and storing one of the product's sums."""
UNCACHED_COST = 5
"""A vector that does not stay in the core's cache."""
WORTHWHILE = 0.8
MAX_TRANSFORMED_BYTES = 8 << 20


def choose_tile(
    node: Node, image: Shape, filters: Shape, reuse: float, context: Context
) -> int | None:
    """The tile size that makes `image` with the least work, or None if the plain product does.

    `reuse` is how many micro-batches share one transform of the filters.
    """
    window, target = node.attrs["window"], context.target
    is_plain = all(
        (s.taps, s.stride, s.dilation) == (TAPS, 1, 1) and s.before < TAPS for s in window
    )
    # On Helium it saves only about an eighth, for much RAM, code and stack.
    is_allowed = context.policy.uses_winograd and target.isa.lanes > 1 and not target.isa.is_helium
    if not is_plain or node.attrs["groups"] != 1 or not is_allowed:
        return None
    lanes, images = target.isa.lanes, math.prod(image[:-3])
    wide = math.ceil(filters[0] / lanes) + math.ceil(filters[3] / lanes)
    weights = filters[0] * filters[3] / lanes

    def uncached(vectors: float) -> float:
        return UNCACHED_COST * max(0.0, vectors - target.cache_bytes / (8 * lanes))

    def cost(size: int) -> float:
        tiles, points = images * math.prod(tile_counts(image[-3:-1], size)), (size + 2) ** 2
        if WORD_BYTES * lanes * points * weights > MAX_TRANSFORMED_BYTES:
            return math.inf
        on_tiles = tiles * points * (weights + wide * (TRANSFORM_COST + SHORT_SUM_COST / 2))
        on_filters = points * weights * (2 + (TAPS**2 + SHORT_SUM_COST) / reuse)
        in_blocks = winograd_blocks.can_convolve(size, filters[3], filters[0], context)
        spilled = 0 if in_blocks else uncached(tiles * points * wide)
        return on_tiles + on_filters + spilled + uncached(points * weights)

    best = min(POINTS, key=cost)
    plain = images * math.prod(image[-3:-1]) * TAPS**2 * weights
    return (
        best if min(filters[0], filters[3]) >= lanes and cost(best) < WORTHWHILE * plain else None
    )


def _split(
    g: Builder, x: Tensor, size: int, out: Shape, margin: tuple[int, int], is_gradient: bool = False
) -> Tensor:
    tiles = tile_counts(out[-3:-1], size)
    return g.emit(
        "winograd_split", x, size=size, tiles=tiles, margin=margin, is_gradient=is_gradient
    )


def _filter_matrix(size: int, flipped: bool = False) -> Array:
    """[point, tap], both in two dimensions."""
    line = matrices(size)[1][:, :: -1 if flipped else 1]
    return np.kron(line, line)


def convolve(
    g: Builder,
    context: Context,
    x: Tensor,
    filters: Tensor,
    window: Window,
    shape: Shape,
    size: int,
    backward: bool,
) -> Tensor:
    """The convolution of `x` with OHWI filters; or, `backward`, the gradient of its input."""
    margin = (window.down.before, window.across.before)
    if backward:
        margin = (TAPS - 1 - margin[0], TAPS - 1 - margin[1])
    else:
        filters = g.transpose(filters, (3, 1, 2, 0))
    depth, columns, points = filters.shape[0], filters.shape[3], (size + 2) ** 2

    to_points = Loops(
        batch=[Axis(depth, b=TAPS**2 * columns, c=columns)],
        row=[Axis(points, a=TAPS**2, c=depth * columns)],
        depth=[Axis(TAPS**2, a=1, b=columns)],
        columns=columns,
        b_column_stride=1,
    )
    matrix = g.constant(_filter_matrix(size, flipped=backward))
    at_points = emit_product(g, context, matrix, filters, [to_points], (points, depth, columns))

    counts = tile_counts(shape[-3:-1], size)
    if winograd_blocks.can_convolve(size, depth, columns, context):
        attrs = {"size": size, "tiles": counts, "margin": margin, "shape": shape}
        return g.emit("winograd_convolve", x, at_points, **attrs)
    tiles = _split(g, x, size, shape, margin)
    per_point = Loops(
        batch=[Axis(points, a=depth, b=depth * columns, c=columns)],
        row=[Axis(tiles.shape[0], a=points * depth, c=points * columns)],
        depth=[Axis(depth, a=1, b=columns)],
        columns=columns,
        b_column_stride=1,
    )
    products = emit_product(
        g, context, tiles, at_points, [per_point], (tiles.shape[0], points, columns)
    )
    return g.emit("winograd_join", products, size=size, tiles=counts, shape=shape)


def _gradient_at_points(
    g: Builder, context: Context, x: Tensor, dy: Tensor, window: Window, size: int
) -> Tensor:
    """[part, point, output, input], where the parts are still to be summed."""
    inputs, outputs, points = x.shape[-1], dy.shape[-1], (size + 2) ** 2
    margin, counts = (window.down.before, window.across.before), tile_counts(dy.shape[-3:-1], size)
    tiles = math.prod((*dy.shape[:-3], *counts))
    if parts := winograd_blocks.correlation_parts(size, tiles, x, dy, context):
        attrs = {"size": size, "tiles": counts, "margin": margin, "parts": parts}
        return g.emit("winograd_correlate", x, dy, **attrs)
    x_tiles = _split(g, x, size, dy.shape, margin)
    dy_tiles = _split(g, dy, size, dy.shape, (0, 0), is_gradient=True)
    per_point = Loops(
        batch=[Axis(points, a=outputs, b=inputs, c=outputs * inputs)],
        row=[Axis(outputs, a=1, c=inputs)],
        depth=[Axis(x_tiles.shape[0], a=points * outputs, b=points * inputs)],
        columns=inputs,
        b_column_stride=1,
    )
    return emit_product(g, context, dy_tiles, x_tiles, [per_point], (1, points, outputs, inputs))


def filter_gradient(
    g: Builder, context: Context, x: Tensor, dy: Tensor, window: Window, size: int
) -> Tensor:
    at_points = _gradient_at_points(g, context, x, dy, window, size)
    parts, points, outputs, inputs = at_points.shape
    to_taps = Loops(
        batch=[Axis(outputs, b=inputs, c=TAPS**2 * inputs)],
        row=[Axis(TAPS**2, a=1, c=inputs)],
        depth=[
            Axis(parts, b=outputs * points * inputs),
            Axis(points, a=TAPS**2, b=outputs * inputs),
        ],
        columns=inputs,
        b_column_stride=1,
    )
    matrix = g.constant(_filter_matrix(size))
    return emit_product(g, context, matrix, at_points, [to_taps], (outputs, TAPS, TAPS, inputs))
