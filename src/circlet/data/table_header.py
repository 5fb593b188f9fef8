"""Telling a table's first row of data from the titles and the header above it."""

import itertools

from circlet.data.table_numbers import is_number
from circlet.formats.class_names import name_key

LABEL_NAMES = ("label", "labels", "class", "target", "category", "y")
MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "?", "inf", "-inf")
TELLING_ROWS = 8
"""Fewer say too little about what the data looks like."""
LONG_COUNT = 8
"""No sample counts this far by chance."""

Cells = list[str]


def is_comment(cells: Cells) -> bool:
    """A spreadsheet's #DIV/0! is none."""
    is_marked = cells[0] == "#" or cells[0].startswith("# ")
    return is_marked and not any(map(is_number, cells[1:]))


def is_word(cell: str) -> bool:
    is_failed_formula = cell.startswith("#") and cell.endswith(("!", "?"))
    return not is_number(cell) and cell.lower() not in MISSING and not is_failed_formula


def count_units(cells: Cells) -> int:
    """A dash stands for no unit."""
    return sum(is_word(cell) or cell == "-" for cell in cells)


def is_whole(cell: str) -> bool:
    return cell.isascii() and cell.lstrip("+-").isdecimal() and len(cell) < 20 and is_number(cell)


def _rising(cells: Cells) -> list[int]:
    """Its numbers, if they are whole and rise, as those of channels or wavelengths do."""
    numbers = list(filter(is_number, cells))
    values = list(map(int, numbers)) if all(map(is_whole, numbers)) else []
    return values if all(a < b for a, b in itertools.pairwise(values)) else []


def _has_fraction(cells: Cells) -> bool:
    return any(is_number(cell) and not is_whole(cell) for cell in cells)


def _counts_up(numbers: list[int], starts: tuple[int, ...] = (0, 1)) -> bool:
    return any(numbers == list(range(start, start + len(numbers))) for start in starts)


def may_be_numbered_header(cells: Cells, later: list[Cells]) -> bool:
    rising = _rising(cells)
    needed = 2 if len(rising) > 2 and _counts_up(rising) else TELLING_ROWS
    return len(rising) > 1 and len(later) >= needed and all(map(_has_fraction, later))


def _is_header_with_numbers(cells: Cells, later: list[Cells]) -> bool:
    later = [row for row in later if row != cells]  # joined files repeat it
    in_data = {name_key(cell) for row in later for cell in row if is_word(cell)}
    words = [name_key(cell) for cell in cells if is_word(cell) and name_key(cell) not in in_data]
    rising = _rising(cells)
    if set(words) & set(LABEL_NAMES) and (rising or len(words) > 1):
        return True
    if len(rising) > 1 and _counts_up(rising, (0,)):  # as pandas names columns
        has_fractions = len(rising) > 2 and any(map(_has_fraction, later))
        if not cells[0] or has_fractions:
            return True
    if len(later) < TELLING_ROWS:
        return False
    if len(rising) >= LONG_COUNT and _counts_up(rising) and not any(map(_rising, later)):
        return True
    return bool(words) and may_be_numbered_header(cells, later)


def starts_the_data(cells: Cells, later: list[Cells]) -> bool:
    filled = [cell for cell in cells if cell]
    if is_comment(cells):
        return False
    if not any(map(is_number, cells)):
        return len(filled) > 1 and 2 * count_units(filled) < len(filled)
    usual = max((sum(map(bool, row)) for row in later), default=0)
    if is_word(filled[0]) and 2 * len(filled) <= usual:
        return False  # a line of a title, such as "Rate,100"
    return not _is_header_with_numbers(cells, later)
