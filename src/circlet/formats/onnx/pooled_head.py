"""Appending a pooled classifier to the ONNX graph itself, so that it still saves as .onnx."""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from circlet.formats.onnx import editing
from circlet.formats.onnx.reader import model_from
from circlet.formats.onnx.writer import trained_parts
from circlet.ir import Array, Model
from circlet.ir.model import companions_of

AXES_AS_INPUT_SINCE = 18


class _Appender:
    def __init__(self, proto: ModelProto) -> None:
        self._proto, self._taken = proto, editing.names_in(proto.graph)

    def constant(self, name: str, values: Array) -> str:
        name = editing.claim_name(f"head/{name}", self._taken)
        editing.add_initializer(self._proto, name, values)
        return name

    def node(self, op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        output = editing.claim_name(f"head/{name or op.lower()}", self._taken)
        self._proto.graph.node.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def mean(self, x: str, axes: list[int]) -> str:
        standard = (s.version for s in self._proto.opset_import if s.domain in ("", "ai.onnx"))
        if max(standard) < AXES_AS_INPUT_SINCE:
            return self.node("ReduceMean", x, axes=axes, keepdims=0)
        return self.node(
            "ReduceMean", x, self.constant("axes", np.array(axes, np.int64)), keepdims=0
        )


def with_pooled_head(
    model: Model, classes: int, axis: int, pooled: list[int], mask: str | None
) -> Model:
    proto, apart = trained_parts(model, "given a head")
    graph, g = proto.graph, _Appender(proto)
    x, old_outputs = graph.output[0].name, {value.name for value in graph.output}
    if mask:
        kept = g.node("Cast", mask, to=TensorProto.FLOAT)
        kept = g.node("Reshape", kept, g.constant("shape", np.array([0, 0, 1], np.int64)))
        x = g.node("Div", g.mean(g.node("Mul", x, kept), pooled), g.mean(kept, pooled))
    elif pooled:
        x = g.mean(x, pooled)
    weights = g.constant("weights", np.zeros((classes, model.outputs[0].shape[axis]), np.float32))
    bias = g.constant("bias", np.zeros(classes, np.float32))
    logits = g.node("Gemm", x, weights, bias, transB=1, name="logits")
    scores = g.node("Softmax", logits, axis=1, name="scores")

    declared = helper.make_tensor_value_info(scores, TensorProto.FLOAT, [None, classes])
    for batch in graph.output[0].type.tensor_type.shape.dim[:1]:
        declared.type.tensor_type.shape.dim[0].CopyFrom(batch)
    del graph.output[:]
    graph.output.append(declared)
    for name in editing.remove_unused(graph, old_outputs):
        apart.pop(name, None)
    return model_from(proto, apart, model.label, companions_of(model))
