"""Functions and subgraphs that call each other can stand for exponentially many operators."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from circlet.support import limits

Key = TypeVar("Key", bound=Hashable)

DEEPEST = 128
"""Each format's own reader refuses deeper calls, and calls in a circle."""


def check_inlined_size(
    mains: Iterable[Key], operators_of: Callable[[Key], Iterable[Iterable[Key]]]
) -> None:
    """Counts without inlining. `operators_of` gives, for each operator of a body, what it calls."""
    sizes: dict[Key, int] = {}

    def size_of(body: Key, depth: int) -> int:
        if body not in sizes and depth < DEEPEST:
            sizes[body] = total = 0
            for called in operators_of(body):
                total += 1
                for each in called:
                    total += size_of(each, depth + 1)
            limits.check_count(total, limits.MAX_OPERATORS, "operators or more once it is inlined")
            sizes[body] = total
        return sizes.get(body, 0)

    for main in mains:
        size_of(main, 0)
