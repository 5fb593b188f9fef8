"""Sizes, scores and JSON as text, and showing text that came from users' files."""

import json
import logging
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

NAMES_SHOWN = 3
SHARES = re.compile(r"accuracy|iou|_ap$|precision|recall|top_\d|^auc$|alarms$|^caught$")


def printable(text: str) -> str:
    """Control characters escaped, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_record(record: logging.LogRecord) -> bool:
    """A filter for a logger, which makes each record printable for whatever handler gets it."""
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = printable(message), ()
    if record.exc_info:
        lines = logging.Formatter().formatException(record.exc_info).split("\n")
        record.exc_text = "\n".join(map(printable, lines))
    return True


def first_few(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:NAMES_SHOWN]))
    return listed if len(names) <= NAMES_SHOWN else f"{listed} and {len(names) - NAMES_SHOWN} more"


def format_bytes(count: int, up: bool = False) -> str:
    """With `up` it never understates, so that the text can serve as a budget."""
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{math.ceil(10 * count / size) / 10 if up else count / size:.1f} {unit}"
    return f"{count} B"


def is_share(name: str) -> bool:
    return SHARES.search(name) is not None


def format_metric(name: str, value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:.1%}" if is_share(name) else f"{value:.4g}"


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {format_metric(name, value)}" for name, value in metrics.items())


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def strict_json(value: Any, indent: int | None = None) -> str:
    """Arrays become lists, and NaN and the infinities null."""
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def parse_numbers(text: str) -> list[float]:
    try:
        parts = [part.partition("/") for part in text.split(",")]
        return [float(above) / float(below or 1) for above, _, below in parts]
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{text!r} is not numbers with commas, such as 0.5,1/255") from None


def show(line: str = "") -> None:
    """Print a result."""
    print(printable(line), flush=True)


def note(line: str) -> None:
    """Print anything else, on standard error."""
    print(printable(line), file=sys.stderr, flush=True)
