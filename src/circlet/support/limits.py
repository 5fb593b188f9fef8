"""How large a model may be, and how much memory and CPU there is.

docs/reference/limits.md lists them all.
"""

import ctypes
import functools
import math
import os
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

from circlet.support.errors import CircletError, UnsupportedError
from circlet.support.text import format_bytes

MAX_RANK = 16
MAX_TENSOR_BYTES = 1 << 40
MAX_TENSORS = 2_000_000
MAX_OPERATORS = 500_000
MAX_PRIMITIVES = 2_000_000
MAX_STEPS = 1_000_000
"""Of one loop."""
MAX_NESTED_STEPS = 100_000_000
"""Of a loop, times those of the loops around it."""
MAX_LOOP_DEPTH = 6
"""A body may be traced several times for each loop around it."""
MAX_LORA_RANK = 1024
MAX_JSON_BYTES = 16 << 20
"""Of a card, a manifest or a model's configuration. Parsing takes up to 30 times that."""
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


def check_json_size(size: int, subject: str | Path) -> None:
    if size > MAX_JSON_BYTES:
        raise UnsupportedError(
            f"{subject} has {format_bytes(size)}, above the limit of {format_bytes(MAX_JSON_BYTES)}"
        )


def read_json_bytes(path: Path) -> bytes:
    check_json_size(path.stat().st_size, path)
    return path.read_bytes()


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


def system_text(path: Path) -> str:
    """Of a file under /proc or /sys; empty where the system has none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control group and of all above it, in either version."""
    mounts = [line.split() for line in system_text(root / "proc/self/mountinfo").splitlines()]
    for line in system_text(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        point, top = _mount_of(controller if controllers else "", group, mounts)
        own = Path(group).relative_to(top)
        for folder in (own, *own.parents):
            yield root / point.lstrip("/") / folder


def _mount_of(controller: str, group: str, mounts: list[list[str]]) -> tuple[str, str]:
    """Where a group's hierarchy is mounted, and which group stands there: a container is often
    shown only its own. Version 2 has no controller."""
    for _, _, _, top, point, *_, kind, _, options in (each for each in mounts if len(each) >= 10):
        is_version_1 = kind == "cgroup" and controller in options.split(",")
        if (is_version_1 if controller else kind == "cgroup2") and Path(group).is_relative_to(top):
            return point, top
    return f"/sys/fs/cgroup/{controller}", "/"


@functools.cache
def installed_bytes(root: Path = Path("/")) -> int:
    """The physical memory, or the container's share of it."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (
        system_text(group / name) for group in _control_groups("memory", root) for name in names
    )
    return min([physical, *(int(text) for text in limits if text.isdigit())])


def usable_cores(root: Path = Path("/")) -> int:
    """Those that affinity and the CPU quotas leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    allowed = [cores or 1]
    for group in _control_groups("cpu", root):
        version_1 = (system_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        quota, _, period = (system_text(group / "cpu.max") or " ".join(version_1)).partition(" ")
        if quota.isdigit() and period.isdigit():
            allowed.append(math.ceil(int(quota) / int(period)))
    return min(allowed)


def machine_bytes() -> int:
    """The most that this process could ever hold."""
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return installed_bytes() if cap == resource.RLIM_INFINITY else min(cap, installed_bytes())


def give_back_memory() -> None:
    """glibc keeps the small blocks that a library has freed, and they count as the process's."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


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
