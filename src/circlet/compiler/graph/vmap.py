"""Running a graph on several file batches at once.

Files bake their batch size into shapes, axes and constants. Instead of guessing where, every
tensor that depends on the data gets a new first axis, so they stay independent by construction.
"""

from dataclasses import replace

from circlet.ir import Graph, Tensor
from circlet.ops import PRIMITIVES, Builder


def vmap(graph: Graph, file_batches: int) -> Graph | None:
    """The graph for a stack of `file_batches`; or None if one of its nodes cannot take a stack."""
    if file_batches == 1:
        return graph
    stacks = {
        tensor: replace(tensor, shape=(file_batches, *tensor.shape)) for tensor in graph.inputs
    }
    g = Builder()
    for node in graph.nodes:
        g.scope = node.output.name
        stacked = [tensor in stacks for tensor in node.operands]
        if not any(stacked):
            g.nodes.append(node)
            continue
        inputs = [stacks.get(tensor, tensor) for tensor in node.operands]
        result = PRIMITIVES[node.op].vmap(g, node, inputs, stacked)
        if result is None:
            return None
        stacks[node.output] = result

    def stack_of(tensor: Tensor) -> Tensor:
        return stacks.get(tensor) or g.broadcast(tensor, (file_batches, *tensor.shape))

    return g.graph(map(stack_of, graph.inputs), [stack_of(tensor) for tensor in graph.outputs])


def samples_are_independent(graph: Graph, samples: int) -> bool:
    """Whether it is certain that no sample of a file batch affects the outputs for another."""
    if samples == 1:
        return True
    varying = graph.downstream_of(graph.inputs)
    return all(
        PRIMITIVES[node.op].keeps_samples_apart(
            node, samples, [t in varying for t in node.operands]
        )
        for node in graph.nodes
        if node.output in varying
    )
