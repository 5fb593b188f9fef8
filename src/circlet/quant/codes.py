"""Int8 masters: weights that train as their file's codes, on their file's scales."""

from dataclasses import replace

import numpy as np

from circlet.ir import INT8, Array, Quantization, Tensor
from circlet.ir.storage import along_axis
from circlet.quant.rounding import WeightGrid


def grid_of_part(weight: Tensor, axis: int, channels: range) -> Quantization:
    """That of some of a weight's channels."""
    grid = weight.quantization
    assert grid is not None
    if grid.scale.size == 1 or grid.axis != axis:
        return grid
    own = slice(channels.start, channels.stop)
    zero_points = np.broadcast_to(grid.zero_point, grid.scale.shape)
    return replace(grid, scale=grid.scale[own], zero_point=zero_points[own])


def as_codes(variable: Tensor, grid: Quantization) -> Tensor:
    """The variable as int8. The grid's axis is counted in the file's layout."""
    if variable.axis_order and grid.scale.size > 1:
        axis = variable.axis_order.index(grid.axis)
        grid = grid if axis == grid.axis else replace(grid, axis=axis)
    return replace(variable, dtype=INT8, quantization=grid)


def grid_in_file_layout(variable: Tensor) -> Quantization:
    grid = variable.quantization
    assert grid is not None
    if variable.axis_order and grid.scale.size > 1:
        return replace(grid, axis=variable.axis_order[grid.axis])
    return grid


def code_limits(weight: Tensor) -> tuple[int, int]:
    """The lowest and highest code that a save keeps on the weight's scales."""
    grid = WeightGrid.of(weight)
    return int(np.rint(grid.below).min()), int(np.rint(grid.above).max())


def nearest_steps(values: Array, grid: Quantization) -> Array:
    """The codes that are nearest to real values, before they saturate. Ties go away from 0."""
    scale = along_axis(grid.scale, grid.axis, values.ndim)
    zero_point = along_axis(grid.zero_point, grid.axis, values.ndim)
    with np.errstate(all="ignore"):
        steps = np.where(scale != 0, values / scale, 0).astype(np.float64)
    return np.asarray(np.trunc(steps + np.copysign(0.5, steps)) + zero_point)
