"""Winograd's transforms and products as one kernel, where its filters stay in a core's cache."""

import math
from typing import Any

import numpy as np

from circlet.ir import WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import KernelCall, align, constants, even_part
from circlet.kernels.call import LINE_FLOATS
from circlet.ops.product_blocking import panel_width
from circlet.ops.registry import Context, Epilogue, Fusion, Primitive, primitive
from circlet.ops.winograd_tiles import join, split, tiling_params

BLOCK_TILES = 24
"""A multiple of every register tile's height."""
FEW_CHANNELS = 64
"""With so few in and out, the filters are less to fetch for each block than its tiles would be."""


def can_convolve(size: int, inputs: int, outputs: int, context: Context) -> bool:
    target = context.target
    if not (target.isa.is_application_core and target.runs_here) or outputs % target.isa.lanes:
        return False
    stays_cached = WORD_BYTES * (size + 2) ** 2 * inputs * outputs <= target.cache_bytes // 2
    return stays_cached or 2 * inputs * outputs <= FEW_CHANNELS * (inputs + outputs)


def correlation_parts(size: int, tiles: int, x: Tensor, dy: Tensor, context: Context) -> int:
    """The threads' parts of a filter's gradient; 0 if it is not for this kernel."""
    inputs, outputs = x.shape[-1], dy.shape[-1]
    if outputs > constants.CIRCLET_MAX_BLOCK_ROWS or not can_convolve(
        size, outputs, inputs, context
    ):
        return 0
    return context.target.threads if tiles >= context.target.threads * BLOCK_TILES else 0


def _point_size(floats: int) -> int:
    """Points lie an odd number of cache lines apart, so that they do not share the cache's sets."""
    return align(floats, 2 * LINE_FLOATS) + LINE_FLOATS


def _params(node: Node, out: Shape, context: Context) -> dict[str, Any]:
    return {
        "in": tiling_params(node.operands[0].shape, node, node.attrs["margin"]),
        "out": tiling_params(out, node),
        "tiles": math.prod((*out[:-3], *node.attrs["tiles"])),
        "streams": int(context.outgrows_cache),
    }


def _flops(params: dict[str, Any]) -> int:
    """Of the products alone."""
    inputs, outputs = params["in"]["channels"], params["out"]["channels"]
    points = params["tiles"] * (params["in"]["size"] + 2) ** 2
    return int(2 * points * inputs * outputs)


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
        units = align(math.ceil(params["tiles"] / BLOCK_TILES), context.target.threads)
        block = align(math.ceil(params["tiles"] / units), isa.tile_rows(width // isa.lanes))
        point_size = _point_size(block * max(inputs, outputs))
        params |= {"block_tiles": block, "point_size": point_size, "panel_width": width}
        params["out"]["epilogue"] = epilogue.params()
        call = KernelCall(
            node.op,
            "circlet_winograd_blocks",
            params,
            {"a": x, "b": filters, **epilogue.operands()},
            units=math.ceil(params["tiles"] / block),
            flops=_flops(params),
            scratch_bytes=WORD_BYTES * (points + 1) * point_size,
        )
        return [call]


@primitive("winograd_correlate")
class WinogradCorrelate(Primitive):
    """(images, the output's gradient) to [part, point, output, input]. Each part has the sums over
    an equal share of the tiles."""

    def shape(self, node: Node) -> Shape:
        x, dy = node.operands
        return (node.attrs["parts"], (node.attrs["size"] + 2) ** 2, dy.shape[-1], x.shape[-1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        x = split(arrays[0], node, node.attrs["margin"], is_gradient=False)
        dy, parts = split(arrays[1], node, (0, 0), is_gradient=True), node.attrs["parts"]
        cuts = np.arange(1, parts) * len(x) // parts
        pairs = zip(np.split(dy, cuts), np.split(x, cuts), strict=True)
        return np.stack([np.einsum("tpo,tpi->poi", *pair) for pair in pairs])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        (x, dy), (parts, points, outputs, inputs) = node.operands, node.output.shape
        params = _params(node, dy.shape, context)
        block = even_part(math.ceil(params["tiles"] / parts), BLOCK_TILES, 4)
        params["out"]["is_gradient"] = 1
        params |= {
            "block_tiles": block,
            "point_size": _point_size(block * (inputs + outputs)),
            "panel_width": panel_width(inputs, context.target.isa),
            "parts": parts,
        }
        call = KernelCall(
            node.op,
            "circlet_winograd_blocks",
            params,
            {"a": x, "b": dy, "out": epilogue.output},
            units=parts,
            flops=_flops(params),
            scratch_bytes=WORD_BYTES * points * params["point_size"],
        )
        return [call]
