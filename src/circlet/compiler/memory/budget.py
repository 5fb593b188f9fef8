"""Finding the fastest Program that fits in some memory, and the smallest there is.

Every candidate comes from a fixed set that does not depend on the budget: a memory policy, a
batching, and one of a series of limits for recomputation. So every budget from the smallest up
works.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass

from circlet.compiler.memory.layout import assemble
from circlet.compiler.program import Program
from circlet.compiler.schedule.batching import Batching
from circlet.compiler.schedule.draft import Draft
from circlet.compiler.schedule.jobs import Job
from circlet.compiler.task import Task
from circlet.kernels import Target
from circlet.ops import MemoryPolicy

POLICIES = (
    MemoryPolicy(),
    MemoryPolicy(keeps_copies=False),
    MemoryPolicy(keeps_copies=False, uses_winograd=False, panel_bytes=8192),
    MemoryPolicy(keeps_copies=False, uses_winograd=False, panel_bytes=256, shares_kernels=False),
)
RUNG_RATIO = 0.96
RUNGS = 128
NEARBY_RUNGS = 3
"""Success does not fall off evenly with the limit, so those around the lowest are tried too."""


@dataclass(frozen=True)
class Budget:
    ram_bytes: int
    """For the workspace and any prepared weights in RAM."""
    workspace_bytes: int | None = None

    def spare(self, program: Program) -> int:
        """Negative if the Program does not fit."""
        spare = self.ram_bytes - program.ram_bytes
        if self.workspace_bytes is None:
            return spare
        return min(spare, self.workspace_bytes - program.workspace_bytes)


class _Ladder:
    """A draft's schedules under ever lower limits."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.top = draft.peak_bytes(draft.body)
        self._bodies: dict[int, list[Job] | None] = {0: draft.body}

    def body(self, rung: int) -> list[Job] | None:
        if rung not in self._bodies:
            self._bodies[rung] = self._draft.body_within(int(self.top * RUNG_RATIO**rung))
        return self._bodies[rung]

    def down_from(self, limit: int) -> Iterator[list[Job]]:
        first = int(math.log(min(limit / self.top, 1), RUNG_RATIO))
        for rung in range(max(first, 1), RUNGS):
            if (body := self.body(rung)) is None:
                return
            yield body

    def lowest(self) -> list[list[Job]]:
        failed = bisect.bisect_left(range(RUNGS), True, key=lambda rung: self.body(rung) is None)
        nearby = range(max(failed - NEARBY_RUNGS, 0), failed + NEARBY_RUNGS)
        return [body for rung in (0, *nearby) if (body := self.body(rung))] or [self._draft.body]


def _draft(
    task: Task, total: int, groups: int, workers: int, policy: MemoryPolicy, target: Target
) -> Draft:
    """With micro-batches of up to `groups`, as even as they can be."""
    share = math.ceil(total / workers)
    rounds = math.ceil(share / groups)
    return Draft(task, Batching(math.ceil(share / rounds), workers, rounds), policy, target)


def smallest_program(task: Task, groups: int, target: Target) -> Program:
    programs = []
    for policy in POLICIES:
        draft = _draft(task, groups, 1, 1, policy, target)
        bodies = sorted(_Ladder(draft).lowest(), key=lambda b: (draft.peak_bytes(b), len(b)))
        programs += [assemble(draft, body) for body in bodies[:2]]
    return min(programs, key=lambda program: (program.ram_bytes, program.cycles))


class _Search:
    def __init__(self, task: Task, groups: int, target: Target, room: Budget) -> None:
        self._task, self._groups, self._target, self._room = task, groups, target, room
        self.best: Program | None = None

    def _offer(self, program: Program) -> bool:
        fits = self._room.spare(program) >= 0
        if fits and (self.best is None or program.cycles < self.best.cycles):
            self.best = program
        return fits

    def _draft(self, groups: int, workers: int, policy: MemoryPolicy) -> Draft:
        return _draft(self._task, self._groups, groups, workers, policy, self._target)

    def explore(self, workers: int, policy: MemoryPolicy, widest: int) -> bool:
        """Returns whether micro-batches of `widest` fit, so that saving more would gain nothing."""
        draft = self._draft(1, workers, policy)
        single = assemble(draft, draft.body)
        worker_bytes = max(single.footprint.worker_stride, 1)
        limit = worker_bytes + self._room.spare(single) // workers
        if not self._offer(single):
            if limit > 0:
                self._recompute(draft, limit)
            return False

        def is_too_wide(groups: int) -> bool:
            wider = self._draft(groups, workers, policy)
            return not self._offer(assemble(wider, wider.body))

        # Scratch does not grow with the micro-batch, so more fit than this.
        sure = min(limit // worker_bytes, widest)
        sizes = range(max(sure, 2), widest + 1)
        return bisect.bisect_left(sizes, True, key=is_too_wide) == len(sizes)

    def _recompute(self, draft: Draft, limit: int) -> None:
        for body in _Ladder(draft).down_from(limit):
            if self.best and draft.cycles(body) >= self.best.cycles:
                return
            if draft.peak_bytes(body) <= limit and self._offer(assemble(draft, body)):
                return


def fits_readily(task: Task, groups: int, target: Target, room: Budget) -> bool:
    """If so, `fastest_program` finds one. It tries only the two leanest policies."""
    search = _Search(task, groups, target, room)
    if room.ram_bytes > (0 if task.fuses_update else 4 * task.state.count):
        for policy in POLICIES[-2:]:
            if search.best is None:
                search.explore(1, policy, widest=1)
    return search.best is not None


def fastest_program(task: Task, groups: int, preferred: Program, room: Budget) -> Program | None:
    """`preferred` is the Program for a batch of `groups` where memory is no concern."""
    if room.spare(preferred) >= 0:
        return preferred
    if room.ram_bytes <= 0:
        return None
    target = preferred.target
    search = _Search(task, groups, target, room)
    most_workers = min(target.threads, groups)
    at_once = preferred.workers * preferred.micro_batch // task.group_size
    for workers in [most_workers >> halvings for halvings in range(most_workers.bit_length())]:
        for policy in POLICIES:
            if search.explore(workers, policy, widest=max(at_once // workers, 1)):
                break
    if search.best is None and room.spare(smallest := smallest_program(task, groups, target)) >= 0:
        return smallest
    return search.best
