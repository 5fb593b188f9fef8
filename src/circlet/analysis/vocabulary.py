"""Which inputs are token ids, and whether an output's classes are those same tokens."""

import numpy as np

from circlet.ir import Graph, Node, Tensor
from circlet.ir.tensor import is_stored
from circlet.ops import traits_of

MOST_SEGMENTS = 16
"""Beside a larger table, one this small is for token types, which are no vocabulary."""
SPARE_SHARE = 0.02
"""An embedding and its head may differ by a few special tokens, or by padding to a round size."""


def _look_up(node: Node, varying: set[Tensor]) -> tuple[Tensor, int] | None:
    """The ids that the node embeds, and how many different ones it takes."""
    if node.op == "ONE_HOT" and (depth := node.operands[1].data) is not None:
        return node.operands[0], int(depth.item())
    traits = traits_of(node.op)
    if traits.linear != "lookup":
        return None
    (position,) = traits.roles
    table, ids = node.operands[position], node.operands[1 - position]
    is_embedding = table not in varying and table.rank == 2 and node.attrs.get("axis", 0) in (0, -2)
    return (ids, table.shape[0]) if is_embedding else None


def token_inputs(graph: Graph) -> dict[Tensor, int]:
    """The inputs whose values pick the rows of a table, each with the largest such table's size."""
    varying = graph.downstream_of(graph.inputs)
    sources = {tensor: {tensor} for tensor in graph.inputs}
    sizes: dict[Tensor, int] = {}
    for node in graph.nodes:
        traits = traits_of(node.op)
        if found := _look_up(node, varying):
            for source in sources.get(found[0], ()):
                sizes[source] = max(sizes.get(source, 0), found[1])
        elif traits.is_elementwise or traits.movement:
            reaching = {source for tensor in node.operands for source in sources.get(tensor, ())}
            sources |= dict.fromkeys(node.outputs, reaching)
    return sizes


def position_rows(graph: Graph, length: int) -> int | None:
    """The size of a stored table whose rows are picked by counting up to the inputs' `length`."""
    varying, sizes = graph.downstream_of(graph.inputs), []
    for node in graph.nodes:
        if (found := _look_up(node, varying)) is None:
            continue
        ids, rows = found
        # A table that the import computed is only as long as the inputs are now.
        has_stored_table = any(is_stored(each) for each in node.operands if each is not ids)
        if has_stored_table and ids.data is not None and ids.size == length > 1:
            first = int(ids.data.min())
            if np.array_equal(ids.data.ravel(), range(first, first + length)):
                sizes.append(rows - first)
    return min(sizes, default=None)


def is_vocabulary(graph: Graph, classes: int) -> bool:
    """Whether the model embeds about that many different tokens."""
    sizes = token_inputs(graph).values()
    return any(
        abs(size - classes) <= SPARE_SHARE * size + (size > MOST_SEGMENTS)
        for size in sizes
        if size > MOST_SEGMENTS or size == max(sizes)
    )
