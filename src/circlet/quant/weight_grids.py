"""The integers that a quantized weight is stored on, before and after training.

A weight stays on its file's grid, so what has not moved keeps its code. A scale rises only as far
as the trained values need. All-zero weights, such as a new head's, have no grid to keep.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from circlet.ir import FLOAT32, Array, Tensor
from circlet.ir.blocks import Store, extremes
from circlet.ir.storage import has_moved
from circlet.support.errors import OutputError

SYMMETRIC_SLACK, SLACK = 0.49, 0.005
"""How many steps a value may lie beyond the last code, which must still be nearest to it. With a
zero point, the two ends share half a step."""
SMALLEST_REACH = 63
"""Some quantizers use only 7 bits, since their runtime's products would overflow with 8."""


def step_limits(tensor: Tensor) -> tuple[int, int]:
    """Symmetric weights leave out the lowest value of their type."""
    assert tensor.quantization is not None
    limits = np.iinfo(tensor.dtype)
    is_symmetric = limits.min < 0 and not tensor.quantization.zero_point.any()
    return -limits.max if is_symmetric else limits.min, limits.max


@dataclass(frozen=True, eq=False)
class WeightGrid:
    """The arrays have a value for each scale, and broadcast against the weight."""

    across: tuple[int, ...]
    """The axes that share a scale."""
    is_symmetric: bool
    least_scale: Array
    below: Array
    above: Array
    """How far the values may reach, in steps. If not symmetric, only their distance counts."""

    @classmethod
    def of(cls, tensor: Tensor) -> "WeightGrid":
        old, (lowest, highest) = tensor.quantization, step_limits(tensor)
        assert old is not None
        per_channel, is_symmetric = old.scale.size > 1, lowest == -highest
        across = tuple(i for i in range(tensor.rank) if not (per_channel and i == old.axis))
        shape = [1 if axis in across else -1 for axis in range(tensor.rank)]
        scale, zero_point = old.scale.reshape(shape), old.zero_point.reshape(shape)
        is_blank = np.ones(scale.shape, bool)
        if tensor.data is not None:
            low, high = extremes(tensor.data, across)
            is_blank = (low == zero_point) & (high == zero_point)
            reach = max(-int(low.min()), int(high.max()))
            if is_symmetric and tensor.dtype.itemsize == 1 and reach >= SMALLEST_REACH:
                lowest, highest = -reach, min(reach, highest)
        slack = np.where(is_blank, 0, SYMMETRIC_SLACK if is_symmetric else SLACK)
        least_scale = np.where(is_blank, FLOAT32.type(0), scale)
        return cls(across, is_symmetric, least_scale, lowest - slack, highest + slack)

    def transposed(self, order: Sequence[int]) -> "WeightGrid":
        across = tuple(new for new, old in enumerate(order) if old in self.across)
        arrays = (np.transpose(each, order) for each in (self.least_scale, self.below, self.above))
        return WeightGrid(across, self.is_symmetric, *arrays)

    def fitted(self, low: Array, high: Array) -> Array:
        """The scales for values between these bounds, which include 0."""
        if self.is_symmetric:
            needed = np.maximum(low / self.below, high / self.above)
        else:
            needed = (high - low) / (self.above - self.below)
        return np.asarray(np.maximum(needed.astype(FLOAT32), self.least_scale))


def quantized(tensor: Tensor, master: Array, store: Store) -> Tensor:
    """The tensor with these values, in its own granularity and symmetry."""
    old, grid = tensor.quantization, WeightGrid.of(tensor)
    assert old is not None
    lowest, highest = extremes(master, grid.across)
    low, high = np.minimum(lowest, 0), np.maximum(highest, 0)
    scale, smallest = grid.fitted(low, high), np.finfo(FLOAT32).tiny
    # Zeros keep their scale, unless it is 0 or denormal, which runtimes refuse.
    for fallback in (old.scale.reshape(scale.shape), FLOAT32.type(1)):
        scale = np.where(scale >= smallest, scale, fallback)

    limits, zero_point = np.iinfo(tensor.dtype), old.zero_point.reshape(scale.shape)
    if not grid.is_symmetric:
        zero_point = np.minimum(zero_point, limits.max - np.rint(high / scale))
        zero_point = np.maximum(zero_point, limits.min - np.rint(low / scale))

    def codes(values: Array, step: Array, offset: Array) -> Array:
        steps = np.rint(values.astype(np.float64) / step) + offset
        return np.asarray(np.clip(steps, limits.min, limits.max))

    data = store.computed(codes, tensor.dtype, master, scale, zero_point)
    scales = replace(old, scale=scale.ravel(), zero_point=zero_point.ravel().astype(np.int64))
    return replace(tensor, data=data, quantization=scales, master=None)


def rounded(tensor: Tensor, keeps_scale: bool = False, store: Store | None = None) -> Tensor:
    """The constant with its master rounded into its storage type."""
    master, store = tensor.master, store or Store([tensor.nbytes])
    if master is None or tensor.data is None:
        return tensor
    if not has_moved(tensor):
        return replace(tensor, master=None)
    if keeps_scale and (old := tensor.quantization):

        def codes(values: Array) -> Array:
            steps = np.rint(values / old.scale[0]) + old.zero_point[0]
            return np.asarray(np.clip(steps, *step_limits(tensor)))

        return replace(tensor, data=store.computed(codes, tensor.dtype, master), master=None)
    if tensor.dtype.kind != "f":
        return quantized(tensor, master, store)
    largest = float(np.abs(extremes(master)).max())
    if largest > float(np.finfo(tensor.dtype).max):
        raise OutputError(
            f"weight {tensor.name!r} reaches {largest:.3g}, more than the file's {tensor.dtype} "
            "holds; train with a lower learning rate"
        )
    return replace(tensor, data=store.computed(np.asarray, tensor.dtype, master), master=None)
