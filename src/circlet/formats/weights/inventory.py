"""The constants that can leave a model, under the names that weights files use."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from circlet.analysis.layers import find_layers, frozen_constants, model_of
from circlet.formats.circle.block_weights import listed_tensors
from circlet.formats.circle.document import Document, Place, document_of, place_of
from circlet.formats.circle.patch import find_updates, is_stored_constant
from circlet.formats.circle.reader import read_subgraph
from circlet.ir import Graph, Model, Tensor
from circlet.ir.model import learned_scalars, missing_weights
from circlet.ir.storage import holds_reals, real_values, stand_in
from circlet.ir.tensor import is_made_by_importer
from circlet.ops import COMPOSITES, Builder
from circlet.support.errors import ModelError

MAX_NEW_HEAD = 1 << 24
"""In weights."""

SCALE, ZERO_POINT = ":scale", ":zero_point"
"""After a quantized weight's name."""


class Subgraph(NamedTuple):
    graph: Graph
    constants: list[Tensor]
    """Also those that no operator reads."""


def _with_values_of(tensor: Tensor, update: Tensor) -> Tensor:
    """The update may be a twin of another shape."""
    data = None if update.data is None else update.data.reshape(tensor.shape)
    quantization, new = tensor.quantization, update.quantization
    if quantization and new:
        quantization = replace(new, axis=quantization.axis)
    return replace(tensor, data=data, quantization=quantization, is_offline=update.is_offline)


def other_subgraphs(document: Document, graph: Graph) -> dict[int, Subgraph]:
    """The subgraphs besides the model's `graph`, with the values that saving would give them."""
    updates = find_updates(document, graph)
    subgraphs = {}
    for number in range(len(document.root.subgraphs)):
        if number == document.main:
            continue
        try:
            other, tensors = read_subgraph(document, number)
        except ModelError:
            continue  # saving carries it over as it is
        changes = {
            tensor: _with_values_of(tensor, updates[number, index])
            for index, tensor in enumerate(tensors)
            if (number, index) in updates
        }
        constants = [changes.get(tensor, tensor) for tensor in tensors if tensor.is_constant]
        subgraphs[number] = Subgraph(other.with_tensors(changes), constants)
    return subgraphs


def _must_be_recorded(document: Document, place: Place, new: Tensor) -> bool:
    if place[0] not in document.loaded:
        return True
    # New values for a weight that the file has are like trained ones, and can be patched in.
    was_or_is_offline = new.is_offline or document.tensor_at(place).is_offline
    return was_or_is_offline and is_stored_constant(document, new)


def with_constants(document: Document, tensors: Iterable[Tensor]) -> Document:
    rebound = dict(document.rebound)
    for tensor in tensors:
        if (place := place_of(tensor)) and _must_be_recorded(document, place, tensor):
            rebound[place] = tensor
    return replace(document, rebound=rebound)


def _read_by_decompositions(graph: Graph) -> set[Tensor]:
    g = Builder()
    results: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if node.op not in COMPOSITES:
            continue
        inputs = [x and (results.get(x) or stand_in(x)) for x in node.inputs]
        try:
            outputs = g.emit_all(node.op, inputs, node.attrs)
        except ModelError:
            continue  # it cannot run, and its declared outputs will do for those after it
        results.update(zip(node.outputs, outputs, strict=False))
    return g.constants_read


def _is_mask(tensor: Tensor) -> bool:
    """Only its infinities tell a mask from a bias."""
    data = tensor.data
    if data is None or data.dtype.kind != "f":
        return False
    return not (np.isfinite(data.min()) and np.isfinite(data.max()))


def _new_head(graph: Graph) -> list[Tensor]:
    """Only its zeros tell that the last layer is new, which decides how LoRA treats it."""
    roles = [item for layer in find_layers(graph)[-1:] for item in layer.roles.items()]
    weights = [tensor for tensor, role in roles if role == "weight" and tensor.data is not None]
    return [
        tensor for tensor in weights if tensor.size < MAX_NEW_HEAD and not real_values(tensor).any()
    ]


def removable_weights(
    model: Model, unused: Iterable[Tensor], structural: Collection[str] = ()
) -> list[Tensor]:
    """All parameters, and the other real constants whose values only kernels need.

    `unused` are further constants in its file; `structural` names those that its importer read.
    """
    graph, parameters = model.graph, set(model.parameters.values())
    read, learned = _read_by_decompositions(graph), learned_scalars(model)

    new_head, document = _new_head(graph), document_of(model)
    scales = {each for tensor in graph.tensors for each in listed_tensors(tensor, document)}
    telling = {tensor for tensor, why in frozen_constants(graph).items() if why.by_values}

    def is_removable(tensor: Tensor) -> bool:
        if tensor.data is None or not holds_reals(tensor) or is_made_by_importer(tensor):
            return False
        if tensor.blocks or tensor in scales:
            return False  # a model cannot be loaded without them
        if tensor in graph.outputs or tensor.unknown_axes:
            return False  # without data, a file would not show it to be a constant
        if tensor in parameters:
            return tensor not in new_head
        if tensor in read or tensor in telling or tensor.name in structural:
            return False
        return (tensor.size > 1 or tensor in learned) and not _is_mask(tensor)

    return list(filter(is_removable, dict.fromkeys([*graph.tensors, *unused])))


def _qualified(subgraph: int, name: str) -> str:
    return f"subgraph {subgraph}/{name}"


class Inventory:
    def __init__(self, model: Model) -> None:
        self._model, self._circle = model, document_of(model)
        source = model.source
        self._onnx = source.document if source and source.format == "onnx" else None
        self.own = {tensor.name: tensor for tensor in model.graph.tensors if tensor.is_constant}
        self.structural: Collection[str] = self._onnx.structural if self._onnx else ()
        self.has_other_subgraphs = bool(self._circle and self._circle.has_other_subgraphs)

    @cached_property
    def _others(self) -> dict[int, Subgraph]:
        if self._circle is None or not self.has_other_subgraphs:
            return {}
        return other_subgraphs(self._circle, self._model.graph)

    def _file_name(self, name: str) -> str:
        """With several subgraphs, it must not depend on the one that was loaded."""
        if self._circle and self.has_other_subgraphs:
            place = place_of(self.own[name]) if name in self.own else None
            if place and place[0] in self._circle.initializers:  # all signatures read a variable
                return _qualified(place[0], name)
            return _qualified(self._circle.main, name)
        return name

    def _unused(self) -> list[Tensor]:
        """The file's constants that the graph does not need. A weights file may have them."""
        if self._onnx:
            tensors = list(self._onnx.stored.values())
        else:
            tensors = self._circle.main_tensors() if self._circle else []
        if self._model.restructured:
            # One with values may have been folded into others, so that new values would be lost.
            tensors = [tensor for tensor in tensors if tensor.is_offline]
        return [tensor for tensor in tensors if tensor.is_constant and tensor.name not in self.own]

    @cached_property
    def _further(self) -> dict[str, Tensor]:
        local = {tensor.name: tensor for tensor in self._unused()} | self.own
        found = local | {self._file_name(name): tensor for name, tensor in local.items()}
        inlined = {place_of(tensor): tensor for tensor in self.own.values()}
        for number, subgraph in self._others.items():
            for tensor in subgraph.constants:
                found[_qualified(number, tensor.name)] = inlined.get(place_of(tensor), tensor)
        return found | self._by_called_subgraph(inlined)

    def _by_called_subgraph(self, own: Mapping[Place | None, Tensor]) -> dict[str, Tensor]:
        """Version 1 named each weight of a file with loops or branches by its subgraph."""
        document, found = self._circle, {}
        if document is None or document.flow is None:
            return {}
        for number in (document.main, *document.flow.numbers):
            for index, tensor in enumerate(read_subgraph(document, number)[1]):
                if tensor.is_constant:
                    place = number, index
                    current = own.get(place) or document.tensor_at(place)
                    found[_qualified(number, tensor.name)] = current
        return found

    def find(self, name: str) -> Tensor | None:
        return self.own.get(name) or self._further.get(name)

    def removable(self) -> dict[str, Tensor]:
        saves_unused = self._circle and not self._model.restructured
        own = removable_weights(
            self._model, self._unused() if saves_unused else (), self.structural
        )
        found = {self._file_name(tensor.name): tensor for tensor in own}
        # A decomposition's constants are in the graph, and in their own subgraph as well.
        inlined = {place_of(tensor) for tensor in own}
        for number, (graph, constants) in self._others.items():
            chosen = set(removable_weights(model_of(graph), constants))
            for tensor in constants:
                if tensor in chosen or place_of(tensor) in inlined:
                    found[_qualified(number, tensor.name)] = tensor
        return found

    def missing(self) -> list[str]:
        names = [tensor.name for tensor in missing_weights(self._model.graph)]
        for number, subgraph in self._others.items():
            names += [_qualified(number, tensor.name) for tensor in missing_weights(subgraph.graph)]
        return names

    def model_with(self, changes: Mapping[Tensor, Tensor]) -> Model:
        model = self._model.with_tensors(changes)
        if any(not (old.is_offline or new.is_offline) for old, new in changes.items()):
            model = replace(model, card=replace(model.card, threshold=None))
        if model.source and self._circle:
            document = with_constants(self._circle, changes.values())
        elif model.source and self._onnx:
            document = self._onnx.with_constants(changes.values())
        else:
            return model
        return replace(model, source=replace(model.source, document=document))
