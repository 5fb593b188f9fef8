"""DynamicQuantizeLinear, and the DequantizeLinear that gives its rounded values."""

from collections.abc import Sequence

from circlet.formats.onnx.emitter import Emitter
from circlet.formats.onnx.messages import NodeProto
from circlet.formats.onnx.qdq.scales import DEQUANTIZE, is_qdq
from circlet.ir import FLOAT32, UINT8, Tensor
from circlet.ops.dynamic_range import DYNAMIC_QUANTIZE
from circlet.support.errors import UnsupportedError

ONLY_AS_REALS = "dynamic quantization runs only where its steps, scale and zero point stay together"


class DynamicRanges:
    """The integers never exist. Their tensors come from a node that cannot run, which is gone
    from the graph unless something else reads them."""

    def __init__(self, e: Emitter) -> None:
        self._e = e
        self._rounded: dict[tuple[Tensor | None, ...], Tensor] = {}
        self._parts: set[Tensor] = set()

    def quantize(self, x: Tensor) -> Sequence[Tensor]:
        if x.dtype != FLOAT32:
            raise UnsupportedError(f"it quantizes {x.dtype}")
        self._e.mark(x, "weight")  # one that the quantizer did not see to be constant
        parts = Tensor("", x.shape, UINT8), Tensor("", ()), Tensor("", (), UINT8)
        self._e.opaque(f"ONNX:DynamicQuantizeLinear ({ONLY_AS_REALS})", [x], parts)
        self._rounded[parts] = self._e.op(DYNAMIC_QUANTIZE, x)
        self._parts.update(parts)
        return parts

    def is_among(self, inputs: Sequence[Tensor | None]) -> bool:
        return not self._parts.isdisjoint(inputs)

    def read(self, node: NodeProto, inputs: Sequence[Tensor | None]) -> Tensor:
        if is_qdq(node) and node.op_type == DEQUANTIZE and tuple(inputs) in self._rounded:
            return self._rounded[tuple(inputs)]
        raise UnsupportedError(ONLY_AS_REALS)
