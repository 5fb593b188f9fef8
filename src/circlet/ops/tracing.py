"""Building graphs of Circle's operators, with shapes and constant values known along the way."""

from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from circlet.ir import Array, Graph, Node, Tensor, constant
from circlet.ir.storage import stand_in
from circlet.ops.builder import Builder
from circlet.ops.registry import COMPOSITES
from circlet.support.errors import UnsupportedError


class Tracer:
    """Nodes stay whole. Beside them it keeps their decomposition, which answers the questions."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._shadow = Builder()
        self._twins: dict[Tensor, Tensor] = {}
        self._made: dict[Tensor, str] = {}
        """The tensors that were made here, with a stem for a name."""

    def _twin(self, tensor: Tensor) -> Tensor:
        if tensor not in self._twins:
            self._twins[tensor] = stand_in(tensor)
        return self._twins[tensor]

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> Tensor:
        tensor = constant(values, dtype, name)
        self._made[tensor] = "constant"
        return tensor

    def op(self, op: str, *inputs: Tensor | None, name: str = "", **attrs: Any) -> Tensor:
        return self.op_all(op, *inputs, name=name, **attrs)[0]

    def op_all(
        self, op: str, *inputs: Tensor | None, name: str = "", **attrs: Any
    ) -> tuple[Tensor, ...]:
        if op not in COMPOSITES:
            raise UnsupportedError(f"there is no operator {op}")
        self._shadow.scope = name
        results = self._shadow.emit_all(op, [x and self._twin(x) for x in inputs], attrs)
        outputs = tuple(Tensor(name, result.shape, result.dtype) for result in results)
        self._twins.update(zip(outputs, results, strict=True))
        self._made.update(dict.fromkeys(outputs, op.lower()))
        self.nodes.append(Node(op, inputs, outputs, COMPOSITES[op].defaults | attrs))
        return outputs

    def value(self, tensor: Tensor) -> Array | None:
        """The tensor's values, if they depend only on constants and shapes."""
        return self._shadow.value(self._twin(tensor))

    @property
    def constants_read(self) -> set[Tensor]:
        return self._shadow.constants_read

    def check_not_offline(self, tensor: Tensor) -> None:
        self._shadow.check_not_offline(self._twin(tensor))

    def graph(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> Graph:
        """The nodes that the outputs need. Tensors made here get unique names."""
        graph = Graph(tuple(inputs), tuple(outputs), tuple(self.nodes)).pruned()
        taken = {tensor.name for tensor in graph.tensors if tensor not in self._made} | {""}
        for number, tensor in enumerate(dict.fromkeys([*graph.outputs, *graph.tensors])):
            if tensor in self._made:
                while tensor.name in taken:
                    tensor.name = f"{tensor.name or self._made[tensor]}_{number}"
                taken.add(tensor.name)
        return graph


def make_node(op: str, inputs: Sequence[Tensor | None], name: str, **attrs: Any) -> Node:
    """A node that stays whole, with outputs of the shapes that its decomposition gives."""
    results = Builder().emit_all(op, inputs, attrs)
    names = [name, *(f"{name}:{index}" for index in range(1, len(results)))]
    outputs = [Tensor(n, t.shape, t.dtype) for n, t in zip(names, results, strict=True)]
    defaults = COMPOSITES[op].defaults if op in COMPOSITES else {}
    return Node(op, tuple(inputs), tuple(outputs), defaults | attrs)
