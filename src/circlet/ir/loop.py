"""Counted loops: nodes that run a body once for each step.

In a graph, a loop is closed. Its body reads nothing but the body's own inputs, and everything from
outside is an input of the node, so weights stay tensors of the main graph and rewrites need not
look inside. `Loop` is the open form, in which the body reads outer tensors directly.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from circlet.ir.graph import Graph, Node
from circlet.ir.tensor import Shape, Tensor, renewed

CARRY = "carry"
"""Where a body is inlined, the node by which a carry enters or leaves it."""


class Carry(NamedTuple):
    """A value that each step hands to the next. `first` and `last` lie outside the loop."""

    first: Tensor
    before: Tensor
    after: Tensor
    last: Tensor


class Series(NamedTuple):
    """An outer tensor that has a part for each step. The part lacks the axis of the steps."""

    whole: Tensor
    part: Tensor
    axis: int = 0


def is_loop(node: Node) -> bool:
    return isinstance(node.attrs.get("body"), Graph)


def like(tensor: Tensor, shape: Shape | None = None, name: str | None = None) -> Tensor:
    """A new tensor of the same type, without values."""
    return Tensor(
        tensor.name if name is None else name,
        tensor.shape if shape is None else shape,
        tensor.dtype,
        quantization=tensor.quantization,
        packed=tensor.packed,
    )


def sequence_of(whole: Tensor, axis: int = 0) -> Series:
    return Series(whole, like(whole, whole.shape[:axis] + whole.shape[axis + 1 :]), axis)


def stack_of(part: Tensor, steps: int, axis: int = 0, name: str | None = None) -> Series:
    return Series(like(part, (*part.shape[:axis], steps, *part.shape[axis:]), name), part, axis)


@dataclass(frozen=True)
class Loop:
    steps: int
    carries: Sequence[Carry]
    sequences: Sequence[Series]
    """What the steps read."""
    stacks: Sequence[Series]
    """What they write."""
    nodes: Sequence[Node]
    backward: bool = False
    """The steps run from the last to the first. Each still has the parts of its own index."""
    recomputes: bool = False
    """Its gradient computes each step again from the carries, and saves nothing else."""

    @classmethod
    def of(cls, node: Node) -> "Loop":
        """The body's own tensors are new each time, so the result may stand beside the node."""
        attrs, inputs, outputs = node.attrs, node.operands, node.outputs
        carried, given = attrs["carries"], attrs["carries"] + attrs["sequences"]
        body: Graph = attrs["body"]
        own = {tensor: renewed(tensor) for tensor in body.tensors}
        captured = dict(zip(body.inputs[given:], inputs[given:], strict=True))
        body = body.with_tensors(own | captured)
        read_axes, written_axes = attrs["axes"][: given - carried], attrs["axes"][given - carried :]
        return cls(
            attrs["steps"],
            list(map(Carry, inputs[:carried], body.inputs, body.outputs, outputs)),
            list(map(Series, inputs[carried:], body.inputs[carried:], read_axes)),
            list(map(Series, outputs[carried:], body.outputs[carried:], written_axes)),
            body.nodes,
            attrs["backward"],
            attrs["recomputes"],
        )

    @property
    def body(self) -> Graph:
        """Its inputs are what changes from step to step."""
        inputs = *(c.before for c in self.carries), *(s.part for s in self.sequences)
        outputs = *(c.after for c in self.carries), *(s.part for s in self.stacks)
        return Graph(inputs, outputs, tuple(self.nodes))

    @property
    def captured(self) -> list[Tensor]:
        """The outer tensors that every step reads whole."""
        body = self.body
        return [t for t in body.tensors[len(body.inputs) :] if t not in body.producers]

    def reached_from(self, sources: Iterable[Tensor]) -> set[Tensor]:
        """The sources, and what depends on them in the body, if only by way of earlier steps."""
        body, reached = self.body, set(sources)
        reached.update(series.part for series in self.sequences if series.whole in reached)
        reached.update(carry.before for carry in self.carries if carry.first in reached)
        while True:
            reached = body.downstream_of(reached)
            handed_on = {carry.before for carry in self.carries if carry.after in reached}
            if handed_on <= reached:
                return reached
            reached |= handed_on

    def step(
        self, carries: Sequence[Tensor], parts: Sequence[Tensor]
    ) -> tuple[Sequence[Node], list[Tensor], list[Tensor]]:
        """A copy of the body for these values: its nodes, the next carries, and its results."""
        body = self.body
        own = {tensor: renewed(tensor) for tensor in body.producers}
        body = body.with_tensors(own | dict(zip(body.inputs, [*carries, *parts], strict=True)))
        return body.nodes, list(body.outputs[: len(carries)]), list(body.outputs[len(carries) :])

    def closed(self, op: str) -> list[Node]:
        """The nodes that are the same in every step, and then the loop as a node."""
        body = self.body.pruned()
        changing = body.downstream_of(body.inputs)
        invariant = [node for node in body.nodes if node.output not in changing]
        loop = replace(self, nodes=[node for node in body.nodes if node.output in changing])
        stand_ins = {tensor: like(tensor) for tensor in loop.captured}
        body = loop.body.with_tensors(stand_ins)
        attrs: dict[str, Any] = {
            "body": replace(body, inputs=(*body.inputs, *stand_ins.values())),
            "steps": self.steps,
            "carries": len(self.carries),
            "sequences": len(self.sequences),
            "axes": tuple(series.axis for series in (*self.sequences, *self.stacks)),
            "backward": self.backward,
            "recomputes": self.recomputes,
        }
        inputs = *(c.first for c in self.carries), *(s.whole for s in self.sequences), *stand_ins
        outputs = *(c.last for c in self.carries), *(s.whole for s in self.stacks)
        return [*invariant, Node(op, inputs, outputs, attrs)] if outputs else []


def with_bodies_inlined(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """For analyses: each body stands once in its loop's place. Also gives, for each node that is
    not the graph's own, the graph's loop that it belongs to."""
    nodes, loops = [], {}
    varying = graph.downstream_of(graph.inputs)
    for node in graph.nodes:
        inner = _inlined(node, varying) if is_loop(node) else []
        loops.update(dict.fromkeys(inner, node))
        nodes += inner or [node]
    return (replace(graph, nodes=tuple(nodes)) if loops else graph), loops


def _inlined(node: Node, varying: set[Tensor]) -> list[Node]:
    loop = Loop.of(node)
    data = tuple(tensor for tensor in node.operands if tensor in varying)
    nodes = [Node(CARRY, (c.first, *data), (c.before,)) for c in loop.carries]
    nodes += [Node("UNPACK", (s.whole,), (s.part,), {"axis": s.axis}) for s in loop.sequences]
    inside = loop.reached_from([*varying, *(carry.before for carry in loop.carries)])
    for inner in loop.nodes:
        nodes += _inlined(inner, inside) if is_loop(inner) else [inner]
    nodes += [Node(CARRY, (c.after, *data), (c.last,)) for c in loop.carries]
    return nodes + [Node("PACK", (s.part,), (s.whole,), {"axis": s.axis}) for s in loop.stacks]


def reached_with_bodies(graph: Graph, sources: Iterable[Tensor]) -> set[Tensor]:
    """As `Graph.downstream_of`, with copies of the tensors in bodies that depend on a source."""
    reached = graph.downstream_of(sources)
    for loop in map(Loop.of, filter(is_loop, graph.nodes)):
        reached |= reached_with_bodies(loop.body, loop.reached_from(reached))
    return reached


Exchanges = Mapping[Node, Node | list[Node]]


class OpenLoops:
    """For a rewrite that treats the nodes of bodies as it does the graph's own."""

    def __init__(self, graph: Graph) -> None:
        self._nodes, self._loops = graph.nodes, dict[Node, Loop]()
        self.flat = replace(graph, nodes=tuple(self._opened(graph.nodes)))
        """Each loop comes after the nodes of its body."""

    def _opened(self, nodes: Iterable[Node]) -> Iterator[Node]:
        for node in nodes:
            if is_loop(node):
                loop = self._loops[node] = Loop.of(node)
                yield from self._opened(loop.nodes)
            yield node

    def nodes_with(self, changed: Exchanges) -> tuple[Node, ...]:
        """The graph's nodes, after some of the flat graph's were exchanged."""
        return tuple(self._closed(self._nodes, changed))

    def _closed(self, nodes: Iterable[Node], changed: Exchanges) -> Iterator[Node]:
        for node in nodes:
            loop = self._loops.get(node)
            inner = list(self._closed(loop.nodes, changed)) if loop else []
            if loop and inner != list(loop.nodes):
                closed = replace(loop, nodes=inner).closed(node.op)
                yield from (replace(each, trains=node.trains) for each in closed)
            else:
                new = changed.get(node, node)
                yield from new if isinstance(new, list) else [new]


def has_loops(graph: Graph) -> bool:
    return any(map(is_loop, graph.nodes))


def loop_results(graph: Graph) -> list[Tensor]:
    return [tensor for node in graph.nodes if is_loop(node) for tensor in node.outputs]


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> list[Node]:
    """As `Graph.pruned`, but a loop also loses the results and carries that nothing needs."""
    needed, kept = set(outputs), list[Node]()
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            parts = _trimmed(Loop.of(node), needed).closed(node.op) if is_loop(node) else [node]
            kept += reversed(parts)
            needed.update(tensor for part in parts for tensor in part.operands)
    return kept[::-1]


def _trimmed(loop: Loop, needed: set[Tensor]) -> Loop:
    stacks = [series for series in loop.stacks if series.whole in needed]
    carries = [carry for carry in loop.carries if carry.last in needed]
    while True:
        results = [*(carry.after for carry in carries), *(series.part for series in stacks)]
        nodes = needed_nodes(loop.nodes, results)
        read = {*results, *(tensor for node in nodes for tensor in node.operands)}
        wanted = [carry for carry in loop.carries if carry.last in needed or carry.before in read]
        if len(wanted) == len(carries):
            sequences = [series for series in loop.sequences if series.part in read]
            return replace(loop, carries=carries, sequences=sequences, stacks=stacks, nodes=nodes)
        carries = wanted
