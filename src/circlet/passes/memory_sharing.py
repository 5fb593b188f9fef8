"""Keeping a rewritten graph clear of faults in the memory planners of LiteRT and onert.

LiteRT's built-in kernels let a reshape share its input's memory, and arithmetic overwrite an input
that nothing else reads. It counts the readers of that input and of the memory's first owner, but
not those of the tensors in between, which then read overwritten values.

onert reuses the memory of an output once the last operator that reads it has run.
"""

from collections.abc import Collection
from dataclasses import replace

from circlet.ir import FLOAT32, Graph, Node, Tensor

VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX")


def _may_overwrite(graph: Graph, node: Node) -> list[Tensor]:
    operands = node.operands if node.op in IN_PLACE else []
    computed = [x for x in operands if x in graph.producers and graph.sole_consumer(x)]
    return [x for x in computed if x.size == node.output.size]


def with_safe_sharing(graph: Graph) -> Graph:
    """Where that could happen, the arithmetic gets a copy."""
    borrowers: set[Tensor] = set()
    endangering: set[Tensor] = set()
    names = {tensor.name for tensor in graph.tensors}
    nodes = []
    for node in graph.nodes:
        overwritten = _may_overwrite(graph, node)
        if node.op in VIEWS and (x := node.operands[0]) in graph.producers:
            borrowers.add(node.output)
            if x in endangering or (x in borrowers and not graph.sole_consumer(x)):
                endangering.add(node.output)
        elif overwritten:
            borrowers.add(node.output)
        copies = {x: _copy_of(x, names) for x in overwritten if x in endangering}
        # max(x, x) is exact, never works in place, and no pass removes it again.
        nodes += [Node("MAXIMUM", (x, x), (y,), trains=node.trains) for x, y in copies.items()]
        nodes.append(replace(node, inputs=tuple(x and copies.get(x, x) for x in node.inputs)))
    return Graph(graph.inputs, graph.outputs, tuple(nodes))


def read_outputs(graph: Graph) -> set[Tensor]:
    """The computed float outputs that an operator also reads."""
    computed = [t for t in graph.outputs if t in graph.producers and t.dtype == FLOAT32]
    return {tensor for tensor in computed if graph.consumers.get(tensor)}


def with_outputs_apart(graph: Graph, except_for: Collection[str] = ()) -> Graph:
    """Outputs that are read become copies, unless their names are in `except_for`."""
    names, read = {tensor.name for tensor in graph.tensors}, read_outputs(graph)
    outputs = [t for t in dict.fromkeys(graph.outputs) if t in read and t.name not in except_for]
    inner = {tensor: _copy_of(tensor, names) for tensor in outputs}
    copies = [Node("MAXIMUM", (x, x), (output,)) for output, x in inner.items()]
    return replace(graph, nodes=(*graph.with_tensors(inner).nodes, *copies))


def _copy_of(x: Tensor, names: set[str]) -> Tensor:
    name = x.name
    while name in names:
        name += "/copy"
    names.add(name)
    return replace(x, name=name, origin=None)
