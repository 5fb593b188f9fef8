"""Numbers as tables spell them, with either decimal mark."""

import math
import re
from collections.abc import Iterable

SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{grouping} ']\d{{3}})+|\d+"
    return re.compile(
        rf"[+-]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", re.ASCII
    )


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def read_number(cell: str, mark: str) -> float:
    """NaN if it is none."""
    cell = cell.translate(SPELLINGS)
    return float(cell.translate(TO_PYTHON[mark])) if PATTERNS[mark].fullmatch(cell) else math.nan


def is_number(cell: str) -> bool:
    return any(not math.isnan(read_number(cell, mark)) for mark in PATTERNS)


def proven_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that only one of them can read."""
    for cell in cells:
        if "." in cell or "," in cell:
            fitting = [mark for mark in PATTERNS if not math.isnan(read_number(cell, mark))]
            if len(fitting) == 1:
                return fitting[0]
    return None
