"""The constant folder."""

from collections.abc import Hashable, Mapping
from weakref import WeakValueDictionary

import numpy as np

from circlet.ir import Array, Graph, Tensor
from circlet.ir.dtypes import to_words
from circlet.ir.storage import stored_values
from circlet.ops.reference import evaluate_node


def recipes_of(
    graph: Graph, known: Mapping[Tensor, Hashable] | None = None
) -> dict[Tensor, Hashable]:
    """How each computed tensor comes from the constants. Equal recipes give equal values."""
    recipes = dict(known or {})
    for node in graph.nodes:
        operands = tuple(recipes.get(tensor, tensor) for tensor in node.operands)
        recipes[node.output] = (node.op, repr(node.attrs), operands)
    return recipes


class ConstantFolder:
    """Evaluates graphs without inputs. Results still in use elsewhere are shared, not repeated."""

    def __init__(self) -> None:
        self._results: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()

    def fold(self, graph: Graph) -> list[Array]:
        """The outputs as kernels read them, contiguous and aligned; copied only if need be."""
        recipes, values = recipes_of(graph), {}
        for tensor in graph.outputs:
            if (value := self._results.get(recipes.get(tensor, tensor))) is not None:
                values[tensor] = value
        missing = tuple(tensor for tensor in graph.outputs if tensor not in values)
        for tensor, value in _evaluate(Graph((), missing, graph.nodes).pruned()).items():
            values[tensor] = self._results[recipes.get(tensor, tensor)] = value
        return [values[tensor] for tensor in graph.outputs]


def _evaluate(graph: Graph) -> dict[Tensor, Array]:
    values = {tensor: stored_values(tensor) for tensor in graph.tensors if tensor.is_constant}
    readers = {tensor: len(nodes) for tensor, nodes in graph.consumers.items()}
    wanted = set(graph.outputs)
    for node in graph.nodes:
        result = evaluate_node(node, [values[tensor] for tensor in node.operands])
        values[node.output] = np.asarray(result, node.output.dtype)
        for tensor in node.operands:
            readers[tensor] -= 1
            if readers[tensor] == 0 and tensor not in wanted:
                del values[tensor]
    results = {
        t: values[t] if t.storage.is_narrow else to_words(values[t], t.name) for t in graph.outputs
    }
    # Raw bytes may lie at an odd address, where kernels cannot read pairs of them.
    results |= {t: results[t].view(np.uint16) for t in results if t.packed and t.packed.bits == 16}
    return {tensor: np.require(array, requirements=["C", "A"]) for tensor, array in results.items()}
