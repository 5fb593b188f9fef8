"""Dropping the stand-ins that only lead gradients past rounding. See `quant.stand_ins`."""

from collections.abc import Collection, Iterable, Sequence

from circlet.ir import Node, Tensor
from circlet.ir.loop import needed_nodes


def without_stand_ins(nodes: Iterable[Node], results: Sequence[Tensor]) -> list[Node]:
    """The nodes that the results still need."""
    plain = [
        Node("reshape", node.inputs[:1], node.outputs, {"shape": node.output.shape})
        if node.op == "straight_through"
        else node
        for node in nodes
    ]
    return list(needed_nodes(plain, results))


def delayed(nodes: Sequence[Node], late: Collection[Node]) -> list[Node]:
    """The `late` nodes wait until they are read. So bytes are saved, and widened only then."""
    waiting = {tensor: node for node in late for tensor in node.outputs}
    ordered: list[Node] = []
    for node in (node for node in nodes if node not in late):
        pending = [node]
        while pending:
            wanted = next((waiting[x] for x in pending[-1].operands if x in waiting), None)
            if wanted is None:
                ordered.append(pending.pop())
                continue
            for tensor in wanted.outputs:
                del waiting[tensor]
            pending.append(wanted)
    return ordered
