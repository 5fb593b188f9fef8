"""The stage that puts one primitive in the place of each pattern."""

from dataclasses import replace

from circlet.compiler.graph.step import StepGraph
from circlet.compiler.patterns.activations import gated_unit, smooth_relu
from circlet.compiler.patterns.attention import attention
from circlet.compiler.patterns.causal_masks import CausalMasks
from circlet.compiler.patterns.norms import Norms
from circlet.compiler.patterns.rotations import rotation
from circlet.compiler.patterns.surroundings import Surroundings
from circlet.ir import Node
from circlet.ops import Builder


def recognize_patterns(step: StepGraph) -> StepGraph:
    """An export keeps them spelled out, since it then needs no more code than it has anyway."""
    graph, options = step.graph, step.options
    if not (options.target.runs_here and options.policy.fuses_patterns):
        return step
    learning = graph.downstream_of(step.learning)
    s = Surroundings(graph, graph.downstream_of(graph.inputs), learning, options)
    g, norms, changes = Builder(), Norms(s), False
    masks = CausalMasks(g)
    for node in graph.nodes:
        g.scope = node.output.name
        if node.output in s.data and node.output.size:
            result = norms.find(g, node) or attention(s, g, node, masks) or rotation(s, g, node)
            result = result or smooth_relu(s, g, node) or gated_unit(s, g, node)
            if result:  # the tensor keeps its identity, and what only led to it is pruned
                node = Node("reshape", (result,), node.outputs, {"shape": node.output.shape})
                changes = True
        g.nodes.append(node)
    return replace(step, graph=g.graph(graph.inputs, graph.outputs)) if changes else step
