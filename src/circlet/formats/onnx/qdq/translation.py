"""QuantizeLinear and DequantizeLinear as QUANTIZE and DEQUANTIZE, around float operators."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import NodeProto

from circlet.formats.onnx import protos
from circlet.formats.onnx.document import Document
from circlet.formats.onnx.emitter import Emitter
from circlet.formats.onnx.qdq.scales import (
    QUANTIZE,
    ScaleReader,
    add_scale_users,
    check_is_byte,
    is_qdq,
    same_scales,
    steps_of,
)
from circlet.formats.onnx.qdq.weights import RESHAPING
from circlet.ir import FLOAT32, INT32, UINT8, Quantization, Tensor
from circlet.ir.tensor import is_stored
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError

KEEPING_STEPS = (*RESHAPING, "Identity", "Transpose", "MaxPool", "Slice", "Split", "Gather")
"""They may stand between a QuantizeLinear and its DequantizeLinear."""
INTEGER_OPERATORS = ("QLinear", "QGemm", "QAttention", "ConvInteger", "MatMulInteger")

Inputs = list[Tensor | None]
Results = Sequence[Tensor | None]


def other_form(node: NodeProto) -> str | None:
    """Why a node of another form of quantization cannot run."""
    if node.op_type.startswith(("DynamicQuantize", *INTEGER_OPERATORS)):
        return "only static quantization in QDQ form runs; use quantize_static with QuantFormat.QDQ"
    return None


class QdqTranslator:
    def __init__(self, e: Emitter, document: Document, moved: Mapping[str, Quantization]) -> None:
        """`moved` has the scales that training gave, by the outputs of their nodes."""
        self._e, self._document, self._moved = e, document, moved
        self._scales = ScaleReader(document.proto.graph, document.stored)
        self._in_file: dict[Tensor, Quantization] = {}
        self._reals: dict[Tensor, Tensor] = {}

    def _real(self, x: Tensor) -> Tensor:
        if x not in self._reals:
            self._reals[x] = self._e.op("DEQUANTIZE", x)
        return self._reals[x]

    def translate(
        self, node: NodeProto, given: Inputs, in_float: Callable[[Inputs], Results]
    ) -> Results:
        """Any node of the main graph. `in_float` translates those of other kinds."""
        inputs = [self._real(x) if x and x.quantization and is_stored(x) else x for x in given]
        x = inputs[0] if inputs else None
        if is_qdq(node) and x:
            if node.output[0] in self._document.scale_owners:
                return [x]
            is_quantize = node.op_type == QUANTIZE
            return [self._quantize(node, x) if is_quantize else self._dequantize(node, x)]
        if not any(each and each.quantization for each in inputs):
            return in_float(inputs)
        if x and x.quantization and protos.is_standard(node, "Shape", "Size"):
            return in_float([self._real(x)])
        if not (x and x in self._in_file and _keeps_steps(node, x)):
            raise UnsupportedError("it computes on quantized integers without DequantizeLinear")
        is_copy = node.op_type == "Cast"
        results = [self._real(x)] if is_copy else in_float([self._real(x), *inputs[1:]])
        return [result and self._quantized_like(result, x) for result in results]

    def _quantized_like(self, real: Tensor, model: Tensor) -> Tensor:
        assert model.quantization is not None
        result = self._e.quantize(real, model.dtype, model.quantization)
        self._in_file[result] = self._in_file[model]
        return result

    def _constant(self, values: Any, quantization: Quantization) -> Tensor:
        tensor = self._e.constant(values)
        tensor.quantization = self._in_file[tensor] = quantization
        return tensor

    def _quantize(self, node: NodeProto, x: Tensor) -> Tensor:
        scales = self._scales.read(node)
        assert scales.dtype is not None
        if x.dtype != FLOAT32:
            raise UnsupportedError(f"it quantizes {x.dtype}")
        quantization = scales.for_shape(x.shape)
        if x.data is not None and not is_stored(x):
            return self._constant(steps_of(x.data, quantization, scales.dtype), quantization)
        _check_per_tensor(quantization)
        result = self._e.quantize(x, scales.dtype, self._moved.get(node.output[0], quantization))
        self._in_file[result] = quantization
        add_scale_users(result, node.output[0])
        return result

    def _dequantize(self, node: NodeProto, x: Tensor) -> Tensor:
        scales = self._scales.read(node)
        quantization = scales.for_shape(x.shape)
        is_right_type = scales.dtype is None or scales.dtype == x.dtype
        require(is_right_type, f"its zero point is {scales.dtype}, but its input {x.dtype}")
        if not (x.dtype == INT32 and x.is_constant):
            check_is_byte(x.storage)
        if x.is_constant or (x not in self._in_file and x not in self._e.varying):
            return self._real(self._constant(self._e.known(x, "input"), quantization))
        _check_per_tensor(quantization)
        if x not in self._in_file:
            if not self._is_quantized_input(x):
                raise UnsupportedError("its integers do not come from QuantizeLinear")
            x.quantization = self._in_file[x] = quantization
        if not same_scales(self._in_file[x], quantization):
            raise UnsupportedError("its scale is not the one that its input was quantized with")
        add_scale_users(x, node.output[0])
        return self._e.op("DEQUANTIZE", x)

    def _is_quantized_input(self, x: Tensor) -> bool:
        nodes = self._document.proto.graph.node
        readers = [node for node in nodes if x.name in protos.names_read(node)]
        return x not in self._e.producers and all(map(is_qdq, readers))

    def opaque_output(self, node: NodeProto, x: Tensor) -> Tensor:
        """ONNX infers nothing for onnxruntime's own domain, but these nodes keep the shape."""
        storage = self._scales.output_type(node)
        if storage.numpy is None:
            return Tensor(node.output[0], x.shape, UINT8, packed=storage)
        return Tensor(node.output[0], x.shape, storage.numpy)


def _keeps_steps(node: NodeProto, x: Tensor) -> bool:
    if x.quantization and x.quantization.scale.size > 1:
        return False
    if protos.is_standard(node, "Cast"):
        return bool(protos.attribute(node, "to", 0) == protos.TYPE_CODES[x.dtype])
    return protos.is_standard(node, *KEEPING_STEPS)


def _check_per_tensor(quantization: Quantization) -> None:
    if quantization.scale.size > 1:
        raise UnsupportedError("only weights may have a scale for each channel")
