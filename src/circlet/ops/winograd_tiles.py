"""The transforms of Winograd's convolution, between images and tiles of points."""

import functools
import math
from typing import Any

import numpy as np

from circlet.ir import Array, Node, Shape
from circlet.kernels import KernelCall
from circlet.ops.registry import Context, Epilogue, Fusion, Primitive, primitive

# As in winograd.h, by the size of an output tile. The last point, infinity, is implied.
POINTS = {2: (0, 1, -1), 4: (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))}
TAPS = 3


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


def tile_counts(sizes: Shape, size: int) -> tuple[int, int]:
    return math.ceil(sizes[0] / size), math.ceil(sizes[1] / size)


def tiling_params(image: Shape, node: Node, margin: tuple[int, int] = (0, 0)) -> dict[str, Any]:
    """For circlet_winograd in params/layers.h."""
    (down, across), (top, left) = node.attrs["tiles"], margin
    sizes = dict(zip(("height", "width", "channels"), image[-3:], strict=True))
    tiling = {"size": node.attrs["size"], "tiles_down": down, "tiles_across": across}
    return {**tiling, **sizes, "top": top, "left": left}


def _tile_rows(image: Shape, node: Node) -> int:
    down: int = node.attrs["tiles"][0]
    return math.prod(image[:-3]) * down


def split(images: Array, node: Node, margin: tuple[int, int], is_gradient: bool) -> Array:
    """[tile, point, channel], for the node's `tiles` of its `size`."""
    size, (down, across), (top, left) = node.attrs["size"], node.attrs["tiles"], margin
    inputs, _, outputs = matrices(size)
    line = outputs.T if is_gradient else inputs
    images, side = images.reshape(-1, *images.shape[-3:]), line.shape[1]
    padded = np.pad(images, [(0, 0), (top, 2 * side), (left, 2 * side), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))
    patches = patches[:, : down * size : size, : across * size : size]
    tiles = np.asarray(np.einsum("nyxcij,pi,qj->nyxpqc", patches, line, line))
    return tiles.reshape(-1, len(line) ** 2, images.shape[-1])


def join(tiles: Array, node: Node) -> Array:
    """The images that are the node's output."""
    size, (down, across), shape = node.attrs["size"], node.attrs["tiles"], node.output.shape
    line = matrices(size)[2]
    tiles = tiles.reshape(-1, down, across, size + 2, size + 2, shape[-1])
    images = np.einsum("nyxpqc,ip,jq->nyixjc", tiles, line, line)
    images = images.reshape(*shape[:-3], down * size, across * size, shape[-1])
    return np.asarray(images[..., : shape[-3], : shape[-2], :])


@primitive("winograd_split")
class WinogradSplit(Primitive):
    """Images to [tile, point, channel]; `tiles` down and across, starting at -`margin`."""

    def shape(self, node: Node) -> Shape:
        shape = node.operands[0].shape
        count = math.prod((*shape[:-3], *node.attrs["tiles"]))
        return (count, (node.attrs["size"] + 2) ** 2, shape[-1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return split(arrays[0], node, node.attrs["margin"], node.attrs["is_gradient"])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x = node.operands[0]
        params = tiling_params(x.shape, node, node.attrs["margin"])
        units = _tile_rows(x.shape, node)
        params["is_gradient"] = int(node.attrs["is_gradient"])
        operands, flops = {"x": x, "out": epilogue.output}, 8 * node.output.size
        return [KernelCall(node.op, "circlet_winograd", params, operands, units, flops)]


@primitive("winograd_join")
class WinogradJoin(Primitive):
    """[tile, point, channel] to images of `shape`."""

    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return join(arrays[0], node)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return frozenset({"bias", "addend", "clamp", "gate"})

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        tiles, shape = node.operands[0], node.output.shape
        params, units = tiling_params(shape, node), _tile_rows(shape, node)
        params["epilogue"] = epilogue.params()
        operands = {"a": tiles, **epilogue.operands()}
        return [KernelCall(node.op, "circlet_winograd", params, operands, units, 6 * tiles.size)]
