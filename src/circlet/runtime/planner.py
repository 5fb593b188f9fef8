"""Choosing the Program for each task and batch size, within the memory budget if there is one."""

import functools
import math
from collections.abc import Sequence

from circlet.compiler import Batching, Program, Task, choose_batching, compile_task
from circlet.compiler.budget import Room, fastest_program, fits_readily, smallest_program
from circlet.errors import BudgetError
from circlet.kernels import Target
from circlet.text import format_bytes

CACHED_PROGRAMS = 16


def _batching(task: Task, groups: int, target: Target) -> Batching:
    return Batching(1, 1, 1) if task.fuses_update else choose_batching(task, groups, target)


def _fastest(task: Task, groups: int, target: Target, room: Room) -> Program | None:
    preferred = compile_task(task, _batching(task, groups, target), target)
    return fastest_program(task, groups, preferred, room)


class Planner:
    """It allocates nothing. A choice depends on nothing that ran before, so results repeat."""

    def __init__(
        self, target: Target, batch_size: int, state_bytes: int = 0, memory: int | None = None
    ) -> None:
        self.target, self.batch_size = target, batch_size
        self.state_bytes, self.memory = state_bytes, memory
        self.planned_workspace: int | None = None
        """Under a budget, that of a training step. Other Programs keep to it if they can."""
        self._batching = functools.lru_cache(4 * CACHED_PROGRAMS)(_batching)
        self._compile = functools.lru_cache(CACHED_PROGRAMS)(compile_task)
        self._fastest = functools.lru_cache(CACHED_PROGRAMS)(_fastest)
        self._smallest = functools.lru_cache(4)(smallest_program)

    def _groups(self, task: Task, samples: int | None = None) -> int:
        return math.ceil((samples or self.batch_size) / task.group_size)

    def program(self, task: Task, samples: int) -> Program:
        groups = self._groups(task, samples)
        # Powers of two keep the number of Programs for short batches down.
        fewer = 1 << (groups - 1).bit_length()
        if self.memory is None:
            batching = self._batching(task, self._groups(task), self.target)
            if 2 * groups <= batching.groups * batching.lanes:
                batching = self._batching(task, fewer, self.target)
            return self._compile(task, batching, self.target)
        full = self._within_budget(task, self.memory)
        if full is None:
            raise self._too_small([task])
        if 2 * samples > full.micro_batch * full.lanes:
            return full
        room = Room(self.memory - self.state_bytes, full.workspace_bytes)
        return self._fastest(task, fewer, self.target, room) or full

    def _within_budget(self, task: Task, memory: int) -> Program | None:
        caps = [None] if task.differentiates else [self.planned_workspace, None]
        for cap in caps:
            room = Room(memory - self.state_bytes, cap)
            if program := self._fastest(task, self._groups(task), self.target, room):
                return program
        return None

    def reserve(self, step: Task, others: Sequence[Task]) -> None:
        """Check that all fit the budget. The others then keep to the step's workspace if able."""
        if self.memory is None:
            return
        program = self._within_budget(step, self.memory)
        if program:
            self.planned_workspace = program.workspace_bytes
        if not program or not all(self._within_budget(task, self.memory) for task in others):
            raise self._too_small([step, *others])

    def _too_small(self, tasks: Sequence[Task]) -> BudgetError:
        smallest = self.smallest_bytes(tasks)
        error = BudgetError(
            f"the memory budget of {self.memory:,} bytes is too small: the smallest that works is "
            f"{smallest:,} bytes ({format_bytes(smallest, up=True)})"
        )
        error.smallest_bytes = smallest
        return error

    def smallest_bytes(self, tasks: Sequence[Task]) -> int:
        programs = (self._smallest(task, self._groups(task), self.target) for task in tasks)
        return self.state_bytes + max(program.ram_bytes for program in programs)

    def fits_readily(self, task: Task) -> bool:
        """A quick test, which may turn down a task that only just fits."""
        if self.memory is None:
            return True
        room = Room(self.memory - self.state_bytes)
        return fits_readily(task, self._groups(task), self.target, room)
