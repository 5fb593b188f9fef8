"""Choosing a Program for each task and batch size within the budget, and running it."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from circlet.compiler import Batching, CompileOptions, Program, Task, choose_batching, compile_task
from circlet.compiler.constants import ConstantFolder
from circlet.compiler.memory.budget import Budget, fastest_program, fits_readily, smallest_program
from circlet.ir import WORD_BYTES, Array
from circlet.kernels import Target
from circlet.runtime.executable import Arena, Executable, memory_advice
from circlet.support import limits
from circlet.support.errors import BudgetError, DataError, SettingsError
from circlet.support.text import format_bytes

CACHED_PROGRAMS = 32
WORTH_MAKING_ROOM = 16 << 20

FILE_BATCHES_PER_CALL = 256
"""Long inference runs return to Python this often, so that Ctrl-C is answered."""


def _compiled(task: Task, target: Target, batching: Batching, is_bounded: bool) -> Program:
    """Its cache is asked in every step, and this key is quicker to make than the options."""
    return compile_task(task, CompileOptions(target, batching, is_bounded=is_bounded))


def _holds_no_more(task: Task, batching: Batching, longest: Task, most: Batching) -> bool:
    """The plan is that of the longest bucket, so no other may have more tokens under way."""
    own, limit = (each.graph.inputs[0].size for each in (task, longest))
    is_within = own * batching.file_batches <= limit * most.file_batches
    return is_within and batching.workers <= most.workers


class Planner:
    """It allocates nothing. A choice depends on nothing that ran before, so results repeat."""

    def __init__(
        self, target: Target, batch_size: int, state_bytes: int = 0, memory: int | None = None
    ) -> None:
        self.target, self.batch_size = target, batch_size
        self.state_bytes, self.memory = state_bytes, memory
        self.planned_workspace: int | None = None
        """Under a budget, that of a training step. Other Programs keep to it if they can."""
        self.pinned: WeakKeyDictionary[Task, Program] = WeakKeyDictionary()
        """For any number of samples. Whoever pins a Program has seen to the budget."""
        self._longest: WeakKeyDictionary[Task, Task | None] = WeakKeyDictionary()
        """For the task of each bucket, that of the longest, unless it is that."""
        self._batching = functools.lru_cache(4 * CACHED_PROGRAMS)(choose_batching)
        self._compile = functools.lru_cache(CACHED_PROGRAMS)(_compiled)
        self._compile_like = functools.lru_cache(CACHED_PROGRAMS)(compile_task)
        self._smallest = functools.lru_cache(4)(smallest_program)
        fastest = functools.partial(fastest_program, smallest=self._smallest)
        self._fastest = functools.lru_cache(CACHED_PROGRAMS)(fastest)

    def _file_batches(self, task: Task, samples: int | None = None) -> int:
        if self.target.streams_samples:
            return 1
        return math.ceil((samples or self.batch_size) / task.file_batch_size)

    def add_buckets(self, tasks: Sequence[Task]) -> None:
        """One task at several lengths, the longest last. Their short batches get no Programs of
        their own, so that none is compiled in the middle of a run."""
        for task in tasks:
            self._longest.setdefault(task, None if task is tasks[-1] else tasks[-1])

    def is_shorter_bucket(self, task: Task) -> bool:
        return self._longest.get(task) is not None

    def program(self, task: Task, samples: int) -> Program:
        if pinned := self.pinned.get(task):
            return pinned
        if task in self._longest:
            samples = max(samples, self.batch_size)
        file_batches = self._file_batches(task, samples)
        # Powers of two keep the number of Programs for short batches down.
        fewer = 1 << (file_batches - 1).bit_length()
        if self.memory is None:
            planned = self._file_batches(task)
            is_bounded = task.differentiates and self.target.runs_here and file_batches <= planned
            batching = self._batching(task, planned, self.target, is_bounded)
            if 2 * file_batches <= batching.file_batches * batching.workers:
                batching = self._batching(task, fewer, self.target, is_bounded)
            if longest := self._longest.get(task):
                most = self._batching(longest, planned, self.target, is_bounded)
                batching = batching if _holds_no_more(task, batching, longest, most) else most
            return self._compile(task, self.target, batching, is_bounded)
        full = self._within_budget(task, self.memory)
        if full is None:
            raise self._too_small([task])
        if self.target.streams_samples or 2 * samples > full.micro_batch * full.workers:
            return full
        budget = Budget(self.memory - self.state_bytes, full.workspace_bytes)
        return self._fastest(task, fewer, self.target, budget) or full

    def _within_budget(self, task: Task, memory: int) -> Program | None:
        longest = self._longest.get(task)
        if longest and (lead := self._within_budget(longest, memory)):
            # What fits at the greatest length needs no search, and keeps to the same workspace.
            like = self._compile_like(task, lead.options)
            if Budget(lead.ram_bytes, lead.workspace_bytes).spare(like) >= 0:
                return like
        is_free = task.differentiates or task.prepared_room
        caps = [None] if is_free else [self.planned_workspace, None]
        for cap in caps:
            budget = Budget(memory - self.state_bytes, cap)
            if program := self._fastest(task, self._file_batches(task), self.target, budget):
                return program
        return None

    def reserve(self, step: Task, others: Sequence[Task]) -> None:
        """Check that all fit the budget. The others then keep to the step's workspace if able."""
        if self.memory is None:
            return
        program = self._within_budget(step, self.memory)
        if program and not self.is_shorter_bucket(step):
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
        needed = 0
        for task in tasks:
            program = self._smallest(task, self._file_batches(task), self.target, needed)
            needed = max(needed, program.ram_bytes)
        return self.state_bytes + needed

    def fits(self, task: Task) -> bool:
        return self.memory is None or self._within_budget(task, self.memory) is not None

    def fits_readily(self, task: Task) -> bool:
        """A quick test, which may turn down a task that only just fits."""
        if self.memory is None:
            return True
        budget = Budget(self.memory - self.state_bytes)
        return fits_readily(task, self._file_batches(task), self.target, budget)


def _prepared_bytes(programs: Iterable[Program]) -> int:
    """The folder makes each copy of a weight once, for all Programs that read it."""
    copies: dict[Hashable, int] = {}
    for program in programs:
        copies |= program.prepared_copies
    return sum(copies.values())


class Engine:
    """Not thread-safe: its owner holds a lock."""

    def __init__(self, planner: Planner, arena: Arena | None = None) -> None:
        """An `arena` is taken over, with its state, from an engine that has released it."""
        self.planner, self._given_arena = planner, arena
        self._folder = ConstantFolder()
        self._executables: dict[Program, Executable] = {}

    @cached_property
    def arena(self) -> Arena:
        return self._given_arena or Arena(self.planner.state_bytes)

    @property
    def held_bytes(self) -> int:
        """The workspace and the prepared weights."""
        return self.arena.workspace.size + _prepared_bytes(self._executables)

    def executable(self, task: Task, samples: int) -> Executable:
        program = self.planner.program(task, samples)
        bound = self._executables.get(program)
        if bound is None:
            needed = self.planner.state_bytes + program.ram_bytes
            limits.check_memory(needed, "the plan", SettingsError, memory_advice())
            self._make_room(program)
            constants = self._folder.fold(program.constants)
            bound = self._executables[program] = Executable(program, self.arena, constants)
            if program.workspace_bytes >= WORTH_MAKING_ROOM:
                limits.give_back_memory()  # what compiling has freed, before the workspace fills
        return bound

    def _make_room(self, program: Program) -> None:
        planner, held = self.planner, self.arena.workspace.size
        size = max(program.workspace_bytes, held)
        keeps = CACHED_PROGRAMS - 1
        if planner.memory is not None:
            most = planner.memory - planner.state_bytes - program.prepared_bytes
            size = min(max(size, planner.planned_workspace or 0), most)
            others = _prepared_bytes([*self._executables, program]) - program.prepared_bytes
            if size + others > most:
                keeps = 0
        while len(self._executables) > (keeps if size == held else 0):
            self._executables.pop(next(iter(self._executables))).release()
        if size != held:
            self.arena.resize(size)

    def release_workspace(self) -> None:
        """And the prepared weights. The next run makes both again."""
        while self._executables:
            self._executables.popitem()[1].release()
        self.arena.resize(0)

    def run(self, task: Task, arrays: Sequence[Array]) -> tuple[list[Array], float]:
        """The task's outputs, each [sample, element] in words or bytes, and its summed loss."""
        samples = len(arrays[0])
        executable = self.executable(task, samples)
        ports = [port for port in executable.program.ports if port.kind == "output"]
        size = samples * sum(port.sample_bytes for port in ports)
        limits.check_memory(size, "the result", DataError, "; give fewer samples at a time")
        blocks = [np.empty((samples, port.sample_bytes), np.uint8) for port in ports]
        outputs = [b if p.scale else b.view(np.float32) for b, p in zip(blocks, ports, strict=True)]
        # Gradients are summed within one call only.
        stride = samples if task.differentiates else FILE_BATCHES_PER_CALL * task.file_batch_size
        loss = 0.0
        for start in range(0, samples, stride):
            part = [array[start : start + stride] for array in (*arrays, *outputs)]
            executable.check(executable.run(part, len(part[0])))
            loss += executable.loss
        return outputs, loss

    def gradients(self, task: Task, samples: int) -> Array:
        """The state's gradients as the task's last run left them, until the next run."""
        address = self.planner.program(task, samples).gradients
        start = address.offset if address else 0
        return self.arena.workspace[start:][: WORD_BYTES * task.state.count].view(np.float32)
