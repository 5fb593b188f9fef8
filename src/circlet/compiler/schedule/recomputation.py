"""Trading time for memory: dropping results, and computing them again when they are wanted.

The step is played through under a limit. When room is short, the result goes that is cheapest to
get back for its size and for the time until its next use. This is dynamic tensor rematerialization
(Kirisame et al., 2021), except that it runs at compile time and so knows the future.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from circlet.compiler.schedule.lowering import Schedule
from circlet.compiler.schedule.ops import Op
from circlet.compiler.schedule.order import with_body
from circlet.ir import Tensor, run_time_bytes

MOST_WORK = 6
"""How many times its ops, and its cycles, a step may grow to."""
CANDIDATES = 24
"""How many of the largest and idlest results are weighed for each that is dropped."""
SUMMARY_RATIO = 12


class _Absent:
    """Connected results that are not in memory. Getting one back may take all of its group."""

    def __init__(self) -> None:
        self._member: dict[Tensor, int] = {}
        self._parent: list[int] = []
        self._cycles: list[float] = []

    def _group(self, tensor: Tensor) -> int:
        index = self._member[tensor]
        while self._parent[index] != index:
            self._parent[index] = index = self._parent[self._parent[index]]
        return index

    def _groups(self, tensors: Iterable[Tensor]) -> set[int]:
        return {self._group(tensor) for tensor in tensors if tensor in self._member}

    def cycles_around(self, neighbours: Iterable[Tensor]) -> float:
        return sum(self._cycles[group] for group in self._groups(neighbours))

    def add(self, tensor: Tensor, op: Op, neighbours: Sequence[Tensor]) -> None:
        index = len(self._parent)
        self._cycles.append(op.cycles + self.cycles_around(neighbours))
        self._parent.append(index)
        for group in self._groups(neighbours):
            self._parent[group] = index
        self._member[tensor] = index

    def discard(self, tensor: Tensor, op: Op) -> None:
        if tensor in self._member:
            self._cycles[self._group(tensor)] -= op.cycles
            del self._member[tensor]


class Recomputer:
    """Only results of the forward pass may be dropped, and none that is read after the body."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, step = schedule, schedule.step
        self.ops = ops = schedule.body
        results, placed = {t for op in ops for t in op.outputs}, schedule.placed
        lasting = {*schedule.given, *(schedule.kept & results)}
        repeatable = results - step.graph.downstream_of(filter(None, [step.sample_weights]))
        self.makers = {t: op for op in ops for t in op.outputs if t not in placed}
        self.sizes = {t: run_time_bytes(t) for t in self.makers if t not in lasting}
        self.lasting_bytes = sum(map(run_time_bytes, lasting))
        self.repeatable = {tensor for tensor in self.sizes if tensor in repeatable}
        self.reads = {op: [t for t in op.reads if t in self.sizes] for op in ops}
        self.summaries = {
            tensor
            for tensor in self.repeatable
            for source in self.reads[self.makers[tensor]]
            if self.sizes[source] >= SUMMARY_RATIO * self.sizes[tensor]
        }
        """Results such as masks, which would take far more room to get back than they free."""
        self.uses: dict[Tensor, list[int]] = defaultdict(list)
        self.neighbours: dict[Tensor, list[Tensor]] = defaultdict(list)
        for time, op in reversed(list(enumerate(ops))):
            for tensor in self.reads[op]:
                self.uses[tensor].append(time)
                for output in filter(self.repeatable.__contains__, op.outputs):
                    self.neighbours[tensor].append(output)
                    self.neighbours[output].append(tensor)

    def within(self, limit: int) -> Schedule | None:
        """A schedule that keeps at most `limit` bytes alive, if one is found."""
        play = _Play(self, limit - self.lasting_bytes)
        most_cycles = MOST_WORK * sum(op.cycles for op in self.ops)
        for time, op in enumerate(self.ops):
            if not play.run(op, time):
                return None
            if play.cycles > most_cycles or len(play.performed) > MOST_WORK * len(self.ops):
                return None
        step = self._schedule.step
        step = replace(step, options=replace(step.options, limit=limit))
        return with_body(replace(self._schedule, step=step), play.performed)


class _Play:
    def __init__(self, step: Recomputer, room: int) -> None:
        self.performed: list[Op] = []
        self.cycles = 0.0
        self._step, self._room = step, room
        self._uses = {tensor: list(step.uses[tensor]) for tensor in step.sizes}
        """The times at which each is still to be read, the next one last."""
        self._present: dict[Tensor, None] = {}
        self._wanted: Counter[Tensor] = Counter()
        """By ops that are waiting for their other inputs."""
        self._absent = _Absent()

    def run(self, op: Op, time: int) -> bool:
        """Run it, after whatever it takes to get its inputs back."""
        reads, most_ops = self._step.reads, MOST_WORK * len(self._step.ops)
        waiting = [op]
        self._wanted.update(reads[op])
        for tensor in reads[op]:
            self._uses[tensor].pop()
        while waiting and len(self.performed) <= most_ops:
            missing = [tensor for tensor in reads[waiting[-1]] if tensor not in self._present]
            if missing:
                # The costliest first: the others would only take up room meanwhile.
                waiting.append(self._step.makers[max(missing, key=self._cycles_to_get_back)])
                self._wanted.update(reads[waiting[-1]])
            elif not self._perform(waiting.pop(), time):
                return False
        return not waiting

    def _cycles_to_get_back(self, tensor: Tensor) -> float:
        """At its next use, when inputs that nothing else still wants will be gone too."""
        step = self._step
        maker, next_use = step.makers[tensor], (self._uses[tensor] or [0])[-1]
        inputs = step.reads[maker]
        doomed = [t for t in inputs if t in self._present and (self._uses[t] or [0])[0] < next_use]
        dependants = [t for t in step.neighbours[tensor] if self._uses[t]]
        further = [source for t in doomed for source in step.reads[step.makers[t]]]
        own = maker.cycles + sum(step.makers[t].cycles for t in doomed)
        return own + self._absent.cycles_around([*inputs, *further, *dependants])

    def _perform(self, op: Op, time: int) -> bool:
        step = self._step
        outputs = [tensor for tensor in op.outputs if tensor in step.sizes]
        # A loop that runs again writes all its results anew, so it needs none of the old ones.
        for tensor in filter(self._present.__contains__, outputs):
            self._drop(tensor)
        size = sum(step.sizes[tensor] for tensor in outputs)
        inputs = [t for t in op.may_overwrite if size and t in step.sizes and self._wanted[t] == 1]
        overwritten = next((tensor for tensor in inputs if not self._uses[tensor]), None)
        while (
            op.scratch_bytes + size - (step.sizes[overwritten] if overwritten else 0) > self._room
        ):
            victim = self._choose_victim(time, [] if overwritten else inputs)
            if victim is None:
                return False
            if victim in inputs:
                overwritten = victim
            else:
                self._drop(victim)

        self.performed.append(op)
        self.cycles += op.cycles
        self._room -= size
        for tensor in outputs:
            self._present[tensor] = None
            self._absent.discard(tensor, op)
        self._wanted.subtract(step.reads[op])
        for tensor in (*step.reads[op], *op.outputs):
            is_spent = tensor is overwritten or not (self._wanted[tensor] or self._uses.get(tensor))
            if is_spent and tensor in self._present:
                self._drop(tensor)
        return True

    def _choose_victim(self, time: int, inputs: Sequence[Tensor]) -> Tensor | None:
        step = self._step

        def relief(tensor: Tensor) -> int:
            return step.sizes[tensor] * (self._uses[tensor][-1] - time + 1)

        idle = [
            tensor
            for tensor in self._present
            if tensor in step.repeatable
            and step.sizes[tensor] > 0
            and tensor not in step.summaries
            and (not self._wanted[tensor] or tensor in inputs)
        ]
        return min(
            heapq.nlargest(CANDIDATES, idle, key=relief),
            key=lambda tensor: self._cycles_to_get_back(tensor) / relief(tensor),
            default=None,
        )

    def _drop(self, tensor: Tensor) -> None:
        del self._present[tensor]
        self._room += self._step.sizes[tensor]
        if tensor in self._step.repeatable:
            self._absent.add(tensor, self._step.makers[tensor], self._step.neighbours[tensor])


def recompute(schedule: Schedule) -> Schedule:
    """It stays as it is without a limit, and under one that is out of reach."""
    limit = schedule.step.options.limit
    return schedule if limit is None else Recomputer(schedule).within(limit) or schedule
