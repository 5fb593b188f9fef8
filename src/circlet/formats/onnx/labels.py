"""The lists in which a classifier's file holds the labels of its classes.

No kernel takes text, so a label that is text runs as its place in its list.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from circlet.formats.onnx import protos
from circlet.formats.onnx.messages import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
)
from circlet.support.errors import UnsupportedError

ML = "ai.onnx.ml"
WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,8}")
PASSING_ON = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
"""Their first input's values, as they are."""
ENCODERS = {
    "LabelEncoder": ("keys_int64s", ("values_int64s", "values_strings")),
    "CategoryMapper": ("cats_int64s", ("cats_strings",)),
}


class LabelList(NamedTuple):
    holder: AttributeProto | TensorProto
    output: str
    """The value that holds the labels."""
    keys: AttributeProto | None = None
    """The class of each entry, if the file lists those too."""

    @property
    def is_text(self) -> bool:
        if isinstance(self.holder, TensorProto):
            return bool(self.holder.data_type == TensorProto.STRING)
        return bool(self.holder.type == AttributeProto.STRINGS)

    def read(self) -> list[str]:
        holder = self.holder
        if self.is_text:
            texts = holder.string_data if isinstance(holder, TensorProto) else holder.strings
            labels = [text.decode(errors="replace") for text in texts]
        else:
            values = protos.array_of(holder) if isinstance(holder, TensorProto) else holder.ints
            labels = [str(int(value)) for value in values]
        if self.keys is None:
            return labels
        by_class = dict(zip(self.keys.ints, labels, strict=False))
        return [by_class.get(index, "") for index in range(len(labels))]

    def write(self, labels: Sequence[str]) -> None:
        """A list of numbers holds the places of labels that are no numbers."""
        holder, texts = self.holder, [label.encode(errors="replace") for label in labels]
        are_numbers = all(map(WHOLE_NUMBER.fullmatch, labels))
        numbers = list(map(int, labels) if are_numbers else range(len(labels)))
        if isinstance(holder, TensorProto) and self.is_text:
            holder.string_data[:], holder.dims[:] = texts, [len(texts)]
        elif isinstance(holder, TensorProto):
            values = np.array(numbers).astype(protos.dtype_of(holder.data_type))
            if values.tolist() != numbers:
                raise UnsupportedError(f"the labels do not fit the type of {holder.name!r}")
            holder.CopyFrom(protos.tensor_of(holder.name, values))
        elif self.is_text:
            holder.strings[:] = texts
        else:
            holder.ints[:] = numbers
        if self.keys is not None:
            self.keys.ints[:] = range(len(labels))


def _is_lookup(node: NodeProto) -> bool:
    is_extractor = node.domain == ML and node.op_type == "ArrayFeatureExtractor"
    return (is_extractor or protos.is_standard(node, "Gather")) and len(node.input) == 2


def _is_list(tensor: TensorProto | None) -> bool:
    if tensor is None or len(tensor.dims) != 1:
        return False
    if tensor.data_type == TensorProto.STRING:
        return bool(len(tensor.string_data) == tensor.dims[0])
    has_data = tensor.raw_data or any(getattr(tensor, field) for field in protos.TYPED_FIELDS)
    return bool(has_data) and tensor.data_type in (TensorProto.INT32, TensorProto.INT64)


def label_lists(graph: GraphProto) -> Iterator[LabelList]:
    stored, choices = protos.stored_tensors(graph), set[str]()
    for node in graph.node:
        attributes = {each.name: each for each in node.attribute}
        if not node.output:
            continue
        if protos.is_standard(node, "ArgMax", "TopK"):
            choices.update(node.output[-1:])
        elif protos.is_standard(node, "Cast", *PASSING_ON) and choices.intersection(node.input[:1]):
            choices.update(node.output)
        elif _is_lookup(node) and node.input[1] in choices and _is_list(stored.get(node.input[0])):
            yield LabelList(stored[node.input[0]], node.output[0])
        elif node.domain == ML and node.op_type in ("ZipMap", "LinearClassifier"):
            listed = (each for each in node.attribute if each.name.startswith("classlabels_"))
            yield from (
                LabelList(each, node.output[0]) for each in listed if each.ints or each.strings
            )
        elif node.domain == ML and node.op_type in ENCODERS and choices.intersection(node.input):
            keys, values = ENCODERS[node.op_type]
            for name in attributes.keys() & values if keys in attributes else ():
                yield LabelList(attributes[name], node.output[0], attributes[keys])


def stated_labels(graph: GraphProto, classes: int) -> tuple[str, ...] | None:
    """None unless they tell the classes apart, and say more than their places."""
    for each in label_lists(graph):
        labels = tuple(label.strip() for label in each.read())
        is_sound = len(labels) == len(set(labels)) == classes and all(labels)
        if is_sound and labels != tuple(map(str, range(classes))):
            return labels
    return None


def write_labels(proto: ModelProto, old_classes: int, labels: Sequence[str]) -> None:
    """Into every list that has an entry for each of the old classes."""
    for each in list(label_lists(proto.graph)):
        if len(each.read()) == old_classes:
            each.write(labels)
            for value in (*proto.graph.input, *proto.graph.value_info):
                if value.name == each.holder.name and value.type.tensor_type.shape.dim:
                    value.type.tensor_type.shape.dim[0].dim_value = len(labels)


def text_tables(graph: GraphProto) -> dict[str, int]:
    """The lengths of the stored lists of text that only a choice among the classes reads."""
    tables = (each.holder for each in label_lists(graph) if each.is_text)
    return {each.name: each.dims[0] for each in tables if isinstance(each, TensorProto)}


def text_values(graph: GraphProto) -> set[str]:
    """The names of the values that are text in the file, and places here."""
    found = set(text_tables(graph))
    for node in graph.node:
        lists = (each for each in node.attribute if each.type == AttributeProto.STRINGS)
        gives_text = node.domain == ML and node.op_type != "ZipMap" and any(lists)
        if gives_text or (passes_text_on(node) and found.intersection(node.input[:1])):
            found.update(node.output[:1])
    return found


def passes_text_on(node: NodeProto) -> bool:
    is_cast = protos.is_standard(node, "Cast")
    stays_text = is_cast and protos.attribute(node, "to", 0) == TensorProto.STRING
    return stays_text or _is_lookup(node) or protos.is_standard(node, *PASSING_ON)
