"""A log's times: reading them, their unit, where they leave a gap, and their rate."""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from circlet.data.names import words_of
from circlet.data.readers.tables.cells import read_number
from circlet.data.spool import read_rows
from circlet.ir import Array

SECONDS = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
"""In each unit that a column may have without saying so."""
UNIT_WORDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "usec", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), 1e-9),
    **dict.fromkeys(("min", "minutes"), 60.0),
    **dict.fromkeys(("h", "hours"), 3600.0),
}
UNIX_TIMES = (1e9, 4e9)
"""From 2001 to 2096, in seconds."""
SHORTEST_STEP = 1.5e-5
USUAL_SHARE, GAP = 0.9, 1.5
"""A step is a gap if it is that many times as long as this share of the steps are at most. So one
lost row is a gap under a steady clock, and the jitter of an unsteady one is none."""
RATE_TOLERANCE = 0.05
"""A sensor's own oscillator is a few percent off."""
ROWS_AT_ONCE, STEPS_LOOKED_AT = 1 << 15, 1 << 16
MINUTES_AND_SECONDS = re.compile(r"([0-5]?[0-9]):([0-5][0-9][.,][0-9]+)")
"""As Excel shows, and saves, any time that has fractions of a second."""
MINUTE, HOUR = 60, 3600


def read_time(cell: str, mark: str) -> float:
    """A number as it is; an ISO date or a time of day in seconds; else NaN."""
    if not math.isnan(number := read_number(cell, mark)):
        return number
    if match := MINUTES_AND_SECONDS.fullmatch(cell):
        return MINUTE * int(match[1]) + float(match[2].replace(",", "."))
    is_time_of_day = ":" in cell[:3]
    try:
        moment = datetime.fromisoformat(f"1970-01-01 {cell}" if is_time_of_day else cell)
    except ValueError:
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def in_same_hour(time: float, before: float) -> float:
    """Minutes and seconds start again on the hour. Up to a minute may pass meanwhile."""
    return time + HOUR * math.floor((before + MINUTE) / HOUR if time < MINUTE else before / HOUR)


def named_unit(title: str) -> float | None:
    """In seconds, as for time_ms or Time (s)."""
    return next((UNIT_WORDS[word] for word in words_of(title) if word in UNIT_WORDS), None)


def unix_unit(time: float) -> float | None:
    low, high = UNIX_TIMES
    return next((unit for unit in SECONDS.values() if low <= time * unit < high), None)


def likely_unit(step: float) -> str | None:
    """For a clock that counts from anywhere. Steps of 1 may count rows, tiny ones may be in a
    spreadsheet's days, and long ones in anything."""
    if SHORTEST_STEP < step < 1:
        return "seconds"
    return "milliseconds" if 1 < step < 1000 else None


def _steps(times: Array) -> Iterator[tuple[int, Array]]:
    """Those that lead to each row, in pieces, each with its first row."""
    for start in range(1, len(times), ROWS_AT_ONCE):
        yield start, np.diff(read_rows(times, slice(start - 1, start + ROWS_AT_ONCE)))


def longest_step(times: Array) -> float:
    """That is no gap. A coarse clock gives several rows the same time."""
    stride = math.ceil(len(times) / STEPS_LOOKED_AT)
    ticks = np.concatenate([[], *(steps[steps > 0][::stride].copy() for _, steps in _steps(times))])
    return GAP * float(np.quantile(ticks, USUAL_SHARE, method="lower")) if len(ticks) else math.inf


def ticks_of(times: Array) -> tuple[int, float]:
    """How often the clock moves on, and its shortest step."""
    count, shortest = 0, math.inf
    for _, steps in _steps(times):
        ticks = np.abs(steps[steps != 0])
        count, shortest = count + len(ticks), ticks.min(initial=shortest)
    return count, shortest


def rows_after_gaps(times: Array, longest: float) -> Iterator[int]:
    for start, steps in _steps(times):
        yield from (start + np.flatnonzero(steps > longest)).tolist()


class Pace(NamedTuple):
    """So many rows took so long, in the log's own unit."""

    rows: int
    duration: float
    doubt: float
    """By how much the clock's coarseness and jitter may have changed the duration."""

    @classmethod
    def of(cls, times: Array) -> "Pace | None":
        """From the clock's first tick to its last, for rows without a gap."""
        steps = np.diff(times)
        ticks = np.flatnonzero(steps > 0)
        if len(ticks) < 2:
            return None
        first, last = ticks[0] + 1, ticks[-1] + 1
        doubt = float(np.quantile(steps[ticks], USUAL_SHARE))
        return cls(int(last - first), float(times[last] - times[first]), doubt)

    def rate(self, unit: float) -> float:
        return self.rows / (self.duration * unit)

    def fits(self, rate: float, unit: float) -> bool:
        expected = self.rows / (rate * unit)
        return abs(self.duration - expected) <= RATE_TOLERANCE * expected + self.doubt
