"""A weight in training as saving would round it, with gradients that go to its float master."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.ir import (
    FLOAT16,
    FLOAT32,
    INT8,
    Array,
    Node,
    Quantization,
    Shape,
    Tensor,
    has_grid,
    is_byte,
)
from circlet.kernels import KernelCall
from circlet.ops.builder import Builder
from circlet.ops.elementwise import define
from circlet.ops.registry import Context, Epilogue, Primitive, primitive
from circlet.quant import stand_ins  # noqa: F401
from circlet.quant.fixed_point import Grid
from circlet.quant.rounding import WeightGrid, step_limits

SMALLEST_SCALE = 1e-30

define("round_to_half", lambda x: x.astype(np.float16).astype(x.dtype), None)


class ByChannel(Primitive):
    """It sees the weights as [outer, channels, inner]. Its other input has a row a channel."""

    rows = "limits"
    """That input's name. Limits are the three numbers of a `WeightGrid`."""

    def by_channel(self, node: Node, weights: Array) -> Array:
        return weights.reshape(node.attrs["outer"], node.operands[1].shape[0], -1)

    def fitted(self, node: Node, weights: Array, limits: Array) -> tuple[Array, Array]:
        """Each channel's scale, and its lowest value."""
        low, high = (ends(weights, (0, 2), initial=0, keepdims=True) for ends in (np.min, np.max))
        grid = WeightGrid((0, 2), node.attrs["keeps_zero_point"], *limits.T[:, None, :, None])
        return grid.fitted(low, high), low

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        weights, channels, outer = node.operands[0], node.operands[1].shape[0], node.attrs["outer"]
        grid = node.attrs.get("quantization")
        params = {
            "outer": outer,
            "channels": channels,
            "inner": weights.size // (outer * channels),
            "keeps_zero_point": node.attrs.get("keeps_zero_point", True),
            "zero_point": int(grid.zero_point[0]) if grid else 0,
        }
        operands = epilogue.plain_operands(node, "values", self.rows)
        struct, flops = "circlet_round_weights", 8 * weights.size
        return [KernelCall(node.op, struct, params, operands, channels, flops)]


@primitive("round_weights")
class RoundWeights(ByChannel):
    """(weights, limits): still in float32, on the scales that `WeightGrid.fitted` gives them."""

    in_place = True

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        weights, limits = self.by_channel(node, arrays[0]), arrays[1]
        scale, low = self.fitted(node, weights, limits)
        last = np.rint(low / scale) + np.rint(limits[:, 2:] - limits[:, 1:2])
        steps = np.minimum(np.rint(weights / scale), last)
        return np.asarray(steps * scale).reshape(arrays[0].shape)


@primitive("weight_scales")
class WeightScales(ByChannel):
    """(weights, limits): those scales."""

    def shape(self, node: Node) -> Shape:
        return node.operands[1].shape[:1]

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return self.fitted(node, self.by_channel(node, arrays[0]), arrays[1])[0].ravel()


@primitive("weight_codes")
class WeightCodes(ByChannel):
    """(weights, scales): in int8. The scales of their `quantization` only hold the place."""

    rows = "scales"

    def dtype(self, node: Node) -> np.dtype[Any]:
        return INT8

    def quantization(self, node: Node) -> Quantization | None:
        quantization: Quantization = node.attrs["quantization"]
        return quantization

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        steps = np.rint(self.by_channel(node, arrays[0]) / arrays[1][:, None])
        codes = steps + node.attrs["quantization"].zero_point[0]
        return np.asarray(codes.astype(INT8).reshape(arrays[0].shape))


def _on_own_scale(g: Builder, master: Tensor, stored: Tensor) -> Tensor:
    assert stored.quantization is not None
    scale = g.scalar(float(stored.quantization.scale[0]))
    ends = (float(end - stored.quantization.zero_point[0]) for end in step_limits(stored))
    return g.mul(g.clamp(g.emit("round", g.div(master, scale)), *ends), scale)


def _channel_axis(master: Tensor, grid: WeightGrid) -> int:
    return next((axis for axis in range(master.rank) if axis not in grid.across), 0)


def _fitting(g: Builder, op: str, master: Tensor, grid: WeightGrid) -> Tensor:
    columns = (np.maximum(grid.least_scale, SMALLEST_SCALE), grid.below, grid.above)
    limits = g.constant(np.stack([np.ravel(column) for column in columns], 1))
    outer = math.prod(master.shape[: _channel_axis(master, grid)])
    return g.emit(op, master, limits, outer=outer, keeps_zero_point=grid.keeps_zero_point)


def as_if_stored(
    g: Builder, master: Tensor, stored: Tensor, order: Sequence[int], keeps_scale: bool
) -> Tensor:
    """Rounded in float32. The master has the stored axes in `order`."""
    if stored.dtype == FLOAT16:
        rounded = g.emit("round_to_half", master)
    elif not has_grid(stored):
        return master
    elif keeps_scale:
        rounded = _on_own_scale(g, master, stored)
    else:
        rounded = _fitting(g, "round_weights", master, WeightGrid.of(stored).transposed(order))
    return g.emit("straight_through", rounded, master)


def takes_codes(stored: Tensor) -> bool:
    """Integer kernels need one zero point, and one that training does not move."""
    if not (is_byte(stored) and stored.quantization) or np.ptp(stored.quantization.zero_point):
        return False
    return WeightGrid.of(stored).keeps_zero_point


def through_codes(g: Builder, master: Tensor, stored: Tensor, grid: WeightGrid) -> Tensor:
    """Widened from int8 codes, which layers can read in its place. `grid` is in its layout."""
    scales, axis = _fitting(g, "weight_scales", master, grid), _channel_axis(master, grid)
    zero_points = np.full(scales.size, Grid.of(stored).zero_point)
    quantization = Quantization(np.ones(scales.size, FLOAT32), zero_points, axis)
    outer = math.prod(master.shape[:axis])
    codes = g.emit("weight_codes", master, scales, outer=outer, quantization=quantization)
    if zero_points.any():
        scales = g.concatenate([scales, g.constant(zero_points)], 0)
    return g.emit("straight_through", g.emit("dequantize", codes, scales), master)
