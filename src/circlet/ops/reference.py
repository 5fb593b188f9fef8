"""Running a graph in NumPy: the oracle for tests, and the constant folder's engine."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from circlet.ir import FLOAT32, Array, Graph, Node, Tensor
from circlet.ir.loop import is_loop
from circlet.ir.storage import stored_values
from circlet.ops.registry import PRIMITIVES
from circlet.support import limits


def _evaluate_outputs(node: Node, arrays: list[Array]) -> Sequence[Array]:
    if node.output.size == 0:
        return [np.empty(tensor.shape, tensor.dtype) for tensor in node.outputs]
    limits.check_memory(node.output.nbytes, f"the constant {node.output.name!r}")
    with np.errstate(all="ignore"):  # infinities and NaN are results here, as in the kernels
        return PRIMITIVES[node.op].evaluate_all(node, *arrays)


def evaluate_node(node: Node, arrays: list[Array]) -> Array:
    return _evaluate_outputs(node, arrays)[0]


def evaluate(
    graph: Graph, feeds: Mapping[Tensor, Array], precision: DTypeLike = np.float64
) -> list[Array]:
    """The outputs of a graph of primitives, with all float32 tensors computed in `precision`."""
    values = dict(feeds)

    def value_of(tensor: Tensor) -> Array:
        array = values[tensor] if tensor in values else stored_values(tensor)
        return np.asarray(array, precision if tensor.dtype == FLOAT32 else tensor.dtype)

    for node in graph.nodes:
        arrays = [value_of(tensor) for tensor in node.operands]
        if is_loop(node):
            values.update(zip(node.outputs, _evaluate_loop(node, arrays, precision), strict=True))
        else:
            values.update(zip(node.outputs, _evaluate_outputs(node, arrays), strict=True))
    return [value_of(tensor) for tensor in graph.outputs]


def _evaluate_loop(node: Node, arrays: Sequence[Array], precision: DTypeLike) -> list[Array]:
    body, carried, read = (node.attrs[name] for name in ("body", "carries", "sequences"))
    axes, order = node.attrs["axes"], -1 if node.attrs["backward"] else 1
    carries, captured = list(arrays[:carried]), arrays[carried + read :]
    results = []
    for time in range(node.attrs["steps"])[::order]:
        parts = [np.take(arrays[carried + i], time, axes[i]) for i in range(read)]
        feeds = dict(zip(body.inputs, [*carries, *parts, *captured], strict=True))
        outputs = evaluate(body, feeds, precision)
        carries = outputs[:carried]
        results.append(outputs[carried:])
    columns = zip(*results[::order], strict=True)
    return [*carries, *map(np.stack, columns, axes[read:])]


class KnownValues:
    """Evaluates, on demand, the tensors of a growing list of nodes that follow from constants."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes, self._seen = nodes, 0
        self._producers: dict[Tensor, Node] = {}
        self._recipes: dict[Tensor, Node] = {}
        self._values: dict[Tensor, Array] = {}
        self._waiting: dict[Tensor, Tensor] = {}
        """Tensors that would be known, but for an offline constant."""
        self.constants_read: set[Tensor] = set()

    def _catch_up(self) -> None:
        for node in self._nodes[self._seen :]:
            if is_loop(node):  # however long it is, only kernels run it
                continue
            self._producers[node.output] = node
            unknown = [x for x in node.operands if x.data is None and x not in self._recipes]
            if not unknown:
                self._recipes[node.output] = node
            elif all(x.is_offline or x in self._waiting for x in unknown):
                self._waiting[node.output] = self._waiting.get(unknown[0], unknown[0])
        self._seen = len(self._nodes)

    def forget_from(self, position: int) -> None:
        """The list has been cut there."""
        self._seen = min(self._seen, position)

    def producer(self, tensor: Tensor) -> Node | None:
        self._catch_up()
        return self._producers.get(tensor)

    def offline_behind(self, tensor: Tensor) -> Tensor | None:
        """An offline constant, if only such keep the tensor from being known."""
        self._catch_up()
        return tensor if tensor.is_offline else self._waiting.get(tensor)

    def value(self, tensor: Tensor) -> Array | None:
        if tensor.data is not None:
            self.constants_read.add(tensor)
            return tensor.data
        self._catch_up()
        pending = [tensor] if tensor in self._recipes and tensor not in self._values else []
        while pending:
            node = self._recipes[pending[-1]]
            if missing := [x for x in node.operands if x.data is None and x not in self._values]:
                pending.append(missing[0])
                continue
            self.constants_read.update(x for x in node.operands if x.data is not None)
            arrays = [self._values[x] if x.data is None else x.data for x in node.operands]
            self._values[pending.pop()] = np.asarray(evaluate_node(node, arrays), node.output.dtype)
        return self._values.get(tensor)
