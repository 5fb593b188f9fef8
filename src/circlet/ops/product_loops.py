"""The strided loops that describe a matrix product."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from circlet.ir import Array
from circlet.kernels import Axis, coalesce, constants
from circlet.support.errors import UnsupportedError


@dataclass(frozen=True)
class Loops:
    """out[batch, row, column] = sum over depth of a[batch, row, depth] * b[batch, depth, column].

    The output's columns are contiguous.
    """

    row: Sequence[Axis]
    depth: Sequence[Axis]
    columns: int
    b_column_stride: int
    batch: Sequence[Axis] = ()
    offsets: tuple[int, int, int] = (0, 0, 0)
    """Where a, b and the output start."""
    bias_batch_stride: int = 0
    b_panel_stride: int | None = None
    """Set when b is packed in panels already."""
    column_scale_stride: int = 0
    """For a narrow b. The scale strides of the depth are the `c` of its axes."""

    @property
    def key(self) -> Hashable:
        """Equal for equal loops."""
        return tuple(tuple(x) if isinstance(x, list) else x for x in vars(self).values())

    @property
    def rows(self) -> int:
        return iterations(self.row)

    @property
    def flops(self) -> int:
        return 2 * iterations(self.batch) * self.rows * self.columns * iterations(self.depth)


def iterations(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def kernel_axes(axes: Sequence[Axis]) -> list[Axis]:
    merged = coalesce(axes, at_least=constants.CIRCLET_PRODUCT_AXES)
    if len(merged) > constants.CIRCLET_PRODUCT_AXES:
        raise UnsupportedError("a matrix product broadcasts over too many separate axes")
    return merged


def visited(axes: Sequence[Axis], operand: str) -> Array:
    """Every offset that `axes` visit in one operand, in order."""
    offsets = np.zeros(1, np.intp)
    for axis in axes:
        offsets = np.add.outer(offsets, np.arange(axis.size) * getattr(axis, operand)).ravel()
    return offsets
