"""Replacing or adding a classifier's head in the ONNX graph, so that it still saves as .onnx."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from circlet.analysis.head import ClassConstant, Head, first_result
from circlet.analysis.state import state_outputs
from circlet.analysis.tail import without_state_outputs, without_tail
from circlet.formats.onnx import protos
from circlet.formats.onnx.document import document_from
from circlet.formats.onnx.labels import label_lists, write_labels
from circlet.formats.onnx.messages import (
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    make_attribute,
    make_node,
    make_tensor_type,
)
from circlet.formats.onnx.qdq.scales import DEQUANTIZE, steps_of
from circlet.formats.onnx.reader import import_with_placeholders, model_from
from circlet.formats.onnx.writer import trained_parts
from circlet.ir import Array, Graph, Model, Quantization, Shape, Tensor
from circlet.ir.model import companions_of
from circlet.ir.storage import widen
from circlet.ops.registry import require
from circlet.support.errors import ModelError, UnsupportedError

AXES_AS_INPUT_SINCE = 18
RESIZE_SIZES = 3
"""The position of that input."""


class _Slot(NamedTuple):
    """The input of a node that holds something for each class."""

    node: NodeProto
    position: int
    axis: int


class HeadEditor:
    """A copy of the user's graph, which `resized` uses up."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._proto, self._apart = trained_parts(model, "given a new head")
        self._graph = self._proto.graph
        self._document = document_from(self._proto, self._apart)
        self._import = import_with_placeholders(self._document)
        self.graph = self._import.graph
        """The translation in which to find the head. Its tensors lead back to the file's values."""
        found = (self._import.values.get(each.output) for each in label_lists(self._graph))
        self.labels = list(filter(None, found))
        """The tensors in it that lists of labels give."""

    def _shape(self, name: str) -> Shape:
        return self._import.values[name].shape

    def _slot(self, constant: ClassConstant) -> _Slot:
        """Where the constant meets the data."""
        values, varying = self._import.values, self._import.emitter.varying
        for node in self._graph.node:
            if any(values.get(name) in varying for name in node.output):
                for position, name in enumerate(node.input):
                    if name in values and values[name] in constant.forms:
                        return _Slot(node, position, constant.forms[values[name]])
        raise UnsupportedError(f"the head's weight {constant.weight.name!r} has no axis of classes")

    def _new_values(self, slot: _Slot, classes: int, start: float, keep: bool) -> Array:
        old = self._import.values[slot.node.input[slot.position]]
        shape = list(old.shape)
        shape[slot.axis] = classes
        values = np.full(shape, start, np.float32)
        if keep:
            kept = widen(self._import.emitter.known(old, "head"), old.quantization)
            values[tuple(slice(size) for size in old.shape)] = kept
        is_half = self._import.is_float16_in_file(slot.node.input[slot.position])
        return values.astype(np.float16) if is_half else values

    def _new_target(self, node: NodeProto, axes: Mapping[str, int], classes: int) -> Array | None:
        """A Reshape's target, unless the one that it has leaves the number of classes open."""
        target = self._import.emitter.integers(self._import.values[node.input[1]], "shape")
        axis = axes[node.output[0]]
        if target[axis] <= 0:
            return None
        target[axis] = classes
        is_computed = node.input[1] not in protos.stored_tensors(self._graph)
        if is_computed and any(tensor.unknown_axes for tensor in self._model.inputs):
            # The sizes seen here are placeholders: copy those of the input, and infer one more.
            old, new = self._shape(node.input[0]), self._shape(node.output[0])
            others = [other for other in range(len(target)) if other != axis]
            copied = [other for other in others if old[: other + 1] == new[: other + 1]]
            # A single class looks like any other size of 1, but will not stay one.
            copied = [other for other in copied if other != axes.get(node.input[0])]
            if len(others) - len(copied) > 1:
                raise UnsupportedError(f"the shape of {node.output[0]!r} cannot be rewritten")
            for other in others:
                target[other] = 0 if other in copied else -1
            del node.attribute[:]  # allowzero
        return np.array(target, np.int64)

    def _restate_sizes(self, node: NodeProto, axis: int, classes: int) -> None:
        """A Resize's sizes, where they count the classes too."""
        old = node.input[RESIZE_SIZES] if len(node.input) > RESIZE_SIZES else ""
        if not old or not self._import.values[old].size:
            return
        rank = len(self._shape(node.output[0]))
        listed = next((each.ints for each in node.attribute if each.name == "axes"), range(rank))
        is_class_axis = np.array(listed) % rank == axis
        if not is_class_axis.any():
            return
        new = node.input[RESIZE_SIZES] = self._unused_name(f"{node.output[0]}/sizes")
        is_computed = old not in protos.stored_tensors(self._graph)
        if is_computed and any(tensor.unknown_axes for tensor in self._model.inputs):
            # The other sizes are known only when the model runs.
            mask, count = (self._unused_name(f"{new}/{part}") for part in ("mask", "classes"))
            self._store(mask, is_class_axis)
            self._store(count, np.array([classes], np.int64))
            choice = make_node("Where", [mask, count, old], [new])
            self._graph.node.insert(list(self._graph.node).index(node), choice)
            return
        sizes = self._import.emitter.integers(self._import.values[old], "sizes")
        self._store(new, np.where(is_class_axis, classes, sizes).astype(np.int64))
        for name in protos.remove_unused(self._graph, {old}):
            self._apart.pop(name, None)

    def _store(self, name: str, values: Array) -> None:
        protos.add_initializer(self._proto, name, values)
        self._apart.pop(name, None)

    def _store_quantized(self, old: Tensor, values: Array, axis: int, old_classes: int) -> str:
        """Store the weight behind a DequantizeLinear, and give that node's output.

        Old classes keep their scales. Those of the new ones hold until training fits others."""
        assert old.quantization is not None
        scale, zero_point = old.quantization.scale, old.quantization.zero_point
        if scale.size not in (1, old_classes):
            raise UnsupportedError(f"the scales of the head's {old.name!r} are not by class")
        shape = () if scale.size == 1 else (values.shape[axis],)
        scale, zero_point = (np.resize(each, shape or 1) for each in (scale, zero_point))
        quantization = Quantization(scale, zero_point, axis % values.ndim)
        parts = ("scale", "zero_point", "dequantized")
        scale_name, zero_name, output = (self._unused_name(f"{old.name}/{p}") for p in parts)
        self._store(old.name, steps_of(values, quantization, old.dtype))
        self._store(scale_name, scale.reshape(shape))
        self._store(zero_name, zero_point.astype(old.dtype).reshape(shape))
        node = make_node(DEQUANTIZE, [old.name, scale_name, zero_name], [output])
        if shape:
            node.attribute.append(make_attribute("axis", quantization.axis))
        self._graph.node.insert(0, node)
        return output

    def _redeclare(self, axes: Mapping[str, int], classes: int) -> None:
        for value in (*self._graph.output, *self._graph.value_info):
            dimensions = value.type.tensor_type.shape.dim
            if axes.get(value.name, len(dimensions)) < len(dimensions):
                dimensions[axes[value.name]].dim_value = classes

    def _unused_name(self, name: str) -> str:
        return self._import.emitter.unique_name(name)

    def resized(self, head: Head, classes: int, starts: Mapping[str, float], keep: bool) -> Model:
        """`starts` has the value for new classes, by the role of a constant."""
        found = self._import.values.items()
        axes = {name: head.axes[x] % x.rank for name, x in found if x in head.axes}

        # Each new constant goes straight to its reader, in the layout that the reader takes.
        changes: list[tuple[_Slot, str, Array]] = []
        attributes = protos.all_weight_attributes(self._graph)
        for constant in head.constants:
            if attribute := attributes.get(constant.weight.name):  # a row for each class
                new = [starts[constant.role]] * (len(attribute.floats) // head.classes * classes)
                kept_values = list(attribute.floats) if keep else []
                attribute.floats[:] = kept_values + new[len(kept_values) :]
            elif constant.role != "filler":
                slot = self._slot(constant)
                values = self._new_values(slot, classes, starts[constant.role], keep)
                changes.append((slot, constant.weight.name, values))
        weights = [name for _, name, _ in changes]
        for node in self._graph.node:
            if protos.is_standard(node, "Reshape") and (output := node.output[0]) in axes:
                target = self._new_target(node, axes, classes)
                if target is not None:
                    name = self._unused_name(f"{output}/shape")
                    changes.append((_Slot(node, 1, axes[output]), name, target))

        replaced = {slot.node.input[slot.position] for slot, _, _ in changes}
        for slot, _, _ in changes:
            slot.node.input[slot.position] = ""
        gone = protos.remove_unused(self._graph, replaced)
        # The translation leaves out the nodes that no output needs, but the file keeps them.
        if shared := [name for name in weights if name not in gone]:
            raise UnsupportedError(f"the head shares its weight {shared[0]!r} with another layer")
        for (node, position, axis), name, values in changes:
            if name in self._document.scale_owners.values():
                old = self._document.stored[name]
                node.input[position] = self._store_quantized(old, values, axis, head.classes)
            else:
                node.input[position] = name
                self._store(name, values)
        for node in list(self._graph.node):
            if protos.is_standard(node, "Resize") and node.output[0] in axes:
                self._restate_sizes(node, axes[node.output[0]], classes)
        self._redeclare(axes, classes)
        write_labels(self._proto, head.classes, [str(index) for index in range(classes)])
        return self._imported_again(head.axes[_scores(self.graph)], classes)

    def _imported_again(self, axis: int, classes: int) -> Model:
        expected = list(_scores(self._model.graph).shape)
        expected[axis] = classes
        self._document.spelling.fold(self._proto, self._apart)
        try:
            model = model_from(
                self._proto, self._apart, self._model.label, companions_of(self._model)
            )
            shape = _scores(model.graph).shape
            require(list(shape) == expected, f"they give the shape {shape}")
        except ModelError as error:
            raise UnsupportedError(f"the nodes after the head need its old size: {error}") from None
        return model


def _scores(graph: Graph) -> Tensor:
    return without_state_outputs(without_tail(graph)).outputs[0]


class _Appender:
    def __init__(self, proto: ModelProto) -> None:
        self._proto, self._taken = proto, protos.names_in(proto.graph)

    def constant(self, name: str, values: Array) -> str:
        name = protos.claim_name(f"head/{name}", self._taken)
        protos.add_initializer(self._proto, name, values)
        return name

    def node(self, op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        output = protos.claim_name(f"head/{name or op.lower()}", self._taken)
        self._proto.graph.node.append(make_node(op, inputs, [output], **attributes))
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
    features = first_result(model.graph)
    read = next((value for value in graph.output if value.name == features.name), graph.output[0])
    x, old_outputs = read.name, {value.name for value in graph.output}
    if read.type.tensor_type.elem_type == TensorProto.FLOAT16:
        x = g.node("Cast", x, to=TensorProto.FLOAT)
    if mask:
        kept = g.node("Cast", mask, to=TensorProto.FLOAT)
        kept = g.node("Reshape", kept, g.constant("shape", np.array([0, 0, 1], np.int64)))
        x = g.node("Div", g.mean(g.node("Mul", x, kept), pooled), g.mean(kept, pooled))
    elif pooled:
        x = g.mean(x, pooled)
    weights = g.constant("weights", np.zeros((classes, features.shape[axis]), np.float32))
    bias = g.constant("bias", np.zeros(classes, np.float32))
    logits = g.node("Gemm", x, weights, bias, transB=1, name="logits")
    scores = g.node("Softmax", logits, axis=1, name="scores")

    declared = ValueInfoProto(
        name=scores, type=make_tensor_type(TensorProto.FLOAT, [None, classes])
    )
    for batch in read.type.tensor_type.shape.dim[:1]:
        declared.type.tensor_type.shape.dim[0].CopyFrom(batch)
    names = {tensor.name for tensor in state_outputs(model.graph)}
    state = [copy.deepcopy(value) for value in graph.output if value.name in names]
    del graph.output[:]
    graph.output.extend([declared, *state])
    for name in protos.remove_unused(graph, old_outputs):
        apart.pop(name, None)
    return model_from(proto, apart, model.label, companions_of(model))
