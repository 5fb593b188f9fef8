"""Computing cheap results again in the backward pass, where their inputs are saved anyway.

In a step that no cache holds, that takes hardly longer than fetching them from memory.
"""

from collections.abc import Set
from dataclasses import replace

from circlet.compiler.graph.step import StepGraph
from circlet.ir import Graph, Node, Tensor, run_time_bytes
from circlet.ir.loop import is_loop
from circlet.ops import PRIMITIVES
from circlet.ops.registry import Roots, find_roots

WORTH_REPEATING = 32 << 20
"""The bytes that it must free."""


def _worth_repeating(graph: Graph, backward: Set[Tensor], roots: Roots) -> set[Tensor]:
    data = graph.downstream_of(graph.inputs)
    read_late = (x for node in graph.nodes if node.output in backward for x in node.operands)
    saved = {roots.get(x, x) for x in read_late if x in data and x not in backward}
    given_out = {roots.get(x, x) for x in graph.outputs}
    chosen: set[Tensor] = set()
    for node in graph.nodes:
        if PRIMITIVES[node.op].is_cheap and node.output in saved and node.output not in given_out:
            sources = {roots.get(x, x) for x in node.operands if x in data}
            if sources <= saved and sources.isdisjoint(chosen):
                chosen.add(node.output)
    return chosen if sum(map(run_time_bytes, chosen)) >= WORTH_REPEATING else set()


def repeat_cheap_results(step: StepGraph) -> StepGraph:
    graph = step.graph
    if not (step.task.differentiates and step.sample_weights and step.options.target.runs_here):
        return step
    backward, roots = graph.downstream_of([step.sample_weights]), find_roots(graph.nodes)
    chosen = _worth_repeating(graph, backward, roots)
    if not chosen:
        return step
    nodes: list[Node] = []
    repeats: dict[Tensor, Tensor] = {}

    def repeated(tensor: Tensor) -> Tensor:
        if roots.get(tensor, tensor) in chosen and tensor not in repeats:
            node = graph.producers[tensor]
            inputs = (repeated(node.operands[0]),) if tensor in roots else node.inputs
            repeats[tensor] = replace(tensor)
            nodes.append(Node(node.op, inputs, (repeats[tensor],), node.attrs))
        return repeats.get(tensor, tensor)

    for node in graph.nodes:
        if node.output in backward and not is_loop(node):
            node = replace(node, inputs=tuple(x and repeated(x) for x in node.inputs))
        nodes.append(node)
    return replace(step, graph=Graph(graph.inputs, graph.outputs, tuple(nodes)).pruned())
