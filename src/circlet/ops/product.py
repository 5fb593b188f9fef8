"""The strided matrix product that convolutions and dense layers become."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import Axis, KernelCall, Operand, align, coalesce, constants
from circlet.ops import narrow
from circlet.ops.builder import Builder
from circlet.ops.product_blocking import (
    Blocking,
    choose_blocking,
    is_better_turned,
    must_pack,
    panel_width,
    turned_blocking,
)
from circlet.ops.product_loops import Loops, iterations, kernel_axes, visited
from circlet.ops.registry import Context, Epilogue, Fusion, Primitive, primitive

ROWS_THAT_HIDE_PACKING = 192
"""With this many, packing costs too little to be worth keeping a packed copy."""


def emit_product(
    g: Builder,
    context: Context,
    a: Tensor,
    b: Tensor,
    pieces: Sequence[Loops],
    shape: Shape,
    takes_bias: bool = False,
) -> Tensor:
    """Emit a product whose `pieces` write an output of `shape` between them.

    `takes_bias` says that the columns are the output's last axis.
    """
    loops, isa = pieces[0], context.target.isa.suited_to(pieces[0].columns)
    # A constant `a` means a transform of the weights, whose result is the copy.
    if not a.is_constant and (weight := narrow.narrow_weight(g, b, context)):
        stored = [found for piece in pieces if (found := _over_stored(piece, weight))]
        is_copied = not weight.stored.blocks and _prefers_copy(b, stored, context)
        if len(stored) == len(pieces) and not is_copied:
            attrs = {"pieces": tuple(stored), "shape": shape, "takes_bias": takes_bias}
            return g.emit("narrow_product", a, *weight.operands, **attrs)
    is_prepared = b in context.frozen and not context.target.spares_flash
    lasts = is_prepared or (b in context.reused and loops.rows < ROWS_THAT_HIDE_PACKING)
    is_one_matrix = len(pieces) == 1 and not any(axis.b for axis in coalesce(loops.batch))
    lasts = lasts and not isa.is_helium  # a copy would cost flash, and save little
    if lasts and is_one_matrix and must_pack(loops, isa) and iterations(loops.depth):
        b, loops = _prepack(g, b, loops, panel_width(loops.columns, isa))
        pieces = [loops]
    return g.emit("product", a, b, pieces=tuple(pieces), shape=shape, takes_bias=takes_bias)


def _over_stored(loops: Loops, weight: narrow.NarrowWeight) -> Loops | None:
    """The same product with the stored values as its b, if the kernel can walk them so."""
    across = Axis(loops.columns, b=loops.b_column_stride, c=1)
    found = weight.locate(loops.offsets[1], loops.batch, loops.depth, [across])
    if found is None:
        return None
    offset, (batch, depth, columns) = found
    *bands, (column, scale_stride) = columns or [narrow.Located(Axis(1, b=1), 0)]
    if bands and batch:
        return None
    stored = replace(
        loops,
        batch=coalesce(axis for axis, _ in (*batch, *bands)),
        depth=narrow.with_scale_strides(depth),
        columns=column.size,
        b_column_stride=column.b,
        column_scale_stride=scale_stride,
        offsets=(loops.offsets[0], offset, loops.offsets[2]),
        bias_batch_stride=column.size if bands else loops.bias_batch_stride,
    )
    fits = max(len(stored.batch), len(stored.depth)) <= constants.CIRCLET_PRODUCT_AXES
    return stored if fits and not (scale_stride and stored.depth[-1].c) else None


def _prefers_copy(b: Tensor, stored: Sequence[Loops], context: Context) -> bool:
    """Whether a float32 copy of a narrow b is faster, and the plan has room for it."""
    is_scattered = all(1 not in (each.b_column_stride, each.depth[-1].b) for each in stored)
    return narrow.may_copy(context) if is_scattered else narrow.prefers_copy(b, context)


def _prepack(g: Builder, b: Tensor, loops: Loops, width: int) -> tuple[Tensor, Loops]:
    panels = g.emit(
        "pack",
        b,
        depth=tuple(coalesce(Axis(axis.size, b=axis.b) for axis in loops.depth)),
        columns=loops.columns,
        panel_width=width,
        b_column_stride=loops.b_column_stride,
        offset=loops.offsets[1],
    )
    depth = [
        axis._replace(b=width * iterations(loops.depth[i + 1 :]))
        for i, axis in enumerate(loops.depth)
    ]
    return panels, replace(
        loops,
        depth=depth,
        b_column_stride=1,
        b_panel_stride=width * iterations(depth),
        offsets=(loops.offsets[0], 0, loops.offsets[2]),
    )


@primitive("pack")
class Pack(Primitive):
    """A product's b as [panel, depth, panel_width]."""

    def shape(self, node: Node) -> Shape:
        width = node.attrs["panel_width"]
        return (math.ceil(node.attrs["columns"] / width), iterations(node.attrs["depth"]), width)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        flat, attrs = arrays[0].ravel(), node.attrs
        depth = visited(attrs["depth"], "b") + attrs["offset"]
        panels = np.zeros(node.output.shape, flat.dtype)
        for index, panel in enumerate(panels):
            first = index * attrs["panel_width"]
            columns = np.arange(first, min(first + attrs["panel_width"], attrs["columns"]))
            panel[:, : len(columns)] = flat[np.add.outer(depth, columns * attrs["b_column_stride"])]
        return panels

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        params = {**node.attrs, "depth": kernel_axes(node.attrs["depth"])}
        operands = {
            "x": Operand(node.operands[0], params.pop("offset")),
            "out": Operand(epilogue.output),
        }
        # It stores whole vectors, so they must be those that the panels were sized for.
        isa = context.target.isa.suited_to(node.attrs["columns"]).name
        return [KernelCall("pack", "circlet_pack", params, operands, node.output.shape[0], isa=isa)]


@primitive("product")
class Product(Primitive):
    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        a, b = (array.ravel() for array in arrays)
        out = np.empty(node.output.size, np.result_type(a, b))
        for loops in node.attrs["pieces"]:
            columns = np.arange(loops.columns)
            b_columns = columns * loops.b_column_stride
            if loops.b_panel_stride is not None:
                panel, within = np.divmod(columns, arrays[1].shape[-1])
                b_columns = panel * loops.b_panel_stride + within
            in_a = np.add.outer(visited(loops.row, "a"), visited(loops.depth, "a"))
            in_b = np.add.outer(visited(loops.depth, "b"), b_columns)
            in_out = np.add.outer(visited(loops.row, "c"), columns)
            starts = np.stack([visited(loops.batch, operand) for operand in "abc"], 1)
            for a_start, b_start, out_start in starts + loops.offsets:
                out[in_out + out_start] = a[in_a + a_start] @ b[in_b + b_start]
        return out.reshape(node.output.shape)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        always: frozenset[Fusion] = frozenset({"addend", "clamp", "gate", "accumulate"})
        return always | {"bias"} if node.attrs["takes_bias"] else always

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        pieces = [loops for loops in node.attrs["pieces"] if loops.rows]
        if len(pieces) == 1 and is_better_turned(pieces[0], context):
            return [_turned_call(node, pieces[0], epilogue, context)]
        return [_call(node, loops, epilogue, context) for loops in pieces]


@primitive("narrow_product")
class NarrowProduct(Product):
    """(a, a weight as it is stored, its scales if it has any)."""

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        b = narrow.widened_flat(node.operands[1], *arrays)
        return super().evaluate(node, arrays[0], b)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return super().fusions(node) - {"accumulate"}

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        calls = []
        for loops in (loops for loops in node.attrs["pieces"] if loops.rows):
            call = _call(node, loops, epilogue, context, widens=True)
            strides = {"offset": loops.offsets[1], "column_scale_stride": loops.column_scale_stride}
            calls.append(narrow.reading_stored(call, node.operands[1:], strides))
        return calls


def _depth_axes(loops: Loops) -> list[Axis]:
    return kernel_axes(loops.depth) if iterations(loops.depth) else [Axis(0), Axis(1), Axis(1)]


def _params(loops: Loops, blocking: Blocking) -> dict[str, Any]:
    """For circlet_product in params/layers.h, but for its epilogue."""
    return {
        "batch": kernel_axes(loops.batch),
        "row": kernel_axes(loops.row),
        "depth": _depth_axes(loops),
        "columns": loops.columns,
        "b_column_stride": loops.b_column_stride,
        "b_panel_stride": loops.b_panel_stride or blocking.panel_width * loops.b_column_stride,
        "bias_batch_stride": loops.bias_batch_stride,
        **vars(blocking),
    }


def _call(
    node: Node, loops: Loops, epilogue: Epilogue, context: Context, widens: bool = False
) -> KernelCall:
    setting = context.target, context.policy, context.outgrows_cache
    key = loops.key, setting, widens, bool(epilogue.accumulate), epilogue.bounds
    if key not in context.shared_calls:
        context.shared_calls[key] = _call_without_operands(loops, epilogue, context, widens)
    a, b = map(Operand, node.operands[:2], loops.offsets)
    operands = {"a": a, "b": b, **epilogue.operands(loops.offsets[2])}
    return replace(context.shared_calls[key], operands=operands)


def _call_without_operands(
    loops: Loops, epilogue: Epilogue, context: Context, widens: bool
) -> KernelCall:
    isa, depth = context.target.isa.suited_to(loops.columns), _depth_axes(loops)
    blocking = choose_blocking(loops, depth, context, bool(epilogue.accumulate), widens)
    return KernelCall(
        "product",
        "circlet_product",
        {**_params(loops, blocking), "epilogue": epilogue.params()},
        {},
        units=blocking.units(loops),
        flops=loops.flops,
        scratch_bytes=blocking.scratch_bytes(isa),
        isa=isa.name,
        passes=blocking.passes(depth),
    )


def _turned_call(node: Node, loops: Loops, epilogue: Epilogue, context: Context) -> KernelCall:
    """The product of the transposes, whose result is turned back as it is stored."""
    (row,), isa = coalesce(loops.row), context.target.isa
    width = align(row.size, isa.lanes)
    turned = Loops(
        row=[Axis(loops.columns, a=loops.b_column_stride, c=width)],
        depth=coalesce(loops.depth),
        columns=row.size,
        b_column_stride=row.a,
    )
    blocking = turned_blocking(turned, context)
    a, b = map(Operand, node.operands[:2], loops.offsets)
    return KernelCall(
        "turned_product",
        "circlet_turned_product",
        {"product": _params(turned, blocking), "out_stride": row.c, "epilogue": epilogue.params()},
        {"a": b, "b": a, **epilogue.operands(loops.offsets[2])},
        units=blocking.units(turned),
        flops=loops.flops,
        scratch_bytes=WORD_BYTES * blocking.block_rows * width + blocking.scratch_bytes(isa),
    )
