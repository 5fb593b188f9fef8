"""A loop's body, traced once for all steps, and the scan that it becomes."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from circlet.formats.control_flow.moves import rows_at, varying
from circlet.formats.control_flow.schedule import Schedule
from circlet.ir import INT32, Array, Graph, Node, Tensor
from circlet.ops.loops import Results
from circlet.ops.registry import require
from circlet.ops.tracing import Tracer
from circlet.support.errors import UnsupportedError

Rule = Callable[..., Array]
"""From the values that some tensors have in one step, that step's positions."""


class Step(NamedTuple):
    """What one pass through a body gives."""

    carries: Sequence[Tensor]
    results: Sequence[Tensor] = ()
    """Those of all steps are stacked."""
    goes_on: Tensor | None = None
    """Whether another step follows. None leaves that to the loop's most steps."""


class _Write(NamedTuple):
    buffer: Tensor
    value: Tensor
    position: Tensor
    axis: int


class AnyStep:
    """Stands for every step while a body is traced. The counters have no values then, so this
    spells what would need them."""

    def __init__(self, tracer: Tracer, initial: Sequence[Tensor], kept: Collection[int]) -> None:
        self.tracer, self._first_node = tracer, len(tracer.nodes)
        changing = {i: x for i, x in enumerate(initial) if i not in kept}
        self.placeholders = {i: Tensor(x.name, x.shape, x.dtype) for i, x in changing.items()}
        """By the carry's position."""
        counts = {i: tracer.value(x) for i, x in changing.items() if x.dtype.kind in "ib"}
        self.starts = {self.placeholders[i]: v for i, v in counts.items() if v is not None}
        self.ruled: dict[Tensor, tuple[Sequence[Tensor], Rule]] = {}
        self.writes: dict[Tensor, _Write] = {}
        """By the buffer after the write."""

    @property
    def nodes(self) -> list[Node]:
        return self.tracer.nodes[self._first_node :]

    def schedule(self) -> Schedule:
        """It knows of no counters yet."""
        schedule = Schedule(self.tracer, self.nodes, [*self.placeholders.values(), *self.ruled])
        for positions, (sources, rule) in self.ruled.items():
            schedule.tables[positions] = partial(_by_rule, schedule, sources, rule)
        return schedule

    def _first_step(self) -> Schedule:
        schedule = self.schedule()
        for carry, start in self.starts.items():
            schedule.tables[carry] = partial(np.repeat, start[None], axis=0)
        return schedule

    def counts(self, *tensors: Tensor) -> bool:
        """Whether they change from step to step, and seem to follow from counters alone."""
        schedule = self._first_step()
        return not schedule.changing.isdisjoint(tensors) and all(map(schedule.knows, tensors))

    def positions(self, sources: Sequence[Tensor], rule: Rule) -> Tensor:
        """Int32 indices that `rule` works out for each step, as for a slice whose bounds count.

        If the rule raises a ModelError, or its results differ in shape, the loop is unrolled.
        """
        first = _by_rule(self._first_step(), sources, rule, 1)
        positions = Tensor("positions", first.shape[1:], INT32)
        self.ruled[positions] = (sources, rule)
        return positions

    def write(self, buffer: Tensor, value: Tensor, position: Tensor, axis: int = 0) -> Tensor:
        """The buffer, with `value` at one position along an axis.

        A carry that is only written so is left out of the loop, and filled once afterwards.
        """
        t, before, after = self.tracer, buffer.shape[:axis], buffer.shape[axis + 1 :]
        places = np.arange(buffer.shape[axis]).reshape(-1, *[1] * len(after))
        is_there = t.op("EQUAL", t.constant(places, position.dtype), t.reshape(position, ()))
        written = t.op("SELECT_V2", is_there, t.reshape(value, (*before, 1, *after)), buffer)
        self.writes[written] = _Write(buffer, t.reshape(value, before + after), position, axis)
        return written


def _by_rule(schedule: Schedule, sources: Sequence[Tensor], rule: Rule, steps: int) -> Array:
    tables = [schedule.table(source, steps) for source in sources]
    rows = [np.asarray(rule(*values), INT32) for values in zip(*tables, strict=True)]
    if len({row.shape for row in rows}) > 1:
        raise UnsupportedError("its steps work on parts of different sizes")
    return np.stack(rows)


class TracedBody:
    def __init__(self, any_step: AnyStep, step: Step) -> None:
        self._t, self._any_step, self._step = any_step.tracer, any_step, step
        self._nodes = any_step.nodes
        self._nexts = {carry: step.carries[i] for i, carry in any_step.placeholders.items()}
        self.schedule = any_step.schedule()
        alike = {c: start for c, start in any_step.starts.items() if _alike(c, self._nexts[c])}
        self.schedule.add_counters(alike, self._nexts)
        self._reads = {node.output: node for node in self._nodes if self._is_read(node)}

    def _is_read(self, node: Node) -> bool:
        """Whether it picks, by the counters, from a tensor outside the loop."""
        if node.op != "GATHER" or node.attrs.get("batch_dims"):
            return False
        (x, indices), changing = node.operands, self.schedule.changing
        return x not in changing and indices in changing and self.schedule.knows(indices)

    def picks_weights(self) -> bool:
        """Whether each step has real constants of its own, as a stack of layers does."""
        sources = [node.operands[0] for node in self._reads.values()]
        return not varying(self._t).issuperset(x for x in sources if x.dtype.kind == "f")

    def _graph(self, outputs: Sequence[Tensor]) -> Graph:
        changing = self.schedule.changing
        nodes = [n for n in self._nodes if n.output in changing and n.output not in self._reads]
        return Graph((), tuple(outputs), tuple(nodes)).pruned()

    def _filled_carries(self) -> dict[Tensor, _Write]:
        """Those that each step only writes to, at a position that is known."""
        known = self._any_step.writes
        writes = {c: known[x] for c, x in self._nexts.items() if x in known}
        filled = {
            carry: write
            for carry, write in writes.items()
            if write.buffer is carry and self.schedule.knows(write.position)
        }
        while True:
            nexts = [filled[c].value if c in filled else x for c, x in self._nexts.items()]
            read = set(self._graph([*nexts, *self._step.results]).tensors)
            if read.isdisjoint(filled):
                return filled
            filled = {carry: write for carry, write in filled.items() if carry not in read}

    def _sequence(self, tensor: Tensor, steps: int) -> Tensor:
        """The values of all steps, for a counter or for what is read by one."""
        if tensor not in self._reads:
            return self._t.constant(self.schedule.table(tensor, steps), tensor.dtype)
        node = self._reads[tensor]
        x, indices = node.operands
        axis, table = node.attrs["axis"] % x.rank, self.schedule.table(indices, steps)
        rows = rows_at(self._t, self._t.move_axis(x, axis, 0), table)
        for _ in range(indices.rank if axis else 0):
            rows = self._t.move_axis(rows, 1, axis + indices.rank)
        return rows

    def _fill(self, buffer: Tensor, write: _Write, stack: Tensor) -> Tensor:
        t, steps, size = self._t, stack.shape[0], buffer.shape[write.axis]
        positions = self.schedule.table(write.position, steps).ravel()
        require(((positions >= 0) & (positions < size)).all(), "an index is out of range")
        writers = np.full(size, -1)
        np.maximum.at(writers, positions, np.arange(steps))
        if (writers < 0).any():
            stack = t.op("CONCATENATION", stack, t.move_axis(buffer, write.axis, 0), axis=0)
            writers = np.where(writers < 0, steps + np.arange(size), writers)
        return t.move_axis(rows_at(t, stack, writers), 0, write.axis)

    def scan(self, initial: Sequence[Tensor], steps: int) -> tuple[list[Tensor], list[Tensor]]:
        """Emit the loop. Gives the last carries and the stacked results."""
        t, counted = self._t, self.schedule.tables
        if not all(_alike(carry, x) for carry, x in self._nexts.items()):
            raise UnsupportedError("what it carries changes its shape")
        firsts = {carry: initial[i] for i, carry in self._any_step.placeholders.items()}
        for positions in self._any_step.ruled:
            self.schedule.table(positions, steps)  # even a dead one has given its shape
        filled = self._filled_carries()
        carries = [carry for carry in firsts if carry not in counted and carry not in filled]
        results = [*self._step.results, *(write.value for write in filled.values())]
        graph = self._graph([*(self._nexts[carry] for carry in carries), *results])
        sliced = [x for x in graph.tensors if x in counted or x in self._reads]

        def step(now: Sequence[Tensor], slices: Sequence[Tensor]) -> Results:
            outputs = _replayed(t, graph, [*carries, *sliced], [*now, *slices])
            return outputs[: len(carries)], outputs[len(carries) :]

        sequences = [self._sequence(tensor, steps) for tensor in sliced]
        starts = [firsts[carry] for carry in carries]
        lasts, stacks = t.scan(step, starts, sequences, steps) if graph.outputs else ((), ())
        finals = dict(zip(carries, lasts, strict=True))
        own = len(self._step.results)
        for (carry, write), stack in zip(filled.items(), stacks[own:], strict=True):
            finals[carry] = self._fill(firsts[carry], write, stack)
        for carry in firsts:
            if carry in counted:
                last = self.schedule.table(self._nexts[carry], steps)[-1]
                finals[carry] = t.constant(last, carry.dtype)
        changed = {i: finals[carry] for i, carry in self._any_step.placeholders.items()}
        return [changed.get(i, x) for i, x in enumerate(initial)], list(stacks[:own])


def _alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def _replayed(
    t: Tracer, graph: Graph, old: Sequence[Tensor], new: Sequence[Tensor]
) -> list[Tensor]:
    values = dict(zip(old, new, strict=True))
    for node in graph.nodes:
        outputs = t.repeat(node, [x and values.get(x, x) for x in node.inputs])
        values.update(zip(node.outputs, outputs, strict=True))
    return [values.get(tensor, tensor) for tensor in graph.outputs]
