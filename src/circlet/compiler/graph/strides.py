"""Letting a kernel that takes strides read and write where the values lie, in place of copies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from circlet.compiler.graph.step import StepGraph
from circlet.ir import Graph, Node, Tensor
from circlet.ops import PRIMITIVES, traits_of
from circlet.ops.views import View, is_viewing

Place = tuple[Tensor, View]
"""Where an operand lies."""


def _followed(
    view: View | None, move: Callable[[View, Node], View | None], nodes: Sequence[Node]
) -> View | None:
    for node in nodes:
        view = view and move(view, node)
    return view


def _sources(graph: Graph, tensor: Tensor) -> Iterator[Place]:
    """Where else its values lie, the earliest first."""
    chain: list[Node] = []
    while (
        tensor not in graph.outputs and (node := graph.producers.get(tensor)) and is_viewing(node)
    ):
        chain.insert(0, node)
        tensor = node.operands[0]
    for start, node in enumerate(chain):
        source = node.operands[0]
        if view := _followed(View.whole(source.shape), View.after, chain[start:]):
            yield source, view


def _destinations(graph: Graph, tensor: Tensor) -> Iterator[Place]:
    """Where its values only go to, the latest first."""
    chain: list[Node] = []
    while (node := graph.sole_consumer(tensor)) and traits_of(node.op).changes_layout:
        chain.insert(0, node)
        tensor = node.output
    for start, node in enumerate(chain):
        if view := _followed(View.whole(node.output.shape), View.before, chain[start:]):
            yield node.output, view


def _moved(graph: Graph, node: Node, moves_outputs: bool) -> Node:
    """With its inputs or its outputs as far away as its kernel can reach them."""
    tensors, inputs = [*node.operands, *node.outputs], len(node.operands)
    views = list(node.attrs.get("views") or (View.whole(tensor.shape) for tensor in tensors))
    places = _destinations if moves_outputs else _sources
    for index in range(inputs, len(tensors)) if moves_outputs else range(inputs):
        for tensor, view in places(graph, tensors[index]):
            if PRIMITIVES[node.op].takes_views(node, [*views[:index], view, *views[index + 1 :]]):
                tensors[index], views[index] = tensor, view
                break
    attrs = {**node.attrs, "views": tuple(views)}
    return Node(node.op, tuple(tensors[:inputs]), tuple(tensors[inputs:]), attrs)


def absorb_moves(step: StepGraph) -> StepGraph:
    """Afterwards such a node has a view for each input and output, which only its kernel heeds."""
    graph = step.graph
    if not any(PRIMITIVES[node.op].reads_views for node in graph.nodes):
        return step
    data = graph.downstream_of(graph.inputs)
    for moves_outputs in (False, True):
        nodes: list[Node] = []
        written: set[Tensor] = set()
        for node in graph.nodes:
            if PRIMITIVES[node.op].reads_views and node.output in data:
                nodes.append(_moved(graph, node, moves_outputs))
                written.update(nodes[-1].outputs)
            elif node.output not in written:
                nodes.append(node)
        graph = Graph(graph.inputs, graph.outputs, tuple(nodes)).pruned()
    return replace(step, graph=graph)
