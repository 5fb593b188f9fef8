"""The time and memory of a tool's phases."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from circlet.support.errors import UnsupportedError
from circlet.support.text import show

RULE = "=" * 35
PHASES = ("MODEL_LOAD", "PREPARE", "EXECUTE")
MEMORY_SOURCES = {
    "RSS": ("/proc/self/status", "VmRSS:"),
    "HWM": ("/proc/self/status", "VmHWM:"),
    "PSS": ("/proc/self/smaps", "Pss:"),
}


def memory_kb(kind: str) -> int:
    path, key = MEMORY_SOURCES[kind]
    try:
        lines = Path(path).read_text(errors="replace").splitlines()
    except OSError as error:
        raise UnsupportedError(f"--mem_poll needs Linux's {path}: {error.strerror}") from error
    return sum(int(line.split()[1]) for line in lines if line.startswith(key))


class Measurements:
    def __init__(self, with_memory: bool) -> None:
        self.with_memory = with_memory
        self.milliseconds: dict[str, float] = {}
        self.kilobytes = {kind: dict.fromkeys(PHASES, 0) for kind in MEMORY_SOURCES}

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.milliseconds[name] = milliseconds_since(start)
        self.record_memory(name)

    def record_memory(self, phase: str) -> None:
        if self.with_memory:
            for kind, by_phase in self.kilobytes.items():
                by_phase[phase] = memory_kb(kind)

    def show_times(self, decimals: int) -> None:
        for name in PHASES:
            show(f"{name:<12} takes {self.milliseconds[name]:.{decimals}f} ms")

    def show_memory(self, with_peak: bool) -> None:
        for kind, by_phase in self.kilobytes.items():
            show(kind)
            peak = {"PEAK": max(by_phase.values())} if with_peak else {}
            for name, size in (by_phase | peak).items():
                show(f"- {name:<12} takes {size} kb")
            show(RULE)


def milliseconds_since(start: float) -> float:
    return (time.perf_counter() - start) * 1000
