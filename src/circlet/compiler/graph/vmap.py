"""Running a graph on several file batches at once.

Files bake their batch size into shapes, axes and constants. Instead of guessing where, every
tensor that depends on the data gets a new first axis, so they stay independent by construction.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from circlet.ir import Graph, Node, Tensor
from circlet.ir.loop import Carry, Loop, Series, is_loop, like
from circlet.ops import PRIMITIVES, Builder


class Stacking:
    """Emits nodes for `count` values at once. `stacks` has each tensor that differs among them."""

    def __init__(self, g: Builder, count: int, stacks: dict[Tensor, Tensor]) -> None:
        self._g, self._count, self.stacks = g, count, stacks

    def stack_of(self, tensor: Tensor) -> Tensor:
        return self.stacks.get(tensor) or self._g.broadcast(tensor, (self._count, *tensor.shape))

    def emit(self, nodes: Iterable[Node]) -> bool:
        """False as soon as one of them cannot take a stack."""
        return all(map(self._emit_node, nodes))

    def _emit_node(self, node: Node) -> bool:
        g = self._g
        g.scope = node.output.name
        stacked = [tensor in self.stacks for tensor in node.operands]
        if not any(stacked):
            g.nodes.append(node)
            return True
        if is_loop(node):
            return self._emit_loop(Loop.of(node))
        inputs = [self.stacks.get(tensor, tensor) for tensor in node.operands]
        result = PRIMITIVES[node.op].vmap(g, node, inputs, stacked)
        if result is not None:
            self.stacks[node.output] = result
        return result is not None

    def _new_stack(self, tensor: Tensor) -> Tensor:
        self.stacks[tensor] = like(tensor, (self._count, *tensor.shape))
        return self.stacks[tensor]

    def _emit_loop(self, loop: Loop) -> bool:
        g, stacks = self._g, self.stacks
        varying = loop.reached_from(stacks)
        firsts = {c: self.stack_of(c.first) for c in loop.carries if c.before in varying}
        for tensor in varying.intersection(loop.body.inputs):
            self._new_stack(tensor)
        sequences = [
            Series(stacks[s.whole], stacks[s.part], s.axis + 1) if s.whole in stacks else s
            for s in loop.sequences
        ]
        start = len(g.nodes)
        if not self.emit(loop.nodes):
            return False
        carries = [
            Carry(firsts[c], stacks[c.before], self.stack_of(c.after), self._new_stack(c.last))
            if c in firsts
            else c
            for c in loop.carries
        ]
        written = [
            Series(self._new_stack(s.whole), stacks[s.part], s.axis + 1) if s.part in stacks else s
            for s in loop.stacks
        ]
        loop = replace(loop, carries=carries, sequences=sequences, stacks=written)
        g.nodes += replace(loop, nodes=g.take_back(start)).closed("scan")
        return True


def vmap(graph: Graph, file_batches: int) -> Graph | None:
    """The graph for a stack of `file_batches`; or None if one of its nodes cannot take a stack."""
    if file_batches == 1:
        return graph
    g = Builder()
    stacks = {t: replace(t, shape=(file_batches, *t.shape)) for t in graph.inputs}
    stacking = Stacking(g, file_batches, stacks)
    if not stacking.emit(graph.nodes):
        return None
    outputs = [stacking.stack_of(tensor) for tensor in graph.outputs]
    return g.graph(map(stacking.stack_of, graph.inputs), outputs)


def samples_are_independent(graph: Graph, samples: int) -> bool:
    """Whether it is certain that no sample of a file batch affects the outputs for another."""
    return samples == 1 or _keep_apart(graph.nodes, samples, graph.downstream_of(graph.inputs))


def _keep_apart(nodes: Sequence[Node], samples: int, varying: Collection[Tensor]) -> bool:
    def keeps_apart(node: Node) -> bool:
        if not is_loop(node):
            varies = [tensor in varying for tensor in node.operands]
            return PRIMITIVES[node.op].keeps_samples_apart(node, samples, varies)
        loop = Loop.of(node)
        inside = loop.reached_from(varying)
        series = [s for s in (*loop.sequences, *loop.stacks) if s.part in inside]
        # The samples must lie before the steps.
        lead = all(s.axis > 0 and s.whole.shape[0] % samples == 0 for s in series)
        return lead and _keep_apart(loop.nodes, samples, inside)

    return all(keeps_apart(node) for node in nodes if node.output in varying)
