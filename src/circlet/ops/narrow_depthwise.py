"""A depthwise convolution, or its input's gradient, that reads a narrow filter where it lies."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import Axis, KernelCall, Operand, strides_of
from circlet.ops import narrow
from circlet.ops.builder import Builder
from circlet.ops.product_loops import visited
from circlet.ops.registry import PRIMITIVES, Context, Epilogue, Fusion, Primitive, primitive

STRIP_BYTES = 4096
"""How much of the filter is widened at a time."""
FEWEST_CHANNELS = 4
"""In a strip: the kernel without vectors takes so many at once."""


def with_narrow_filter(g: Builder, node: Node, context: Context) -> Tensor | None:
    """Where there is room, a float32 copy is small, and faster."""
    x, filters = node.operands
    weight = None if narrow.may_copy(context) else narrow.narrow_weight(g, filters, context)
    if weight is None or weight.stored.blocks:
        return None
    strides = zip(filters.shape, strides_of(filters.shape), strict=True)
    found = weight.locate(0, *([Axis(size, b=stride)] for size, stride in strides))
    if found is None:
        return None
    nests = [narrow.with_scale_strides(nest) for nest in found[1]]
    if any(len(nest) > 1 for nest in nests):
        return None
    walk = {"offset": found[0], "axes": tuple(nest[0] for nest in nests)}
    twin = {"twin": node.op, "window": node.attrs["window"], "shape": node.output.shape}
    return g.emit("narrow_depthwise", x, *weight.operands, **twin, **walk)


@primitive("narrow_depthwise")
class NarrowDepthwise(Primitive):
    """(images, a filter as it is stored, its scales if it has any).

    It means what its `twin` does with the filter that `offset` and `axes` pick.
    """

    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def _twin(self, node: Node) -> Node:
        filters = Tensor(node.operands[1].name, tuple(axis.size for axis in node.attrs["axes"]))
        return Node(node.attrs["twin"], (node.operands[0], filters), node.outputs, node.attrs)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        twin, flat = self._twin(node), narrow.widened_flat(node.operands[1], *arrays)
        filters = flat[node.attrs["offset"] + visited(node.attrs["axes"], "b")]
        shaped = filters.reshape(twin.operands[1].shape)
        return PRIMITIVES[twin.op].evaluate(twin, arrays[0], shaped)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return PRIMITIVES[node.attrs["twin"]].fusions(self._twin(node))

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        twin = self._twin(node)
        calls = PRIMITIVES[twin.op].lower(twin, epilogue, context)
        return [_reading_stored(node, call, context) for call in calls]


def _strip(channels: int, taps: int, context: Context) -> int:
    """How many channels are widened together."""
    multiple = max(context.target.isa.suited_to(channels).lanes, FEWEST_CHANNELS)
    room = min(STRIP_BYTES, context.policy.panel_bytes) // (WORD_BYTES * max(taps, 1))
    return min(max(room // multiple, 1) * multiple, channels)


def _reading_stored(node: Node, call: KernelCall, context: Context) -> KernelCall:
    """The twin's call, with strides through the stored filter in place of a dense one's."""
    (down, across, along), params = node.attrs["axes"], dict(call.params)
    channels, taps = along.size, params["window"]["taps_down"] * params["window"]["taps_across"]
    first = call.operands["b"]
    y, x = divmod(first.offset // channels if isinstance(first, Operand) else 0, across.size)
    params["filter_row_stride"] = params["filter_row_stride"] // (across.size * channels) * down.b
    params["filter_column_stride"] = params["filter_column_stride"] // channels * across.b
    strip = _strip(channels, taps, context)
    walk = {
        "offset": node.attrs["offset"] + y * down.b + x * across.b,
        "channel_stride": along.b,
        "channel_scale_stride": along.c,
        "strip": strip,
    }
    units, scratch_bytes = math.ceil(channels / strip), WORD_BYTES * max(taps, 1) * strip
    in_strips = replace(call, params=params, units=units, scratch_bytes=scratch_bytes)
    return narrow.reading_stored(in_strips, node.operands[1:], walk)
