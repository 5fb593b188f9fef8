"""Nodes and graphs. A rewrite makes a new graph, and shares what it did not touch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from circlet.ir.tensor import Origin, Tensor
from circlet.support.errors import ModelError

NEXT_STATE = "NEXT_STATE"
"""The operator whose second input the next call reads in the place of its first."""


@dataclass(eq=False, slots=True)
class Node:
    op: str
    """Upper case for Circle's operators, lower case for the compiler's primitives."""
    inputs: tuple[Tensor | None, ...]
    """None stands for an optional input that was left out."""
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    trains: bool = False
    """Whether the model's Circle+ settings list it as trainable."""

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [*filter(None, self.inputs)]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def describe(self) -> str:
        return f"{self.op} {self.output.name!r}" if self.outputs else self.op


# Nodes are merged where their attributes read alike, so a loop's body must read as itself alone.
@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    """In an order in which they can run."""

    @cached_property
    def producers(self) -> Mapping[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @cached_property
    def consumers(self) -> Mapping[Tensor, list[Node]]:
        """Each tensor's readers, listed once per use."""
        readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.operands:
                readers[tensor].append(node)
        return readers

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor once, in order of first mention."""
        used = [tensor for node in self.nodes for tensor in (*node.operands, *node.outputs)]
        return tuple(dict.fromkeys([*self.inputs, *used, *self.outputs]))

    def sole_consumer(self, tensor: Tensor) -> Node | None:
        """The one node that reads `tensor`, if nothing else needs it."""
        readers = self.consumers.get(tensor, [])
        return readers[0] if len(readers) == 1 and tensor not in self.outputs else None

    def downstream_of(self, sources: Iterable[Tensor]) -> set[Tensor]:
        """The sources, and every tensor that depends on one."""
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    def pruned(self) -> "Graph":
        """Without the nodes that no output needs, in this call or a later one."""
        needed = set(self.outputs)
        handed_on = [node for node in self.nodes if node.op == NEXT_STATE]
        while True:
            kept = []
            for node in reversed(self.nodes):
                if not needed.isdisjoint(node.outputs):
                    kept.append(node)
                    needed.update(node.operands)
            later = {node.output for node in handed_on if node.inputs[0] in needed}
            if later <= needed:
                break
            needed |= later
        return Graph(self.inputs, self.outputs, tuple(reversed(kept)))

    def with_tensors(self, replacements: Mapping[Tensor, Tensor]) -> "Graph":
        """The same graph with some tensors exchanged wherever they appear."""

        def swap(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(map(replacements.get, tensors, tensors))

        nodes = [
            Node(n.op, swap(n.inputs), swap(n.outputs), n.attrs, n.origin, n.trains)
            for n in self.nodes
        ]
        return Graph(swap(self.inputs), swap(self.outputs), tuple(nodes))

    def verify(self) -> None:
        """Check that each tensor is written once, before it is read."""
        ready = {*self.inputs, *(tensor for tensor in self.tensors if tensor.is_state)}
        for node in self.nodes:
            for tensor in node.operands:
                if tensor not in ready and not tensor.is_constant:
                    raise ModelError(
                        f"{node.describe()} reads {tensor.name!r}, which has no data and is not "
                        "computed before"
                    )
            for tensor in node.outputs:
                if tensor in ready or tensor.is_constant:
                    raise ModelError(f"{node.op} writes {tensor.name!r}, which already has a value")
                ready.add(tensor)
        for tensor in self.outputs:
            if tensor not in ready and not tensor.is_constant:
                raise ModelError(f"nothing computes the output {tensor.name!r}")


class Names:
    def __init__(self, taken: Iterable[Tensor | str] = (), separator: str = "#") -> None:
        self._uses = {each if isinstance(each, str) else each.name: 1 for each in taken}
        self._separator = separator

    def claim(self, wanted: str) -> str:
        """The name, with a number if it is taken."""
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}{self._separator}{self._uses[wanted]}"
        self._uses[name] = 1
        return name
