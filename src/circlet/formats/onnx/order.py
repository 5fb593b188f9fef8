"""Putting a file's nodes in the order that ONNX prescribes. Tools and runtimes do not insist."""

from collections.abc import Collection, Sequence

from circlet.formats.onnx import protos
from circlet.formats.onnx.messages import FunctionProto, GraphProto, ModelProto, NodeProto
from circlet.ops.registry import require


def _outer_names(node: NodeProto) -> list[str]:
    """What the node reads from the graph that it is in."""
    names = [name for name in node.input if name]
    for graph in protos.subgraphs(node):
        own = {entry.name for entry in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _outer_names(inner)]
        read += [value.name for value in graph.output]
        names += [name for name in read if name not in own]
    return names


def _running_order(nodes: Sequence[NodeProto], given: Collection[str]) -> list[int]:
    """The file's order, except that a node moves up to stand before its first reader."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in node.output:
            if name and name not in given:
                producers.setdefault(name, index)
    placed: dict[int, None] = {}
    entered: set[int] = set()
    pending = list(reversed(range(len(nodes))))
    while pending:
        index = pending[-1]
        names = [name for name in _outer_names(nodes[index]) if name in producers]
        missing = [name for name in names if producers[name] not in placed]
        if not missing:
            placed.setdefault(pending.pop())
            continue
        entered.add(index)
        for name in reversed(missing):
            require(producers[name] not in entered, f"{name!r} is computed from itself")
            pending.append(producers[name])
    return list(placed)


def _sort(body: GraphProto | FunctionProto, given: Collection[str]) -> None:
    nodes = list(body.node)
    for node in nodes:
        for graph in protos.subgraphs(node):
            _sort(graph, ())
    order = _running_order(nodes, given)
    if order != sorted(order):
        places = {id(nodes[index]): place for place, index in enumerate(order)}
        body.node.sort(key=lambda node: places[id(node)])


def sort_nodes(proto: ModelProto) -> None:
    # A Constant node's tensor is known from the start, wherever the node stands.
    inputs = [value.name for value in proto.graph.input]
    _sort(proto.graph, {*inputs, *protos.stored_tensors(proto.graph)})
    for function in proto.functions:
        _sort(function, function.input)
