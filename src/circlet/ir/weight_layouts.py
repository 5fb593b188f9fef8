"""Quantized weights that reach their layer through transposes and reshapes, as ONNX's do."""

import math
from dataclasses import replace

from circlet.ir.graph import Graph, Node
from circlet.ir.tensor import Quantization, Tensor

REARRANGING = ("TRANSPOSE", "RESHAPE")


def carried_scales(node: Node, scales: Quantization | None) -> Quantization | None:
    """Those of the node's output, given its input's. None if the channels lose their own axis."""
    if scales is None or scales.scale.size == 1:
        return scales
    old, new = node.operands[0].shape, node.output.shape
    if node.op == "TRANSPOSE":
        order = node.operands[-1].data
        axes = [] if order is None else [axis % len(old) for axis in order.ravel().tolist()]
        return replace(scales, axis=axes.index(scales.axis)) if scales.axis in axes else None
    for axis, size in enumerate(new):
        if size == old[scales.axis] and math.prod(new[:axis]) == math.prod(old[: scales.axis]):
            return replace(scales, axis=axis)
    return None


def rearranged_weights(graph: Graph) -> dict[Tensor, Tensor]:
    """In the graph's order, each rearrangement of a quantized constant, with that constant."""
    found: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if node.op in REARRANGING and node.operands and node.outputs and node.output.quantization:
            stored = found.get(node.operands[0], node.operands[0])
            if stored.is_constant and stored.quantization:
                found[node.output] = stored
    return found


def with_carried_scales(graph: Graph) -> Graph:
    """After weights got new scales, the graph in which their rearrangements have them too."""
    changes: dict[Tensor, Tensor] = {}
    for tensor in rearranged_weights(graph):
        node, old = graph.producers[tensor], tensor.quantization
        new = carried_scales(node, changes.get(node.operands[0], node.operands[0]).quantization)
        if new and old and new.scale is not old.scale:
            changes[tensor] = replace(tensor, quantization=new)
    return graph.with_tensors(changes) if changes else graph
