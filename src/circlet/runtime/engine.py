"""Binding Programs on demand and running them in one arena."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from circlet import limits
from circlet.compiler import Program, Task
from circlet.errors import DataError, SettingsError
from circlet.ir import Array
from circlet.passes.constants import ConstantFolder
from circlet.runtime.arena import ADVICE, Arena
from circlet.runtime.executable import Executable
from circlet.runtime.planner import CACHED_PROGRAMS, Planner

GROUPS_PER_CALL = 256
"""Long inference runs return to Python this often, so that Ctrl-C is answered."""


class Engine:
    """Not thread-safe: its owner holds a lock."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._folder = ConstantFolder()
        self._executables: dict[Program, Executable] = {}

    @cached_property
    def arena(self) -> Arena:
        return Arena(self.planner.state_bytes)

    def executable(self, task: Task, samples: int) -> Executable:
        program = self.planner.program(task, samples)
        bound = self._executables.get(program)
        if bound is None:
            needed = self.planner.state_bytes + program.ram_bytes
            limits.check_memory(needed, "the plan", SettingsError, ADVICE)
            self._make_room(program)
            constants = self._folder.fold(program.constants)
            bound = self._executables[program] = Executable(program, self.arena, constants)
        return bound

    def _make_room(self, program: Program) -> None:
        planner, held = self.planner, self.arena.workspace.size
        size = max(program.workspace_bytes, held)
        keeps = CACHED_PROGRAMS - 1
        if planner.memory is not None:
            most = planner.memory - planner.state_bytes - program.prepared_bytes
            size = min(max(size, planner.planned_workspace or 0), most)
            if size + sum(other.prepared_bytes for other in self._executables) > most:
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
        stride = samples if task.differentiates else GROUPS_PER_CALL * task.group_size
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
        return self.arena.workspace[start:][: 4 * task.state.count].view(np.float32)
