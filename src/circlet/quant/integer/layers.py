"""Convolution, depthwise convolution and dense layers on int8.

The operands are the data, the filters, the table of factors, and perhaps an int32 bias. A
convolution without the last two gives its int32 sums.
"""

import math
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, INT32, Array, Node, Quantization, Shape, Tensor
from circlet.kernels import InstructionSet, KernelCall, align
from circlet.ops.builder import Builder
from circlet.ops.registry import PRIMITIVES, Context, Epilogue, Primitive, primitive
from circlet.ops.traits import Traits
from circlet.ops.window import OnImages, Window
from circlet.quant.fixed_point import Grid, Int8Primitive, factor, float_factor, round_away
from circlet.quant.integer import blocks, helium, winograd
from circlet.quant.integer.one_lane import in_strips, in_tiles

TILE_ROWS = 2
BLOCK_BYTES = 16 * 1024
"""Of patches, so that they stay in the first cache."""
MOST_BLOCK_ROWS = 48 * TILE_ROWS
ROWS_WORTH_PACKING = 4


@primitive("int8_factors")
class Factors(Primitive):
    """Two words for each real factor: all multipliers and then all exponents, or the double."""

    def shape(self, node: Node) -> Shape:
        return (2 * node.operands[0].size,)

    def dtype(self, node: Node) -> np.dtype[Any]:
        return INT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        if node.attrs["exact"]:
            return np.ascontiguousarray(arrays[0]).view(INT32)
        split = float_factor if node.attrs["rounds_as_onnx"] else factor
        return np.concatenate(split(arrays[0])).astype(INT32)


def gives_sums(node: Node) -> bool:
    return len(node.operands) == 2


class Int8Layer(Int8Primitive, OnImages):
    """With `window`, `columns`, `groups`, `filter_zero_point` and `exact`."""

    twin: str
    """The float primitive with the same sums."""

    def shape(self, node: Node) -> Shape:
        window: Window = node.attrs["window"]
        return window.output_shape(node.operands[0].shape, node.attrs["columns"])

    def dtype(self, node: Node) -> np.dtype[Any]:
        return INT32 if gives_sums(node) else super().dtype(node)

    def quantization(self, node: Node) -> Quantization | None:
        return None if gives_sums(node) else super().quantization(node)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        x, filters, *terms = arrays
        centred = x.astype(np.float64) - Grid.of(node.operands[0]).zero_point
        if self.twin == "depthwise":
            centred = centred.repeat(node.attrs["columns"] // x.shape[-1], -1)
        weights = filters.astype(np.float64) - node.attrs["filter_zero_point"]
        sums = PRIMITIVES[self.twin].evaluate(node, centred, weights).astype(np.int64)
        if not terms:
            return sums.astype(INT32)
        table, *bias = terms
        sums = (sums + (bias[0] if bias else 0)).astype(INT32)
        grid: Grid = node.attrs["grid"]
        if node.attrs["exact"]:
            return grid.limit(round_away(sums * table.view(np.float64)))
        return grid.requantize(sums, *table.astype(np.int64).reshape(2, -1))

    def _call(
        self, node: Node, out: Tensor, isa: InstructionSet, units: int, **more: int
    ) -> KernelCall:
        x, filters, *terms = node.operands
        attrs, (down, across) = node.attrs, node.attrs["window"]
        params = {
            "window": attrs["window"].params(x.shape),
            "input_zero_point": Grid.of(x).zero_point,
            "output": attrs["grid"].params(),
            "scales_exactly": int(attrs["exact"]),
            "gives_sums": int(gives_sums(node)),
            **{name: attrs[name] for name in ("columns", "groups", "filter_zero_point")},
            **more,
        }
        operands = {"x": x, "filters": filters, "out": out}
        operands.update(zip(("factors", "bias"), terms, strict=False))
        flops = 2 * out.size * more.get("depth", down.taps * across.taps)
        halves = more["block_rows"] * more["patch_stride"] + 2 * isa.lanes if more else 0
        struct = "circlet_int8_layer"
        return KernelCall(node.op, struct, params, operands, units, flops, 2 * halves, isa.name)


@primitive("int8_layer")
class Convolution(Int8Layer):
    """The filters are OHWI, or packed."""

    twin = "conv"
    traits = Traits(linear="convolution")

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor | None:
        x, filters, *rest = node.operands
        is_small = 2 * filters.size <= context.policy.panel_bytes
        pays = node.output.size >= ROWS_WORTH_PACKING * node.attrs["columns"]
        if not (context.target.isa.is_application_core and pays and node.attrs["groups"] == 1):
            return None
        if not (context.policy.keeps_copies or is_small):
            return None
        if context.target.spares_flash and filters in context.frozen:
            return None
        isa, zero_point = blocks.set_for(node, context), node.attrs["filter_zero_point"]
        packing = "int8_winograd_pack" if winograd.pays(node, isa, context) else "int8_pack"
        packed = g.emit(packing, filters, isa=isa.name, zero_point=zero_point)
        return g.emit(node.op, x, packed, *rest, **node.attrs)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        if context.target.isa.is_helium:
            general = self._call(node, epilogue.output, context.target.isa, 1)
            return [helium.convolution_call(general, node, context)]
        (x, filters, *_), window, groups = node.operands, node.attrs["window"], node.attrs["groups"]
        if filters.dtype == INT32:
            isa = blocks.set_for(node, context)
            general = self._call(node, epilogue.output, isa, 1)
            way = winograd if filters.rank == 4 else blocks
            return [way.convolution_call(general, node, isa, context)]
        columns, target = node.attrs["columns"], context.target
        depth = window.down.taps * window.across.taps * x.shape[-1] // groups
        isa = target.isa.suited_to(math.ceil(depth / 2))
        stride = align(depth, 2 * isa.lanes)
        pixels = node.output.size // columns
        room = min(BLOCK_BYTES, context.policy.panel_bytes)
        share = align(math.ceil(pixels / target.threads), TILE_ROWS)
        most = min(room // (2 * stride), MOST_BLOCK_ROWS, share)
        rows = max(most // TILE_ROWS, 1) * TILE_ROWS if pixels > 1 else 1
        call = self._call(
            node,
            epilogue.output,
            isa,
            math.ceil(pixels / rows) * groups,
            depth=depth,
            patch_stride=stride,
            block_rows=rows,
            is_pointwise=int(groups == 1 and window.is_pointwise),
        )
        return [in_tiles(call, node, context.policy) if isa.lanes == 1 else call]


@primitive("int8_depthwise")
class Int8Depthwise(Int8Layer):
    """The filter is [height, width, output channel]."""

    twin = "depthwise"
    traits = Traits(linear="depthwise")

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        isa = context.target.isa.suited_to(node.attrs["columns"])
        call = self._call(node, epilogue.output, isa, math.prod(node.output.shape[:-2]))
        if isa.is_helium:
            return [helium.depthwise_call(call, node, context)]
        if isa.lanes == 1:
            return [in_strips(call, node, context.policy)]
        return [blocks.depthwise_call(call, node, blocks.set_for(node, context), context) or call]


def factor_table(g: Builder, x: Tensor, filter_scales: Array, grid: Grid, is_exact: bool) -> Tensor:
    """For frozen filters, given a scale for each of them."""
    scales: Array = filter_scales.astype(FLOAT32 if grid.rounds_as_onnx else np.float64)
    with np.errstate(over="ignore"):  # a file's scales may be anything
        reals = g.constant(Grid.of(x).scale * scales / grid.scale, np.float64)
    return g.emit("int8_factors", reals, exact=is_exact, rounds_as_onnx=grid.rounds_as_onnx)
