"""A model's scores: which axis holds the classes, and what the scores were before a final softmax,
sigmoid or arg-max flattened them."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from circlet.analysis.axes import axis_after, axis_along
from circlet.analysis.layers import stored_weight
from circlet.analysis.probabilities import Kind
from circlet.analysis.tail import without_state_outputs, without_tail
from circlet.ir import Graph, Node, Tensor
from circlet.ops import COMPOSITES, PRIMITIVES, traits_of
from circlet.ops.activation import activation_of

Ending = Literal["squashed", "rectified", "linear"]
ENDINGS: tuple[Ending, ...] = ("squashed", "rectified", "linear")
"""From the narrowest range to the widest. Only the last can be a logit for yes or no."""


def _normalized_axis(graph: Graph, node: Node) -> int | None:
    """The axis, if the node subtracts the maximum along one, as a spelled-out log-softmax does."""
    peak = graph.producers.get(node.operands[-1]) if node.op == "SUB" else None
    if not peak or peak.op != "REDUCE_MAX" or peak.operands[0] is not node.operands[0]:
        return None
    axes, rank = peak.operands[-1].data, node.output.rank
    return int(axes.item()) % rank - rank if axes is not None and axes.size == 1 else None


def _axis_of(graph: Graph, node: Node, known: dict[Tensor, int]) -> int | None:
    traits = traits_of(node.op)
    if traits.is_softmax or traits.linear in ("convolution", "depthwise"):
        return -1
    if traits.linear == "product":
        return -1 if stored_weight(graph, node.operands[1]) else None
    if normalized := _normalized_axis(graph, node):
        return normalized
    sources = [tensor for tensor in node.operands if tensor in known]
    if len({known[tensor] for tensor in sources}) != 1:
        return None
    source = sources[0]
    if traits.changes_layout:
        return axis_after(node, known[source])
    return known[source] if source.rank == node.output.rank else None


def class_axes(graph: Graph) -> dict[Tensor, int]:
    """Where the channels of the latest layer or softmax run, for the tensors that show it."""
    known: dict[Tensor, int] = {}
    for node in graph.nodes:
        is_traceable = node.op in COMPOSITES and node.outputs and node.output.rank
        if is_traceable and (axis := _axis_of(graph, node, known)):
            known.update({each: axis for each in node.outputs if each.rank == node.output.rank})
    return known


def score_count(graph: Graph) -> int:
    """How many scores the first result gives for each sample, pixel or token."""
    graph = without_state_outputs(without_tail(graph))
    output = graph.outputs[0]
    return output.shape[class_axes(graph).get(output, -1)] if output.rank else 1


def endings(graph: Graph) -> dict[Tensor, Ending]:
    """For each output, what has limited its range since the last layer."""
    varying = graph.downstream_of(graph.inputs)
    found: dict[Tensor, Ending] = {}
    for node in graph.nodes:
        traits, activation = traits_of(node.op), activation_of(node)
        low, high = (traits if activation == "NONE" else traits_of(activation)).bounds
        parts = [found.get(tensor, "linear") for tensor in node.operands if tensor in varying]
        ending: Ending = "linear"
        if low >= -1 and high <= 1:
            ending = "squashed"
        elif low >= 0:
            ending = "rectified"
        elif node.op in COMPOSITES and parts and not (traits.roles or traits.unbounds):
            ending = (min if node.op == "CONCATENATION" else max)(parts, key=ENDINGS.index)
        found.update(dict.fromkeys(node.outputs, ending))
    return {output: found.get(output, "linear") for output in graph.outputs}


class _Squashed(NamedTuple):
    """How a tensor comes from probabilities."""

    squashings: tuple[Node, ...]
    path: tuple[Node, ...]
    """What lies between them and the tensor, in the graph's order."""


def squashed(graph: Graph, tensor: Tensor, passes_on: Callable[[Node], bool]) -> _Squashed:
    """Looks back from the tensor for softmaxes and sigmoids, through the nodes that `passes_on`."""
    wanted, squashings, passed = {tensor}, [], []
    for node in reversed(graph.nodes):
        if wanted.isdisjoint(node.outputs):
            continue
        if traits_of(node.op).squashes:
            squashings.append(node)
        elif passes_on(node):
            passed.append(node)
            wanted.update(node.operands if traits_of(node.op).movement else node.operands[:1])
    reached, path = {node.output for node in squashings}, []
    for node in reversed(passed):
        if not reached.isdisjoint(node.operands):
            reached.update(node.outputs)
            path.append(node)
    return _Squashed(tuple(squashings), tuple(path))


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
    nodes, found = list(graph.nodes), {}
    for index, output in enumerate(graph.outputs):
        producer = graph.producers.get(output)
        choice = producer if producer and traits_of(producer.op).chooses else None
        scores = choice.operands[0] if choice else output
        squashings, path = squashed(graph, scores, lambda node: traits_of(node.op).copies)
        for node in squashings:
            if node.output in varying:
                twins[node.output] = Logits(node.operands[0], Counter([node.op]))
        for node in path:
            if node.output not in twins and not twins.keys().isdisjoint(node.operands):
                nodes.append(_move_alike(node, twins))
        if choice:
            tensor, skipped = twins.get(scores, Logits(scores, Counter()))
            found[index] = Logits(tensor, skipped + Counter([choice.op]))
        elif output in twins:
            found[index] = twins[output]
    outputs = (*graph.outputs, *(logits.tensor for logits in found.values()))
    return Graph(graph.inputs, outputs, tuple(nodes)).pruned(), found


def _move_alike(node: Node, twins: dict[Tensor | None, Logits]) -> Node:
    skipped = sum((twins[t].skipped for t in node.operands if t in twins), Counter[str]())
    inputs = tuple(twins[t].tensor if t in twins else t for t in node.inputs)
    outputs = tuple(replace(tensor) for tensor in node.outputs)
    for old, new in zip(node.outputs, outputs, strict=True):
        twins[old] = Logits(new, skipped)
    return replace(node, inputs=inputs, outputs=outputs)


class Prediction(NamedTuple):
    """An output of a graph of primitives, and what it was before a final softmax or sigmoid."""

    output: Tensor
    squashing: str | None
    """The primitive, "softmax" or "logistic"; or else a `Kind` of probabilities."""
    logits: Tensor
    """The output itself where the squashing cannot be undone."""
    class_axis: int | None
    """The output's axis of classes, from the end; None where the graph does not show it."""
    rearrangements: tuple[Node, ...] = ()
    """What leads from the layout of the logits to the output's, if that reorders the values."""


def prediction_of(graph: Graph, output: Tensor, channel_axis: int | None) -> Prediction:
    """`channel_axis` holds the classes, unless a final softmax says otherwise."""
    squashings, path = squashed(graph, output, _passes_scores_on)
    if not squashings:
        return Prediction(output, None, output, channel_axis)
    (node,) = squashings
    moves = tuple(step for step in path if traits_of(step.op).changes_layout)
    is_reordered = any(traits_of(step.op).movement == "transpose" for step in moves)
    is_softmax, is_averaged = traits_of(node.op).is_softmax, any(map(_averages_rows, path))
    if is_averaged and is_softmax:
        return Prediction(output, "averaged softmax", output, channel_axis if is_reordered else -1)
    if is_averaged:
        return Prediction(output, None, output, channel_axis)
    if is_softmax:
        channel_axis = axis_along(moves, -1) if is_reordered else -1
    rearrangements = moves if is_reordered else ()
    return Prediction(output, node.op, node.operands[0], channel_axis, rearrangements)


def as_probabilities(graph: Graph, prediction: Prediction, kind: Kind | None) -> Prediction:
    """For an output that shows no squashing, but has been found to be of that kind."""
    if kind in ("normalized logistic", "paired logistic"):
        before = replace(graph, outputs=(prediction.output,)).pruned()
        squashings = [node for node in before.nodes if traits_of(node.op).squashes]
        size = prediction.output.size // (2 if kind == "paired logistic" else 1)
        after = before.downstream_of(squashings[-1].outputs) if squashings else set()
        is_last = not any(traits_of(n.op).linear and n.output in after for n in before.nodes)
        if squashings and is_last and squashings[-1].output.size == size:
            return Prediction(prediction.output, kind, squashings[-1].operands[0], -1)
        kind = "averaged softmax"
    return prediction._replace(squashing=kind)


def _passes_scores_on(node: Node) -> bool:
    record = PRIMITIVES[node.op]
    is_move = record.is_view or record.traits.changes_layout
    return is_move or record.only_rounds(node) or _averages_rows(node)


def _averages_rows(node: Node) -> bool:
    if node.op != "sum" or node.attrs["last"] == -1:
        return False
    return math.isclose(node.attrs["scale"] * node.operands[0].size, node.output.size)
