"""Replacing or adding a head in the ONNX graph, so that it still saves as .onnx."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from circlet.analysis.head import ClassConstant, first_result
from circlet.analysis.resizing import Resizing
from circlet.analysis.state import state_outputs
from circlet.analysis.tail import without_state_outputs, without_tail
from circlet.formats.input_shapes import with_input_shapes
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
SPLIT_AS_INPUT_SINCE = 13
WHERE_SINCE = 9
RESIZE_SIZES = 3
"""The position of that input."""


class _Slot(NamedTuple):
    """The input of a node that holds something for each class."""

    node: NodeProto
    position: int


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

    def _slots(self, constant: ClassConstant) -> list[_Slot]:
        """Where the constant meets the data."""
        values, varying = self._import.values, self._import.emitter.varying
        slots = [
            _Slot(node, position)
            for node in self._graph.node
            if any(values.get(name) in varying for name in node.output)
            for position, name in enumerate(node.input)
            if values.get(name) in constant.forms
        ]
        if not slots:
            name = constant.weight.name
            raise UnsupportedError(f"the head's weight {name!r} has no axis of classes")
        return slots

    def _new_values(self, name: str, resizing: Resizing, role: str) -> Array:
        old = self._import.values[name]
        values = np.zeros(old.shape, np.float32)
        if resizing.is_kept(old).any():
            values = widen(self._import.emitter.known(old, "head"), old.quantization)
        values = resizing.values(old, values, role)
        return values.astype(np.float16) if self._import.is_float16_in_file(name) else values

    def _is_open(self, sizes: str) -> bool:
        """Whether those sizes may be known only when the model runs."""
        is_computed = sizes not in protos.stored_tensors(self._graph)
        return is_computed and any(tensor.unknown_axes for tensor in self.graph.inputs)

    def _integers(self, name: str) -> list[int]:
        return self._import.emitter.integers(self._import.values[name], "sizes")

    def _restate(self, node: NodeProto, position: int, name: str, sizes: Sequence[int]) -> None:
        """Others may read the old constant too."""
        old, node.input[position] = node.input[position], self._unused_name(name)
        self._store(node.input[position], np.array(sizes, self._integer_type(old)))
        for gone in protos.remove_unused(self._graph, {old} - {""}):
            self._apart.pop(gone, None)

    def _integer_type(self, name: str) -> type[np.integer[Any]]:
        """A Slice's bounds must all have one type."""
        stored = protos.stored_tensors(self._graph).get(name)
        return np.int32 if stored and stored.data_type == TensorProto.INT32 else np.int64

    def _override(self, node: NodeProto, position: int, is_class_axis: Array, size: int) -> None:
        """Of computed sizes, only that of the classes."""
        if protos.opset_of(self._proto) < WHERE_SINCE:
            raise UnsupportedError(f"the shape of {node.output[0]!r} cannot be rewritten")
        old, new = node.input[position], self._unused_name(f"{node.output[0]}/sizes")
        mask, count = (self._unused_name(f"{new}/{part}") for part in ("mask", "classes"))
        self._store(mask, is_class_axis)
        self._store(count, np.array([size], np.int64))
        node.input[position] = new
        choice = make_node("Where", [mask, count, old], [new])
        self._graph.node.insert(list(self._graph.node).index(node), choice)

    def _restate_target(self, node: NodeProto, axes: Mapping[str, int], size: int) -> None:
        """A Reshape's, unless it leaves the number of classes open."""
        target, axis = self._integers(node.input[1]), axes[node.output[0]]
        if target[axis] <= 0:
            return
        target[axis] = size
        if self._is_open(node.input[1]):
            # The sizes seen here are placeholders: copy those of the input, and infer one more.
            old, new = self._shape(node.input[0]), self._shape(node.output[0])
            others = [other for other in range(len(target)) if other != axis]
            copied = [other for other in others if old[: other + 1] == new[: other + 1]]
            # A single class looks like any other size of 1, but will not stay one.
            copied = [other for other in copied if other != axes.get(node.input[0])]
            # Open heights and widths may be equal by chance, here.
            has_open_sides = any(set(x.unknown_axes) - {0} for x in self.graph.inputs)
            if len(others) - len(copied) > 1 or (has_open_sides and len(others) > 1):
                self._override(node, 1, np.arange(len(target)) == axis, size)
                return
            for other in others:
                target[other] = 0 if other in copied else -1
            del node.attribute[:]  # allowzero
        self._restate(node, 1, f"{node.output[0]}/shape", target)

    def _restate_sizes(self, node: NodeProto, axis: int, size: int) -> None:
        """A Resize's, where they count the classes too."""
        old = node.input[RESIZE_SIZES] if len(node.input) > RESIZE_SIZES else ""
        if not old or not self._import.values[old].size:
            return
        rank = len(self._shape(node.output[0]))
        is_class_axis = np.array(protos.attribute(node, "axes", range(rank))) % rank == axis
        if not is_class_axis.any():
            return
        if self._is_open(old):
            self._override(node, RESIZE_SIZES, is_class_axis, size)
        else:
            sizes = np.where(is_class_axis, size, self._integers(old)).tolist()
            self._restate(node, RESIZE_SIZES, f"{node.output[0]}/sizes", sizes)

    def _listed(self, node: NodeProto, name: str, position: int) -> list[int]:
        """What older opsets have as an attribute, and newer ones as an input."""
        if position < len(node.input) and node.input[position]:
            return self._integers(node.input[position])
        return list(protos.attribute(node, name, ()))

    def _relist(self, node: NodeProto, name: str, position: int, values: list[int]) -> None:
        if attribute := next((each for each in node.attribute if each.name == name), None):
            attribute.ints[:] = values
        else:
            self._restate(node, position, f"{node.output[0]}/{name}", values)

    def _restate_bounds(self, node: NodeProto, resizing: Resizing) -> None:
        """A Slice's."""
        x = self._import.values[node.input[0]]
        for position, name in enumerate(("starts", "ends"), 1):
            old = self._listed(node, name, position)
            axes = self._listed(node, "axes", 3) or range(len(old))
            new = [
                resizing.moved(x, bound) if axis % x.rank == resizing.axes[x] % x.rank else bound
                for axis, bound in zip(axes, old, strict=True)
            ]
            if new != old:
                self._relist(node, name, position, new)

    def _restate_parts(self, node: NodeProto, resizing: Resizing) -> None:
        """A Split's. Parts that were equal may no longer be."""
        x = self._import.values[node.input[0]]
        axis = resizing.axes[x] % x.rank
        if protos.attribute(node, "axis", 0) % x.rank != axis:
            return
        parts = resizing.parts(x, [self._shape(name)[axis] for name in node.output])
        del node.attribute[:]
        node.attribute.append(make_attribute("axis", axis))
        if protos.opset_of(self._proto) < SPLIT_AS_INPUT_SINCE:
            node.attribute.append(make_attribute("split", parts))
        else:
            node.input.extend([""] * (2 - len(node.input)))
            self._restate(node, 1, f"{node.output[0]}/split", parts)

    def _store(self, name: str, values: Array) -> None:
        protos.add_initializer(self._proto, name, values)
        self._apart.pop(name, None)

    def _store_quantized(self, old: Tensor, values: Array, form: Tensor, resizing: Resizing) -> str:
        """Store the weight behind a DequantizeLinear, and give that node's output.

        Old classes keep their scales. Those of the new ones hold until training fits others."""
        assert old.quantization is not None
        scale, zero_point = old.quantization.scale, old.quantization.zero_point
        axis = resizing.axes[form]
        if scale.size not in (1, form.shape[axis]):
            raise UnsupportedError(f"the scales of the head's {old.name!r} are not by class")
        shape = () if scale.size == 1 else (values.shape[axis],)
        if shape:
            scale, zero_point = (resizing.spread(form, each) for each in (scale, zero_point))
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

    def _redeclare(self, axes: Mapping[str, int], sizes: Mapping[str, int]) -> None:
        for value in (*self._graph.output, *self._graph.value_info):
            dimensions = value.type.tensor_type.shape.dim
            if axes.get(value.name, len(dimensions)) < len(dimensions):
                dimensions[axes[value.name]].dim_value = sizes[value.name]

    def _unused_name(self, name: str) -> str:
        return self._import.emitter.unique_name(name)

    def _resize_constants(self, resizing: Resizing) -> None:
        """Each new constant goes straight to its readers, in the layout that they take."""
        changes: list[tuple[list[_Slot], str, Tensor, Array]] = []
        attributes = protos.all_weight_attributes(self._graph)
        for constant in resizing.constants:
            if attribute := attributes.get(constant.weight.name):  # a row for each class
                count = len(attribute.floats) // resizing.old * resizing.new
                new = np.full(count, resizing.first_values[constant.role]).tolist()
                kept_values = list(attribute.floats) if resizing.keeps else []
                attribute.floats[:] = kept_values + new[len(kept_values) :]
            elif constant.role != "filler":
                slots = self._slots(constant)
                read = slots[0].node.input[slots[0].position]
                values = self._new_values(read, resizing, constant.role)
                changes.append((slots, constant.weight.name, self._import.values[read], values))

        replaced = set()
        for node, position in (slot for slots, *_ in changes for slot in slots):
            replaced.add(node.input[position])
            node.input[position] = ""
        gone = protos.remove_unused(self._graph, replaced)
        for slots, name, form, values in changes:
            # The translation leaves out the nodes that no output needs, but the file keeps them.
            if name not in gone:
                raise UnsupportedError(f"the head shares its weight {name!r} with another layer")
            if name in self._document.scale_owners.values():
                read = self._store_quantized(self._document.stored[name], values, form, resizing)
            else:
                self._store(read := name, values)
            for node, position in slots:
                node.input[position] = read

    def resized(self, resizing: Resizing) -> Model:
        if resizing.turning:
            raise UnsupportedError(
                f"{self._model.label} cannot get other classes: {resizing.turning[0].describe()} "
                "stands for a transpose, which is right only for a single class"
            )
        found = {name: x for name, x in self._import.values.items() if x in resizing.axes}
        axes = {name: resizing.axes[x] % x.rank for name, x in found.items()}
        sizes = {name: resizing.size(x) for name, x in found.items()}
        self._resize_constants(resizing)
        for node in [node for node in self._graph.node if node.input and node.input[0] in found]:
            out = node.output[0]
            if protos.is_standard(node, "Reshape") and out in found:
                self._restate_target(node, axes, sizes[out])
            elif protos.is_standard(node, "Resize") and out in found:
                self._restate_sizes(node, axes[out], sizes[out])
            elif protos.is_standard(node, "Slice"):
                self._restate_bounds(node, resizing)
            elif protos.is_standard(node, "Split"):
                self._restate_parts(node, resizing)
        self._redeclare(axes, sizes)
        write_labels(self._proto, resizing.old, [str(index) for index in range(resizing.new)])
        return self._imported_again(resizing)

    def _imported_again(self, resizing: Resizing) -> Model:
        expected = list(map(resizing.shape, _results(self.graph)))
        self._document.spelling.fold(self._proto, self._apart)
        try:
            model = model_from(
                self._proto, self._apart, self._model.label, companions_of(self._model)
            )
            for wanted, result in zip(expected, _results(model.graph), strict=False):
                require(result.shape == wanted, f"they give the shape {result.shape}")
        except ModelError as error:
            raise UnsupportedError(f"the nodes after the head need its old size: {error}") from None
        were_fixed = {x.name: x.shape for x in self._model.inputs if not x.unknown_axes}
        still_open = [x.name for x in model.inputs if x.unknown_axes and x.name in were_fixed]
        return with_input_shapes(model, {name: were_fixed[name] for name in still_open})


def _results(graph: Graph) -> tuple[Tensor, ...]:
    return without_state_outputs(without_tail(graph)).outputs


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
        if protos.opset_of(self._proto) < AXES_AS_INPUT_SINCE:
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
