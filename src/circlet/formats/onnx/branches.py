"""Side branches in the ONNX graph itself, so that the model still saves as .onnx."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.analysis.branches import Branch, Factors, factor_names, find_branches
from circlet.analysis.layers import model_of
from circlet.formats.onnx import protos
from circlet.formats.onnx.document import Document, current_tensors, document_from, document_of
from circlet.formats.onnx.importer import Importer
from circlet.formats.onnx.integer.forms import DYNAMIC
from circlet.formats.onnx.messages import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    make_node,
)
from circlet.formats.onnx.qdq.scales import DEQUANTIZE
from circlet.formats.onnx.writer import mark_trained_base, trained_parts
from circlet.ir import Array, Model, Tensor
from circlet.ir.blocks import Store
from circlet.ir.model import require_weights
from circlet.ir.storage import bytes_of, stored_values
from circlet.ir.tensor import Imported
from circlet.quant.rounding import rounded
from circlet.support.errors import UnsupportedError

PURPOSE = "given side branches"
PASSING_ON = ("Transpose", "Reshape", "Identity", "Cast", DEQUANTIZE)
FACTOR_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)


class Place(NamedTuple):
    """A node that multiplies its first input by a stored weight."""

    graph: GraphProto
    position: int
    weight: str
    data_type: int
    """Of the product."""
    data: str
    """What its branch reads: the first input, before any dynamic quantization."""

    @property
    def node(self) -> NodeProto:
        node: NodeProto = self.graph.node[self.position]
        return node


def _is_on_blocks(node: NodeProto) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits")


def _is_plain_product(node: NodeProto) -> bool:
    if protos.is_standard(node, "Gemm"):
        return protos.attribute(node, "alpha", 1) == 1 and not protos.attribute(node, "transA", 0)
    return protos.is_standard(node, "MatMul") or _is_on_blocks(node)


class _Weights:
    """A *form* is the name of the stored tensor that a value passes on, and the value's type."""

    def __init__(self, graph: GraphProto) -> None:
        self._messages = protos.stored_tensors(graph)
        self._names = {id(message): name for name, message in self._messages.items()}

    def places(self, graph: GraphProto, outer: Mapping[str, tuple[str, int]]) -> Iterator[Place]:
        own = protos.own_tensors(graph)
        forms = dict(outer) | {
            name: (self._names[id(message)], message.data_type)
            for name, message in own.items()
            if id(message) in self._names
        }
        unrounded: dict[str, str] = {}
        for position, node in enumerate(graph.node):
            if protos.is_standard(node, DYNAMIC):
                unrounded[node.output[0]] = node.input[0]
            elif protos.is_standard(node, DEQUANTIZE) and node.input[0] in unrounded:
                unrounded[node.output[0]] = unrounded[node.input[0]]
            first, second, third = map(forms.get, [*node.input, "", "", ""][:3])
            if first and protos.is_standard(node, *PASSING_ON):
                is_scaled = second and node.op_type == DEQUANTIZE
                kept = second[1] if second and is_scaled else first[1]
                data_type = protos.attribute(node, "to", protos.attribute(node, "output_dtype", 0))
                forms[node.output[0]] = first[0], data_type or kept
            elif second and _is_plain_product(node):
                typed = third if third and _is_on_blocks(node) else second
                data = unrounded.get(node.input[0], node.input[0])
                yield Place(graph, position, second[0], typed[1], data)
            for inner in protos.subgraphs(node):
                yield from self.places(inner, forms)


def find_places(graph: GraphProto, document: Document) -> list[Place]:
    """A merged decoder's two sides each have one, under the name of the same weight."""
    places = _Weights(graph).places(graph, {})
    return [
        each._replace(weight=document.copies.get(each.weight) or each.weight) for each in places
    ]


def weights_with_places(model: Model) -> set[str]:
    document = document_of(model, PURPOSE)
    main, spelled = document.proto.graph, document.spelling.spelled
    originals = (document.spelling.originals or {}).values()
    made_up = {name for each in spelled for name in each.made}
    made_up.difference_update(name for node in originals for name in node.output)
    places = find_places(main, document)
    unfit = {
        place.weight
        for place in places
        if place.data_type not in FACTOR_TYPES
        or place.data in made_up
        or (spelled and place.graph is not main)
    }
    return {place.weight for place in places} - unfit


def stored_factors(model: Model, purpose: str) -> dict[str, Branch]:
    """By the name of its weight, each branch as the file would hold it: [in, rank], [rank, out]."""
    document, found = document_of(model, purpose), find_branches(model.graph)
    if not found:
        raise UnsupportedError(
            f"{model.label} cannot be {purpose}: it has no side branches. LoRA gives those to "
            "language models and to weights in blocks, and merges into other layers"
        )
    require_weights(model)
    placed = {place.weight for place in find_places(document.proto.graph, document)}
    for tensor in (each for weight, branch in found.items() for each in (weight, *branch)):
        if tensor.name not in placed:
            raise UnsupportedError(
                f"{model.label} cannot be {purpose}: no plain product reads {tensor.name!r}"
            )
    return {weight.name: Branch(rounded(a), rounded(b)) for weight, (a, b) in found.items()}


def _insert_branch(place: Place, taken: set[str]) -> None:
    """The sum takes over the product's name, so that its readers stay as they are."""
    node, (a, b) = place.node, factor_names(place.weight)
    x, y = place.data, node.output[0]
    parts = ("base", "lora_a", "lora_b")
    base, narrow, change = (protos.claim_name(f"{y}/{part}", taken) for part in parts)
    node.output[0] = base
    branch = [
        make_node("MatMul", [x, a], [narrow]),
        make_node("MatMul", [narrow, b], [change]),
        make_node("Add", [base, change], [y]),
    ]
    for position, new in enumerate(branch, place.position + 1):
        new.name = f"{new.output[0]}/{new.op_type}"
        place.graph.node.insert(position, new)


def _factor(name: str, values: Array, data_type: int, store: Store) -> Tensor:
    dtype = protos.TYPES[data_type]
    if dtype != values.dtype:
        blank = Tensor(name, values.shape, dtype, np.zeros(values.shape, dtype), master=values)
        values = np.asarray(rounded(blank).data)
    data = store.copy(values)
    return Tensor(name, data.shape, dtype, data, origin=Imported(data, stored=True))


def _folded_places(places: list[Place], document: Document, graph: GraphProto) -> list[Place]:
    """The same among the file's own operators on integers: where each one's result is made."""
    originals = document.spelling.originals or {}
    results = {
        each.operator: originals[each.site.nodes[-1]].output[0]
        for each in document.spelling.spelled
    }
    positions = {name: index for index, node in enumerate(graph.node) for name in node.output}
    moved = []
    for place in places:
        product = place.node.output[0]
        moved.append(place._replace(graph=graph, position=positions[results.get(product, product)]))
    return sorted(moved, key=lambda place: place.position)


def _add_branches(
    proto: ModelProto, places: list[Place], branches: Mapping[str, Factors]
) -> dict[str, Tensor]:
    """Gives the factors, whose bytes stay apart."""
    places = [place for place in places if place.weight in branches]
    taken = protos.names_in(proto.graph)
    for place in reversed(places):
        _insert_branch(place, taken)
    store = Store(factor.nbytes for factors in branches.values() for factor in factors)
    added = {}
    for weight, data_type in {place.weight: place.data_type for place in places}.items():
        for name, values in zip(factor_names(weight), branches[weight], strict=True):
            added[name] = _factor(name, values.T, data_type, store)
            # Without its bytes, which protobuf would copy.
            message = TensorProto(name=name, dims=added[name].shape, data_type=data_type)
            protos.declare_initializer(proto, message)
    return added


def with_branches(model: Model, branches: Mapping[Tensor, Factors]) -> Model:
    old = document_of(model, PURPOSE)
    by_name = {weight.name: factors for weight, factors in branches.items()}
    if old.spelling.spelled:  # the way back holds only for the nodes that were spelled
        proto, apart = trained_parts(model, PURPOSE)
        mark_trained_base(proto, model)
        places = _folded_places(find_places(old.proto.graph, old), old, proto.graph)
        added = _add_branches(proto, places, by_name)
        apart |= {name: bytes_of(stored_values(factor)) for name, factor in added.items()}
        document = replace(document_from(proto, apart), structural=old.structural)
    else:
        proto = ModelProto()
        proto.CopyFrom(old.proto)
        added = _add_branches(proto, find_places(proto.graph, old), by_name)
        stored = current_tensors(model, old) | added
        document = replace(old, proto=proto, stored=stored, apart=old.apart.union(added))
    return _translated_like(model, document)


def _translated_like(model: Model, document: Document) -> Model:
    """For the same input shapes, and with the same sizes left open."""
    assert model.source is not None
    edited = replace(model, source=replace(model.source, document=document))
    inputs = [replace(tensor, origin=None) for tensor in model.inputs]
    graph = Importer(document, inputs).fused_graph()
    pairs = zip(graph.outputs, model.outputs, strict=True)
    graph = graph.with_tensors(
        {new: replace(new, unknown_axes=old.unknown_axes) for new, old in pairs if old.unknown_axes}
    )
    return replace(edited, graph=graph, parameters=model_of(graph).parameters)
