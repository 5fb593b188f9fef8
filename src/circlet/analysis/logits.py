"""What a model's outputs were before a final softmax, sigmoid or arg-max flattened them."""

from collections import Counter
from dataclasses import replace
from typing import Literal, NamedTuple

from circlet.ir import Graph, Node, Tensor
from circlet.ops import COMPOSITES

SQUASHING = ("SOFTMAX", "LOGISTIC")
CHOOSING = ("ARG_MAX", "ARG_MIN")
MOVING = (
    *("RESHAPE", "TRANSPOSE", "SQUEEZE", "EXPAND_DIMS", "CONCATENATION", "PACK", "UNPACK"),
    *("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V"),
)
BOUNDED = (*SQUASHING, "TANH", "RELU_0_TO_1", "RELU_N1_TO_1", "L2_NORMALIZATION")
RECTIFYING = ("RELU", "RELU6", "SOFTPLUS", "EXP", "ABS", "SQUARE", "SQRT")

Ending = Literal["squashed", "rectified", "linear"]
ENDINGS: tuple[Ending, ...] = ("squashed", "rectified", "linear")
"""From the narrowest range to the widest. Only the last can be a logit for yes or no."""


def endings(graph: Graph) -> dict[Tensor, Ending]:
    """For each output, what has limited its range since the last layer."""
    varying = graph.downstream_of(graph.inputs)
    found: dict[Tensor, Ending] = {}
    for node in graph.nodes:
        function = node.attrs.get("fused_activation_function", "NONE")
        function = node.op if function == "NONE" else function
        parts = [found.get(tensor, "linear") for tensor in node.operands if tensor in varying]
        record = COMPOSITES.get(node.op)
        ending: Ending = "linear"
        if function in BOUNDED:
            ending = "squashed"
        elif function in RECTIFYING:
            ending = "rectified"
        elif record and parts and not record.roles and node.op not in ("LOG", "SUB", "NEG"):
            ending = (min if node.op == "CONCATENATION" else max)(parts, key=ENDINGS.index)
        found.update(dict.fromkeys(node.outputs, ending))
    return {output: found.get(output, "linear") for output in graph.outputs}


class Logits(NamedTuple):
    tensor: Tensor
    skipped: Counter[str]
    """The operators left out. Two graphs' logits correspond only if these are equal."""


def with_logits(graph: Graph) -> tuple[Graph, dict[int, Logits]]:
    """The graph with logits as further outputs, and which of its own outputs each belongs to.

    The logits are moved about as the probabilities are, so they arrive in the output's layout
    on whichever side of a sigmoid a rewrite has left a transpose.
    """
    varying = graph.downstream_of(graph.inputs)
    twins: dict[Tensor | None, Logits] = {}
    nodes = list(graph.nodes)
    for node in graph.nodes:
        if node.op in SQUASHING and node.output in varying:
            twins[node.output] = Logits(node.operands[0], Counter([node.op]))
        elif node.op in MOVING and any(tensor in twins for tensor in node.operands):
            nodes.append(_move_alike(node, twins))

    found = {}
    for index, output in enumerate(graph.outputs):
        producer = graph.producers.get(output)
        if output in twins:
            found[index] = twins[output]
        elif producer and producer.op in CHOOSING:
            scores = producer.operands[0]
            tensor, skipped = twins.get(scores, Logits(scores, Counter()))
            found[index] = Logits(tensor, skipped + Counter([producer.op]))
    outputs = (*graph.outputs, *(logits.tensor for logits in found.values()))
    return Graph(graph.inputs, outputs, tuple(nodes)).pruned(), found


def _move_alike(node: Node, twins: dict[Tensor | None, Logits]) -> Node:
    skipped = sum((twins[t].skipped for t in node.operands if t in twins), Counter[str]())
    inputs = tuple(twins[t].tensor if t in twins else t for t in node.inputs)
    outputs = tuple(replace(tensor) for tensor in node.outputs)
    for old, new in zip(node.outputs, outputs, strict=True):
        twins[old] = Logits(new, skipped)
    return replace(node, inputs=inputs, outputs=outputs)
