"""What the patterns ask about a graph."""

from collections.abc import Iterator, Set
from dataclasses import dataclass

from circlet.compiler.options import CompileOptions
from circlet.ir import Graph, Node, Tensor


@dataclass(frozen=True)
class Surroundings:
    graph: Graph
    data: Set[Tensor]
    """All that depends on the samples."""
    learning: Set[Tensor]
    """All that may need a gradient."""
    options: CompileOptions

    def source(self, tensor: Tensor, *ops: str) -> Node | None:
        node = self.graph.producers.get(tensor)
        return node if node and node.op in ops else None

    def behind(self, tensor: Tensor, op: str = "reshape") -> Tensor:
        """Before any number of such nodes."""
        while node := self.source(tensor, op):
            tensor = node.operands[0]
        return tensor

    def is_setting(self, tensor: Tensor) -> bool:
        """One number for all samples, which does not learn."""
        return tensor.size == 1 and tensor not in self.data and tensor not in self.learning


def both_orders(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    first, second = node.operands
    yield first, second
    yield second, first
