"""What quantization does to float32 tensors, with gradients that pass straight through.

A range is (-lowest, highest). `ranges` is a matrix with one in each row.
"""

from collections.abc import Sequence

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Shape, Tensor
from circlet.ir.storage import step_limits
from circlet.kernels import KernelCall, Operand, pieces
from circlet.ops.builder import Builder
from circlet.ops.int8.elementwise import Flat
from circlet.ops.int8.fixed_point import HIGHEST, LOWEST, Grid
from circlet.ops.reduction import fold
from circlet.ops.registry import Context, Epilogue, Primitive, primitive

STEPS = HIGHEST - LOWEST
SMALLEST_SPAN = 1e-6
"""As in params.h."""
SHRINK_RATE = 0.02
"""The share of its excess over a batch's values that a range gives up in one step."""
SMALLEST_SCALE = 1e-30


def range_of(tensor: Tensor) -> Array:
    grid = Grid.of(tensor)
    steps = np.array([grid.zero_point - LOWEST, HIGHEST - grid.zero_point], FLOAT32)
    return np.asarray(steps * FLOAT32.type(grid.scale))


def grid_for(bounds: Array) -> Grid:
    scale = FLOAT32.type(max(bounds.sum(), SMALLEST_SPAN)) / FLOAT32.type(STEPS)
    return Grid(float(scale), LOWEST + int(np.rint(bounds[0] / scale)))


@primitive("fake_quantize")
class FakeQuantize(Flat):
    """(values, ranges): the nearest of 256 values that span the range in `row`.
    With `observes`, that range follows these values."""

    in_place = True

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        grid = grid_for(arrays[1][node.attrs["row"]].astype(FLOAT32))
        ends = (LOWEST - grid.zero_point, HIGHEST - grid.zero_point)
        return np.asarray(np.rint(np.clip(arrays[0] / grid.scale, *ends)) * grid.scale)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        return dy if index == 0 else None

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, ranges = node.operands
        operands = [Operand(x), Operand(ranges, 2 * node.attrs["row"]), Operand(epilogue.output)]
        params = {"count": x.size}
        return [KernelCall(node.op, "circlet_ranges", params, operands, pieces(x.size), 8 * x.size)]


@primitive("observe")
class Observe(Primitive):
    """The range of all the values and 0, as a row."""

    def shape(self, node: Node) -> Shape:
        return (1, 2)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.array([[-arrays[0].min(initial=0), arrays[0].max(initial=0)]])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x = node.operands[0]
        operands = [x, epilogue.output]
        return [KernelCall(node.op, "circlet_ranges", {"count": x.size}, operands, 1, 2 * x.size)]


@primitive("accumulate_largest")
class AccumulateLargest(Primitive):
    """Widens the ranges that the lane's earlier micro-batches saw."""

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0]

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        operands = [node.operands[0], None, *epilogue.operands()]
        return [KernelCall(node.op, "circlet_ranges", {"count": node.output.size}, operands, 1)]


def tracking_call(
    seen: Operand, ranges: Operand, count: int, copies: int = 1, stride: int = 0
) -> KernelCall:
    """Moves the ranges towards what was seen, of which there are `copies`, `stride` apart."""
    params = {"count": count, "copies": copies, "copy_stride": stride, "rate": SHRINK_RATE}
    return KernelCall("track_ranges", "circlet_ranges", params, [seen, ranges], 1)


@primitive("straight_through")
class StraightThrough(Primitive):
    """(rounded, exact): the first's values, with the gradient going to the second."""

    is_view = True

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0]

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        return dy if index == 1 else None

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True


def as_if_stored(g: Builder, master: Tensor, stored: Tensor, keeps_scale: bool) -> Tensor:
    """A weight as saving would round it: on its old scale, or on new ones of that kind."""
    old = stored.quantization
    assert old is not None
    across = [axis for axis in range(stored.rank) if old.scale.size == 1 or axis != old.axis]
    if keeps_scale:
        scale = g.scalar(float(old.scale[0]))
        ends = (float(end - old.zero_point[0]) for end in step_limits(stored))
        steps = g.clamp(g.emit("round", g.div(master, scale)), *ends)
    elif stored.dtype == np.int8 and not old.zero_point.any():
        largest = fold(g, g.emit("abs", master), across, "maximum")
        scale = g.clamp(g.affine(largest, 1 / HIGHEST), SMALLEST_SCALE)
        steps = g.emit("round", g.div(master, scale))
    else:
        low = g.clamp(fold(g, master, across, "minimum"), -np.inf, 0)
        high = g.clamp(fold(g, master, across, "maximum"), 0)
        scale = g.clamp(g.affine(g.sub(high, low), 1 / STEPS), SMALLEST_SCALE)
        last = g.affine(g.emit("round", g.div(low, scale)), 1, STEPS)
        steps = g.emit("minimum", g.emit("round", g.div(master, scale)), last)
    return g.emit("straight_through", g.mul(steps, scale), master)
