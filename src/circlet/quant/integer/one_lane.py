"""The int8 kernels for processors without vectors, and how they divide their scratch.

The C compiler picks their inner loops, with the DSP extension or without. The scratch suits both.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from circlet.ir import INT32, WORD_BYTES, Node
from circlet.kernels import KernelCall, align, constants, even_part, most_that_fit
from circlet.ops.registry import MemoryPolicy
from circlet.ops.window import Slide, Window

TILE_PIXELS = 4
SPARE_FILTERS = 3
"""Their sums are written too, by a block of four that starts at the last filter."""
CELL_CHANNELS = 4
CELL_BYTES = CELL_CHANNELS * WORD_BYTES
LEAST_ROOM = 1024
"""Less would save little, and leave even small layers to the slower ways."""
MOST_TILE_ROOM = 6 * 1024
MOST_STRIP_ROOM = 3 * 1024
BYTE_VALUES = 256
HALF = (1 << 30, 0)
"""As a multiplier and an exponent."""


def _room(policy: MemoryPolicy, most: int) -> int:
    return min(max(policy.panel_bytes, LEAST_ROOM), most)


def _rounding(node: Node) -> str:
    if node.output.dtype == INT32:
        return "_sums"
    if node.attrs["exact"]:
        return "_double"
    return "_onnx" if node.attrs["grid"].rounds_as_onnx else ""


def in_tiles(call: KernelCall, node: Node, policy: MemoryPolicy) -> KernelCall:
    """A convolution's or a dense layer's call, for int8_tiles.c."""
    depth, columns = call.params["depth"], node.attrs["columns"]
    stride, pixels = align(depth, 4), node.output.size // columns
    filters = min(columns // node.attrs["groups"] + SPARE_FILTERS, constants.CIRCLET_TILE_FILTERS)
    gathered = 0 if call.params["is_pointwise"] else stride

    def scratch_bytes(rows: int) -> int:
        return 2 * rows * stride + max(WORD_BYTES * rows * filters, gathered)

    fits = scratch_bytes(TILE_PIXELS) <= _room(policy, MOST_TILE_ROOM)
    rows = TILE_PIXELS if fits and pixels >= TILE_PIXELS else 1
    return replace(
        call,
        kernel=f"int8_tiles{_rounding(node)}",
        params={**call.params, "patch_stride": stride, "block_rows": rows},
        units=math.ceil(pixels / rows),
        scratch_bytes=scratch_bytes(rows),
    )


def _inputs_under(slide: Slide, outputs: int) -> int:
    return (outputs - 1) * slide.stride + slide.reach


class _Strip(NamedTuple):
    """Some columns of a depthwise layer's output. Its methods give the scratch for some rows."""

    window: Window
    width: int

    def plane_bytes(self, rows: int) -> int:
        down, across = self.window
        plane = _inputs_under(down, rows) * _inputs_under(across, self.width)
        return WORD_BYTES * rows * self.width + 2 * (down.taps * across.taps + plane)

    def cell_bytes(self, rows: int) -> int:
        down, across = self.window
        pairs = math.ceil(down.taps / 2)
        copies = 2 if down.taps % 2 and down.stride == down.dilation else 1
        filters = copies * (1 + pairs * across.taps)
        image = pairs * _inputs_under(across, self.width)
        return CELL_BYTES * (filters + rows * self.width + image)


def _fitting_part(count: int, fits: Callable[[int], bool]) -> int:
    """The size of the fewest equal parts that fit, or 0 if not even one of 1 does."""
    most = most_that_fit(count, fits)
    return most and even_part(count, most)


def in_strips(call: KernelCall, node: Node, policy: MemoryPolicy) -> KernelCall:
    """A depthwise layer's call, for int8_strips.c. A window too large for that keeps its own."""
    window: Window = node.attrs["window"]
    across, room = window.across, _room(policy, MOST_STRIP_ROOM)
    channels = node.operands[0].shape[-1]
    suits_cells = channels == node.attrs["columns"] >= CELL_CHANNELS and across.dilation == 1
    for has_cells in (True, False) if suits_cells else (False,):
        ways = [_Strip.plane_bytes, _Strip.cell_bytes][: 1 + has_cells]
        width = min(_widest(window, way, room) for way in ways)
        if width:
            break
    else:
        return call
    strip = _Strip(window, width)
    rows = [_tallest(strip, way, room) for way in ways]
    return replace(
        call,
        kernel=f"int8_{'cells' if has_cells else 'planes'}{_rounding(node)}",
        struct="circlet_int8_strips",
        params={"layer": call.params, "width": width, "plane_rows": rows[0], "cell_rows": rows[-1]},
        units=math.prod(node.output.shape[:-3]),
        scratch_bytes=max(way(strip, count) for way, count in zip(ways, rows, strict=True)),
    )


def _widest(window: Window, way: Callable[[_Strip, int], int], room: int) -> int:
    return _fitting_part(window.across.outputs, lambda width: way(_Strip(window, width), 1) <= room)


def _tallest(strip: _Strip, way: Callable[[_Strip, int], int], room: int) -> int:
    return _fitting_part(strip.window.down.outputs, lambda rows: way(strip, rows) <= room)


def in_runs(call: KernelCall) -> KernelCall:
    """An int8_map call, for int8_runs.c if that takes it and gains."""
    *outer, run = call.params["axis"]
    multiplier, exponent = call.params["factors"][2]
    is_short = multiplier >> 30 == 1 and exponent < -1
    if call.params["output"]["rounds_as_onnx"] or not (is_short and run.a and run.b):
        return call
    runs = math.prod(axis.size for axis in outer)
    if call.params["function"] == constants.CIRCLET_MUL:
        return replace(call, kernel="int8_multiply_runs", units=runs)
    if runs * run.size < BYTE_VALUES or HALF not in call.params["factors"][:2]:
        return call
    return replace(call, kernel="int8_add_runs", units=runs, scratch_bytes=WORD_BYTES * BYTE_VALUES)
