"""Dynamic quantization: rounding values to 256 steps over the range that they happen to have."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.ops.builder import Builder
from circlet.ops.reduction import fold
from circlet.ops.registry import Context, Primitive, composite, primitive

DYNAMIC_QUANTIZE = "DYNAMIC_QUANTIZE"
ROUND_TO_OWN_RANGE = "round_to_own_range"
STEPS = 255
SMALLEST_SCALE = float(np.finfo(FLOAT32).tiny)
"""For a tensor of zeros."""


@primitive(ROUND_TO_OWN_RANGE)
class RoundToOwnRange(Primitive):
    """The range spans 0 and all values along the last `axes` axes. It clips nothing, so the whole
    gradient passes."""

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        x, axes = arrays[0], tuple(range(-node.attrs["axes"], 0))
        low, high = (end(x, axes, initial=0, keepdims=True) for end in (np.min, np.max))
        scale = np.maximum((high - low) / STEPS, SMALLEST_SCALE)
        return np.asarray(np.minimum(np.rint(x / scale), np.rint(low / scale) + STEPS) * scale)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return dy

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return math.prod(node.output.shape[: -node.attrs["axes"]]) % samples == 0

    def only_rounds(self, node: Node) -> bool:
        return True

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor:
        shape, axes = node.output.shape, node.attrs["axes"]
        x = g.reshape(node.operands[0], (math.prod(shape[:-axes]), math.prod(shape[-axes:])))
        low = g.clamp(fold(g, x, [-1], "minimum"), -math.inf, 0)
        high = g.clamp(fold(g, x, [-1], "maximum"), 0)
        scale = g.clamp(g.div(g.sub(high, low), g.scalar(STEPS)), SMALLEST_SCALE)
        # Where both ends lie half way between steps, the highest may round to one too many.
        last = g.affine(g.emit("round", g.div(low, scale)), 1, STEPS)
        steps = g.emit("minimum", g.emit("round", g.div(x, scale)), last)
        return g.reshape(g.mul(steps, scale), shape)


@composite(DYNAMIC_QUANTIZE, ignores_order=True, stays_float="it is a conversion itself")
def dynamic_quantize(g: Builder, x: Tensor) -> Tensor:
    """Float32 values, rounded to 256 steps over the tensor's own range. The gradient passes
    straight through. See [dynamic quantization](onnx-quantized.md#dynamic-quantization)."""
    if x.size < 2:
        return g.reshape(x, x.shape)
    return g.emit(ROUND_TO_OWN_RANGE, x, axes=x.rank)
