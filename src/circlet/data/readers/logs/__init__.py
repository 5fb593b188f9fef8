"""Sensor logs: tables with a moment in each row, whose samples are windows of many rows.

`files` finds them, `columns` says what each column is, `rows` reads them, `timing` divides them at
their gaps, `units` checks their size, and `windows` cuts them to the model's `frame`.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from circlet.data.dataset import Dataset, Origins, Split
from circlet.data.names import TEST, TRAIN, VALIDATION, Skipped, listed
from circlet.data.preprocessing import applied
from circlet.data.readers.folder_layout import counted
from circlet.data.readers.logs.columns import Columns, Known, find_columns, names_time, title_of
from circlet.data.readers.logs.files import LogFile, check_one_sensor, labelled_by_name
from circlet.data.readers.logs.frame import (
    OPEN,
    Frame,
    Order,
    described_input,
    frame_for,
    sides_of,
    takes,
)
from circlet.data.readers.logs.rows import Log, Stretch, Stretches
from circlet.data.readers.logs.timing import LINE, check_clock, checked_rate, line_of, without_gaps
from circlet.data.readers.logs.units import check_unit, sizes_for_card, window_sizes
from circlet.data.readers.logs.windows import Windows
from circlet.data.readers.tables import open_table
from circlet.data.readers.tables.layout import Table
from circlet.data.scaling import Given, scaling_for_rows
from circlet.data.spool import converted, read_rows, spooling
from circlet.ir import Array, Card, InputCard, Model
from circlet.support.arguments import finite_number, whole_number
from circlet.support.errors import DataError, SettingsError, setting

SPARE_COLUMNS = 3
"""Beside its channels, a log often has a time, a label and a recording."""
FEWEST_ROWS = 5
"""A shorter table is hardly a log."""

log = logging.getLogger("circlet")


@dataclass(frozen=True)
class Cutting:
    """The flags that are only for logs."""

    window: int | None
    hop: int | None
    channels: str | None
    sample_rate: float | None

    def __post_init__(self) -> None:
        for name in ("window", "hop"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        if self.channels not in (None, "first", "last"):
            raise SettingsError(f"{setting('channels')} is first or last, not {self.channels!r}")
        if self.sample_rate is not None and finite_number("sample_rate", self.sample_rate) <= 0:
            raise SettingsError(f"{setting('sample_rate')} must be above 0")

    @property
    def is_asked_for(self) -> bool:
        return any(value is not None for value in vars(self).values())


def card_for_logs(model: Model | None) -> InputCard:
    """The columns that a model has from a table of whole samples are no channels."""
    card = model.card.input(0) if model else InputCard()
    return card if card.window else replace(card, columns=None, label_columns=None)


def is_log(table: Table, model: Model | None, cutting: Cutting) -> bool:
    """Rather than a table with a whole sample in each row."""
    if cutting.is_asked_for or model is None or len(model.inputs) != 1:
        return cutting.is_asked_for
    sides, card, width = sides_of(model.inputs[0]), model.card.input(0), len(table.columns)
    if OPEN in sides:
        return len(sides) <= 2 and bool(card.window or names_time(table))
    size = math.prod(sides)
    if card.window:
        return width < size or width <= size // card.window + SPARE_COLUMNS
    if card.columns or len(sides) > 2:
        return False
    if len(sides) == 2 and 2 * width <= size:
        return True
    return width < size and width <= size // 2 + SPARE_COLUMNS and names_time(table)


@dataclass
class LogReader:
    model: Model | None
    cutting: Cutting
    label: str | None
    skip: Skipped
    decimal: str | None
    encoding: str | None
    needs_labels: bool

    def __post_init__(self) -> None:
        if self.model and len(self.model.inputs) != 1:
            raise DataError(f"a log fills one input, but {self.model.label} has several")
        self._card = card_for_logs(self.model)
        self._window = self.cutting.window or self._card.window

    def _misfit(self, table: Table, channels: Sequence[int]) -> DataError:
        if not channels or self.model is None:
            return DataError(f"{table.path} has no columns of numbers besides its time and label")
        rows = f" in a window of {self._window} rows" if self._window else ""
        return DataError(
            f"{table.path} is a log of {len(channels)} channel(s), "
            f"{listed(map(table.describe, channels))}, but {described_input(self.model)}, which "
            f"cannot hold them{rows}; leave out spare ones with {setting('skip', ...)}, or name "
            f"the label with {setting('label', ...)}"
        )

    def _columns(self, table: Table) -> Columns:
        card, fits = self._card, partial(takes, self.model, window=self._window)
        known = Known(card.columns or (), card.label_columns or (), self.label, self.skip, fits)
        columns = find_columns(table, known)
        if not fits(len(columns.channels)):
            raise self._misfit(table, columns.channels)
        return columns

    def _columns_of_stray(self, table: Table) -> Columns:
        """For a file that may be an app's notes about its logs."""
        try:
            return self._columns(table)
        except DataError as error:
            skipping = setting("skip", table.path.name)
            raise DataError(f"{error}. If it is no log, leave it out with {skipping}") from None

    def _learn_from(self, table: Table, columns: Columns) -> Frame:
        """Later files are read by the first one's headers."""
        order = cast("Order | None", self.cutting.channels) or self._card.channels
        frame = frame_for(self.model, len(columns.channels), self._window, order)
        self._window = frame.rows
        titles = tuple(title_of(table, column) for column in columns.channels)
        if all(titles) and len(set(map(table.name, columns.channels))) == len(titles):
            self._card = replace(self._card, columns=titles)
        if columns.label is not None:
            title = title_of(table, columns.label) or str(columns.label + 1)
            self._card = replace(self._card, label_columns=(title,))
        roles = {
            "channels": columns.channels,
            "time": columns.time,
            "label": [] if columns.label is None else [columns.label],
            "recording": columns.subject + columns.recording,
            "left out": [column for column in table.columns if column not in columns.used],
        }
        said = (
            f"{role}: {listed(title_of(table, c) or table.describe(c) for c in found)}"
            for role, found in roles.items()
            if found
        )
        log.info("Reading a log, with %s", "; ".join(said))
        return frame

    def _log(self, file: LogFile, table: Table, channels: int) -> Log:
        columns = self._columns_of_stray(table)  # the first log had what it takes
        if len(columns.channels) != channels:
            raise DataError(
                f"{file.path} has {len(columns.channels)} channels, and other logs have {channels}"
            )
        mark = self.decimal or table.decimal_mark([*columns.channels, *columns.time])
        return Log(file, table, columns, mark, self.needs_labels)

    def _rows(
        self, parts: dict[str, list[LogFile]], first: Table, frame: Frame
    ) -> tuple[Array, Array, dict[str, Stretches]]:
        """The values and the places of all rows, and the stretches of each part."""
        found, count = {part: Stretches(frame.rows) for part in parts}, 0
        channels = math.prod(frame.shape) // frame.rows
        with spooling() as values, spooling() as places:
            for part, files in parts.items():
                for file in files:
                    table = first
                    if file.path != first.path:
                        table = open_table(file.path, self.skip, self.decimal, self.encoding)
                    count = self._log(file, table, channels).read(
                        count, values, places, found[part]
                    )
            return values.joined(), places.joined(), found

    def read(
        self,
        path: Path,
        parts: dict[str, list[LogFile]],
        first: Table,
        given: Given | None,
        names: Sequence[str],
        must_have_labels: bool,
    ) -> Dataset:
        """`first` is the first file's table, and `names` are the labels that are known."""
        is_short = path.is_dir() and len(first.sample) < FEWEST_ROWS
        columns = self._columns_of_stray(first) if is_short else self._columns(first)
        frame = self._learn_from(first, columns)
        if self.label is None and columns.label is None:
            parts = labelled_by_name(parts, names, must_have_labels)
        check_one_sensor(path, parts)
        values, places, runs = self._rows(parts, first, frame)
        for each in runs.values():
            check_clock(each, places)
        stretches = {part: without_gaps(each, places) for part, each in runs.items()}
        for each in stretches.values():
            _check_enough(each, places, self.needs_labels)
        kept = [stretch for each in stretches.values() for stretch in each.kept]
        rate = checked_rate(kept, places, self.cutting.sample_rate, self._card.sample_rate)
        evidence = stretches.get(TRAIN) or stretches.get(VALIDATION) or stretches[TEST]
        seen = values[evidence.kept[0].start : evidence.kept[-1].stop]
        # To repeat the flags of an earlier command says nothing about this log's unit.
        if given is None or (given.scaling == self._card.scaling and not given.has_scale):
            for each in (each for each in stretches.values() if each.kept):
                check_unit(window_sizes(values, each.kept, frame.rows), self._card, str(path))
        scaling, card = scaling_for_rows(seen, self._card, given, str(path))
        is_scaled_anew = given is not None and card.scaling != self._card.scaling
        if card.raw_sizes is None or is_scaled_anew:
            sizes = window_sizes(values, evidence.kept, frame.rows)
            card = replace(card, raw_sizes=sizes_for_card(sizes))
        if scaling:
            values = converted(values, partial(applied, scaling))
        hop = self.cutting.hop or self._card.hop or max(frame.rows // 2, 1)
        windows = {part: Windows(each.kept, frame, hop) for part, each in stretches.items()}
        splits = {part: Split(each.cut(values), _labels(each)) for part, each in windows.items()}
        log.info(
            "Cut %s windows of %d rows, one every %d%s",
            counted({part: len(split.x) for part, split in splits.items()}),
            *(frame.rows, hop, f", at {rate:g} rows a second" if rate else ""),
        )
        card = replace(card, window=frame.rows, hop=hop, channels=frame.order, sample_rate=rate)
        return _dataset(path, splits, windows, places, card)


def _check_enough(stretches: Stretches, places: Array, needs_labels: bool) -> None:
    """A class that gives no window would vanish from the data."""
    have_windows = {stretch.key.label for stretch in stretches.kept}
    lost = [each for label, each in stretches.longest_short.items() if label not in have_windows]
    longest = max(lost, key=lambda stretch: stretch.rows, default=None)
    if longest:
        label = f" of {longest.key.label!r}" if stretches.kept else ""
        problem = (
            f"{longest.file.path}, row {line_of(places, longest.start)}: the longest "
            f"stretch{label} starts here, with {longest.rows} row(s) until {longest.end}, "
            f"but a window takes {stretches.window}"
        )
        if not stretches.kept:
            raise DataError(problem)
        if needs_labels:
            log.warning("%s, so that class is left out", problem)
    if stretches.short_rows:
        rows = f"{stretches.short_rows:,}"
        log.info("Left out %s row(s), in stretches that are shorter than a window", rows)


def _labels(windows: Windows) -> Array | None:
    labels = [stretch.key.label for stretch in windows.stretches]
    if not any(labels):
        return None
    if None in labels:
        without: Stretch = windows.stretches[labels.index(None)]
        raise DataError(f"{without.file.path} has no labels, although other logs beside it have")
    return windows.spread(labels)


def _origins(windows: Windows, places: Array) -> Origins:
    numbers = {file: n for n, file in enumerate(dict.fromkeys(s.file for s in windows.stretches))}
    files = windows.spread([numbers[stretch.file] for stretch in windows.stretches])
    lines = read_rows(places, windows.starts)[:, LINE].astype(np.int64)
    return Origins([str(file.path) for file in numbers], files, lines)


def _dataset(
    path: Path,
    splits: dict[str, Split],
    windows: dict[str, Windows],
    places: Array,
    card: InputCard,
) -> Dataset:
    training, validation = windows.get(TRAIN), windows.get(VALIDATION)
    return Dataset.of(
        str(path),
        splits,
        are_labels_typed=True,
        source="log",
        card=Card().with_input(0, card),
        provenance=training.provenance() if training else None,
        validation_provenance=validation.provenance_as_given() if validation else None,
        origins=_origins(windows.get(TEST) or validation or windows[TRAIN], places),
    )
