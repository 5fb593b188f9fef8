"""Cutting work into parts: rounding sizes up, and finding the size that fits."""

import bisect
import math
from collections.abc import Callable


def align(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def even_part(total: int, limit: int, multiple: int = 1, threads: int = 1) -> int:
    """The size of the fewest equal parts within `limit`, of which each thread gets as many."""
    total, limit = math.ceil(total / multiple), max(limit // multiple, 1)
    parts = align(math.ceil(total / limit), threads)
    return math.ceil(total / parts) * multiple


def most_that_fit(count: int, fits: Callable[[int], bool]) -> int:
    """Of 1 to `count`; 0 if none fits."""
    return bisect.bisect_left(range(1, count + 1), True, key=lambda size: not fits(size))
