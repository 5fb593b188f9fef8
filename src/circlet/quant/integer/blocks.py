"""The int8 kernels of hosts: how they pack filters, and cut a layer into blocks of pixels.

c/int8_blocks.h explains the plane and its tables, and c/isa/words.h the words.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from circlet.ir import INT8, INT16, INT32, WORD_BYTES, Array, Node, Shape
from circlet.kernels import (
    INSTRUCTION_SETS,
    InstructionSet,
    KernelCall,
    align,
    constants,
    even_part,
    most_that_fit,
)
from circlet.kernels.call import LINE_BYTES, aligned_bytes
from circlet.ops.registry import Context, Epilogue, Primitive, primitive
from circlet.ops.window import Slide, Window
from circlet.quant.integer.one_lane import HALF

BATCH: int = constants.CIRCLET_INT8_BATCH
TILE_ROWS = 6
PLANE_BYTES = 24 * 1024
"""So that it stays in the first cache."""
FEWEST_PIXELS = 48
"""Below this, fetching the filters for each block costs more than a larger plane does."""
MOST_PIXELS = 12 * BATCH


def set_for(node: Node, context: Context) -> InstructionSet:
    """Filters less a zero point do not fit bytes. Half a vector of bytes still beats int16."""
    isa = context.target.isa
    if isa.word_values == 4 and not node.attrs["filter_zero_point"]:
        return isa
    return isa.plain.suited_to(node.attrs["columns"])


@primitive("int8_pack")
class Int8Pack(Primitive):
    """OHWI filters less their `zero_point`, as c/int8_convolution.c reads them on the `isa`."""

    def shape(self, node: Node) -> Shape:
        (columns, runs, *run), isa = node.operands[0].shape, INSTRUCTION_SETS[node.attrs["isa"]]
        words = runs * math.ceil(math.prod(run) / isa.word_values)
        return (math.ceil(columns / isa.lanes), 1 + words, isa.lanes)

    def dtype(self, node: Node) -> np.dtype[Any]:
        return INT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        filters = arrays[0].reshape(*arrays[0].shape[:2], -1)
        return packed_words(filters, node.attrs["zero_point"], INSTRUCTION_SETS[node.attrs["isa"]])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        filters, operands = node.operands[0], epilogue.plain_operands(node, "x")
        (columns, runs, *run), zero_point = filters.shape, node.attrs["zero_point"]
        params = {"columns": columns, "runs": runs, "run": math.prod(run), "zero_point": zero_point}
        units, flops, isa = node.output.shape[0], 16 * filters.size, node.attrs["isa"]
        return [KernelCall(node.op, "circlet_int8_pack", params, operands, units, flops, isa=isa)]


def packed_words(filters: Array, zero_point: int, isa: InstructionSet) -> Array:
    """From [columns, runs, run]."""
    (columns, runs, run), values, lanes = filters.shape, isa.word_values, isa.lanes
    vectors, kind = math.ceil(columns / lanes), INT8 if values == 4 else INT16
    whole = np.zeros((vectors * lanes, runs, align(run, values)), kind)
    whole[:columns, :, :run] = filters
    whole[:columns, :, :run] -= zero_point
    shape = (vectors, 1 + whole[0].size // values, lanes)
    packed = aligned_bytes(WORD_BYTES * math.prod(shape)).view(INT32).reshape(shape)
    packed[:, 0] = whole.sum((1, 2), INT32).reshape(vectors, lanes)
    if isa.splits_words:
        halves = packed.view(INT16).reshape(vectors, -1, lanes)
        halves[:, 2:] = whole.reshape(vectors, lanes, -1).transpose(0, 2, 1)
    else:
        packed[:, 1:] = whole.view(INT32).reshape(vectors, lanes, -1).transpose(0, 2, 1)
    return packed


class _Plane(NamedTuple):
    """Its geometry. A step is how many of its rows or columns lie between two pixels or stacks."""

    row_step: int
    first_rows: int
    """Under one pixel."""
    column_step: int
    first_columns: int
    column_bytes: int
    stack_step: int = 0
    spare_bytes: int = 0
    """After each row."""

    def pitch(self, width: int) -> int:
        columns = (width - 1) * self.column_step + self.first_columns
        return columns * self.column_bytes + self.spare_bytes

    def size(self, rows: int, width: int) -> int:
        return ((rows - 1) * self.row_step + self.first_rows) * self.pitch(width)


def _block(plane: _Plane, window: dict[str, int], room: int, threads: int) -> tuple[int, int]:
    """Its rows and its width: whole rows, or else a part of one."""
    height, width = window["out_height"], window["out_width"]
    if window["images"] % threads == 0 or window["images"] > 4 * threads:
        threads = 1

    def fits(rows: int, columns: int) -> bool:
        pixels = rows * columns
        limit = room if pixels <= FEWEST_PIXELS else min(room, PLANE_BYTES)
        return pixels <= MOST_PIXELS and plane.size(rows, columns) + WORD_BYTES * pixels <= limit

    if height >= threads and (rows := most_that_fit(height, lambda rows: fits(rows, width))):
        return even_part(height, rows, threads=threads), width
    most = most_that_fit(width, lambda columns: fits(1, columns))
    multiple = BATCH if most >= 2 * BATCH else TILE_ROWS
    sharing = threads if height < threads else 1
    return 1, min(even_part(width, most, multiple, sharing), width)


def _in_blocks(
    call: KernelCall, plane: _Plane, block: tuple[int, int], parts: int, between: int, spare: int
) -> KernelCall:
    """Each block has so many `parts`. Bytes lie `between` its pixels' table and the plane."""
    (rows, width), window = block, call.params["window"]
    start = align(WORD_BYTES * (rows * width + BATCH) + between, LINE_BYTES)
    steps = {name: getattr(plane, name) for name in ("row_step", "column_step", "stack_step")}
    sizes = {"rows": rows, "width": width, "pitch": plane.pitch(width), "plane_start": start}
    blocks = math.ceil(window["out_height"] / rows) * math.ceil(window["out_width"] / width)
    return replace(
        call,
        struct="circlet_int8_blocks",
        params={"layer": call.params, **steps, **sizes},
        units=window["images"] * blocks * parts,
        scratch_bytes=start + plane.size(rows, width) + spare,
    )


def _step_of(slide: Slide) -> int:
    """As `lies_as_in_image` in C has it."""
    return slide.stride if slide.dilation == 1 and slide.stride <= slide.taps else slide.taps


def convolution_call(
    general: KernelCall, node: Node, isa: InstructionSet, context: Context
) -> KernelCall:
    """`general` has the operands, and the parameters that all int8 layers share."""
    (x, filters, *_), window = node.operands, general.params["window"]
    (down, across), channels, threads = node.attrs["window"], x.shape[-1], context.target.threads
    if node.attrs["window"].is_pointwise:
        row = Window(Slide(1, 1), Slide(x.size // channels, 1))  # all images are then one row
        window = row.params((channels,))
    pixel_bytes = channels * WORD_BYTES // isa.word_values
    plane = _Plane(_step_of(down), down.taps, _step_of(across), across.taps, pixel_bytes)
    panels = math.ceil(filters.shape[0] / (isa.registers // 8))
    if panels % threads == 0 and node.output.size < FEWEST_PIXELS * node.attrs["columns"] // 2:
        threads = 1  # they share the panels instead
    block = _block(plane, window, context.policy.panel_bytes, threads)
    flops = 2 * node.output.size * down.taps * across.taps * channels
    params = {**general.params, "window": window}
    call = replace(general, kernel="int8_convolution", params=params, flops=flops)
    offsets, quad = WORD_BYTES * filters.shape[1], WORD_BYTES * isa.lanes
    return _in_blocks(call, plane, block, panels, offsets, quad)


def depthwise_call(
    general: KernelCall, node: Node, isa: InstructionSet, context: Context
) -> KernelCall | None:
    """Likewise. None for a depth multiplier, and where the policy leaves too little scratch."""
    (down, across), channels = node.attrs["window"], node.operands[0].shape[-1]
    quad, stacks = WORD_BYTES * isa.lanes, math.ceil(down.taps / isa.word_values)
    stack_reach, quad_words = isa.word_values * down.dilation, WORD_BYTES * quad
    row_step, stack_step = stacks, 1
    if stack_reach % down.stride == 0 and down.dilation == 1 and stacks > 1:
        row_step, stack_step = 1, stack_reach // down.stride  # rows of pixels share their stacks
    plane = _Plane(
        row_step,
        (stacks - 1) * stack_step + 1,
        across.stride,
        across.reach,
        WORD_BYTES * min(align(channels, isa.lanes if isa.splits_words else 1), quad),
        stack_step,
        spare_bytes=quad_words if stack_step > 1 else 0,  # its rows are not filled in order then
    )
    between = stacks * across.taps * (WORD_BYTES + quad_words)
    room = context.policy.panel_bytes - between - quad_words
    if channels != node.attrs["columns"] or plane.size(1, min(TILE_ROWS, across.outputs)) > room:
        return None
    block = _block(plane, general.params["window"], room, context.target.threads)
    call = replace(general, kernel="int8_stacks", isa=isa.name)
    return _in_blocks(call, plane, block, math.ceil(channels / quad), between, quad_words)


def sum_call(call: KernelCall) -> KernelCall:
    """An int8_map call, for c/int8_sum.c if that takes it."""
    params, operands = dict(call.params), call.operands
    (*outer, run), (first, second, last) = params["axis"], params["factors"]
    is_plain = params["function"] == constants.CIRCLET_ADD and not outer and run.a and run.b
    if not is_plain or params["output"]["rounds_as_onnx"] or HALF not in (first, second):
        return call
    if first != HALF:
        params |= {"factors": [second, first, last], "zero_points": params["zero_points"][::-1]}
        operands = {**operands, "a": operands["b"], "b": operands["a"]}
    return replace(call, kernel="int8_sum", params=params, operands=operands)
