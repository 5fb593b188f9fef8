"""Finding the fastest Program that fits in some memory, and the smallest there is.

Every candidate comes from a fixed set that does not depend on the budget: a memory policy, a
batching, and one each of a series of limits for bands and for recomputation. So every budget from
the smallest up works.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from circlet.compiler.bands.choice import BandChoice, has_frozen_windows
from circlet.compiler.batching import choose_batching
from circlet.compiler.graph.step import band_choice
from circlet.compiler.loops.arrangement import has_long_loops
from circlet.compiler.memory.layout import lay_out
from circlet.compiler.options import Batching, CompileOptions
from circlet.compiler.pipeline import run_stages
from circlet.compiler.program import Program
from circlet.compiler.schedule.lowering import Schedule
from circlet.compiler.schedule.recomputation import Recomputer
from circlet.compiler.task import Task
from circlet.kernels import Target
from circlet.ops import MemoryPolicy

POLICIES = (
    MemoryPolicy(),
    MemoryPolicy(keeps_copies=False),
    MemoryPolicy(keeps_copies=False, uses_winograd=False, panel_bytes=8192),
    MemoryPolicy(
        keeps_copies=False,
        uses_winograd=False,
        panel_bytes=256,
        shares_kernels=False,
        packs_for_loops=False,
        fuses_patterns=False,
    ),
)
LEAN_POLICIES = POLICIES[-2:]
"""Only these are tried with bands, with one file batch at a time, and for the smallest Program of
a long step."""
WORTH_SHARING = 1 << 20
"""The bytes of gradients from which workers are tried with one set between them."""
BAND_TRIES = 5
NEARLY_LOWEST = 1.1
BAND_SLOWDOWN = 1.02
"""The most that bands may cost where no budget demands them."""
BAND_DOUBT = 1.6
"""How many times what their sizes suggest layers may take, with scratch and padded copies."""
LONG_STEP_CALLS = 1500
SPARED_SHARE = 0.2
"""Each policy takes a second to compile for so long a step. Leaner ones mostly spare copies of
weights, so they are not tried once a Program fits in which those take less than this share."""
LIMIT_RATIO = 0.96
LIMITS = 128
NEARBY_LIMITS = 3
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


class _Limits:
    """What recomputation makes of a schedule under ever lower limits."""

    def __init__(self, schedule: Schedule) -> None:
        self._plain = schedule
        self._found: dict[int, Schedule | None] = {0: schedule}

    @cached_property
    def _recomputer(self) -> Recomputer:
        return Recomputer(self._plain)

    def _at(self, index: int) -> Schedule | None:
        if index not in self._found:
            limit = int(self._plain.peak_bytes * LIMIT_RATIO**index)
            self._found[index] = self._recomputer.within(limit)
        return self._found[index]

    def down_from(self, limit: int) -> Iterator[Schedule]:
        first = int(math.log(min(limit / self._plain.peak_bytes, 1), LIMIT_RATIO))
        for index in range(max(first, 1), LIMITS):
            if (schedule := self._at(index)) is None:
                return
            yield schedule

    def lowest(self) -> list[Schedule]:
        failed = bisect.bisect_left(range(LIMITS), True, key=lambda index: self._at(index) is None)
        nearby = range(max(failed - NEARBY_LIMITS, 0), failed + NEARBY_LIMITS)
        return [schedule for index in (0, *nearby) if (schedule := self._at(index))]


def _policies(task: Task, plain: Sequence[MemoryPolicy] = POLICIES) -> list[MemoryPolicy]:
    ways = (False, True) if has_long_loops(task.graph) else (False,)
    return [replace(policy, cuts_loops=cuts) for policy in plain for cuts in ways]


def _for_workers(task: Task, workers: int) -> Sequence[MemoryPolicy]:
    if workers == 1 or not task.differentiates or task.gradient_bytes < WORTH_SHARING:
        return POLICIES
    sharing = [replace(policy, shares_gradients=True) for policy in POLICIES[:2]]
    return [POLICIES[0], sharing[0], POLICIES[1], sharing[1], *POLICIES[2:]]


def _schedule(
    task: Task,
    total: int,
    file_batches: int,
    workers: int,
    policy: MemoryPolicy,
    target: Target,
    known: Schedule | None = None,
) -> Schedule:
    """With micro-batches of up to `file_batches`, as even as they can be."""
    share = math.ceil(total / workers)
    rounds = math.ceil(share / file_batches)
    options = CompileOptions(target, Batching(math.ceil(share / rounds), workers, rounds), policy)
    if known and known.step.options == options:
        return known
    schedule: Schedule = run_stages(task, options, until="order")
    return schedule


class _BandLimits:
    def __init__(self, task: Task, target: Target) -> None:
        self._task, self._target = task, target
        self._choices: dict[bool, BandChoice] = {}

    def beyond(self, room: float, policy: MemoryPolicy) -> list[int]:
        """From the highest down. There are none if what could be banded takes only `room`."""
        if not has_frozen_windows(self._task):
            return []
        if policy.cuts_loops not in self._choices:
            options = CompileOptions(self._target, Batching(1, 1, 1), policy)
            step = run_stages(self._task, options, until="save")
            self._choices[policy.cuts_loops] = band_choice(step)
        choice = self._choices[policy.cuts_loops]
        return choice.limits if choice.plain_peak > room else []


def smallest_program(task: Task, file_batches: int, target: Target, enough: int = 0) -> Program:
    """Bands are not tried if it takes only `enough` bytes without them."""
    lean = _schedule(task, file_batches, 1, 1, LEAN_POLICIES[0], target)
    is_long = len(lean.body) >= LONG_STEP_CALLS
    policies = _policies(task, LEAN_POLICIES if is_long else POLICIES)

    def smallest_with(policy: MemoryPolicy) -> list[Program]:
        lowest = _Limits(_schedule(task, file_batches, 1, 1, policy, target, lean)).lowest()
        lowest.sort(key=lambda schedule: (schedule.peak_bytes, len(schedule.body)))
        return list(map(lay_out, lowest[:2]))

    def size(program: Program) -> tuple[int, float]:
        return program.ram_bytes, program.cycles

    best = min((each for policy in policies for each in smallest_with(policy)), key=size)
    bands, room = _BandLimits(task, target), best.footprint.worker_stride / BAND_DOUBT
    for policy in _policies(task, LEAN_POLICIES) if best.ram_bytes > enough else ():
        for limit in bands.beyond(room, policy)[-1:]:
            best = min(best, *smallest_with(replace(policy, band_limit=limit)), key=size)
    return best


def banded_bytes(task: Task, target: Target, room: int) -> int | None:
    """The RAM that a Program takes in bands that cost little, and save nearly all that such can.

    None unless they lower its peak, and the layers that they are for take more than `room`.
    """
    policy = LEAN_POLICIES[0]
    limits = _BandLimits(task, target).beyond(room, policy)
    if not limits:
        return None
    policies = (replace(policy, band_limit=limit) for limit in (None, *limits))
    schedules = [_schedule(task, 1, 1, 1, each, target) for each in policies]
    schedules = [each for each in schedules if each.cycles <= BAND_SLOWDOWN * schedules[0].cycles]
    lowest = min(schedule.peak_bytes for schedule in schedules)
    chosen = next(each for each in schedules if each.peak_bytes <= NEARLY_LOWEST * lowest)
    return None if chosen is schedules[0] else lay_out(chosen).ram_bytes


class _BudgetSearch:
    def __init__(
        self,
        task: Task,
        file_batches: int,
        target: Target,
        budget: Budget,
        known: tuple[Schedule, Program] | None = None,
    ) -> None:
        """`known` is a candidate that has been compiled already."""
        self._known = known
        self._task, self._file_batches = task, file_batches
        self._target, self._budget = target, budget
        self.best: Program | None = None
        self._bands = _BandLimits(task, target)
        self._rooms: dict[MemoryPolicy, int] = {}
        """What one worker may hold, under each policy with which it holds more."""

    def _offer(self, program: Program) -> bool:
        fits = self._budget.spare(program) >= 0
        if fits and (self.best is None or program.cycles < self.best.cycles):
            self.best = program
        return fits

    def _schedule(self, file_batches: int, workers: int, policy: MemoryPolicy) -> Schedule:
        known = self._known[0] if self._known else None
        return _schedule(
            self._task, self._file_batches, file_batches, workers, policy, self._target, known
        )

    @property
    def is_settled(self) -> bool:
        """Whether a leaner policy could gain too little to repay compiling it."""
        if self.best is None or len(self.best.body) < LONG_STEP_CALLS:
            return False
        spared = self.best.prepared_bytes + self.best.footprint.first_worker
        spared -= self.best.footprint.gradient_bytes
        return spared < SPARED_SHARE * self.best.ram_bytes

    def explore(self, workers: int, policy: MemoryPolicy, widest: int) -> bool:
        """Returns whether micro-batches of `widest` fit, so that saving more would gain nothing."""
        schedule = self._schedule(1, workers, policy)
        single = self._known[1] if self._known and schedule is self._known[0] else lay_out(schedule)
        worker_bytes = max(single.footprint.worker_stride, 1)
        limit = worker_bytes + self._budget.spare(single) // workers
        if not self._offer(single):
            if limit > 0:
                self._recompute(schedule, limit)
            if limit > 0 and workers == 1:
                self._rooms[policy] = limit
            return False

        def is_too_wide(file_batches: int) -> bool:
            wider = self._schedule(file_batches, workers, policy)
            return not self._offer(lay_out(wider))

        # Scratch does not grow with the micro-batch, so more fit than this.
        sure = min(limit // worker_bytes, widest)
        sizes = range(max(sure, 2), widest + 1)
        return bisect.bisect_left(sizes, True, key=is_too_wide) == len(sizes)

    def explore_bands(self) -> None:
        """After `explore`, unless that found a Program which computes nothing twice."""
        for policy in _policies(self._task, LEAN_POLICIES):
            if policy in self._rooms and (self.best is None or self.best.options.limit):
                self._band(policy, self._rooms[policy])

    def _band(self, policy: MemoryPolicy, room: int) -> None:
        limits = self._bands.beyond(room / BAND_DOUBT, policy)
        if not limits or limits[-1] > BAND_DOUBT * room:
            return
        tried: list[Schedule] = []
        # Sizes may also suggest too much, so the last limit above the room is tried first.
        first = max(sum(limit > room for limit in limits) - 1, 0)
        for limit in limits[first : first + BAND_TRIES]:
            tried.append(schedule := self._schedule(1, 1, replace(policy, band_limit=limit)))
            if schedule.peak_bytes <= room and self._offer(lay_out(schedule)):
                return
            if len(tried) > 1 and schedule.peak_bytes == tried[-2].peak_bytes:
                break  # the peak is elsewhere
        self._recompute(tried[-1], room)

    def _recompute(self, plain: Schedule, limit: int) -> None:
        for schedule in _Limits(plain).down_from(limit):
            if self.best and schedule.cycles >= self.best.cycles:
                return
            if schedule.peak_bytes <= limit and self._offer(lay_out(schedule)):
                return


def fits_readily(task: Task, file_batches: int, target: Target, budget: Budget) -> bool:
    """If so, `fastest_program` finds one. It tries only the two leanest policies."""
    search = _BudgetSearch(task, file_batches, target, budget)
    if budget.ram_bytes > task.gradient_bytes:
        for policy in _policies(task, LEAN_POLICIES):
            if search.best is None:
                search.explore(1, policy, widest=1)
        if search.best is None:
            search.explore_bands()
    return search.best is not None


def fastest_program(
    task: Task,
    file_batches: int,
    target: Target,
    budget: Budget,
    smallest: Callable[[Task, int, Target, int], Program] = smallest_program,
) -> Program | None:
    """If it fits, that is the Program for which memory is no concern.

    `smallest` may remember its answers, since a refusal asks for the same again.
    """
    options = CompileOptions(target, choose_batching(task, file_batches, target))
    schedule: Schedule = run_stages(task, options, until="order")
    preferred = lay_out(schedule)
    if budget.spare(preferred) >= 0:
        return preferred
    if budget.ram_bytes <= 0:
        return None
    search = _BudgetSearch(task, file_batches, target, budget, (schedule, preferred))
    most_workers = min(target.threads, file_batches)
    at_once = preferred.workers * preferred.micro_batch // task.file_batch_size
    for workers in [most_workers >> halvings for halvings in range(most_workers.bit_length())]:
        policies = _policies(task, _for_workers(task, workers))
        # Where workers fit only by a lean policy, one worker is about as fast.
        is_brief = workers > 1 and len(preferred.body) >= LONG_STEP_CALLS
        for policy in policies[:2] if is_brief else policies:
            if search.explore(workers, policy, widest=max(at_once // workers, 1)):
                break
            if search.is_settled:
                break
    search.explore_bands()
    if search.best is None and budget.spare(last := smallest(task, file_batches, target, 0)) >= 0:
        return last
    return search.best
