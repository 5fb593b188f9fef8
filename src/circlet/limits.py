"""How large a model may be, and how much memory there is. docs/limits.md lists them all."""

import functools
import math
import os
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

from circlet.errors import CircletError, UnsupportedError
from circlet.text import format_bytes

MAX_RANK = 16
MAX_TENSOR_BYTES = 1 << 40
MAX_TENSORS = 2_000_000
MAX_OPERATORS = 500_000
MAX_PRIMITIVES = 2_000_000
MAX_PIECES = 1 << 16
"""Of one operator that is spelled with a node for each part, tap or channel."""
# Kernels index with int32, and need some room above the last element.
MAX_ELEMENTS = 2**31 - 2**16

ALWAYS_AVAILABLE = 16 << 20
"""Smaller requests skip the look at the machine."""
TABLE_ENTRY_BYTES = 32
"""NumPy computes a table in 64 bits, through a few temporaries."""


def check_count(count: int, most: int, things: str) -> None:
    if count > most:
        raise UnsupportedError(f"it has {count:,} {things}, above the limit of {most:,}")


def check_pieces(count: int, things: str) -> None:
    check_count(count, MAX_PIECES, things)


def extent(shape: Sequence[int]) -> int:
    """The size, were no axis empty: strides must fit even where there are no values."""
    return math.prod(shape) or math.prod(max(size, 1) for size in shape)


def check_declared(name: str, shape: Sequence[int], itemsize: int) -> None:
    """For a tensor as a file describes it."""
    if len(shape) > MAX_RANK:
        raise UnsupportedError(
            f"tensor {name!r} has {len(shape):,} axes, above the limit of {MAX_RANK}"
        )
    if extent(shape) * itemsize > MAX_TENSOR_BYTES:
        raise UnsupportedError(
            f"tensor {name!r} of shape {tuple(shape)} is above the limit of "
            f"{MAX_TENSOR_BYTES:,} bytes"
        )


def check_runnable(shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK or extent(shape) > MAX_ELEMENTS:
        raise UnsupportedError(
            f"a tensor of shape {shape} is too large: the limits are {MAX_RANK} axes and "
            f"{MAX_ELEMENTS:,} values"
        )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _group_limits(root: Path) -> Iterator[str]:
    """Those of this process's control group and of the groups above it, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            yield _read(root / "sys/fs/cgroup" / controllers / folder / name)


@functools.cache
def installed_bytes(root: Path = Path("/")) -> int:
    """The physical memory, or the container's share of it."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(text) for text in _group_limits(root) if text.isdigit())])


def machine_bytes() -> int:
    """The most that this process could ever hold."""
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return installed_bytes() if cap == resource.RLIM_INFINITY else min(cap, installed_bytes())


def check_memory(
    size: int, subject: str, error: type[CircletError] = UnsupportedError, advice: str = ""
) -> None:
    """Linux grants more than it has, and kills the process that uses it; so ask beforehand."""
    if size > ALWAYS_AVAILABLE and size > machine_bytes():
        raise error(
            f"{subject} needs {format_bytes(size)} of memory, but this machine allows "
            f"{format_bytes(machine_bytes())}{advice}"
        )


def check_table(*sizes: int) -> None:
    """Before an operator computes indices or factors whose number a file decides."""
    check_memory(extent(sizes) * TABLE_ENTRY_BYTES, f"a table of shape {sizes}")
