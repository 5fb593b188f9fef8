"""What a loop's body computes from its counters alone, for all steps at once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from circlet.ir import FLOAT32, Array, Graph, Node, Tensor, constant
from circlet.ops import PRIMITIVES, Builder, traits_of
from circlet.ops.reference import evaluate
from circlet.ops.tracing import Tracer
from circlet.support import limits
from circlet.support.errors import UnsupportedError

Table = Callable[[int], Array]
"""Gives a tensor's values in the first so many steps, with the steps as the first axis."""


class Schedule:
    """`nodes` are a traced body. Its `placeholders` change from step to step."""

    def __init__(self, tracer: Tracer, nodes: Sequence[Node], placeholders: Sequence[Tensor]):
        self._tracer, self._nodes = tracer, tuple(nodes)
        graph = Graph((), (), self._nodes)
        self._producers = graph.producers
        self.changing = graph.downstream_of(placeholders)
        self.tables: dict[Tensor, Table] = {}
        """For the placeholders whose course is known."""

    def add_counters(self, starts: Mapping[Tensor, Array], nexts: Mapping[Tensor, Tensor]) -> None:
        """Of the carries with known starts, take in those that count, or follow what counts."""
        for carry, start in starts.items():
            if (stride := self._stride(carry, nexts[carry])) is not None:
                self.tables[carry] = _counting(start, stride)
        while followers := [c for c in starts if c not in self.tables and self.knows(nexts[c])]:
            self.tables |= {c: self._following(starts[c], nexts[c]) for c in followers}

    def _stride(self, carry: Tensor, tensor: Tensor) -> int | None:
        """By how much `tensor` is above the carry, if that is the same in every step."""
        if carry.size != 1 or carry.dtype.kind != "i":
            return None
        stride = 0
        while tensor is not carry:
            node = self._producers.get(tensor)
            if node is None or tensor.dtype.kind != "i":
                return None
            if traits_of(node.op).movement == "reshape" or node.op == "CAST":
                tensor = node.operands[0]
                continue
            if node.op not in ("ADD", "SUB"):
                return None
            tensor, other = node.operands
            if node.op == "ADD" and other in self.changing:
                tensor, other = other, tensor
            amount = self._tracer.value(other) if other.size == 1 else None
            if amount is None or node.attrs.get("fused_activation_function", "NONE") != "NONE":
                return None
            stride += amount.item() if node.op == "ADD" else -amount.item()
        return stride

    def _following(self, start: Array, source: Tensor) -> Table:
        return lambda steps: np.concatenate([start[None], self.table(source, steps)[:-1]])

    def _recipe(self, tensor: Tensor) -> Graph:
        """The changing nodes behind the tensor. Its inputs are all that they read."""
        nodes = [node for node in self._nodes if node.outputs[0] in self.changing]
        graph = Graph((), (tensor,), tuple(nodes)).pruned()
        return replace(graph, inputs=tuple(t for t in graph.tensors if t not in graph.producers))

    def knows(self, tensor: Tensor) -> bool:
        sources = self._recipe(tensor).inputs
        if any(source in self.changing and source not in self.tables for source in sources):
            return False
        return all(t in self.tables or self._tracer.value(t) is not None for t in sources)

    def table(self, tensor: Tensor, steps: int) -> Array:
        if not self.knows(tensor):
            raise UnsupportedError("a position in its body does not follow from its counters")
        limits.check_table(steps, tensor.size)
        recipe, g = self._recipe(tensor), Builder()
        twins = {t: self._twin(t) for t in recipe.inputs}
        for node in recipe.nodes:
            results = g.emit_all(node.op, [x and twins[x] for x in node.inputs], node.attrs)
            twins.update(zip(node.outputs, results, strict=True))
        tables = {twins[t]: self.tables[t](steps) for t in recipe.inputs if t in self.tables}
        values = _for_all_steps(g.graph(tables, [twins[tensor]]), tables)
        return np.broadcast_to(values, (steps, *tensor.shape))

    def _twin(self, source: Tensor) -> Tensor:
        if source in self.tables:
            return Tensor(source.name, source.shape, source.dtype)
        return constant(np.asarray(self._tracer.value(source)), source.dtype)


def _counting(start: Array, stride: int) -> Table:
    def table(steps: int) -> Array:
        values = start.item() + stride * np.arange(steps)
        return np.asarray(values, start.dtype).reshape(steps, *start.shape)

    return table


def _for_all_steps(graph: Graph, tables: Mapping[Tensor, Array]) -> Array:
    """The one output of a graph of primitives, with the steps in the place of samples."""
    stacks = {tensor: replace(tensor, shape=table.shape) for tensor, table in tables.items()}
    feeds = {stacks[tensor]: table for tensor, table in tables.items()}
    g = Builder()
    for node in graph.nodes:
        stacked = [tensor in stacks for tensor in node.operands]
        if not any(stacked):
            g.nodes.append(node)
            continue
        inputs = [stacks.get(tensor, tensor) for tensor in node.operands]
        result = PRIMITIVES[node.op].vmap(g, node, inputs, stacked)
        if result is None or len(node.outputs) > 1:
            raise UnsupportedError("its counters are too involved to follow")
        stacks[node.output] = result
    (output,) = graph.outputs
    try:
        return evaluate(g.graph(feeds, [stacks.get(output, output)]), feeds, FLOAT32)[0]
    except IndexError:
        raise UnsupportedError("its counters index past the end of a table") from None
