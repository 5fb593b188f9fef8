"""Loops and branches: out of the graph when a file is loaded, and back when only weights changed.

A translation holds for the input shapes that it was made for, and often for any batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from circlet.formats.circle.control import UntranslatedError, called_by, is_control, translated
from circlet.formats.circle.document import Document, Flow, document_of, place_of
from circlet.formats.circle.patch import Updates
from circlet.ir import Graph, Model, Node, Shape, Tensor
from circlet.ir.loop import is_loop
from circlet.ir.tensor import same_grid
from circlet.support.errors import ModelError, UnsupportedError

PLACEHOLDERS = (64, 1024, 1)
"""For an open axis besides the batch, in the order in which they are tried. A loop of one step
would not show its recurrent weights as such."""
OTHER_BATCH = 3


def _subgraphs_behind(graph: Graph, read: Callable[[int], Graph]) -> dict[int, Graph]:
    found: dict[int, Graph] = {}
    for caller in graph.nodes:
        pending = [caller]
        try:
            while pending:
                for number in called_by(pending.pop()):
                    if number not in found:
                        found[number] = read(number)
                        pending += found[number].nodes
        except ModelError as error:
            raise UntranslatedError(caller, error) from None
    return found


def _shapes(graph: Graph, batch: int, other: int) -> tuple[Shape, ...]:
    """An open size that the file gives as more than 1 stays, except for another batch."""

    def size(tensor: Tensor, axis: int) -> int:
        if axis not in tensor.unknown_axes:
            return tensor.shape[axis]
        if axis == 0:
            return tensor.shape[0] * batch
        return other if tensor.shape[axis] == 1 else tensor.shape[axis]

    return tuple(tuple(size(x, axis) for axis in range(x.rank)) for x in graph.inputs)


def _first_translation(graph: Graph, subgraphs: Mapping[int, Graph]) -> tuple[Graph, list[int]]:
    failures = []
    for shapes in dict.fromkeys(_shapes(graph, 1, size) for size in PLACEHOLDERS):
        try:
            return translated(graph, subgraphs, shapes)
        except UntranslatedError as error:
            failures.append(error)
    raise failures[0]


def _structure(graph: Graph) -> Iterator[Any]:
    """All that the translation may have taken from the shapes."""
    numbers = {tensor: number for number, tensor in enumerate(graph.tensors)}
    for node in graph.nodes:
        yield node.op, [x and numbers[x] for x in node.inputs], node.attrs.get("steps")
        yield list(map(place_of, node.operands))
        made = (x.data for x in node.operands if x.origin is None)
        yield [(data.shape, data.tobytes()) for data in made if data is not None]
        if is_loop(node):
            yield from _structure(node.attrs["body"])


def _fits_any_shapes(graph: Graph, subgraphs: Mapping[int, Graph], result: Graph) -> bool:
    open_axes = {axis for tensor in graph.inputs for axis in tensor.unknown_axes}
    if open_axes != {0}:
        return not open_axes
    try:
        other, _ = translated(graph, subgraphs, _shapes(graph, OTHER_BATCH, 1))
    except UntranslatedError:
        return False
    return list(_structure(other)) == list(_structure(result))


def _with_obstacle(graph: Graph, error: UntranslatedError) -> Graph:
    def marked(node: Node) -> Node:
        return replace(node, attrs={**node.attrs, "obstacle": f"{node.op} ({error})"})

    return replace(graph, nodes=tuple(marked(n) if n is error.node else n for n in graph.nodes))


def without_flow(
    graph: Graph, read: Callable[[int], Graph], loaded: dict[int, list[Tensor]]
) -> tuple[Graph, Sequence[int], Flow | None]:
    """The graph, the old place of each node, and what `as_in_file` needs.

    `read` adds to the `loaded` subgraphs."""
    unchanged, before = range(len(graph.nodes)), set(loaded)
    if not any(map(is_control, graph.nodes)):
        return graph, unchanged, None
    try:
        subgraphs = _subgraphs_behind(graph, read)
        result, places = _first_translation(graph, subgraphs)
    except UntranslatedError as error:
        for number in loaded.keys() - before:
            del loaded[number]
        return _with_obstacle(graph, error), unchanged, None
    is_general = _fits_any_shapes(graph, subgraphs, result)
    numbers = frozenset(loaded.keys() - before)
    return result, places, Flow(graph, subgraphs, numbers, tuple(places), is_general)


def _flow_of(model: Model) -> Flow:
    document = document_of(model)
    assert document and document.flow
    return document.flow


def _with_updates(graph: Graph, updates: Updates) -> Graph:
    changes = {}
    for tensor in graph.tensors:
        new = updates.get(place) if (place := place_of(tensor)) else None
        if new and tensor.is_constant:
            changes[tensor] = new
        elif new and new.quantization is not tensor.quantization:
            changes[tensor] = replace(tensor, quantization=new.quantization)
    return graph.with_tensors(changes)


def specialize(model: Model, shapes: tuple[Shape, ...]) -> Graph:
    """The model's graph for other input shapes, with the weights that it has now."""
    flow = _flow_of(model)
    try:
        graph, _ = translated(flow.graph, flow.subgraphs, shapes)
    except UntranslatedError as error:
        raise UnsupportedError(f"{error.node.describe()}: {error}") from None
    trained = {place_of(x) for node in model.graph.nodes if node.trains for x in node.operands}
    for node in graph.nodes:
        node.trains = any(x.is_constant and place_of(x) in trained - {None} for x in node.operands)
    current = {place: x for x in model.graph.tensors if (place := place_of(x))}
    return _with_updates(graph, current)


def has_outgrown_flow(document: Document, model: Model, updates: Updates) -> bool:
    """Whether, with the same nodes, the model does other things than its file's graph can say."""
    flow = document.flow
    if flow is None:
        return False
    if [x.unknown_axes for x in model.inputs] != [x.unknown_axes for x in flow.graph.inputs]:
        return True
    # What crosses into a subgraph has its range stated on both sides.
    controls = filter(is_control, flow.graph.nodes)
    crossing = {place_of(x) for node in controls for x in (*node.operands, *node.outputs)}
    crossing.update(place_of(x) for each in flow.subgraphs.values() for x in each.outputs)
    return any(
        place in crossing and x.quantization and not same_grid(document.tensor_at(place), x)
        for place, x in updates.items()
        if place[0] in document.loaded
    )


def as_in_file(model: Model, updates: Updates) -> Model:
    """The model with its file's own graph, in which form it can no longer run."""
    flow = _flow_of(model)
    pairs = zip(model.graph.nodes, flow.places, strict=False)
    trained = {place for node, place in pairs if node.trains}
    nodes = (replace(n, trains=place in trained) for place, n in enumerate(flow.graph.nodes))
    return replace(model, graph=_with_updates(replace(flow.graph, nodes=tuple(nodes)), updates))
