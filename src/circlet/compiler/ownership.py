"""Giving each thread the same weights in the update as in the kernels before it.

Threads that share a kernel divide each weight by its rows. If they divided the flat state instead,
every weight and gradient would travel between their caches in every step.
"""

import bisect
import itertools

from circlet.compiler.task import StateLayout
from circlet.kernels import constants


def update_shares(state: StateLayout, units: int, threads: int) -> list[tuple[int, int]]:
    """Ranges of the update's units, equally many for each thread, the first thread's first."""
    weights = sorted(state.weights, key=state.offsets.__getitem__)
    starts = [state.offsets[weight] for weight in weights]

    def owner(unit: int) -> int:
        middle = min(int((unit + 0.5) * constants.CIRCLET_PIECE), state.learned - 1)
        index = bisect.bisect_right(starts, middle) - 1
        return (middle - starts[index]) * threads // weights[index].size

    owned: list[list[tuple[int, int]]] = [[] for _ in range(threads)]
    for thread, run in itertools.groupby(range(units), owner):
        members = list(run)
        owned[thread].append((members[0], members[-1] + 1))
    longest = max(map(len, owned))
    return [share for shares in owned for share in shares + [(0, 0)] * (longest - len(shares))]
