"""Which columns of a log are its time, its label, its recording and its channels."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from circlet.data.names import PARTS, Skipped, is_bookkeeping, listed, words_of
from circlet.data.readers.logs.clock import UNIT_WORDS, named_unit, read_time
from circlet.data.readers.tables.cells import proven_mark
from circlet.data.readers.tables.layout import LABEL_NAMES, Table
from circlet.data.readers.tables.roles import (
    MOMENT,
    by_header,
    named_columns,
    offered_columns,
    stored_targets,
)
from circlet.formats.class_names import name_key
from circlet.support.errors import DataError, setting

TIME_WORDS = {"time", "timestamp", "timestamps", "stamp", "datetime", "date", "elapsed", "uptime"}
TIME_QUALIFIERS = {"t", "ts", "epoch", "unix", "utc", "local", "iso", "in", "sample", "arrival"}
LABEL_TITLE = re.compile(
    rf"({'|'.join(LABEL_NAMES[:-1])}|activity|gesture)(_(id|name|label))?"
    r"|(is_)?(anomaly|anomalous|abnormal|fault|faulty|outlier)"
)
AXES = ["x", "y", "z"]
NUMBERED = r"(_(id|no|nr|number|name|index))?"
SUBJECT_TITLE = re.compile(
    rf"(subject|user|participant|person|patient|device|machine|animal){NUMBERED}"
)
RECORDING_TITLE = re.compile(
    rf"(recording|record|session|trial|run|take|experiment|series|sequence|segment|file){NUMBERED}"
    r"|filename|(.*_)?id"
)


class Columns(NamedTuple):
    channels: list[int]
    time: list[int]
    """One, or a date and a time of day, or none."""
    label: int | None
    subject: list[int]
    recording: list[int]

    @property
    def used(self) -> list[int]:
        label = [] if self.label is None else [self.label]
        return [*self.channels, *self.time, *label, *self.subject, *self.recording]


class Known(NamedTuple):
    """From the flags, the model's card or an earlier file."""

    channels: Sequence[str]
    stored_label: Sequence[str]
    label: str | None
    skip: Skipped
    fits: Callable[[int], bool]
    """Whether the model takes so many channels."""


def title_of(table: Table, column: int) -> str:
    return table.header[column] if table.header else ""


def _stem(table: Table, column: int) -> str:
    return "_".join(words_of(title_of(table, column)))


def _is_steady(table: Table, column: int) -> bool:
    """As a label or a recording's name is, from row to row."""
    changes = sum(a != b for a, b in itertools.pairwise(table.cells(column)))
    return 2 * changes < len(table.sample)


def _rises(table: Table, column: int) -> bool:
    cells = table.cells(column)
    mark = proven_mark(cells) or "."
    pairs = list(itertools.pairwise(read_time(cell, mark) for cell in cells))
    return bool(pairs) and sum(a < b for a, b in pairs) >= 0.9 * len(pairs)


def _holds_moments(table: Table, column: int) -> bool:
    cells = table.cells(column)
    moments = sum(MOMENT.fullmatch(cell) is not None for cell in cells)
    return table.is_text(column) and 2 * moments > len(cells)


def _is_time(table: Table, column: int) -> bool:
    words = set(words_of(title_of(table, column)))
    if not words or words - TIME_WORDS - TIME_QUALIFIERS - UNIT_WORDS.keys():
        return _holds_moments(table, column)
    # A lone t may also be a temperature.
    return bool(words & TIME_WORDS) or (words != {"sample"} and _rises(table, column))


def names_time(table: Table) -> bool:
    """Whether a header, or the form of the cells, says that a column is the time."""
    return any(_is_time(table, column) for column in table.columns)


def _best_time(table: Table, times: list[int]) -> list[int]:
    """Loggers often write several clocks."""
    moments = [column for column in times if _holds_moments(table, column)]
    dates = [column for column in moments if ":" not in table.sample[0].cells[column]]
    of_day = [column for column in moments if ":" in table.sample[0].cells[column][:3]]

    def rank(column: int) -> tuple[bool, bool]:
        return _rises(table, column), named_unit(title_of(table, column)) is not None

    best = max([column for column in times if column not in dates] or times, key=rank)
    return [dates[0], best] if dates and best in of_day else [best]


def _given_label(table: Table, label: str, free: list[int]) -> list[int]:
    if named := named_columns(table, label):
        if len(named) > 1:
            raise DataError(f"{table.path} is a log, whose label is one column, not {label!r}")
        return named
    return {"first": free[:1], "last": free[-1:]}.get(name_key(label), [])


def _found_label(table: Table, free: list[int], known: Known) -> list[int]:
    if stored := [c for c in stored_targets(table, known.stored_label) if c in free]:
        return stored
    by_number = [c for c in free if not table.header and str(c + 1) in known.stored_label]
    if by_number and known.fits(len(free) - 1):
        return by_number
    titled = [column for column in free if LABEL_TITLE.fullmatch(_stem(table, column))]
    plainly = [column for column in titled if table.name(column) in LABEL_NAMES]
    texts = [c for c in free if table.is_text(c) and not _is_record(table, c)]
    names = set(map(table.name, free))
    lone_y = [c for c in free[1:] if table.name(c) == "y" and not {"x", "z"} & names]
    found = plainly or titled or texts or [c for c in lone_y if _is_steady(table, c)]
    if len(found) > 1:
        raise DataError(
            f"{table.path}: any of {listed(map(table.describe, found))} could be the label; name "
            f"it with {setting('label', ...)}"
        )
    return found


def _is_record(table: Table, column: int) -> bool:
    return bool(table.header) and is_bookkeeping(title_of(table, column))


def _check_no_parts(table: Table, unused: list[int]) -> None:
    """Its test rows would train."""
    for column in unused:
        if set(map(name_key, table.cells(column))) <= PARTS.keys():
            raise DataError(
                f"{table.path}: {table.describe(column)} divides the rows into parts; save those "
                f"in the folders train and test, or leave it out with {setting('skip', ...)}"
            )


def _by_axis(table: Table, channels: list[int]) -> list[int]:
    """Some phone apps write z, y, x, but a sensor gives an application x, y, z."""
    triples: dict[tuple[str, ...], list[tuple[str, int]]] = {}
    for place, column in enumerate(channels):
        words = words_of(title_of(table, column))
        axes = [word for word in words if word in AXES]
        if len(axes) == 1:
            sensor = tuple(word for word in words if word not in AXES)
            triples.setdefault(sensor, []).append((axes[0], place))
    ordered = list(channels)
    for members in triples.values():
        if sorted(axis for axis, _ in members) == AXES:
            for (_, place), (_, source) in zip(members, sorted(members), strict=True):
                ordered[place] = channels[source]
    return ordered


def find_columns(table: Table, known: Known) -> Columns:
    """The channels may be more or fewer than the model takes."""
    named = named_columns(table, known.label) if known.label is not None else []
    offered = offered_columns(table, named, known.skip)
    stored = by_header(table, known.channels, offered) if known.channels and table.header else []
    free = [column for column in offered if column not in stored and column not in named]

    def taken(is_wanted: Callable[[int], object]) -> list[int]:
        found = list(filter(is_wanted, free))
        free[:] = [column for column in free if column not in found]
        return found

    def is_key(pattern: re.Pattern[str], column: int) -> bool:
        stem = _stem(table, column)
        return bool(pattern.fullmatch(stem)) and not LABEL_TITLE.fullmatch(stem)

    times = taken(lambda column: _is_time(table, column))
    subject = taken(lambda column: is_key(SUBJECT_TITLE, column))
    recording = taken(lambda column: is_key(RECORDING_TITLE, column))
    recording = [column for column in recording if not _rises(table, column)]
    _check_no_parts(table, free)
    is_found = known.label is None or name_key(known.label) == "none"
    label = (
        _found_label(table, free, known)
        if is_found
        else _given_label(table, known.label or "", free)
    )
    if set(label) & set(stored):
        raise DataError(f"{table.path}: {table.describe(label[0])} is an input, not the label")
    taken(lambda column: column in label or table.is_text(column) or _is_record(table, column))
    is_spare = bool(stored) or not known.fits(len(free)) or known.fits(len(free) - 1)
    if not times and free and is_spare and _rises(table, free[0]):
        times = [free.pop(0)]
    is_dropped = not label or (is_found and known.label is not None)
    return Columns(
        stored or _by_axis(table, free),
        _best_time(table, times) if times else [],
        None if is_dropped else label[0],
        subject,
        recording,
    )
