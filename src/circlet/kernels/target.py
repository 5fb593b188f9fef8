"""What a Program is compiled for. It is plain data, so any machine can plan for any other."""

import functools
import json
import os
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path

from circlet.kernels.boards import BOARDS, Board
from circlet.kernels.library import C_SOURCES, lib, usable_instruction_sets
from circlet.kernels.parts import align
from circlet.support.errors import SettingsError, setting
from circlet.support.limits import system_text, usable_cores

CONTROL_BYTES = 44
"""Of the struct in c/board/control.h."""


@dataclass(frozen=True)
class InstructionSet:
    """A record of c/isa/sets.json, where the best come first. CMake reads them too."""

    name: str
    """Also that of its header."""
    lanes: int
    registers: int
    block_rows: int = lib.CIRCLET_MAX_BLOCK_ROWS
    block_runs: int = lib.CIRCLET_MAX_BLOCK_RUNS
    narrower: str | None = None
    """A set of half the width that every CPU with this one also runs."""
    base: str = ""
    """A set to which it only adds dot products of bytes. That one has all its other kernels."""
    splits_words: bool = False
    """See c/isa/words_arm.h."""
    processors: str = ""
    pointer_bytes: int = 0
    """It is built where CMake's processor matches that pattern and pointers have this size."""
    flags: str = ""
    """For the compiler, in the host's library."""
    x86_features: str = ""
    """What the compiler is to enable, and the CPU must have."""
    hwcap: int = 0
    """The bit of Linux's AT_HWCAP that the CPU must have."""
    note: str = ""

    @property
    def is_helium(self) -> bool:
        """It has kernels of its own for layers, which are made for little RAM and flash."""
        return self.name == "helium"

    @property
    def plain(self) -> "InstructionSet":
        """Without dot products of bytes."""
        return INSTRUCTION_SETS[self.base] if self.base else self

    @property
    def word_values(self) -> int:
        """How many products its int8 kernels add to a sum at once."""
        return 4 if self.base else 2

    @property
    def is_application_core(self) -> bool:
        """It has caches and wide registers: its kernels work in blocks and fetch ahead, and those
        for int8 work on whole vectors of bytes."""
        return self.lanes > 1 and not self.is_helium

    @property
    def tile_vectors(self) -> int:
        """The width of the widest register tile of the product kernel."""
        return {32: 4, 16: 3, 8: 2}[self.registers]

    def suited_to(self, columns: int) -> "InstructionSet":
        """The set to use along an axis of that length: wide vectors would be half empty."""
        if self.narrower and 2 * columns <= self.lanes:
            return INSTRUCTION_SETS[self.narrower]
        return self

    def tile_rows(self, vectors: int) -> int:
        if self.lanes == 1:
            return 4
        if self.is_helium:
            return 3
        return min(8, (self.registers - 1 - vectors) // vectors)


INSTRUCTION_SETS = {
    record["name"]: InstructionSet(**record)
    for record in json.loads((C_SOURCES / "isa/sets.json").read_bytes())
}


@dataclass(frozen=True)
class Target:
    isa: InstructionSet
    threads: int = 1
    alignment: int = 64
    cache_bytes: int = 512 * 1024
    """The largest cache that a core has to itself."""
    runs_here: bool = True
    """Its Programs are bound and run by this process, and not printed as C."""
    streams_samples: bool = False
    """Samples come one call at a time, and predictions may come between those of a batch."""
    has_flash: bool = False
    """Frozen weights are prepared ahead of time, and the copies take no RAM."""
    spares_flash: bool = False
    """No copy of a frozen weight is made only to be faster."""
    has_fixed_arena: bool = False
    """One block holds the step count, the state and the workspace, and it cannot grow."""
    board: Board | None = None
    front_end_bytes: int = 0
    """Of a fixed arena, for what an audio front end keeps of the sound."""

    @property
    def control_bytes(self) -> int:
        """What a fixed arena starts with: the step count and the like, and then that sound."""
        if not self.has_fixed_arena:
            return 0
        return align(CONTROL_BYTES + self.front_end_bytes, self.alignment)


EXPORT_TARGETS = ("host", "aarch64", "generic", *BOARDS)


def export_target(name: object) -> Target:
    if name not in EXPORT_TARGETS:
        raise SettingsError(
            f"unknown target {name!r}; choose from {', '.join(EXPORT_TARGETS)}. "
            "The code for generic runs on any other core"
        )
    if name == "host":
        host = host_target(1)
        machine = replace(host, isa=replace(host.isa.plain, narrower=None))
    elif name == "aarch64":
        machine = Target(INSTRUCTION_SETS["neon"], alignment=16)
    elif name == "generic":
        machine = Target(INSTRUCTION_SETS["generic"], alignment=4)
    else:
        board = BOARDS[str(name)]
        machine = Target(INSTRUCTION_SETS[board.isa], alignment=4, board=board)
    return replace(
        machine, runs_here=False, streams_samples=True, has_flash=True, has_fixed_arena=True
    )


def host_target(threads: int | None = None) -> Target:
    """This machine. The environment variable CIRCLET_ISA overrides the instruction set."""
    usable = usable_instruction_sets()
    name = os.environ.get("CIRCLET_ISA", "").lower() or usable[0]
    if name not in usable:
        raise SettingsError(f"CIRCLET_ISA is {name!r}, but this machine runs {', '.join(usable)}")
    if threads is None:
        threads = min(usable_cores(), lib.CIRCLET_MAX_THREADS)
    if not isinstance(threads, Integral) or not 1 <= int(threads) <= lib.CIRCLET_MAX_THREADS:
        raise SettingsError(
            f"{setting('threads')} must be a whole number from 1 to {lib.CIRCLET_MAX_THREADS}, not "
            f"{threads!r}"
        )
    return Target(INSTRUCTION_SETS[name], int(threads), cache_bytes=_private_cache_bytes())


@functools.cache
def _private_cache_bytes() -> int:
    size = system_text(Path("/sys/devices/system/cpu/cpu0/cache/index2/size"))
    if size.endswith("K") and size[:-1].isdigit() and int(size[:-1]) >= 64:
        return int(size[:-1]) * 1024
    return Target.cache_bytes
