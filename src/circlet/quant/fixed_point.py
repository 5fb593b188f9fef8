"""LiteRT's and onnxruntime's rounding in NumPy, and the parameters that kernels take for it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from circlet.ir import FLOAT32, INT8, INT16, Array, Node, Quantization, Tensor
from circlet.ops import traits_of
from circlet.ops.activation import CLAMPS
from circlet.ops.registry import Primitive
from circlet.support.errors import UnsupportedError

LOWEST, HIGHEST = -128, 127
WIDE_LOWEST, WIDE_HIGHEST = -(2**15), 2**15 - 1
UNSIGNED_OFFSET = 128
LARGEST_EXPONENT = 30
LARGEST_VALUE = 1e9
"""From here on, a value stands for infinity."""


def round_away(values: ArrayLike) -> Array:
    exact = np.asarray(values, np.float64)
    whole = np.trunc(exact)
    return np.asarray(whole + np.trunc(2 * (exact - whole)))


def factor(real: ArrayLike) -> tuple[Array, Array]:
    """real = multiplier / 2^31 * 2^exponent."""
    mantissa, exponent = np.frexp(np.asarray(real, np.float64))
    multiplier = round_away(mantissa * 2**31).astype(np.int64)
    is_full = multiplier == 2**31
    multiplier, exponent = multiplier >> is_full, exponent.astype(np.int64) + is_full
    vanishes = exponent < -31
    exponent = np.where(vanishes, 0, np.minimum(exponent, LARGEST_EXPONENT))
    return np.where(vanishes, 0, multiplier), exponent


def rescale(values: Array, multiplier: ArrayLike, exponent: ArrayLike) -> Array:
    left, right = np.maximum(exponent, 0), np.maximum(np.negative(exponent), 0)
    shifted = (values.astype(np.int64) << left).astype(np.int32).astype(np.int64)
    high, dropped = (shifted * np.asarray(multiplier) + 2**30) >> 31, (1 << right) - 1
    return np.asarray((high >> right) + ((high & dropped) > (dropped >> 1) + (high < 0)))


def float_factor(real: ArrayLike) -> tuple[Array, Array]:
    """As `factor`, for ONNX's rounding: the multiplier holds the bits of a float32."""
    bits = np.asarray(real, FLOAT32).view(np.int32)
    return bits, np.zeros_like(bits)


def nearest_even(steps: Array) -> Array:
    return np.asarray(np.rint(_within_reach(steps)))


def _within_reach(steps: Array) -> Array:
    return np.asarray(np.clip(np.nan_to_num(steps, nan=-math.inf), -(2**17), 2**17))


class Grid(NamedTuple):
    """The int8 or int16 values that a tensor may take, and what they stand for."""

    scale: float
    zero_point: int
    lowest: int = LOWEST
    highest: int = HIGHEST
    rounds_as_onnx: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Grid":
        assert tensor.quantization is not None
        offset = UNSIGNED_OFFSET if tensor.dtype == np.uint8 else 0
        zero_point = int(tensor.quantization.zero_point[0]) - offset
        scale, rounds_as_onnx = tensor.quantization.scale[0], tensor.quantization.rounds_as_onnx
        ends = (WIDE_LOWEST, WIDE_HIGHEST) if tensor.dtype == INT16 else (LOWEST, HIGHEST)
        return cls(float(scale), zero_point, *ends, rounds_as_onnx)

    @classmethod
    def wide(cls, reach: float) -> "Grid":
        """The int16 values from `-reach` on. Runtimes take no zero point for them."""
        return cls(reach / -WIDE_LOWEST, 0, WIDE_LOWEST, WIDE_HIGHEST)

    @classmethod
    def prescribed(cls, op: str) -> "Grid | None":
        """The one that runtimes demand of the operator's output."""
        found = traits_of(op).output_grid
        return cls(*found) if found else None

    @property
    def is_wide(self) -> bool:
        return self.highest > HIGHEST

    @property
    def quantization(self) -> Quantization:
        scale, zero_point = np.array([self.scale], FLOAT32), np.array([self.zero_point], np.int64)
        return Quantization(scale, zero_point, rounds_as_onnx=self.rounds_as_onnx)

    def activated(self, function: str) -> "Grid":
        if function == "NONE":
            return self
        if function not in CLAMPS:
            raise UnsupportedError(f"the fused activation {function} is not supported")
        ends = self.quantize(np.array(CLAMPS[function], FLOAT32))
        return self._replace(lowest=int(ends[0]), highest=int(ends[1]))

    def limit(self, steps: Array) -> Array:
        values = np.clip(steps + self.zero_point, self.lowest, self.highest)
        return np.asarray(values, INT16 if self.is_wide else INT8)

    def quantize(self, reals: Array) -> Array:
        with np.errstate(over="ignore"):
            steps = np.asarray(reals, FLOAT32) / FLOAT32.type(self.scale)
        rounding = nearest_even if self.rounds_as_onnx else round_away
        return self.limit(rounding(_within_reach(steps)))

    def requantize(self, sums: Array, multiplier: ArrayLike, exponent: ArrayLike) -> Array:
        """The factor is from `float_factor` or from `factor`, as the grid rounds."""
        if not self.rounds_as_onnx:
            return self.limit(rescale(sums, multiplier, exponent))
        real = np.asarray(multiplier, np.int32).view(FLOAT32)
        return self.limit(nearest_even(sums.astype(FLOAT32) * real))

    def reals(self, values: Array) -> Array:
        """What int8 values stand for, in float32."""
        return np.asarray((values.astype(FLOAT32) - self.zero_point) * FLOAT32.type(self.scale))

    def params(self) -> dict[str, int]:
        return {name: int(value) for name, value in self._asdict().items() if name != "scale"}


def real_limits(tensor: Tensor) -> list[Array]:
    """The lowest and the highest value that each of a quantized tensor's scales can express."""
    scales, limits = tensor.quantization, np.iinfo(tensor.dtype)
    assert scales is not None
    ends = (limits.min, limits.max)
    with np.errstate(over="ignore", invalid="ignore"):
        return [((end - scales.zero_point) * scales.scale).astype(FLOAT32) for end in ends]


def quantized_like(reals: Array, tensor: Tensor) -> Array:
    """In the tensor's own type."""
    steps = Grid.of(tensor).quantize(reals)
    return steps if tensor.dtype == steps.dtype else steps.view(np.uint8) ^ UNSIGNED_OFFSET


class Int8Primitive(Primitive):
    """Its output lies on the `grid` of its attributes."""

    def dtype(self, node: Node) -> np.dtype[Any]:
        return INT8

    def quantization(self, node: Node) -> Quantization | None:
        grid: Grid = node.attrs["grid"]
        return grid.quantization
