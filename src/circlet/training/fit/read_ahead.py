"""Reading the rows of many steps at once, since a small step costs less than one read."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from circlet.ir import Array

Rows = TypeVar("Rows")

AHEAD_BYTES = 2 << 20


def window_rows(sample_bytes: float, batch_size: int) -> int:
    return batch_size * max(int(AHEAD_BYTES / sample_bytes) // batch_size, 1)


class ReadAhead(Generic[Rows]):
    """It holds one window of `order`. A resumed run has the same windows as an unbroken one."""

    def __init__(self, read: Callable[[Array], Rows], order: Array, rows: int) -> None:
        self._read, self._order, self._rows = read, order, rows
        self._start = self._stop = 0
        self._held: list[Rows] = []

    def pick(self, start: int, stop: int) -> tuple[Rows, Array]:
        """What holds that stretch of the order, and where it holds it."""
        if not self._start <= start < stop <= self._stop:
            self._held.clear()  # the old one goes first
            self._start = self._stop = start - start % self._rows
            end = max(self._start + self._rows, stop)
            self._held.append(self._read(self._order[self._start : end]))
            self._stop = end
        return self._held[0], np.arange(start - self._start, stop - self._start, dtype=np.int64)
