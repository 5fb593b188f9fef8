"""Pooling and means on int8."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Shape
from circlet.kernels import KernelCall
from circlet.ops.registry import Context, Epilogue, primitive
from circlet.ops.window import OnImages, Window
from circlet.quant.fixed_point import (
    LOWEST,
    UNSIGNED_OFFSET,
    Grid,
    Int8Primitive,
    factor,
    float_factor,
    nearest_even,
    round_away,
)


@primitive("int8_pool")
class Pool(Int8Primitive, OnImages):
    """With `window` and `averages`. The file's own values are `file_bias` higher."""

    def shape(self, node: Node) -> Shape:
        shape = node.operands[0].shape
        window: Window = node.attrs["window"]
        return window.output_shape(shape, shape[-1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        window, grid, bias = (node.attrs[name] for name in ("window", "grid", "file_bias"))

        def under_taps(images: Array, padding: int) -> Array:
            return np.stack([view for _, _, view in window.views(window.padded(images, padding))])

        x = arrays[0].astype(np.int64)
        if node.attrs["averages"] and grid.rounds_as_onnx:
            sums = under_taps(grid.reals(x), 0).cumsum(0, FLOAT32)[-1]
            steps = sums / under_taps(np.ones_like(x), 0).sum(0, FLOAT32) / grid.scale
            unsigned_zero = grid.zero_point + UNSIGNED_OFFSET
            return np.asarray(grid.limit(nearest_even(steps + unsigned_zero) - unsigned_zero))
        if node.attrs["averages"]:
            means = under_taps(x + bias, 0).sum(0) / under_taps(np.ones_like(x), 0).sum(0)
            return np.asarray(grid.limit(round_away(means) - bias - grid.zero_point))
        return np.asarray(grid.limit(under_taps(x, LOWEST).max(0) - grid.zero_point))

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, window, out = node.operands[0], node.attrs["window"], node.output
        params = {
            "window": window.params(x.shape),
            "averages": int(node.attrs["averages"]),
            "file_bias": node.attrs["file_bias"],
            "scale": node.attrs["grid"].scale,
            "output": node.attrs["grid"].params(),
        }
        flops, units = (
            2 * out.size * window.down.taps * window.across.taps,
            math.prod(out.shape[:-1]),
        )
        operands = {"x": x, "out": epilogue.output}
        return [KernelCall(node.op, "circlet_int8_pool", params, operands, units, flops)]


def _mean_factor(node: Node) -> tuple[int, int]:
    """The division by the count goes into the multiplier, with as many bits as it has room for."""
    x = node.operands[0]
    count, grid = x.shape[-2], node.attrs["grid"]
    if grid.rounds_as_onnx:
        bits, _ = float_factor(Grid.of(x).scale / (FLOAT32.type(grid.scale) * count))
        return int(bits), 0
    multiplier, exponent = map(int, factor(Grid.of(x).scale / grid.scale))
    shift = min(count.bit_length() - 1, 31 + exponent)
    return (multiplier << shift) // count, exponent - shift


@primitive("int8_mean")
class Mean(Int8Primitive):
    """Over the axis before the last."""

    def shape(self, node: Node) -> Shape:
        *outer, _, inner = node.operands[0].shape
        return (*outer, inner)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        sums = (arrays[0].astype(np.int64) - Grid.of(node.operands[0]).zero_point).sum(-2)
        grid: Grid = node.attrs["grid"]
        return grid.requantize(sums, *_mean_factor(node))

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return math.prod(node.output.shape[:-1]) % samples == 0

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x = node.operands[0]
        *outer, count, inner = x.shape
        params = {
            "count": count,
            "inner": inner,
            "input_zero_point": Grid.of(x).zero_point,
            "factor": _mean_factor(node),
            "output": node.attrs["grid"].params(),
        }
        operands = {"x": x, "out": epilogue.output}
        return [
            KernelCall(node.op, "circlet_int8_mean", params, operands, math.prod(outer), x.size)
        ]
