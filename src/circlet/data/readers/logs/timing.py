"""Dividing a log at the gaps in its time, and checking that all of it has one rate."""

import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from circlet.data.readers.logs.clock import (
    MINUTE,
    SECONDS,
    Pace,
    likely_unit,
    longest_step,
    rows_after_gaps,
    ticks_of,
)
from circlet.data.readers.logs.rows import Stretch, Stretches
from circlet.data.spool import read_rows
from circlet.ir import Array
from circlet.support.errors import DataError, setting

TIME, LINE = 0, 1
"""The columns of `places`, which has a row for each of the logs'. No clock gives NaN."""
ROWS_TIMED = 1024
"""At a time, so that a change of the rate within a recording shows."""

log = logging.getLogger("circlet")


def line_of(places: Array, row: int) -> int:
    return int(read_rows(places, slice(row, row + 1))[0, LINE])


def check_clock(stretches: Stretches, places: Array) -> None:
    """One that stands still, or counts only minutes, hides the gaps."""
    for file, group in itertools.groupby(stretches.kept, lambda stretch: stretch.file):
        own = list(group)
        times = places[own[0].start : own[-1].stop, TIME]
        if np.isnan(times[0]):
            continue
        ticks, shortest = ticks_of(times)
        rows = len(times) // (ticks + 1)
        is_coarse = not ticks or shortest * (own[0].unit or 0) >= MINUTE
        if is_coarse and rows >= max(stretches.window, 2):
            raise DataError(
                f"{file.path}, row {line_of(places, own[0].start)}: the time stays the same for "
                f"{rows:,} rows, so gaps would not show. A spreadsheet does that when it saves "
                "1.7E+12, or drops the seconds; use the logger's own file, or give the column a "
                f"format with all digits. If the log has no gaps, {setting('skip', ...)} reads it "
                "without its times"
            )


def without_gaps(stretches: Stretches, places: Array) -> Stretches:
    found = Stretches(stretches.window, [], stretches.short_rows, dict(stretches.longest_short))
    gaps, first = 0, ""
    for whole in stretches.kept:
        times, start = places[whole.start : whole.stop, TIME], whole.start
        for row in rows_after_gaps(times, longest_step(times)):
            stop = whole.start + row
            found.add(whole._replace(start=start, stop=stop, end="the time leaves a gap"))
            first = first or f"{whole.file.path}, row {line_of(places, stop)}"
            gaps, start = gaps + 1, stop
        found.add(whole._replace(start=start))
    if gaps:
        log.info("The time has %s gap(s), which no window spans, first at %s", f"{gaps:,}", first)
    return found


def _paces(stretches: Sequence[Stretch], places: Array) -> Iterator[tuple[Stretch, int, Pace]]:
    """For pieces of the stretches, each with its first row."""
    for stretch in stretches:
        count = max(stretch.rows // ROWS_TIMED, 1)
        edges = np.linspace(stretch.start, stretch.stop, count + 1).astype(int).tolist()
        for start, stop in itertools.pairwise(edges):
            if pace := Pace.of(read_rows(places, slice(start, stop))[:, TIME]):
                yield stretch, start, pace


def _unnamed_unit(stretch: Stretch, pace: Pace, rate: float | None) -> float | None:
    """The one that comes nearest to a known rate, or else the likely one."""
    if rate is not None:
        return min(SECONDS.values(), key=lambda unit: abs(np.log(pace.rate(unit) / rate)))
    name, flag = likely_unit(pace.duration / pace.rows), setting("sample_rate", ...)
    if name is None:
        log.warning(
            "The times of %s name no unit, so the model will not know its rate; give %s, or a "
            "header such as time_ms",
            *(stretch.file.path, flag),
        )
        return None
    log.info("Taking the times for %s; if they are not, give %s", name, flag)
    return SECONDS[name]


def checked_rate(
    stretches: Sequence[Stretch], places: Array, given: float | None, stored: float | None
) -> float | None:
    """In rows a second: that of the flag, of the card, or else of the times. They must all fit."""
    rate = given or stored
    source = f"{setting('sample_rate')} is" if given else "the model's card says"
    unnamed, is_known, rows, seconds = None, True, 0, 0.0
    for stretch, start, pace in _paces(stretches, places):
        if stretch.unit is None and pace.duration == pace.rows and rate not in (1, 1000):
            continue  # it may only count the rows
        if stretch.unit is None and (unnamed is None or rate):
            is_first = unnamed is None
            unnamed = _unnamed_unit(stretch, pace, rate)
            is_known = is_known and not (is_first and unnamed is None)
        unit = stretch.unit or (unnamed := unnamed or 1.0)
        where = f"{stretch.file.path}, row {line_of(places, start)}"
        if rate is None:
            rate, source = pace.rate(unit), f"from {where} it has"
        if not pace.fits(rate, unit):
            advice = "resample it" + (
                f", or to change the model's rate, give {setting('sample_rate', ...)}"
                if stored and not given
                else ""
            )
            per = "a second" if is_known else "in a unit of its time"
            raise DataError(
                f"{where}: from here the log has {pace.rate(unit):.4g} rows {per}, but {source} "
                f"{rate:.4g}; {advice}"
            )
        rows, seconds = rows + pace.rows, seconds + pace.duration * unit
    return given or stored or (float(f"{rows / seconds:.4g}") if rows and is_known else None)
