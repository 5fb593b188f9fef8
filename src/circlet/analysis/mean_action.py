"""What a network that ends in Gaussian noise gives without it.

Policies clip, scale or squash `mean + sigma * noise`. Recorded actions have been through that too,
so they are no targets for the mean itself.
"""

from dataclasses import replace

from circlet.ir import FLOAT32, Graph, Node, Tensor, constant
from circlet.ops import traits_of
from circlet.ops.sampling import sampler_of


def _is_centred(node: Node, centred: set[Tensor]) -> bool:
    """Whether it gives 0 where the noise is at its mean."""
    if sampler := sampler_of(node):
        return sampler.noise == "normal" and not node.attrs.get("mean")
    traits = traits_of(node.op)
    if node.op == "MUL":
        return not centred.isdisjoint(node.operands)
    keeps_zeros = traits.rearranges or traits.casts or traits.movement == "repeat"
    return (keeps_zeros or node.op == "DIV") and node.inputs[0] in centred


def without_noise(graph: Graph) -> Graph:
    """The graph itself, unless noise is added to something after its last layer."""
    centred: set[Tensor] = set()
    nodes = list(graph.nodes)
    for index, node in enumerate(graph.nodes):
        if _is_centred(node, centred):
            centred.update(node.outputs)
        elif node.op == "ADD" and len(node.operands) == 2:
            means = [each for each in node.operands if each not in centred]
            if len(means) == 1 and means[0].shape == node.output.shape:
                zero = constant(0, FLOAT32, f"{node.output.name}/no_noise")
                nodes[index] = replace(node, inputs=(means[0], zero))
    noisy = graph.downstream_of(centred)
    after = (traits_of(node.op) for node in graph.nodes if not noisy.isdisjoint(node.operands))
    if nodes == list(graph.nodes) or any(traits.roles or traits.linear for traits in after):
        return graph
    return replace(graph, nodes=tuple(nodes))
