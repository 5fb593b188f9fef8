"""How the learning rate changes over a run."""

import math
import re
from collections.abc import Callable
from typing import Any

from circlet.support.arguments import finite_number
from circlet.support.errors import SettingsError, setting

Shape = Callable[[float, float], float]
"""From the epochs done and the epochs in all, both without the warm-up, to a factor."""

STEP = re.compile(r"step:(\d{1,9})(?::(0?\.\d+))?")
STEP_FACTOR = 0.1
NAMED: dict[str, Shape] = {
    "constant": lambda done, epochs: 1.0,
    "cosine": lambda done, epochs: (1 + math.cos(math.pi * done / epochs)) / 2,
    "step": lambda done, epochs: STEP_FACTOR ** ((2 * done >= epochs) + (4 * done >= 3 * epochs)),
}


def _shape_of(given: Any) -> Shape:
    if callable(given):
        return lambda done, epochs: finite_number("a schedule's factor", given(done, epochs))
    if isinstance(given, str) and given in NAMED:
        return NAMED[given]
    if isinstance(given, str) and (match := STEP.fullmatch(given)) and int(match[1]):
        every, factor = int(match[1]), float(match[2] or STEP_FACTOR)
        return lambda done, epochs: float(factor ** (done // every))
    raise SettingsError(
        f"unknown schedule {given!r}; choose from {', '.join(NAMED)}, step:EPOCHS and "
        "step:EPOCHS:FACTOR, with a factor below 1"
    )


class Schedule:
    """It depends only on how far the run has come, so a resumed run follows it too."""

    def __init__(self, shape: Any, warmup: Any, epochs: int) -> None:
        self._shape, self._epochs = _shape_of("constant" if shape is None else shape), epochs
        self._warmup = finite_number("warmup", warmup)
        if 0 < epochs <= self._warmup:
            raise SettingsError(
                f"{setting('warmup')} is in epochs, and must be below the run's {epochs}"
            )

    def factor(self, start: float, end: float) -> float:
        """For the step between those points of the run, in epochs."""
        if start < self._warmup:
            return min(end / self._warmup, 1.0)
        return self._shape(start - self._warmup, self._epochs - self._warmup)
