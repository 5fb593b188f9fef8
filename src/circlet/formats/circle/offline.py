"""A document's part in taking weights offline and back, above all in its other subgraphs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from circlet.formats.circle.document import Document, Place, place_of
from circlet.formats.circle.patch import find_updates, is_stored_constant
from circlet.formats.circle.reader import read_subgraph
from circlet.ir import Graph, Tensor
from circlet.support.errors import ModelError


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
