"""Replacing or adding a classifier's head in the ONNX graph, so that it still saves as .onnx."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from circlet.formats.onnx import protos
from circlet.formats.onnx.document import document_from
from circlet.formats.onnx.qdq.scales import DEQUANTIZE, QUANTIZE, is_qdq, steps_of
from circlet.formats.onnx.reader import import_with_placeholders, model_from
from circlet.formats.onnx.writer import trained_parts
from circlet.ir import Array, Model, Quantization, Shape, Tensor
from circlet.ir.model import companions_of
from circlet.ir.storage import widen
from circlet.support.errors import ModelError, UnsupportedError

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
CLAMPS = ("Relu", "Clip")
SAME_AXES = (
    *ARITHMETIC,
    *CLAMPS,
    *(QUANTIZE, DEQUANTIZE),
    *("Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Identity", "Dropout"),
    *("GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool"),
)
OTHER_AXES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "ReduceMean", "ReduceSum")
REARRANGING = ("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Cast")

AXES_AS_INPUT_SINCE = 18


class _Slot(NamedTuple):
    """An input that holds something for each class."""

    node: NodeProto
    position: int
    axis: int
    role: str
    """One of matrix, scale and bias."""


def _passes_weights_on(node: NodeProto) -> bool:
    return is_qdq(node) or protos.is_standard(node, *REARRANGING)


class Head:
    """The last layer and the nodes after it, in a copy of the graph that `resized` uses up."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._proto, self._apart = trained_parts(model, "given a new head")
        self._graph = self._proto.graph
        self._document = document_from(self._proto, self._apart)
        self._import = import_with_placeholders(self._document)
        self._producers = {name: node for node in self._graph.node for name in node.output}
        self._layer, *self._tail = self._path_to_output()
        self._axes = self._class_axes()
        self.classes = self._shape(self._layer.output[0])[self._axes[self._layer.output[0]]]
        self.features = math.prod(self._shape(self._layer.input[1])) // self.classes

    def _shape(self, name: str) -> Shape:
        return self._import.values[name].shape

    def _data_inputs(self, node: NodeProto) -> list[str]:
        varying = self._import.emitter.varying
        return [name for name in node.input if name and self._import.values[name] in varying]

    def _is_read_once(self, name: str) -> bool:
        readers = [node for node in self._graph.node if name in protos.names_read(node)]
        return sum(node.op_type != "Shape" for node in readers) == 1

    def _is_layer(self, node: NodeProto) -> bool:
        if not protos.is_standard(node, "Gemm", "MatMul", "Conv"):
            return False
        weights = self._shape(node.input[1])
        is_pointwise = set(weights[2:]) == {1} and protos.attribute(node, "group", 1) == 1
        mixes_channels = is_pointwise if node.op_type == "Conv" else len(weights) == 2
        return mixes_channels and self._data_inputs(node) == node.input[:1]

    def _path_to_output(self) -> list[NodeProto]:
        label, outputs = self._model.label, self._graph.output
        if len(outputs) != 1:
            raise UnsupportedError(
                f"{label} has {len(outputs)} outputs; a head can be replaced only in a model "
                "with one"
            )
        path = []
        node = self._producers.get(outputs[0].name)
        while node and (is_qdq(node) or protos.is_standard(node, *SAME_AXES, *OTHER_AXES)):
            data = self._data_inputs(node)
            if len(data) != 1 or not self._is_read_once(data[0]):
                break
            path.append(node)
            node = self._producers.get(data[0])
        if node is None or not self._is_layer(node):
            raise self._no_head(node)
        return [node, *reversed(path)]

    def _no_head(self, node: NodeProto | None) -> UnsupportedError:
        culprit = f"{node.op_type} {node.output[0]!r}" if node else "the input"
        return UnsupportedError(
            f"{self._model.label} does not end in a dense or 1x1 convolution layer that gives one "
            f"score per class; going back from its output, the first other operator is {culprit}"
        )

    def _class_axes(self) -> dict[str, int]:
        """For each value from the layer's output on, the axis that counts the classes."""
        name = self._layer.output[0]
        axes = {name: 1 if self._layer.op_type == "Conv" else len(self._shape(name)) - 1}
        for node in self._tail:
            source = self._data_inputs(node)[0]
            old, new = self._shape(source), self._shape(node.output[0])
            axes[node.output[0]] = self._moved_axis(node, old, new, axes[source])
        return axes

    def _moved_axis(self, node: NodeProto, old: Shape, new: Shape, axis: int) -> int:
        if node.op_type in SAME_AXES:
            options = [axis + len(new) - len(old)]
        elif node.op_type == "Transpose":
            order = protos.attribute(node, "perm", None)
            options = [order.index(axis) if isinstance(order, list) else len(old) - 1 - axis]
        else:
            before, after = math.prod(old[:axis]), math.prod(old[axis + 1 :])
            options = [
                other
                for other in range(len(new))
                if math.prod(new[:other]) == before or math.prod(new[other + 1 :]) == after
            ]
        options = [other for other in options if new[other] == old[axis]]
        if not options:
            raise self._no_head(node)
        return axis if axis in options and len(old) == len(new) else options[-1]

    def _slots(self) -> Iterator[_Slot]:
        layer = self._layer
        by_row = layer.op_type == "Conv" or protos.attribute(layer, "transB", 0)
        yield _Slot(layer, 1, 0 if by_row else 1, "matrix")
        if any(name and self._shape(name)[-1:] == (self.classes,) for name in layer.input[2:]):
            yield _Slot(layer, 2, -1, "bias")
        for node in self._tail:
            if node.op_type not in ARITHMETIC:
                continue
            position = 1 - list(node.input).index(self._data_inputs(node)[0])
            tensor = self._import.values[node.input[position]]
            if tensor.size > 1 or tensor.role == "bias":
                axis = self._axes[node.output[0]] - len(self._shape(node.output[0]))
                role = "bias" if node.op_type in ("Add", "Sub") else "scale"
                yield _Slot(node, position, axis, role)

    def _weight_behind(self, operand: str) -> str:
        name = operand
        while (node := self._producers.get(name)) and _passes_weights_on(node):
            name = node.input[0]
        if name not in self._model.parameters:
            raise UnsupportedError(f"the head's constant {operand!r} is not a stored weight")
        return name

    def _new_values(self, slot: _Slot, classes: int, start: float, keep: bool) -> Array:
        old = self._import.values[slot.node.input[slot.position]]
        shape = list(old.shape)
        shape[slot.axis] = classes
        values = np.full(shape, start, np.float32)
        if keep:
            kept = widen(self._import.emitter.known(old, "head"), old.quantization)
            values[tuple(slice(size) for size in old.shape)] = kept
        return values

    def _new_target(self, node: NodeProto, classes: int) -> Array | None:
        """A Reshape's target, unless the one that it has leaves the number of classes open."""
        axis = self._axes[node.output[0]]
        target = self._import.emitter.integers(self._import.values[node.input[1]], "shape")
        if target[axis] <= 0:
            return None
        target[axis] = classes
        is_computed = node.input[1] not in protos.stored_tensors(self._graph)
        if is_computed and any(tensor.unknown_axes for tensor in self._model.inputs):
            # The sizes seen here are placeholders: copy those of the input, and infer one more.
            old, new = self._shape(node.input[0]), self._shape(node.output[0])
            others = [other for other in range(len(target)) if other != axis]
            copied = [other for other in others if old[: other + 1] == new[: other + 1]]
            if len(others) - len(copied) > 1:
                raise UnsupportedError(f"the shape of {node.output[0]!r} cannot be rewritten")
            for other in others:
                target[other] = 0 if other in copied else -1
            del node.attribute[:]  # allowzero
        return np.array(target, np.int64)

    def _store(self, name: str, values: Array) -> None:
        protos.add_initializer(self._proto, name, values)
        self._apart.pop(name, None)

    def _store_quantized(self, old: Tensor, values: Array, axis: int) -> str:
        """Store the weight behind a DequantizeLinear, and give that node's output.

        Old classes keep their scales. Those of the new ones hold until training fits others."""
        assert old.quantization is not None
        scale, zero_point = old.quantization.scale, old.quantization.zero_point
        if scale.size not in (1, self.classes):
            raise UnsupportedError(f"the scales of the head's {old.name!r} are not by class")
        shape = () if scale.size == 1 else (values.shape[axis],)
        scale, zero_point = (np.resize(each, shape or 1) for each in (scale, zero_point))
        quantization = Quantization(scale, zero_point, axis % values.ndim)
        parts = ("scale", "zero_point", "dequantized")
        scale_name, zero_name, output = (self._unused_name(f"{old.name}/{p}") for p in parts)
        self._store(old.name, steps_of(values, quantization, old.dtype))
        self._store(scale_name, scale.reshape(shape))
        self._store(zero_name, zero_point.astype(old.dtype).reshape(shape))
        node = helper.make_node(DEQUANTIZE, [old.name, scale_name, zero_name], [output])
        if shape:
            node.attribute.append(helper.make_attribute("axis", quantization.axis))
        self._graph.node.insert(0, node)
        return output

    def _redeclare(self, classes: int) -> None:
        for value in (*self._graph.output, *self._graph.value_info):
            dimensions = value.type.tensor_type.shape.dim
            if self._axes.get(value.name, len(dimensions)) < len(dimensions):
                dimensions[self._axes[value.name]].dim_value = classes

    def _unused_name(self, name: str) -> str:
        return self._import.emitter.unique_name(name)

    def resized(self, classes: int, keep: bool, bias_before_relu: float) -> Model:
        slots = list(self._slots())
        has_relu = any(node.op_type in CLAMPS for node in self._tail)
        if has_relu and not any(slot.role == "bias" for slot in slots):
            raise UnsupportedError(
                "the head has a ReLU and no bias, so new classes could not learn"
            )
        starts = {"matrix": 0.0, "scale": 1.0, "bias": bias_before_relu if has_relu else 0.0}

        # Each new constant goes straight to its reader, in the layout that the reader takes.
        changes: list[tuple[NodeProto, int, str, Array]] = []
        for slot in slots:
            name = self._weight_behind(slot.node.input[slot.position])
            values = self._new_values(slot, classes, starts[slot.role], keep)
            changes.append((slot.node, slot.position, name, values))
        weights = [name for _, _, name, _ in changes]
        for node in self._tail:
            if node.op_type == "Reshape" and (shape := self._new_target(node, classes)) is not None:
                changes.append((node, 1, self._unused_name(f"{node.output[0]}/shape"), shape))

        replaced = {node.input[position] for node, position, _, _ in changes}
        for node, position, _, _ in changes:
            node.input[position] = ""
        gone = protos.remove_unused(self._graph, replaced)
        if shared := [name for name in weights if name not in gone or weights.count(name) > 1]:
            raise UnsupportedError(f"the head shares its weight {shared[0]!r} with another layer")
        class_axes = {name: slot.axis for name, slot in zip(weights, slots, strict=True)}
        for node, position, name, values in changes:
            if name in self._document.scale_owners.values():
                old = self._document.stored[name]
                node.input[position] = self._store_quantized(old, values, class_axes[name])
            else:
                node.input[position] = name
                self._store(name, values)
        self._redeclare(classes)
        return self._imported_again(classes)

    def _imported_again(self, classes: int) -> Model:
        expected = list(self._model.outputs[0].shape)
        expected[self._axes[self._graph.output[0].name]] = classes
        try:
            model = model_from(
                self._proto, self._apart, self._model.label, companions_of(self._model)
            )
        except ModelError as error:
            raise UnsupportedError(f"the nodes after the head need its old size: {error}") from None
        if list(model.outputs[0].shape) != expected:
            raise self._no_head(self._tail[-1])
        return model


class _Appender:
    def __init__(self, proto: ModelProto) -> None:
        self._proto, self._taken = proto, protos.names_in(proto.graph)

    def constant(self, name: str, values: Array) -> str:
        name = protos.claim_name(f"head/{name}", self._taken)
        protos.add_initializer(self._proto, name, values)
        return name

    def node(self, op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        output = protos.claim_name(f"head/{name or op.lower()}", self._taken)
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
    for name in protos.remove_unused(graph, old_outputs):
        apart.pop(name, None)
    return model_from(proto, apart, model.label, companions_of(model))
