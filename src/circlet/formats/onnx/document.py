"""The user's file, as a model keeps it."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from circlet.formats.onnx import protos
from circlet.formats.onnx.integer.spelling import Spelling, spell_as_qdq
from circlet.formats.onnx.messages import GraphProto, ModelProto, NodeProto, TensorProto
from circlet.formats.onnx.neutral import neutral_constants
from circlet.formats.onnx.qdq.scales import find_quantized_weights
from circlet.ir import FLOAT32, Array, Model, Tensor
from circlet.ir.tensor import Imported, is_stored
from circlet.support.errors import ModelError, UnsupportedError

FORMAT = "onnx"

Apart = dict[str, Array | None]
"""By name, the bytes of the tensors whose messages hold none. None is an offline tensor."""


@dataclass(frozen=True, eq=False)
class Document:
    proto: ModelProto
    """Never changed. Its operators on integers are spelled in QDQ form."""
    stored: Mapping[str, Tensor]
    """The file's constants by name, with the values that they were loaded or bound with."""
    apart: frozenset[str] = frozenset()
    """The tensors whose bytes are not in `proto`: large ones, and offline ones."""
    structural: frozenset[str] = frozenset()
    """The constants, other than parameters, whose values decided the translation."""
    scale_owners: Mapping[str, str] = field(default_factory=dict)
    """By the output of a quantizing or dequantizing node, the constant whose scale it holds."""
    copies: Mapping[str, str | None] = field(default_factory=dict)
    """The weights that only a merged decoder's side with a cache reads, and their originals."""
    unrounded: Mapping[str, Tensor] = field(default_factory=dict)
    """The float constants that are quantized in `stored`, as the file has them."""
    spelling: Spelling = field(default_factory=Spelling)
    """The way back from `proto` to the file's own operators."""
    block_weights: dict[tuple[object, ...], Tensor] = field(default_factory=dict)
    """By what they are made of, so that the translations for all shapes share them."""

    def with_constants(self, tensors: Iterable[Tensor]) -> "Document":
        # A rewrite may have left a name on another tensor, but then nothing is saved from here.
        changed = {tensor.name: tensor for tensor in tensors if is_stored(tensor)}
        return replace(self, stored={**self.stored, **changed})


def _stored_tensor(name: str, proto: TensorProto, apart: Apart) -> Tensor:
    raw = apart.get(name)
    if raw is None and name in apart:
        shape, dtype = protos.shape_of(proto), protos.dtype_of(proto.data_type)
        return Tensor(name, shape, dtype, origin=Imported(None, stored=True), is_offline=True)
    try:
        values = protos.array_of(proto, raw)
    except UnsupportedError:
        packed = protos.storage_type(proto.data_type)
        if raw is None and packed.bits == 4 and proto.int32_data:  # a byte in each
            raw = np.array(proto.int32_data).astype(np.uint8)
        raw = np.frombuffer(proto.raw_data, np.uint8) if raw is None else raw
        return Tensor(name, tuple(proto.dims), raw.dtype, raw, packed=packed)
    return Tensor(name, values.shape, values.dtype, values, origin=Imported(values, stored=True))


def document_from(proto: ModelProto, apart: Apart) -> Document:
    """It takes over `proto`."""
    if proto.graph.sparse_initializer:
        raise UnsupportedError("sparse initializers are not supported")
    if not all(isinstance(name, str) for name in protos.stored_tensors(proto.graph)):
        raise ModelError("a tensor's name is not text")
    spelling = spell_as_qdq(proto, apart)
    tensors = protos.stored_tensors(proto.graph)
    stored = {name: _stored_tensor(name, each, apart) for name, each in tensors.items()}
    for tensor in neutral_constants(proto.graph, stored):
        tensor.role = "neutral"
    quantized, outside = find_quantized_weights(proto.graph, stored), frozenset(apart) & set(stored)
    unrounded = {name: stored[name] for name in quantized.tensors if stored[name].dtype == FLOAT32}
    stored |= quantized.tensors
    for name, attribute in protos.all_weight_attributes(proto.graph).items():
        if name in stored:
            raise ModelError(f"{name!r} is defined twice")
        values = np.array(attribute.floats, FLOAT32)
        stored[name] = Tensor(name, values.shape, FLOAT32, values, origin=Imported(values, True))
    return Document(
        proto,
        stored,
        outside,
        scale_owners=quantized.owners,
        unrounded=unrounded,
        spelling=spelling,
    )


def document_of(model: Model, purpose: str) -> Document:
    """The file behind a model whose graph is still the translation of it."""
    if model.source is None or model.source.format != FORMAT:
        raise UnsupportedError(
            f"{model.label} was not loaded from an ONNX file, so it cannot be {purpose}; "
            "use .tflite or .circle"
        )
    if model.restructured:
        raise UnsupportedError(
            f"{model.label} has been rewritten and no longer matches its ONNX graph, so it cannot "
            f"be {purpose}; use the model as it was loaded, or save it as .tflite or .circle"
        )
    document: Document = model.source.document
    return document


def current_tensors(model: Model, document: Document) -> dict[str, Tensor]:
    """The file's constants, with the values that training has given them."""
    held = {tensor.name: tensor for tensor in model.graph.tensors if is_stored(tensor)}
    tensors = {**document.stored, **held}
    for name, original in document.copies.items():
        if original in held and name not in held:
            tensors[name] = replace(held[original], name=name, origin=tensors[name].origin)
    return tensors


def _holds_weights(graph: GraphProto) -> bool:
    own = protos.own_tensors(graph).values()
    return any(map(protos.can_be_inner_weight, own)) or bool(protos.inner_weights(graph))


def _inner_structure(graph: GraphProto) -> list[Any]:
    own = protos.own_tensors(graph)
    weights = {name for name, tensor in own.items() if protos.can_be_inner_weight(tensor)}
    others = (tensor for tensor in graph.initializer if tensor.name not in weights)
    return [
        [value.name for value in graph.input],
        [tensor.SerializeToString(deterministic=True).hex() for tensor in others],
        [_node_structure(node, weights) for node in graph.node],
        [value.name for value in graph.output],
    ]


def _node_structure(node: NodeProto, stored: Collection[str]) -> list[Any]:
    is_stored_tensor = any(name in stored for name in node.output)
    attributes = () if is_stored_tensor else node.attribute
    options = {each.name: each.SerializeToString(deterministic=True).hex() for each in attributes}
    # The graphs that hold weights are listed without their values, as the main graph is.
    options |= {
        each.name: json.dumps(_inner_structure(each.g))
        for each in attributes
        if each.HasField("g") and _holds_weights(each.g)
    }
    options |= {
        each.name: str(len(each.floats)) for each in protos.weight_attributes(node).values()
    }
    return [node.domain, node.op_type, list(node.input), list(node.output), options]


def structure_of(document: Document) -> list[Any]:
    """All that decides what the file computes, but for the values of its tensors, as plain data."""
    proto, graph = document.proto, document.proto.graph
    return [
        {entry.domain: entry.version for entry in proto.opset_import},
        [[value.name, protos.declared_dimensions(value)] for value in protos.data_inputs(graph)],
        {name: list(tensor.dims) for name, tensor in protos.stored_tensors(graph).items()},
        [_node_structure(node, document.stored) for node in graph.node],
        [[_node_structure(node, document.stored) for node in f.node] for f in proto.functions],
        [value.name for value in graph.output],
    ]
