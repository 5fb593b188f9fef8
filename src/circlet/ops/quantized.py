"""Between float32 and the narrower types that files store."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, INT8, Array, Node, Tensor
from circlet.ir.storage import holds_reals
from circlet.ir.tensor import is_packed_weight
from circlet.kernels import KernelCall, pieces
from circlet.ops.builder import Builder
from circlet.ops.registry import Context, Epilogue, Primitive, composite, primitive, require
from circlet.ops.rows import RowsRead, same_rows
from circlet.ops.stored import form_of, scales_of, type_code, widened
from circlet.support.errors import UnsupportedError


@primitive("dequantize")
class Dequantize(Primitive):
    """(values, and perhaps the scales that training has given them, as `scales_of` lists them)."""

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return widened(node.operands[0], *arrays)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        """For a weight that trains as codes. Its gradient is that of its real values."""
        return dy if index == 0 else None

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return same_rows(node, axis)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        (x, *trained), grid = node.operands, node.operands[0].quantization
        operands, units = {"x": x, "out": epilogue.output}, pieces(x.size)
        # Activations have a kernel of their own, so that most exports link no other.
        if x.dtype == INT8 and grid and grid.scale.size == 1 and not (x.is_constant or trained):
            steps = {"scale": grid.scale.item(), "zero_point": float(grid.zero_point.item())}
            params = {"count": x.size, **steps}
            return [KernelCall(node.op, "circlet_dequantize", params, operands, units, 2 * x.size)]
        if type_code(x) is None:
            return super().lower(node, epilogue, context)
        params = {"count": x.size, "form": form_of(x)}
        scaled = {**operands, "scales": trained[0] if trained else scales_of(x)}
        kernel = "narrow_widen"
        return [KernelCall(kernel, f"circlet_{kernel}", params, scaled, units, 2 * x.size)]

    def only_rounds(self, node: Node) -> bool:
        return True


@composite("DEQUANTIZE", is_elementwise=True, widens=True)
def dequantize(g: Builder, x: Tensor) -> Tensor:
    if x.dtype == FLOAT32:  # a weight in training is its float master already
        return x
    require(holds_reals(x) or is_packed_weight(x), f"{x.name!r} is {x.dtype} without a scale")
    return g.emit("dequantize", x)


@composite(
    "QUANTIZE",
    is_elementwise=True,
    rounds=True,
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
    if weights.dtype == np.uint8 and not weights.blocks:
        # Old converters put signed values in such tensors, and nothing in the file says so.
        raise UnsupportedError("uint8 weights in a float layer are ambiguous; convert it anew")
    return dequantize(g, weights)
