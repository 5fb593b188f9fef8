"""Timing the kernels of an Executable."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from circlet.compiler import Call, LoopCall
from circlet.runtime.executable import Executable


@dataclass(frozen=True)
class KernelTime:
    """One kernel's work for one layer, per step."""

    layer: str
    kernel: str
    calls: float
    seconds: float
    """Of the step's time: workers that run side by side count once."""
    flops: float
    bytes: float
    """The sizes of the tensors that it reads and writes."""


def _bound_calls(executable: Executable) -> Iterator[tuple[Call, Any, int]]:
    """Each call with its native record, and how many workers run it at once."""
    program, native = executable.program, executable.native
    entries = [(program.prepare, native.prepare, 1)]
    entries += [
        (program.body, native.workers[i].body, program.workers) for i in range(program.workers)
    ]
    entries += [(program.gather, native.gather, 1), (program.update, native.update, 1)]
    for calls, entry, workers in entries:
        for index, call in enumerate(calls):
            if not isinstance(call, LoopCall):
                yield call, entry.calls[index], workers


@contextlib.contextmanager
def profiling(executable: Executable) -> Iterator[None]:
    for _, record, _ in _bound_calls(executable):
        record.seconds, record.runs = 0, 0
    executable.native.profiles = 1
    try:
        yield
    finally:
        executable.native.profiles = 0


def kernel_times(executable: Executable, steps: int) -> list[KernelTime]:
    """What was measured over that many steps, the costliest first."""
    totals: dict[tuple[str, str], list[float]] = {}
    for call, record, workers in _bound_calls(executable):
        sums = totals.setdefault((call.layer, call.kernel.kernel), [0.0] * 4)
        runs = record.runs
        measured = (
            runs,
            record.seconds / workers,
            runs * call.kernel.flops,
            runs * call.bytes_touched,
        )
        sums[:] = [total + value / steps for total, value in zip(sums, measured, strict=True)]
    rows = [KernelTime(layer, kernel, *sums) for (layer, kernel), sums in totals.items()]
    return sorted(rows, key=lambda row: -row.seconds)
