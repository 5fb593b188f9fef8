"""Which axis of an output holds the classes: the last in NHWC, but not in NCHW."""

import math
from collections.abc import Sequence

from circlet.analysis.layers import stored_weight
from circlet.ir import Graph, Node, Shape, Tensor
from circlet.ops import COMPOSITES

CLASSES_LAST = {
    *("SOFTMAX", "LOG_SOFTMAX", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"),
}
PRODUCTS = ("FULLY_CONNECTED", "BATCH_MATMUL")
RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


def after_reshape(axis: int, old: Shape, new: Shape) -> int | None:
    """Axes count from the end. One that is split, or merged with another, is lost."""
    tail = (old[axis], math.prod(old[axis:]))
    candidates = range(-1, -len(new) - 1, -1)
    return next((each for each in candidates if (new[each], math.prod(new[each:])) == tail), None)


def after_transpose(axis: int, order: Sequence[int]) -> int:
    rank = len(order)
    return [each % rank for each in order].index(axis % rank) - rank


def _normalized_axis(graph: Graph, node: Node) -> int | None:
    """The axis, if the node subtracts the maximum along one, as a spelled-out log-softmax does."""
    peak = graph.producers.get(node.operands[-1]) if node.op == "SUB" else None
    if not peak or peak.op != "REDUCE_MAX" or peak.operands[0] is not node.operands[0]:
        return None
    axes, rank = peak.operands[-1].data, node.output.rank
    return int(axes.item()) % rank - rank if axes is not None and axes.size == 1 else None


def _axis_of(graph: Graph, node: Node, known: dict[Tensor, int]) -> int | None:
    if node.op in CLASSES_LAST:
        return -1
    if node.op in PRODUCTS:
        return -1 if stored_weight(graph, node.operands[1]) else None
    if normalized := _normalized_axis(graph, node):
        return normalized
    sources = [tensor for tensor in node.operands if tensor in known]
    if len({known[tensor] for tensor in sources}) != 1:
        return None
    source = sources[0]
    if node.op in RESHAPES:
        return after_reshape(known[source], source.shape, node.output.shape)
    if node.op == "TRANSPOSE":
        order = node.operands[-1].data
        return None if order is None else after_transpose(known[source], order.ravel().tolist())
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
    """How many scores the first output gives for each sample, pixel or token."""
    output = graph.outputs[0]
    return output.shape[class_axes(graph).get(output, -1)] if output.rank else 1
