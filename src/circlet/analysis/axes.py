"""Following values and axes through a graph's operators.

Axes count from the end.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from circlet.ir import Graph, Node, Shape, Tensor
from circlet.ops import traits_of


def rearranged_input(node: Node) -> Tensor | None:
    """The input whose values the node passes on, if that is all it does."""
    traits = traits_of(node.op)
    if not traits.rearranges or len(node.inputs) <= traits.data_input:
        return None
    return node.inputs[traits.data_input]


def _permutation(node: Node, rank: int) -> Sequence[int]:
    """Empty where a file computes it, or holds nonsense."""
    if "permutation" in node.attrs:
        return list(node.attrs["permutation"])
    listed = node.operands[-1].data
    if listed is None or listed.size != rank or listed.dtype.kind != "i":
        return ()
    return [axis % rank for axis in listed.ravel().tolist()]


def after_reshape(axis: int, old: Shape, new: Shape) -> int | None:
    tail = (old[axis], math.prod(old[axis:]))
    candidates = range(-1, -len(new) - 1, -1)
    return next((each for each in candidates if (new[each], math.prod(new[each:])) == tail), None)


def axis_after(node: Node, axis: int) -> int | None:
    """Where an axis of a rearranged input runs in the output. None if it is split or merged."""
    source = rearranged_input(node)
    if source is None or source.rank < -axis:
        return None
    old, new = source.shape, node.output.shape
    if traits_of(node.op).movement == "transpose":
        order = _permutation(node, len(old))
        position = len(old) + axis
        return order.index(position) - len(old) if position in order else None
    return after_reshape(axis, old, new)


def axis_along(path: Sequence[Node], axis: int) -> int | None:
    """`axis_after` each of the nodes in turn."""
    for node in path:
        if (moved := axis_after(node, axis)) is None:
            return None
        axis = moved
    return axis


def producer_before_layout(graph: Graph, tensor: Tensor) -> Node | None:
    """What computed the tensor's values, looking back through reshapes and transposes."""
    node = graph.producers.get(tensor)
    while node and traits_of(node.op).changes_layout:
        node = graph.producers.get(node.operands[0])
    return node


def values_after(
    graph: Graph, sources: Iterable[Tensor], passes: Callable[[Node], bool] = lambda node: True
) -> set[Tensor]:
    """What gets their values by way of such nodes. A resize's size may need only their shapes."""
    found = set(sources)
    for node in graph.nodes:
        if not (found.isdisjoint(node.operands) or traits_of(node.op).reads_shape) and passes(node):
            found.update(node.outputs)
    return found
