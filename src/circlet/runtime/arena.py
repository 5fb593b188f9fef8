"""The memory that Programs run in."""

import numpy as np

from circlet.ir import Array
from circlet.support import limits
from circlet.support.errors import SettingsError, setting

ALIGNMENT = 64


def memory_advice() -> str:
    return f"; set a budget with {setting('memory', ...)}, or train fewer weights or smaller inputs"


def allocate(size: int) -> Array:
    """`size` aligned bytes."""
    limits.check_memory(size, "the arena", SettingsError, memory_advice())
    try:
        block = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise SettingsError(f"this machine cannot provide the {size:,} bytes needed") from None
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


class Arena:
    """The state, which lasts, and one workspace that all Programs take turns in."""

    def __init__(self, state_bytes: int) -> None:
        self.state = allocate(state_bytes)
        self.state.fill(0)
        self.workspace = allocate(0)

    def resize(self, workspace_bytes: int) -> None:
        self.workspace = allocate(0)  # the old one goes first
        self.workspace = allocate(workspace_bytes)
