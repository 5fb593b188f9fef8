"""Printing. Results go to standard output, and everything else to standard error."""

import contextlib
import logging
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from circlet.report.json_log import strict_json
from circlet.support.text import note, printable, show
from circlet.training.metrics import format_metric as format_metric


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextlib.contextmanager
def showing_notes() -> Iterator[None]:
    """Shows what the library logs."""
    log, handler = logging.getLogger("circlet"), _Notes()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def show_json(value: Any) -> None:
    print(strict_json(value, indent=2), flush=True)


def _columns_of(text: str) -> int:
    """How wide a terminal shows it."""
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def show_table(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> None:
    """The columns numbered in `right` are aligned to that side."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_columns_of, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - _columns_of(cell))
            padded.append(gap + cell if index in right else cell + gap)
        show("  ".join(padded).rstrip())
