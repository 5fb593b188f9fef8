"""Replacing each STABLEHLO_COMPOSITE by the operators of its decomposition subgraph."""

from collections.abc import Callable
from dataclasses import replace

from circlet.errors import ModelError
from circlet.formats.names import Names
from circlet.ir import INT32, Graph, Node, Tensor, constant
from circlet.limits import MAX_OPERATORS
from circlet.ops.registry import require

COMPOSITE = "STABLEHLO_COMPOSITE"

# A few nested composites can stand for exponentially many operators.
MAX_DEPTH = 64


class Inliner:
    """Calls of one decomposition share its constants, as they do in the file."""

    def __init__(self, subgraph: Callable[[int], Graph], names: Names) -> None:
        self._subgraph, self._names = subgraph, names
        self._visited = 0

    def nodes_for(self, node: Node, callers: tuple[int, ...]) -> list[Node]:
        """`callers` are the subgraphs that lead to the node, its own last."""
        if node.op != COMPOSITE:
            return [node]
        index = node.attrs.get("decomposition_subgraph_index")
        if index is None:
            raise ModelError(f"{node.describe()} names no decomposition")
        require(index not in callers, f"{node.describe()} is part of its own decomposition")
        require(len(callers) <= MAX_DEPTH, f"its composites nest more than {MAX_DEPTH} deep")
        body = self._subgraph(index)
        self._visited += len(body.nodes) + 1
        require(
            self._visited <= MAX_OPERATORS,
            f"its composites stand for more than {MAX_OPERATORS:,} operators",
        )
        inner_nodes = self._instantiate(node, body)
        return [part for inner in inner_nodes for part in self.nodes_for(inner, (*callers, index))]

    def _instantiate(self, call: Node, body: Graph) -> list[Node]:
        for outer, inner in ((call.operands, body.inputs), (call.outputs, body.outputs)):
            fits = [tensor.dtype for tensor in outer] == [tensor.dtype for tensor in inner]
            require(fits, f"the tensors of {call.describe()} do not fit its decomposition")
        twins = dict(zip(body.inputs, call.operands, strict=True))
        passed_through = []
        for inner_output, output in zip(body.outputs, call.outputs, strict=True):
            if inner_output in body.producers and inner_output not in twins:
                twins[inner_output] = output
            else:
                passed_through.append(self._copy(twins.get(inner_output, inner_output), output))
        for tensor in body.producers:
            if tensor not in twins:
                name = self._names.claim(f"{call.output.name}/{tensor.name}")
                twins[tensor] = replace(tensor, name=name)
        return [*body.with_tensors(twins).nodes, *passed_through]

    def _copy(self, source: Tensor, output: Tensor) -> Node:
        """For a result that is an input, a constant or another result."""
        name = self._names.claim(f"{output.name}/shape")
        if source.unknown_axes:
            order = constant(range(source.rank), INT32, name)
            return Node("TRANSPOSE", (source, order), (output,))
        return Node("RESHAPE", (source, constant(source.shape, INT32, name)), (output,))
