"""Telling equal gains and biases apart across signatures, by the layers around them.

Converters merge equal buffers, so unrelated zeros or ones share their bytes. Matrices and filters
are not equal by chance, so a vector's place among them says which one it is.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from circlet.formats.circle.document import Document, Place, address, indices, origin_of
from circlet.ir import Tensor

Matrices = frozenset[int]
"""The addresses of the matrices and filters that one operator applies."""


class Neighbours(NamedTuple):
    own: Matrices
    before: Matrices
    after: Matrices


class _Operator(NamedTuple):
    inputs: list[int]
    outputs: list[int]
    constants: list[int]
    matrices: Matrices


def _is_vector(shape: Sequence[int]) -> bool:
    """A gain may have leading axes of 1, but two axes are a dense layer with one output."""
    return len(shape) < 2 or (len(shape) > 2 and max(shape[:-1]) == 1)


def _operator(document: Document, subgraph: Any, record: Any) -> _Operator:
    inputs = [index for index in indices(record.inputs) if index >= 0]
    constants, matrices = [], set()
    for index in inputs:
        tensor = subgraph.tensors[index]
        if (data := document.buffers[tensor.buffer]) is not None:
            constants.append(index)
            if not _is_vector(indices(tensor.shape)):
                matrices.add(address(data))
    return _Operator(inputs, indices(record.outputs), constants, frozenset(matrices))


def _nearest_before(operators: Sequence[_Operator]) -> list[Matrices]:
    """For each operator, those of the latest one that feeds it and applies any."""
    latest: dict[int, int] = {}
    found = []
    for number, operator in enumerate(operators):
        nearest = max((latest.get(index, -1) for index in operator.inputs), default=-1)
        found.append(operators[nearest].matrices if nearest >= 0 else frozenset())
        latest |= dict.fromkeys(operator.outputs, number if operator.matrices else nearest)
    return found


def find_neighbours(document: Document) -> dict[Place, list[Neighbours]]:
    """For each constant, those of each operator that reads it."""
    found: dict[Place, list[Neighbours]] = {}
    for number, subgraph in enumerate(document.root.subgraphs):
        operators = [_operator(document, subgraph, each) for each in subgraph.operators or ()]
        backwards = [each._replace(inputs=each.outputs, outputs=each.inputs) for each in operators]
        before, after = _nearest_before(operators), _nearest_before(backwards[::-1])[::-1]
        for operator, *around in zip(operators, before, after, strict=True):
            for index in operator.constants:
                found.setdefault((number, index), []).append(Neighbours(operator.matrices, *around))
    return found


def _likeness(a: Neighbours, b: Neighbours) -> int:
    if a.own or b.own:
        return 3 * bool(a.own & b.own)
    return bool(a.before & b.before) + bool(a.after & b.after)


def between_same_layers(
    place: Place, candidates: list[Tensor], neighbours: Mapping[Place, list[Neighbours]]
) -> list[Tensor]:
    """The candidates that lie most like the tensor at `place`; none if they lie elsewhere."""
    if place not in neighbours:  # nothing reads it, so any will do
        return candidates[:1]
    wanted = [each for each in neighbours[place] if any(each)]
    if not wanted:
        return candidates

    def likeness(tensor: Tensor) -> int:
        found = neighbours.get(origin_of(tensor).place, ())
        return max((_likeness(a, b) for a in wanted for b in found), default=0)

    best = max(map(likeness, candidates), default=0)
    return [tensor for tensor in candidates if best and likeness(tensor) == best]
