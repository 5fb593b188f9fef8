"""The values that a classifier's tail gives for its classes, such as 3, 7 and 9."""

from circlet.ir import Graph, Node, Tensor
from circlet.ops import traits_of


def _is_choice(graph: Graph, tensor: Tensor) -> bool:
    while node := graph.producers.get(tensor):
        traits = traits_of(node.op)
        if traits.chooses or (traits.shortlists and tensor is not node.output):
            return True
        if not (traits.changes_layout or traits.casts):
            return False
        tensor = node.operands[0]
    return False


def label_lookups(graph: Graph) -> list[Node]:
    """The nodes that take the best score's place to a constant list, which is their first input."""
    return [
        node
        for node in graph.nodes
        if node.op == "GATHER" and len(node.operands) == 2
        if node.operands[0].is_constant and node.operands[0].rank == 1
        if _is_choice(graph, node.operands[1])
    ]


def looked_up_labels(graph: Graph, classes: int) -> tuple[str, ...] | None:
    """None unless whole numbers other than their places tell all classes apart."""
    for node in label_lookups(graph):
        table = node.operands[0]
        if table.data is None or table.packed or table.quantization or table.size != classes:
            continue
        if table.dtype.kind in "iu" or (table.dtype.kind == "f" and not (table.data % 1).any()):
            values = list(map(int, table.data))
            if len(set(values)) == classes and values != list(range(classes)):
                return tuple(map(str, values))
    return None
