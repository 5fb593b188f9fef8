"""The metrics that can be asked for, and how their values are shown."""

import math
import re
from collections.abc import Sequence

from circlet.errors import SettingsError

Metrics = str | Sequence[str] | None

ALL = "all"
IN_ALL = ("samples", "precision", "recall", "support", "confusion_pairs", "mae", "mse")
"""Those that take no parameter, and do not grow with the square of the classes."""
FIXED_NAMES = ("loss", "accuracy", "confusion", *IN_ALL)
TOP_K = re.compile(r"top_([1-9][0-9]{0,17})")
SHARES = re.compile(r"accuracy|precision|recall|top_\d")


def top_k_of(name: str) -> int | None:
    match = TOP_K.fullmatch(name)
    return int(match[1]) if match else None


def checked_names(metrics: Metrics) -> list[str]:
    if metrics is None:
        return []
    names = [metrics] if isinstance(metrics, str) else metrics
    if not isinstance(names, list | tuple):
        raise SettingsError(f"metrics must be a list of names, not {metrics!r}")
    for name in names:
        if not isinstance(name, str) or not (name in (ALL, *FIXED_NAMES) or top_k_of(name)):
            raise SettingsError(
                f"unknown metric {name!r}; choose from {', '.join(FIXED_NAMES)}, top_K as in "
                f"top_5, or {ALL}"
            )
    return list(names)


def numbered(name: str, index: int, outputs: int) -> str:
    """The key of one output's metric."""
    return name if outputs == 1 else f"{name}_{index}"


def is_share(name: str) -> bool:
    return SHARES.search(name) is not None


def format_metric(name: str, value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:.1%}" if is_share(name) else f"{value:.4g}"
