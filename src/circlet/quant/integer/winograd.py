"""Winograd's method for frozen int8 filters, where a host has no dot products of bytes.

c/host/int8_winograd.c explains it.
"""

import math
from dataclasses import replace

import numpy as np

from circlet.ir import INT16, WORD_BYTES, Array, Node, Shape
from circlet.kernels import INSTRUCTION_SETS, InstructionSet, KernelCall, align, even_part
from circlet.kernels.call import LINE_BYTES
from circlet.ops.registry import Context, Epilogue, Primitive, primitive
from circlet.quant.integer.blocks import (
    BATCH,
    PLANE_BYTES,
    Int8Pack,
    packed_words,
)

DOUBLED_TRANSFORM = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], INT16)
POINTS = 16
FEWEST_CHANNELS = 16
MOST_CHANNELS = 1024
"""Four times any sum then fits 32 bits."""
MOST_FILTER_VALUES = 9 * 128 * 128
"""Its copy is 16/9 as large as the usual one, which should cost little memory and stay in cache."""
FEWEST_SQUARES = 12
SHORTEST_SIDE = 6


def pays(node: Node, isa: InstructionSet, context: Context) -> bool:
    (x, filters, *_), policy = node.operands, context.policy
    is_free = context.target.runs_here and policy.uses_winograd and policy.keeps_copies
    if not (is_free and isa.word_values == 2 and filters in context.frozen):
        return False
    slides = node.attrs["window"]
    if any(
        (s.taps, s.stride, s.dilation) != (3, 1, 1) or s.outputs < SHORTEST_SIDE for s in slides
    ):
        return False
    is_wide = min(x.shape[-1], node.attrs["columns"]) >= FEWEST_CHANNELS
    return is_wide and x.shape[-1] <= MOST_CHANNELS and filters.size <= MOST_FILTER_VALUES


@primitive("int8_winograd_pack")
class WinogradPack(Int8Pack):
    """For each point, the transformed filters packed as 1x1 ones."""

    def shape(self, node: Node) -> Shape:
        (columns, *_, channels), isa = node.operands[0].shape, INSTRUCTION_SETS[node.attrs["isa"]]
        return (POINTS, math.ceil(columns / isa.lanes), 1 + math.ceil(channels / 2), isa.lanes)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        isa, (columns, *_, channels) = INSTRUCTION_SETS[node.attrs["isa"]], arrays[0].shape
        taps = (arrays[0].astype(INT16) - node.attrs["zero_point"]).reshape(columns, 9, channels)
        mixing = np.kron(DOUBLED_TRANSFORM, DOUBLED_TRANSFORM)
        points = np.zeros((POINTS, align(columns, isa.lanes), channels), INT16)
        points[:, :columns] = np.einsum("pt,otc->poc", mixing, taps)
        return packed_words(points.reshape(-1, 1, channels), 0, isa).reshape(node.output.shape)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        return Primitive.lower(self, node, epilogue, context)  # it works on constants only


def convolution_call(
    general: KernelCall, node: Node, isa: InstructionSet, context: Context
) -> KernelCall:
    """`general` has the operands, and the parameters that all int8 layers share."""
    window, quad = general.params["window"], WORD_BYTES * isa.lanes
    channels, images = window["channels"], window["images"]
    square_bytes = POINTS * align(2 * channels, quad) + LINE_BYTES
    most = max(PLANE_BYTES // square_bytes, FEWEST_SQUARES)
    down, across = (math.ceil(window[side] / 2) for side in ("out_height", "out_width"))
    threads = context.target.threads if images % context.target.threads else 1
    rows, width = even_part(down, most // across, threads=threads), even_part(across, most)
    pitch, squares = 2 * channels * (2 * width + 2), rows * width
    start = align(WORD_BYTES * (squares + BATCH + math.ceil(channels / 2) + 1), LINE_BYTES)
    sizes = {"rows": 2 * rows, "width": 2 * width, "pitch": pitch, "plane_start": start}
    panels = math.ceil(node.operands[1].shape[1] / (isa.registers // 8))
    return replace(
        general,
        kernel="int8_winograd",
        struct="circlet_int8_blocks",
        params={"layer": general.params, "row_step": 1, "column_step": 1, **sizes},
        units=images * math.ceil(down / rows) * math.ceil(across / width) * panels,
        flops=2 * node.output.size * channels * POINTS // 4,
        scratch_bytes=start + squares * square_bytes + (2 * rows + 2) * pitch + quad,
    )
