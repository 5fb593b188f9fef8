"""How kernels are told the type and the scales of a narrow weight. See `circlet_narrow`."""

import math
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from circlet.ir import FLOAT32, Array, Quantization, Tensor, constant
from circlet.ir.storage import widen
from circlet.kernels import constants

_SCALES: WeakKeyDictionary[Quantization, Tensor] = WeakKeyDictionary()
"""One tensor for all the kernels and Programs that read a weight, so that flash holds it once."""


def channels_of(stored: Tensor) -> tuple[int, int]:
    """How many scales take turns, and for how many values each."""
    grid = stored.quantization
    if grid is None or grid.scale.size == 1:
        return 1, stored.size
    return grid.scale.size, math.prod(stored.shape[grid.axis + 1 :])


def type_code(stored: Tensor) -> int | None:
    """None for a type that no kernel widens."""
    code = getattr(constants, f"CIRCLET_STORED_{stored.storage.name.upper()}", None)
    has_right_scales = (stored.storage.kind == "float") == (stored.quantization is None)
    return code if stored.storage.is_narrow and has_right_scales else None


def form_of(stored: Tensor) -> dict[str, Any]:
    (channels, run), grid = channels_of(stored), stored.quantization
    has_zero_points = int(grid is not None and grid.zero_point.any())
    sizes = {"run": run, "channels": channels, "has_zero_points": has_zero_points}
    return {"type": type_code(stored), **sizes}


def scales_of(stored: Tensor) -> Tensor | None:
    """They are followed by the zero points, unless all of those are 0."""
    grid = stored.quantization
    if grid is None:
        return None
    if grid not in _SCALES:
        scales = grid.scale.ravel()
        if grid.zero_point.any():
            scales = np.concatenate([scales, np.broadcast_to(grid.zero_point, scales.shape)])
        _SCALES[grid] = constant(scales, FLOAT32, stored.name)
    return _SCALES[grid]


def widened(stored: Tensor, values: Array, scales: Array | None = None) -> Array:
    """What the kernels make of the tensor's `values`. `scales` replace the tensor's own."""
    if stored.packed:  # bfloat16 is the upper half of a float32
        return (values.view(np.uint16).astype(np.uint32) << 16).view(FLOAT32).reshape(stored.shape)
    grid = stored.quantization
    if grid and scales is not None:
        grid = replace(grid, scale=scales.ravel()[: grid.scale.size].astype(FLOAT32))
    return widen(values, grid)
