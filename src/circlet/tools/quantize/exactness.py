"""Floats that stand for ids, indices or flags, which rounding would turn into other ones."""

from typing import NamedTuple

from circlet.ir import FLOAT32, Graph, Node, Tensor
from circlet.ir.loop import is_loop
from circlet.ops import traits_of


class Exact(NamedTuple):
    tensors: set[Tensor]
    nodes: set[Node]
    """Those that compute them, or make integers or flags of them."""


def _is_layer(node: Node) -> bool:
    traits = traits_of(node.op)
    return traits.linear != "lookup" and bool(traits.linear or traits.roles or is_loop(node))


def _decided_on(node: Node) -> list[Tensor]:
    """The operands of which the node makes integers or flags."""
    if is_loop(node):
        body: Graph = node.attrs["body"]
        inner = exact_part(body).tensors
        return [
            outer for outer, own in zip(node.operands, body.inputs, strict=True) if own in inner
        ]
    decides = any(tensor.dtype.kind in "iub" for tensor in node.outputs)
    return node.operands if decides and not traits_of(node.op).reads_shape else []


def exact_part(graph: Graph) -> Exact:
    """All that leads to a cast to integers, an index or a comparison, with no layer before it.

    What a layer has computed is an estimate, which quantizing is meant to round.
    """
    estimates = graph.downstream_of(t for n in graph.nodes if _is_layer(n) for t in n.outputs)
    exact = Exact(set(), set())
    for node in reversed(graph.nodes):
        needed = _decided_on(node) if exact.tensors.isdisjoint(node.outputs) else node.operands
        reals = [tensor for tensor in needed if tensor.dtype == FLOAT32]
        own = [tensor for tensor in reals if tensor not in estimates]
        exact.tensors.update(own)
        if any(not t.is_constant for t in own) or not exact.tensors.isdisjoint(node.outputs):
            exact.nodes.add(node)
    return exact
