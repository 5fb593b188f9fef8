"""How kernels are told the type and the scales of a narrow weight. See `circlet_narrow`."""

import math
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from circlet.ir import FLOAT16, FLOAT32, Array, Quantization, Tensor, constant
from circlet.ir.block_weights import block_counts, code_bits, real_rows, sign_bit
from circlet.ir.dtypes import Blocks
from circlet.ir.storage import widen
from circlet.kernels import constants
from circlet.ops.registry import require

_SCALES: WeakKeyDictionary[Quantization | Blocks, Tensor] = WeakKeyDictionary()
"""One tensor for all the kernels and Programs that read a weight, so that flash holds it once."""


def channels_of(stored: Tensor) -> tuple[int, int]:
    """How many scales take turns, and for how many values each."""
    grid = stored.quantization
    if grid is None or grid.scale.size == 1:
        return 1, stored.size
    return grid.scale.size, math.prod(stored.shape[grid.axis + 1 :])


def type_code(stored: Tensor) -> int | None:
    """None for a type that no kernel widens."""
    name = stored.storage.name.upper()
    if stored.blocks:
        name = name if stored.blocks.table is None else f"BLOCKS_{stored.storage.bits}"
        return int(getattr(constants, f"CIRCLET_STORED_{name}"))
    code = getattr(constants, f"CIRCLET_STORED_{name}", None)
    has_right_scales = (stored.storage.kind == "float") == (stored.quantization is None)
    return code if stored.storage.is_narrow and has_right_scales else None


def _form_of_blocks(stored: Tensor, blocks: Blocks) -> dict[str, Any]:
    (down, across), table = block_counts(blocks.shape, blocks.size), blocks.table
    codes, size = stored.storage, stored.nbytes if stored.data is None else stored.data.nbytes
    fits = stored.shape == blocks.shape and size == stored.nbytes
    require(fits, f"{stored.name!r} no longer has the size of its blocks")
    return {
        "type": type_code(stored),
        "run": blocks.size[1],
        "channels": down * across,
        "has_zero_points": int(table is not None and len(table) == 2),
        "blocks": {
            "length": blocks.shape[1],
            "stride": blocks.stride,
            "down": blocks.size[0],
            "across": across,
            "flip": sum(sign_bit(codes) << shift for shift in range(0, 8, code_bits(codes))),
            "zero_point": blocks.zero_point,
            "has_half_scales": int(table is not None and table.dtype == FLOAT16),
        },
    }


def form_of(stored: Tensor) -> dict[str, Any]:
    if stored.blocks:
        return _form_of_blocks(stored, stored.blocks)
    (channels, run), grid = channels_of(stored), stored.quantization
    has_zero_points = int(grid is not None and grid.zero_point.any())
    sizes = {"run": run, "channels": channels, "has_zero_points": has_zero_points}
    return {"type": type_code(stored), **sizes}


def scales_of(stored: Tensor) -> Tensor | None:
    """They are followed by the zero points, unless all of those are 0."""
    if stored.blocks and stored.blocks.table is not None:
        if stored.blocks not in _SCALES:
            _SCALES[stored.blocks] = constant(stored.blocks.table, name=stored.name)
        return _SCALES[stored.blocks]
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
    if stored.blocks:
        return real_rows(stored, values)
    if stored.packed:  # bfloat16 is the upper half of a float32
        return (values.view(np.uint16).astype(np.uint32) << 16).view(FLOAT32).reshape(stored.shape)
    grid = stored.quantization
    if grid and scales is not None:
        grid = replace(grid, scale=scales.ravel()[: grid.scale.size].astype(FLOAT32))
    return widen(values, grid)
