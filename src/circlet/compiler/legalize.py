"""Replacing primitives by those that kernels run."""

from dataclasses import replace

from circlet.ir import Graph, Tensor
from circlet.ops import PRIMITIVES, Builder, Context


def legalize(graph: Graph, weights: tuple[Tensor, ...], context: Context, rounds: int) -> Graph:
    """Tensors keep their identity. Nodes on constants stay as they are, for the folder."""
    varying = graph.downstream_of(graph.inputs)
    trained = graph.downstream_of(weights) - varying
    frozen = frozenset(graph.tensors) - varying - trained
    if context.economy.keeps_copies:
        reused = frozenset(trained if rounds > 1 else ())
        context = replace(context, frozen=frozen, reused=reused, rounds=rounds)
    elif context.target.is_exported:
        context = replace(context, frozen=frozen)
    g = Builder()
    for node in graph.nodes:
        g.scope = node.output.name
        runs = node.output not in frozen and node.output.size > 0
        result = PRIMITIVES[node.op].legalize(g, node, context) if runs else None
        if result is None:
            g.nodes.append(node)
        else:
            assert result is g.nodes[-1].output and result.shape == node.output.shape
            g.nodes[-1] = replace(g.nodes[-1], outputs=node.outputs)
    return g.graph(graph.inputs, graph.outputs)
