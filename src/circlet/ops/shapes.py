"""Shape arithmetic. Shapes are known when compiling, so all of this folds to constants."""

import math
from typing import Any

import numpy as np

from circlet import limits
from circlet.errors import UnsupportedError
from circlet.ir import INT32, Tensor
from circlet.ops.builder import Builder, broadcast_shape
from circlet.ops.registry import composite, require

MAX_RANGE = 1 << 26


@composite("SHAPE")
def shape(g: Builder, x: Tensor, *, out_type: np.dtype[Any] = INT32) -> Tensor:
    return g.constant(x.shape, out_type)


@composite("RANK")
def rank(g: Builder, x: Tensor) -> Tensor:
    return g.constant(x.rank, INT32)


@composite("BROADCAST_ARGS")
def broadcast_args(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return g.constant(broadcast_shape(g.shape_from(a), g.shape_from(b)), a.dtype)


@composite("FILL")
def fill(g: Builder, dimensions: Tensor, value: Tensor) -> Tensor:
    require(value.size == 1, "its value is not a scalar")
    return g.broadcast(g.reshape(value, ()), g.shape_from(dimensions))


@composite("ZEROS_LIKE")
def zeros_like(g: Builder, x: Tensor) -> Tensor:
    return g.broadcast(g.constant(0, x.dtype), x.shape)


@composite("RANGE")
def range_(g: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    require(start.size == limit.size == delta.size == 1, "its bounds are not scalars")
    first, stop, step = (g.known(x, "bound").item() for x in (start, limit, delta))
    require(step and math.isfinite((stop - first) / step), f"it cannot count in steps of {step}")
    count = max(math.ceil((stop - first) / step), 0)
    if count > MAX_RANGE:
        raise UnsupportedError(f"a range of {count:,} values is too long")
    limits.check_table(count)
    return g.constant(first + step * np.arange(count), start.dtype)
