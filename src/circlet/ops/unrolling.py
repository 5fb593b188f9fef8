"""Spelling loops out step by step, for a format or a rewrite that has no loops."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from circlet.ir import INT32, Graph, Node, Tensor, constant
from circlet.ir.graph import Names
from circlet.ir.loop import Loop, has_loops, is_loop, like
from circlet.ops.tracing import make_node
from circlet.support import limits


def unrolled(graph: Graph) -> Graph:
    if not has_loops(graph):
        return graph
    limits.check_count(_count(graph.nodes), limits.MAX_OPERATORS, "operators once it is unrolled")
    unroller = _Unroller(graph)
    unroller.add(graph.nodes)
    return replace(graph, nodes=tuple(unroller.nodes)).pruned()


def _count(nodes: Iterable[Node]) -> int:
    return sum(n.attrs["steps"] * _count(n.attrs["body"].nodes) if is_loop(n) else 1 for n in nodes)


class _Unroller:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._names = Names(graph.tensors)

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if is_loop(node):
                self._add_steps(Loop.of(node), node)
            else:
                self.nodes.append(node)

    def _emit(
        self, loop: Node, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **attrs: int
    ) -> None:
        self.nodes.append(make_node(op, inputs, outputs, attrs, loop.trains))

    def _add_steps(self, loop: Loop, node: Node) -> None:
        parts = []
        for whole, part, axis in loop.sequences:
            names = (self._names.claim(f"{whole.name}/{time}") for time in range(loop.steps))
            parts.append([like(part, name=name) for name in names])
            self._emit(node, "UNPACK", [whole], parts[-1], num=loop.steps, axis=axis)
        carries, results = [carry.first for carry in loop.carries], []
        order = -1 if loop.backward else 1
        for time in range(loop.steps)[::order]:
            body, carries, stacked = loop.step(carries, [each[time] for each in parts])
            for tensor in (tensor for inner in body for tensor in inner.outputs):
                tensor.name, tensor.origin = self._names.claim(f"{tensor.name}/{time}"), None
            self.add(replace(inner, origin=None, trains=node.trains) for inner in body)
            results.append(stacked)
        for value, carry in zip(carries, loop.carries, strict=True):
            shape = constant(value.shape, INT32, self._names.claim(f"{carry.last.name}/shape"))
            self._emit(node, "RESHAPE", [value, shape], [carry.last])
        for values, stack in zip(zip(*results[::order], strict=True), loop.stacks, strict=True):
            self._emit(
                node, "PACK", values, [stack.whole], values_count=loop.steps, axis=stack.axis
            )
