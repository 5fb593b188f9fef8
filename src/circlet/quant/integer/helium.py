"""Which of Helium's kernels computes an int8 layer, and how it divides its scratch."""

import math
from dataclasses import replace

from circlet.ir import WORD_BYTES, Node
from circlet.kernels import KernelCall, align, constants, even_part
from circlet.ops.registry import Context
from circlet.ops.window import Window

COLUMNS: int = constants.CIRCLET_HELIUM_COLUMNS
SUM_ROW_BYTES = WORD_BYTES * COLUMNS
SCRATCH_BYTES = 4096
"""More would hardly save an instruction."""
TILE_ROWS = 3
TAP_BLOCK_BYTES = 4 * WORD_BYTES
TAP_LIST_BYTES = 9 * WORD_BYTES
FEWEST_CHANNELS = 8
ROWS_WORTH_LISTS = 4
"""The kernel for nine taps computes one more pixel in each unit."""


def _room(context: Context) -> int:
    return min(SCRATCH_BYTES, context.policy.panel_bytes)


def convolution_call(general: KernelCall, node: Node, context: Context) -> KernelCall:
    """`general` has the operands, and the parameters that all int8 layers share."""
    window: Window = node.attrs["window"]
    columns, groups = node.attrs["columns"], node.attrs["groups"]
    pixels, each = node.output.size // columns, columns // groups
    depth = window.down.taps * window.across.taps * node.operands[0].shape[-1] // groups
    is_pointwise = groups == 1 and window.is_pointwise
    if is_pointwise:
        is_exact = general.params["scales_exactly"] and not general.params["gives_sums"]
        kernel, row_bytes = "helium_dense" if is_exact else "helium_pointwise", SUM_ROW_BYTES
    else:
        kernel, row_bytes = "helium_convolution", SUM_ROW_BYTES + depth
    # Each block of columns gathers the patches again, and each column takes a word of scratch.
    most_columns = max(_room(context) // (4 * SUM_ROW_BYTES), 1) * COLUMNS
    block_columns = COLUMNS if is_pointwise else min(align(each, COLUMNS), most_columns)
    start_bytes = WORD_BYTES * block_columns
    rows = min(even_part(pixels, (_room(context) - start_bytes) // row_bytes, TILE_ROWS), pixels)
    layer = {**general.params, "depth": depth, "block_rows": rows}
    return replace(
        general,
        kernel=kernel,
        struct="circlet_helium_layer",
        params={"layer": layer, "block_columns": block_columns},
        units=groups * math.ceil(each / block_columns),
        flops=2 * node.output.size * depth,
        scratch_bytes=align(start_bytes + rows * row_bytes, WORD_BYTES),
    )


def depthwise_call(general: KernelCall, node: Node, context: Context) -> KernelCall:
    """Likewise."""
    window: Window = node.attrs["window"]
    columns, room = node.attrs["columns"], _room(context)
    pixels = node.output.size // columns
    kernel, row_bytes = "helium_nine_taps", SUM_ROW_BYTES + TAP_LIST_BYTES
    fixed_bytes = row_bytes + align(columns, WORD_BYTES)
    has_nine_taps = window.down.taps == window.across.taps == 3
    is_plain = columns == node.operands[0].shape[-1] >= FEWEST_CHANNELS
    has_room = fixed_bytes + ROWS_WORTH_LISTS * row_bytes <= room
    if not (has_nine_taps and is_plain and has_room):
        kernel, row_bytes = "helium_depthwise", SUM_ROW_BYTES + TAP_BLOCK_BYTES
        fixed_bytes = SUM_ROW_BYTES
    rows = even_part(pixels, (room - fixed_bytes) // row_bytes)
    return replace(
        general,
        kernel=kernel,
        params={**general.params, "block_rows": rows},
        units=math.ceil(pixels / rows),
        scratch_bytes=fixed_bytes + rows * row_bytes,
    )
