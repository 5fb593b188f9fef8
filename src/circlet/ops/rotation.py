"""The rotary embedding as one primitive. Only a host runs it."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.ir import Array, Node, Shape, Tensor
from circlet.kernels import Axis, KernelCall, Operand, constants
from circlet.ops.builder import Builder, broadcast_shape
from circlet.ops.registry import Context, Epilogue, Primitive, keeps_batch_apart, primitive
from circlet.ops.views import View, shared_axes

FLOPS_PER_VALUE = 3


def _row_axes(views: Sequence[View]) -> list[Axis] | None:
    """The loops over the rows of x, of both tables and of the output."""
    shape = views[-1].shape
    spread = [found for view in views if (found := view.broadcast(shape))]
    sizes = shared_axes(tuple(spread), kept=1) if len(spread) == len(views) else None
    if sizes is None or len(sizes) > constants.CIRCLET_MAX_AXES:
        return None
    x, cosines, sines, out = (view.reshaped((*sizes, shape[-1])).strides() for view in spread)
    if not (x and cosines and out) or cosines != sines or {x[-1], cosines[-1], out[-1]} != {1}:
        return None
    return list(map(Axis, sizes, x, cosines, out))


@primitive("rotate")
class Rotate(Primitive):
    """(x, cosines, sines), which broadcast. A pair (a, b) becomes (a cos - b sin, b cos + a sin).

    Pairs are neighbours if it `is_interleaved`, and else lie half a row apart. The tables have an
    entry for each value. If it `is_gradient`, it applies the transpose.
    """

    reads_views = True
    is_cheap = True

    def shape(self, node: Node) -> Shape:
        return broadcast_shape(*(tensor.shape for tensor in node.operands))

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        x, cosines, sines = arrays
        places, half = np.arange(x.shape[-1]), x.shape[-1] // 2
        partners = places ^ 1 if node.attrs["is_interleaved"] else np.roll(places, half)
        signed = np.where(partners > places, -sines, sines)
        crossed = signed[..., partners] if node.attrs["is_gradient"] else signed
        return np.asarray(x * cosines + x[..., partners] * crossed)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        assert index == 0, "tables that learn are left spelled out"
        x, *tables = node.operands
        attrs = {**node.attrs, "is_gradient": not node.attrs["is_gradient"]}
        return g.unbroadcast(g.emit("rotate", dy, *tables, **attrs), x.shape)

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        if stacked[1] != stacked[2]:
            return None
        return g.emit(node.op, *g.align_stacked(inputs, stacked), **node.attrs)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return keeps_batch_apart(node, samples, varies, own_axes=1)

    def takes_views(self, node: Node, views: Sequence[View]) -> bool:
        return _row_axes(views) is not None

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        tensors = [*node.operands, epilogue.output]
        views = node.attrs.get("views") or [View.whole(tensor.shape) for tensor in tensors]
        axes = _row_axes(views)
        assert axes is not None
        params = {
            "width": views[-1].shape[-1],
            "is_interleaved": node.attrs["is_interleaved"],
            "is_gradient": node.attrs["is_gradient"],
            "rank": len(axes),
            "rows": axes,
        }
        operands = {
            name: Operand(tensor, view.offset)
            for name, tensor, view in zip(
                ("x", "cosines", "sines", "out"), tensors, views, strict=True
            )
        }
        rows, flops = math.prod(axis.size for axis in axes), FLOPS_PER_VALUE * node.output.size
        return [KernelCall(node.op, "circlet_rotate", params, operands, rows, flops)]
