"""Where a table's header and body are, and what each column holds."""

import itertools
import logging
import re
from collections.abc import Iterator

from circlet.data.readers.tables.cells import (
    SAMPLED_ROWS,
    Row,
    Sheet,
    TableText,
    is_number,
    proven_mark,
    usual_width,
)
from circlet.formats.class_names import name_key
from circlet.support.errors import DataError, setting

LABEL_NAMES = ("label", "labels", "class", "target", "category", "y")
MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "?", "inf", "-inf")
NO_LABELS = frozenset(MISSING) - {"none", "-"}
MOST_LABEL_CHARACTERS = 200
"""In an array, every label takes the room of the longest."""
TELLING_ROWS = 8
"""Fewer say too little about what the data looks like."""
LONG_COUNT = 8
"""No sample counts this far by chance."""

Cells = list[str]

log = logging.getLogger("circlet")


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


class Table:
    def __init__(self, text: TableText | Sheet) -> None:
        self.path, self._text = text.path, text
        top = list(itertools.islice(self._text.rows(), SAMPLED_ROWS))
        cells = [row.cells for row in top]
        self.width = usual_width(cells)
        start = next(
            (i for i, row in enumerate(cells) if starts_the_data(row, cells[i + 1 :])), None
        )
        if start is None or not self.width:
            is_garbled = not all(cell.isascii() for row in cells for cell in row)
            advice = f"; does it need {setting('encoding', ...)}?" if is_garbled else ""
            raise DataError(f"{self.path} holds no rows of numbers{advice}")
        self._first_row = top[start].number
        self._header_cells: list[str] = []
        self.header: list[str] | None = None
        self._read_preamble(top[:start], cells[start:])
        if not self.header and may_be_numbered_header(cells[start], cells[start + 1 :]):
            raise DataError(
                f"{self.path}, row {self._first_row}: its rising whole numbers could be a header "
                "or a sample; make sure that the table starts with a header of words"
            )
        self.sample = list(itertools.islice(self.rows(), SAMPLED_ROWS))
        self.columns = [column for column in range(self.width) if not self._is_blank(column)]

    def _names_in(self, row: Row, data: list[list[str]]) -> list[str] | None:
        """One for each column, unless the row is a title."""
        if len(row.cells) < self.width - 1 or 2 * len(set(filter(None, row.cells))) < self.width:
            return None
        names = [row.cells[0].removeprefix("# "), *row.cells[1:]]
        # A spreadsheet may leave out a last, empty cell.
        if len(names) >= self.width or not any(
            cell for each in data for cell in each[len(names) :]
        ):
            return [*names, ""][: self.width]
        firsts = [cells[0] for cells in data]
        is_index = len(set(firsts)) == len(firsts)
        are_halves = self._text.delimiter == "," and all(map(is_whole, itertools.chain(*data)))
        if are_halves and (self.width == 2 or not is_index):
            raise DataError(
                f"{self.path}, row {row.number}: it has {len(names)} cell(s), but the rows below "
                f"have {self.width}; put any decimal commas in quotes, give "
                f"{setting('decimal', ',')} for a single column, or remove a title"
            )
        if is_index and all(is_whole(cell) or is_word(cell) for cell in firsts):
            return ["", *names]  # as R writes it
        return None

    def _read_preamble(self, rows: list[Row], data: list[list[str]]) -> None:
        def rank(row: Row) -> tuple[int, int]:
            return len(set(filter(None, row.cells))), row.number

        best = max(rows, key=rank, default=None)
        self.header = self._names_in(best, data) if best else None
        if best and self.header:
            self._header_cells = best.cells
            # Below the header may come units, but a row that is mostly empty is a faulty sample.
            below = [row for row in rows if row.number > best.number and not is_comment(row.cells)]
            for row in reversed(below):
                if len(row.cells) == self.width and 2 * count_units(row.cells) < self.width:
                    self._first_row = row.number
            rows = [row for row in rows if row is not best and row.number < self._first_row]
        if rows:
            log.info("Skipped %d row(s) above the table, from row %d", len(rows), rows[0].number)

    def _is_blank(self, column: int) -> bool:
        is_unnamed = not self.header or not self.header[column]
        if not is_unnamed or any(row.cells[column] for row in self.sample):
            return False
        return not any(row.cells[column] for row in self.rows())

    def rows(self) -> Iterator[Row]:
        """Those of data, each of `width` cells. Joined files may repeat the header."""
        for row in self._text.rows():
            cells = row.cells
            if row.number < self._first_row or is_comment(cells) or cells == self._header_cells:
                continue
            if any("\n" in cell or "\r" in cell for cell in cells):
                raise DataError(f"{self.path}, row {row.number}: a quote is not closed on its line")
            if any(cells[self.width :]):
                raise DataError(
                    f"{self.path}, row {row.number}: it has {len(cells)} cells, but most rows have "
                    f"{self.width}"
                )
            yield Row(row.number, [*cells, *[""] * self.width][: self.width])

    def cells(self, column: int) -> list[str]:
        """Of the first rows."""
        return [row.cells[column] for row in self.sample]

    def name(self, column: int) -> str:
        return name_key(self.header[column]) if self.header else ""

    def describe(self, column: int) -> str:
        title = f" ({self.header[column]!r})" if self.header and self.header[column] else ""
        return f"column {column + 1}{title}"

    def error(self, row: Row, column: int, problem: str) -> DataError:
        return DataError(f"{self.path}, row {row.number}, {self.describe(column)}: {problem}")

    def is_text(self, column: int) -> bool:
        cells = self.cells(column)
        return 2 * sum(map(is_word, cells)) > len(cells)

    def check_not_halved(self, inputs: int | None) -> None:
        """Without a header, 3,82 could be one number or two."""
        if self.header or self._text.delimiter != ",":
            return
        rows = [row.cells for row in self.sample]
        if not all(is_whole(cell) for row in rows for cell in row if cell):
            return
        in_pairs = self.width == 2 * (inputs or 1) and not any(
            cell.startswith(("+", "-")) for row in rows for cell in row[1::2]
        )
        has_decimals = any(re.match(r"0\d", cell) for row in rows for cell in row[1:])
        if in_pairs or has_decimals:
            raise DataError(
                f"{self.path}, row {self._first_row}: the commas in {','.join(rows[0][:4])} could "
                "mark decimals or divide cells; give the decimal mark with "
                f"{setting('decimal', ...)}"
            )

    def decimal_mark(self, columns: list[int]) -> str:
        # Semicolons come with the languages in which points mark thousands.
        suspect = re.compile("[,.]" if self._text.delimiter == ";" else ",")
        doubtful = None
        for row in self.rows():
            if mark := proven_mark(row.cells[column] for column in columns):
                self._note_thousands(columns, mark)
                return mark
            marked = [
                c for c in columns if suspect.search(row.cells[c]) and is_number(row.cells[c])
            ]
            doubtful = doubtful or (marked and (row, marked[0]))
        if doubtful:
            row, column = doubtful
            problem = f"the mark in {row.cells[column]} could be for decimals or thousands"
            raise self.error(
                row, column, f"{problem}; give the decimal mark with {setting('decimal', ...)}"
            )
        return "."

    def _note_thousands(self, columns: list[int], mark: str) -> None:
        cells = (row.cells[column] for row in self.sample for column in columns)
        other = "," if mark == "." else "."
        if grouped := next((cell for cell in cells if other in cell and is_number(cell)), None):
            log.info(
                "The decimal mark is %r, so the %r in %s marks thousands", mark, other, grouped
            )
