"""Between float32 and the narrower types that files store."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.ir import FLOAT16, FLOAT32, Array, Node, Tensor, constant
from circlet.ir.storage import holds_reals, widen
from circlet.kernels import KernelCall, pieces
from circlet.ops.builder import Builder
from circlet.ops.registry import Context, Epilogue, Primitive, composite, primitive, require
from circlet.support.errors import UnsupportedError


@primitive("dequantize")
class Dequantize(Primitive):
    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return widen(arrays[0], node.operands[0].quantization)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, struct = node.operands[0], "circlet_dequantize"
        operands, params = {"x": x, "out": epilogue.output}, {"count": x.size}
        if x.dtype == FLOAT16:
            return [
                KernelCall("widen_halves", struct, params, operands, pieces(x.size), 32 * x.size)
            ]
        assert x.quantization is not None
        scale, zero_point = x.quantization.scale, x.quantization.zero_point
        run = math.prod(x.shape[x.quantization.axis + 1 :]) if scale.size > 1 else x.size
        params |= {"run": run, "channels": scale.size}
        operands["scales"] = constant(scale, FLOAT32, x.name)
        operands["zero_points"] = constant(zero_point, FLOAT32, x.name)
        return [KernelCall(node.op, struct, params, operands, pieces(x.size), 2 * x.size)]

    def only_rounds(self, node: Node) -> bool:
        return True


@composite("DEQUANTIZE", is_elementwise=True, widens=True)
def dequantize(g: Builder, x: Tensor) -> Tensor:
    if x.dtype == FLOAT32:  # a weight in training is its float master already
        return x
    require(holds_reals(x), f"{x.name!r} is {x.dtype} without a scale")
    return g.emit("dequantize", x)


@composite(
    "QUANTIZE",
    is_elementwise=True,
    has_slope_at_zero=True,
    scaling="own",
    integer_form="rescale",
    stays_float="it is a conversion itself",
)
def quantize(g: Builder, x: Tensor) -> Tensor:
    """See [int8 models](int8.md)."""
    return dequantize(g, x)  # the rounding belongs to the output's type, as for any operator


def layer_weights(g: Builder, weights: Tensor) -> Tensor:
    """A layer's weights in float32; "hybrid" layers take int8 ones with no DEQUANTIZE."""
    if weights.dtype == np.uint8:
        # Old converters put signed values in such tensors, and nothing in the file says so.
        raise UnsupportedError("uint8 weights in a float layer are ambiguous; convert it anew")
    return dequantize(g, weights)
