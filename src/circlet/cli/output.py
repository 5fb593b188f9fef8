"""Printing. Results go to standard output, and everything else to standard error."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from circlet.text import note, printable, show


class Notes(logging.Handler):
    """Shows what the library logs."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def show_table(rows: Iterable[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(map(str.ljust, row, widths)).rstrip())


def format_metric(name: str, value: float) -> str:
    return f"{value:.1%}" if "accuracy" in name else f"{value:.4g}"


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {format_metric(name, value)}" for name, value in metrics.items())
