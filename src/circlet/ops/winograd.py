"""Winograd's 3x3 convolution: a quarter of the multiplications, or four ninths with small tiles.

Images are cut into tiles and evaluated at a few points; there the convolution is one matrix product
per point; and the results are interpolated back.
"""

import functools
import math
from typing import Any

import numpy as np

from circlet.ir import WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import Axis, KernelCall
from circlet.ops.builder import Builder
from circlet.ops.product import Loops, emit_product
from circlet.ops.registry import Context, Epilogue, Fusion, Primitive, primitive
from circlet.ops.window import Window

# As in winograd.c, by the size of an output tile. The last point, infinity, is implied.
POINTS = {2: (0, 1, -1), 4: (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))}
TAPS = 3

# Costs, in multiply-adds of one vector.
TRANSFORM_COST = 4
"""For each point of a tile, on the way in and again on the way out."""
SHORT_SUM_COST = 3
"""Starting and storing one of the product's sums."""
UNCACHED_COST = 5
"""A vector that does not stay in the core's cache."""
WORTHWHILE = 0.8
MAX_TRANSFORMED_BYTES = 8 << 20


@functools.cache
def matrices(size: int) -> tuple[Array, Array, Array]:
    """From a line of the input to the points, from the filter's, and from them to the output."""
    points = np.array(POINTS[size], float)
    others = [np.poly(np.delete(points, index)) for index in range(len(points))]
    inputs = np.array([np.append(poly[::-1], 0) for poly in others] + [np.poly(points)[::-1]])
    scales = np.array([np.polyval(poly, point) for poly, point in zip(others, points, strict=True)])
    filters = np.vstack(
        [np.vander(points, TAPS, increasing=True) / scales[:, None], np.eye(TAPS)[-1]]
    )
    outputs = np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]).T
    return inputs, filters, outputs


def _tile_counts(sizes: Shape, size: int) -> tuple[int, int]:
    return math.ceil(sizes[0] / size), math.ceil(sizes[1] / size)


def _kernel_params(image: Shape, node: Node) -> tuple[dict[str, Any], int]:
    down, across = node.attrs["tiles"]
    sizes = dict(zip(("height", "width", "channels"), image[-3:], strict=True))
    params = {"size": node.attrs["size"], "tiles_down": down, "tiles_across": across, **sizes}
    return params, math.prod(image[:-3]) * down


@primitive("winograd_split")
class WinogradSplit(Primitive):
    """Images to [tile, point, channel]; `tiles` down and across, starting at -`margin`."""

    def shape(self, node: Node) -> Shape:
        shape = node.operands[0].shape
        count = math.prod((*shape[:-3], *node.attrs["tiles"]))
        return (count, (node.attrs["size"] + 2) ** 2, shape[-1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        size, (down, across), (top, left) = (node.attrs[k] for k in ("size", "tiles", "margin"))
        inputs, _, outputs = matrices(size)
        line = outputs.T if node.attrs["is_gradient"] else inputs
        images, side = arrays[0].reshape(-1, *arrays[0].shape[-3:]), line.shape[1]
        padded = np.pad(images, [(0, 0), (top, 2 * side), (left, 2 * side), (0, 0)])
        patches = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))
        patches = patches[:, : down * size : size, : across * size : size]
        return np.asarray(np.einsum("nyxcij,pi,qj->nyxpqc", patches, line, line)).reshape(
            node.output.shape
        )

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, (top, left) = node.operands[0], node.attrs["margin"]
        params, units = _kernel_params(x.shape, node)
        params |= {"top": top, "left": left, "is_gradient": int(node.attrs["is_gradient"])}
        operands, flops = {"x": x, "out": epilogue.output}, 8 * node.output.size
        return [KernelCall(node.op, "circlet_winograd", params, operands, units, flops)]


@primitive("winograd_join")
class WinogradJoin(Primitive):
    """[tile, point, channel] to images of `shape`."""

    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        size, (down, across), shape = node.attrs["size"], node.attrs["tiles"], node.output.shape
        line = matrices(size)[2]
        tiles = arrays[0].reshape(-1, down, across, size + 2, size + 2, shape[-1])
        images = np.einsum("nyxpqc,ip,jq->nyixjc", tiles, line, line)
        images = images.reshape(*shape[:-3], down * size, across * size, shape[-1])
        return np.asarray(images[..., : shape[-3], : shape[-2], :])

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return frozenset({"bias", "addend", "clamp", "gate"})

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        tiles, (params, units) = node.operands[0], _kernel_params(node.output.shape, node)
        params["epilogue"] = epilogue.params()
        operands = {"a": tiles, **epilogue.operands()}
        return [KernelCall(node.op, "circlet_winograd", params, operands, units, 6 * tiles.size)]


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
        tiles, points = images * math.prod(_tile_counts(image[-3:-1], size)), (size + 2) ** 2
        if WORD_BYTES * lanes * points * weights > MAX_TRANSFORMED_BYTES:
            return math.inf
        on_tiles = tiles * points * (weights + wide * (TRANSFORM_COST + SHORT_SUM_COST / 2))
        on_filters = points * weights * (2 + (TAPS**2 + SHORT_SUM_COST) / reuse)
        return on_tiles + on_filters + uncached(tiles * points * wide) + uncached(points * weights)

    best = min(POINTS, key=cost)
    plain = images * math.prod(image[-3:-1]) * TAPS**2 * weights
    return (
        best if min(filters[0], filters[3]) >= lanes and cost(best) < WORTHWHILE * plain else None
    )


def _split(
    g: Builder, x: Tensor, size: int, out: Shape, margin: tuple[int, int], is_gradient: bool = False
) -> Tensor:
    tiles = _tile_counts(out[-3:-1], size)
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
    counts = _tile_counts(shape[-3:-1], size)
    return g.emit("winograd_join", products, size=size, tiles=counts, shape=shape)


def filter_gradient(
    g: Builder, context: Context, x: Tensor, dy: Tensor, window: Window, size: int
) -> Tensor:
    inputs, outputs, points = x.shape[-1], dy.shape[-1], (size + 2) ** 2
    x_tiles = _split(g, x, size, dy.shape, (window.down.before, window.across.before))
    dy_tiles = _split(g, dy, size, dy.shape, (0, 0), is_gradient=True)
    per_point = Loops(
        batch=[Axis(points, a=outputs, b=inputs, c=inputs)],
        row=[Axis(outputs, a=1, c=points * inputs)],
        depth=[Axis(x_tiles.shape[0], a=points * outputs, b=points * inputs)],
        columns=inputs,
        b_column_stride=1,
    )
    at_points = emit_product(g, context, dy_tiles, x_tiles, [per_point], (outputs, points, inputs))
    to_taps = Loops(
        batch=[Axis(outputs, b=points * inputs, c=TAPS**2 * inputs)],
        row=[Axis(TAPS**2, a=1, c=inputs)],
        depth=[Axis(points, a=TAPS**2, b=inputs)],
        columns=inputs,
        b_column_stride=1,
    )
    matrix = g.constant(_filter_matrix(size))
    return emit_product(g, context, matrix, at_points, [to_taps], (outputs, TAPS, TAPS, inputs))
