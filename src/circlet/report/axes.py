"""Choosing an axis with round ticks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

TICKS = 5
LOGARITHMIC_FROM = 100
"""The ratio of the largest value to the smallest."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    is_logarithmic: bool = False

    def share(self, value: float) -> float:
        """Where a value lies, from 0 to 1."""
        scale = math.log10 if self.is_logarithmic else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def _round_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / TICKS))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * TICKS >= span * 0.99)


def _linear(low: float, high: float) -> Axis:
    step = _round_step(high - low)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return Axis(first * step, last * step, [index * step for index in range(first, last + 1)])


def value_axis(values: Sequence[float], may_be_logarithmic: bool) -> Axis:
    low, high = min(values), max(values)
    if may_be_logarithmic and low > 0 and high / low >= LOGARITHMIC_FROM:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / TICKS))
        return Axis(10.0**first, 10.0**last, [10.0**power for power in powers], True)
    if high - low <= 1e-3 * abs(high):  # flat: magnifying it would show only rounding
        low, high = min(low, 0), max(high, 0)
    return _linear(low, high if high > low else 1)


def share_axis(values: Sequence[float]) -> Axis:
    """At least a few percentage points tall, and within 0 and 1."""
    return _linear(max(min(values) - 0.02, 0), min(max(values) + 0.02, 1))


def epoch_axis(first: int, last: int) -> Axis:
    """It starts where the first epoch does."""
    step = max(round(_round_step((last - first + 1) / 2)), 1)
    ticks = [float(epoch) for epoch in range(first - 1, last + 1) if epoch % step == 0]
    return Axis(first - 1, last, ticks)
