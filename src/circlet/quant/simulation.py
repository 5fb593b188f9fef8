"""What quantization does to float32 tensors, with gradients that pass through rounding.

A range is (-lowest, highest). `ranges` is a matrix with one in each row. It has 256 values, or
65,536 if it `is_wide`. A wide one is symmetric, so its farther end counts for both.
"""

import functools
from collections.abc import Sequence

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Shape, Tensor, is_wide
from circlet.kernels import KernelCall, Operand, Operands, pieces
from circlet.ops.activation import Mask, bits_between
from circlet.ops.builder import Builder
from circlet.ops.registry import Context, Epilogue, Primitive, primitive
from circlet.quant.fixed_point import HIGHEST, LOWEST, Grid
from circlet.quant.integer.elementwise import Flat

STEPS = HIGHEST - LOWEST
SMALLEST_SPAN = 1e-6
"""As in params/grids.h."""
MARGIN = 0.01
"""As in simulation.c."""


def range_of(tensor: Tensor) -> Array:
    grid = Grid.of(tensor)
    steps = np.array([grid.zero_point - grid.lowest, grid.highest - grid.zero_point], FLOAT32)
    return np.asarray(steps * FLOAT32.type(grid.scale))


def grid_for(bounds: Array, is_wide: bool = False) -> Grid:
    if is_wide:
        return Grid.wide(float(FLOAT32.type(max(bounds.max(), SMALLEST_SPAN))))
    scale = FLOAT32.type(max(bounds.sum(), SMALLEST_SPAN)) / FLOAT32.type(STEPS)
    return Grid(float(scale), LOWEST + int(np.rint(bounds[0] / scale)))


def on_own_grid(g: Builder, x: Tensor, declared: Tensor, is_clamp: bool = True) -> Tensor:
    """Float32 values, rounded to the fixed grid that the file gives `declared`."""
    attrs = {"row": 0, "widens": (), "is_clamp": is_clamp, "is_wide": is_wide(declared)}
    return g.emit("fake_quantize", x, g.constant([range_of(declared)]), **attrs)


def _ends(node: Node, ranges: Array) -> tuple[float, float, float]:
    """The scale of the node's range, and its lowest and highest value in steps of that."""
    grid = grid_for(ranges[node.attrs["row"]].astype(FLOAT32), node.attrs["is_wide"])
    return grid.scale, grid.lowest - grid.zero_point, grid.highest - grid.zero_point


def _clipping_bounds(node: Node, ranges: Array) -> tuple[float, float]:
    """Beyond these, a value counts as clipped."""
    scale, lowest, highest = _ends(node, ranges)
    return (lowest - MARGIN) * scale, (highest + MARGIN) * scale


def _range_call(node: Node, epilogue: Epilogue, units: int) -> KernelCall:
    x, ranges, *dy = node.operands
    row = Operand(ranges, 2 * node.attrs["row"])
    operands: Operands = {"x": x, "range": row, "dy": dy[0] if dy else None, "out": epilogue.output}
    params = {"count": x.size, "is_wide": node.attrs["is_wide"]}
    return KernelCall(node.op, "circlet_ranges", params, operands, units, 8 * x.size)


@primitive("fake_quantize")
class FakeQuantize(Flat):
    """(values, ranges): the nearest of the values that span the range in `row`.

    With `is_clamp` the range is part of the function, so clipped values get no gradient. Otherwise
    they do, and the rows in `widens` get theirs.
    """

    in_place = True

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        scale, lowest, highest = _ends(node, arrays[1])
        return np.asarray(np.rint(np.clip(arrays[0] / scale, lowest, highest)) * scale)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        (x, ranges), which = node.operands, {key: node.attrs[key] for key in ("row", "is_wide")}
        if index == 0 and node.attrs["is_clamp"]:
            return g.emit("pass_masked", dy, g.emit("mask_in_range", x, ranges, **which))
        if index == 0:
            return dy
        if not node.attrs["widens"]:
            return None
        gradient = g.emit("range_gradient", x, ranges, dy, **which)
        return _in_rows(g, gradient, node.attrs["widens"], ranges.shape[0])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        return [_range_call(node, epilogue, pieces(node.output.size))]

    def only_rounds(self, node: Node) -> bool:
        return True


def _in_rows(g: Builder, values: Tensor, rows: Sequence[int], count: int) -> Tensor:
    """A matrix of `count` rows, in which `rows` hold the values and the others zeros."""
    placed = (g.pad(values, [(row, count - row - 1), (0, 0)]) for row in rows)
    return functools.reduce(g.add, placed)


@primitive("mask_in_range")
class MaskInRange(Mask):
    """(values, ranges): a bit for each value that the range in `row` does not clip."""

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return bits_between(arrays[0], *_clipping_bounds(node, arrays[1]))

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        return [_range_call(node, epilogue, pieces(node.operands[0].size))]


@primitive("range_gradient")
class RangeGradient(Primitive):
    """(values, ranges, dy): how the loss changes as each end of the range in `row` moves out."""

    def shape(self, node: Node) -> Shape:
        return (1, 2)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        values, ranges, dy = arrays
        low, high = _clipping_bounds(node, ranges)
        return np.array([[-dy[values < low].sum(), dy[values > high].sum()]], dy.dtype)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        return [_range_call(node, epilogue, 1)]
