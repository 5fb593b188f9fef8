"""Reading the rows of logs once, into spools, and noting where a recording or a label changes."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from circlet.data.readers.logs.clock import (
    MINUTES_AND_SECONDS,
    in_same_hour,
    named_unit,
    read_time,
    unix_unit,
)
from circlet.data.readers.logs.columns import Columns, title_of
from circlet.data.readers.logs.files import LogFile
from circlet.data.readers.tables import ROWS_AT_ONCE, label_in, numbers_in
from circlet.data.readers.tables.cells import Row, is_number, read_number
from circlet.data.readers.tables.layout import Table
from circlet.data.spool import Spool
from circlet.formats.class_names import name_key
from circlet.support.errors import setting

MOST_LABELS = 1000
"""That are remembered. A column that is no label may change in every row."""


class Key(NamedTuple):
    """No window spans a change in any of these."""

    subject: tuple[str, ...]
    recording: tuple[str, ...]
    label: str | None


class Stretch(NamedTuple):
    """Rows that follow each other, by their places in the spools."""

    start: int
    stop: int
    key: Key
    file: LogFile
    unit: float | None
    """Of its times, in seconds, if the log says."""
    end: str
    """What comes after it, for a message."""

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass
class Stretches:
    """Those that hold a window. Of the others only the count of rows and the longest are kept."""

    window: int
    kept: list[Stretch] = field(default_factory=list)
    short_rows: int = 0
    longest_short: dict[str | None, Stretch] = field(default_factory=dict)
    """For each of the first few labels."""

    def add(self, stretch: Stretch) -> None:
        if stretch.rows >= self.window:
            self.kept.append(stretch)
            return
        self.short_rows += stretch.rows
        longest = self.longest_short.get(stretch.key.label)
        if stretch.rows > longest.rows if longest else len(self.longest_short) < MOST_LABELS:
            self.longest_short[stretch.key.label] = stretch


@dataclass(frozen=True)
class Log:
    file: LogFile
    table: Table
    columns: Columns
    mark: str
    needs_labels: bool
    _spellings: dict[str, str] = field(default_factory=dict)
    """The first of each label, since Walk and walk are one."""

    def _label(self, row: Row) -> str | None:
        if (column := self.columns.label) is None:
            return self.file.label
        return label_in(self.table, row, column, self.needs_labels)

    def _key(self, row: Row) -> Key:
        subject, recording = (
            tuple(name_key(row.cells[column]) for column in columns)
            for columns in (self.columns.subject, self.columns.recording)
        )
        label = self._label(row)
        if label and (number := read_number(label, self.mark)).is_integer():
            label = str(int(number))  # 1.0 is the class 1
        elif label and self.needs_labels and self.columns.label is not None and is_number(label):
            problem = f"{label} is no class, and a log's label must be one"
            raise self.table.error(row, self.columns.label, problem)
        if label and len(self._spellings) < MOST_LABELS:
            label = self._spellings.setdefault(name_key(label), label)
        folder = (self.file.folder,) if self.file.folder else ()
        return Key(subject or folder, (str(self.file.path), *subject, *recording), label)

    def _time_text(self, row: Row) -> str:
        return " ".join(row.cells[column] for column in self.columns.time)

    def _time(self, row: Row) -> float:
        if not self.columns.time:
            return math.nan
        text = self._time_text(row)
        if not math.isfinite(time := read_time(text, self.mark)):
            problem = f"{text!r} is no number, nor a time such as 2024-03-01 14:05:09.250"
            problem += f"; {setting('skip', ...)} reads the log without its times"
            raise self.table.error(
                row, self.columns.time[-1], problem if text else "the time is missing"
            )
        return time

    def _unit(self) -> float | None:
        if not self.columns.time:
            return None
        column = self.columns.time[-1]
        if self.table.is_text(column):
            return 1.0
        named = named_unit(title_of(self.table, column))
        return named or unix_unit(self._time(self.table.sample[0]))

    def _backwards(self, row: Row, before: Row) -> Exception:
        problem = (
            f"the time runs backwards, from {self._time_text(before)} to {self._time_text(row)}; "
            "sort the rows, or if a new recording starts here, number the recordings in a column "
            "called recording"
        )
        return self.table.error(row, self.columns.time[-1], problem)

    def _runs(self) -> Iterator[tuple[Key, Iterator[Row]]]:
        """Cells are compared first, since working out a key for each row would take long."""
        columns = self.columns
        telling = [*columns.subject, *columns.recording]
        telling += [] if columns.label is None else [columns.label]
        known: tuple[list[str], Key] | None = None

        def key_of(row: Row) -> Key:
            nonlocal known
            cells = [row.cells[column] for column in telling]
            if known is None or cells != known[0]:
                known = cells, self._key(row)
            return known[1]

        return itertools.groupby(self.table.rows(), key_of)

    def _copy(self, rows: Iterator[Row], values: Spool, places: Spool) -> int:
        count, last, last_time = 0, None, -math.inf
        while some := list(itertools.islice(rows, ROWS_AT_ONCE)):
            numbers, times = [], []
            for row in some:
                numbers.append(numbers_in(self.table, row, self.columns.channels, self.mark))
                time = self._time(row)
                if time < last_time and MINUTES_AND_SECONDS.fullmatch(self._time_text(row)):
                    time = in_same_hour(time, last_time)
                if last and time < last_time:
                    raise self._backwards(row, last)
                times.append((time, row.number))
                last, last_time = row, time
            values.add(np.array(numbers, np.float32))
            places.add(np.array(times, np.float64))
            count += len(some)
        return count

    def read(self, start: int, values: Spool, places: Spool, found: Stretches) -> int:
        """Adds each row's channels to `values`, and its time and line to `places`. `start` rows
        are there already, and the result is how many are afterwards."""
        unit, last = self._unit(), None
        for key, rows in self._runs():
            if last:
                is_same = key.recording == last.key.recording
                end = "the label changes" if is_same else "another recording's rows follow"
                found.add(last._replace(end=end))
            stop = start + self._copy(rows, values, places)
            last, start = Stretch(start, stop, key, self.file, unit, "the file ends"), stop
        if last:
            found.add(last)
        return start
