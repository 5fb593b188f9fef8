"""Reshapes and shape arithmetic. Neither moves a byte at run time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.ir import INT32, Array, Node, Shape, Tensor
from circlet.ops.builder import Builder, axis_from_end, broadcast_shape
from circlet.ops.registry import Primitive, composite, primitive, require
from circlet.ops.traits import Traits
from circlet.support import limits
from circlet.support.errors import UnsupportedError

MAX_RANGE = 1 << 26


@primitive("reshape")
class Reshape(Primitive):
    is_view = True
    traits = Traits(movement="reshape")

    def shape(self, node: Node) -> Shape:
        old, new = node.operands[0].shape, tuple(node.attrs["shape"])
        require(math.prod(old) == math.prod(new), f"shape {old} cannot become {new}")
        return new

    def dtype(self, node: Node) -> np.dtype[Any]:
        return node.operands[0].dtype

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0].reshape(node.output.shape)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.reshape(dy, node.operands[0].shape)

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor:
        return g.reshape(inputs[0], (inputs[0].shape[0], *node.output.shape))

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True


@primitive("stop_gradient")
class StopGradient(Primitive):
    is_view = True

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0]

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> None:
        return None

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True


@composite("RESHAPE", movement="reshape", keeps_nonnegative=True)
def reshape(
    g: Builder, x: Tensor, shape: Tensor | None = None, *, new_shape: Sequence[int] | None = None
) -> Tensor:
    if shape is not None and (shape.rank == 1 or new_shape is None):
        sizes = g.integers(shape, "shape")
    else:
        sizes = list(new_shape or ())
        if sizes == [0] and x.size == 1:  # how old converters wrote a scalar's shape
            sizes = []
    require(min(sizes, default=0) >= -1 and sizes.count(-1) <= 1, f"{sizes} is not a shape")
    if -1 in sizes:
        known = -math.prod(sizes)
        require(known and x.size % known == 0, f"shape {x.shape} cannot become {tuple(sizes)}")
        sizes[sizes.index(-1)] = x.size // known
    return g.reshape(x, sizes)


@composite("SQUEEZE", movement="reshape", keeps_nonnegative=True)
def squeeze(g: Builder, x: Tensor, *, squeeze_dims: Sequence[int] | None = None) -> Tensor:
    axes = {axis_from_end(axis, x.rank) + x.rank for axis in squeeze_dims or ()}
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    require(all(x.shape[axis] == 1 for axis in axes), f"axes {sorted(axes)} of {x.shape} are not 1")
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@composite("EXPAND_DIMS", movement="reshape", keeps_nonnegative=True)
def expand_dims(g: Builder, x: Tensor, axis: Tensor) -> Tensor:
    position = g.axis(axis, x.rank + 1) + x.rank + 1
    return g.reshape(x, (*x.shape[:position], 1, *x.shape[position:]))


@composite("SHAPE", reads_shape=True, scaling="own")
def shape(g: Builder, x: Tensor, *, out_type: np.dtype[Any] = INT32) -> Tensor:
    return g.constant(x.shape, out_type)


@composite("RANK", reads_shape=True, scaling="own")
def rank(g: Builder, x: Tensor) -> Tensor:
    return g.constant(x.rank, INT32)


@composite("BROADCAST_ARGS")
def broadcast_args(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return g.constant(broadcast_shape(g.shape_from(a), g.shape_from(b)), a.dtype)


@composite("FILL")
def fill(g: Builder, dimensions: Tensor, value: Tensor) -> Tensor:
    require(value.size == 1, "its value is not a scalar")
    return g.broadcast(g.reshape(value, ()), g.shape_from(dimensions))


@composite("ZEROS_LIKE", is_elementwise=True)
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
