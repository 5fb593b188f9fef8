"""Winograd's transforms and products as one kernel, where its filters stay in a core's cache."""

import math
from typing import Any

import numpy as np

from circlet.ir import WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import KernelCall, align, constants
from circlet.ops.product_blocking import E, even_part, panel_width
from circlet.ops.registry import Context, Epilogue, Fusion, Primitive, primitive
from circlet.ops.winograd_tiles import join, split, tiling_params

BLOCK_TILES = E("BT",24)
"""A multiple of every register tile's height."""
GRADIENT_TILES = E("GT",32)
"""The terms of each sum before it is added to those of the tiles before."""
MOST_OUTPUT_BLOCKS = E("OB",2)
"""Each transforms the images again."""
LINE_FLOATS = 16
"""Tiles lie an odd number of cache lines apart, so that they do not share the cache's sets."""


def _is_possible(columns: int, context: Context) -> bool:
    target = context.target
    return target.isa.has_caches and target.runs_here and columns % target.isa.lanes == 0


def can_convolve(size: int, inputs: int, outputs: int, context: Context) -> bool:
    filter_bytes = WORD_BYTES * (size + 2) ** 2 * inputs * outputs
    return _is_possible(outputs, context) and filter_bytes <= context.target.cache_bytes * E("FC",50)/100


def plan_correlation(
    size: int, tiles: tuple[int, int], x: Tensor, dy: Tensor, context: Context
) -> dict[str, int] | None:
    """The `parts` and `block_outputs` of a filter's gradient, if its sums stay in the cache."""
    inputs, outputs, target = x.shape[-1], dy.shape[-1], context.target
    room = target.cache_bytes * E("GC",25)//100 // (WORD_BYTES * (size + 2) ** 2 * inputs)
    if not _is_possible(inputs, context) or room < target.isa.lanes:
        return None
    block_outputs = even_part(outputs, min(room, constants.CIRCLET_MAX_BLOCK_ROWS), target.isa.lanes)
    blocks = math.ceil(outputs / block_outputs)
    parts = target.threads // math.gcd(blocks, target.threads)
    count = math.prod((*dy.shape[:-3], *tiles))
    if blocks > MOST_OUTPUT_BLOCKS or count < parts * GRADIENT_TILES:
        return None
    return {"parts": parts, "block_outputs": block_outputs}


def _tile_size(floats: int) -> int:
    return align(floats, 2 * LINE_FLOATS) + LINE_FLOATS


def _params(node: Node, out: Shape, context: Context) -> dict[str, Any]:
    return {
        "in": tiling_params(node.operands[0].shape, node, node.attrs["margin"]),
        "out": tiling_params(out, node),
        "tiles": math.prod((*out[:-3], *node.attrs["tiles"])),
        "streams": int(context.outgrows_cache),
    }


def _flops(params: dict[str, Any]) -> int:
    inputs, outputs = params["in"]["channels"], params["out"]["channels"]
    points = params["tiles"] * (params["in"]["size"] + 2) ** 2
    return int(points * (2 * inputs * outputs + 8 * (inputs + outputs)))


@primitive("winograd_convolve")
class WinogradConvolve(Primitive):
    """(images, filters as [point, input, output]) to images of `shape`."""

    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        tiles = split(arrays[0], node, node.attrs["margin"], is_gradient=False)
        return join((tiles.swapaxes(0, 1) @ arrays[1]).swapaxes(0, 1), node)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return frozenset({"bias", "addend", "clamp", "gate"})

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        (x, filters), isa = node.operands, context.target.isa
        points, inputs, outputs = filters.shape
        params, width = _params(node, node.output.shape, context), panel_width(outputs, isa)
        tile_size = _tile_size((points + 1) * align(max(inputs, outputs), isa.lanes))
        units = align(math.ceil(params["tiles"] / BLOCK_TILES), context.target.threads)
        block = align(math.ceil(params["tiles"] / units), isa.tile_rows(width // isa.lanes))
        params |= {"block_tiles": block, "tile_size": tile_size, "panel_width": width}
        params["out"]["epilogue"] = epilogue.params()
        call = KernelCall(
            node.op,
            "circlet_winograd_blocks",
            params,
            {"a": x, "b": filters, **epilogue.operands()},
            units=math.ceil(params["tiles"] / block),
            flops=_flops(params),
            scratch_bytes=WORD_BYTES * block * tile_size,
        )
        return [call]


@primitive("winograd_correlate")
class WinogradCorrelate(Primitive):
    """(images, the output's gradient) to [part, output, point, input]. Each part has the sums over
    an equal share of the tiles."""

    def shape(self, node: Node) -> Shape:
        x, dy = node.operands
        return (node.attrs["parts"], dy.shape[-1], (node.attrs["size"] + 2) ** 2, x.shape[-1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        x = split(arrays[0], node, node.attrs["margin"], is_gradient=False)
        dy, parts = split(arrays[1], node, (0, 0), is_gradient=True), node.attrs["parts"]
        cuts = np.arange(1, parts) * len(x) // parts
        pairs = zip(np.split(dy, cuts), np.split(x, cuts), strict=True)
        return np.stack([np.einsum("tpo,tpi->opi", *pair) for pair in pairs])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        (x, dy), (parts, outputs, points, inputs) = node.operands, node.output.shape
        params, block_outputs = _params(node, dy.shape, context), node.attrs["block_outputs"]
        block = even_part(math.ceil(params["tiles"] / parts), GRADIENT_TILES, 4)
        params["out"]["is_gradient"] = 1
        params |= {
            "block_tiles": block,
            "tile_size": _tile_size(points * (inputs + block_outputs)),
            "panel_width": panel_width(inputs, context.target.isa),
            "parts": parts,
            "block_outputs": block_outputs,
        }
        call = KernelCall(
            node.op,
            "circlet_winograd_blocks",
            params,
            {"a": x, "b": dy, "out": epilogue.output},
            units=parts * math.ceil(outputs / block_outputs),
            flops=_flops(params),
            scratch_bytes=WORD_BYTES * block * params["tile_size"],
        )
        return [call]
