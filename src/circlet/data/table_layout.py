"""Where a table's data starts, what its columns are called, and which of them count."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from circlet.data.table_numbers import is_number, proven_mark
from circlet.data.table_text import SAMPLED_ROWS, Row, TableText, usual_width
from circlet.errors import DataError
from circlet.formats.class_names import name_key

LABEL_NAMES = ("label", "labels", "class", "target", "category", "y")
MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "?", "inf", "-inf")

log = logging.getLogger("circlet")


def _is_pandas_header(cells: list[str], later: list[Row]) -> bool:
    """Columns without names are saved as 0, 1, 2..., which could be a row of data too."""
    numbers = [cell for cell in cells if is_number(cell)]
    if len(numbers) < 3 or numbers != list(map(str, range(len(numbers)))):
        return False
    others = (cell for row in later for cell in row.cells if is_number(cell))
    return not cells[0] or not all(cell.lstrip("+-").isdecimal() for cell in others)


class Table:
    def __init__(self, path: Path) -> None:
        self.path, self._text = path, TableText(path)
        sample = list(itertools.islice(self._text.rows(), SAMPLED_ROWS))
        self.width = usual_width([row.cells for row in sample])
        start = next((i for i in range(len(sample)) if self._is_data(sample[i:])), None)
        if start is None or not self.width:
            raise DataError(f"{path} holds no rows of numbers")
        self._first_row = sample[start].number
        self._header_cells: list[str] = []
        self.header: list[str] | None = None
        self._read_preamble(sample[:start])
        self.sample = list(itertools.islice(self.rows(), SAMPLED_ROWS))
        self.columns = [column for column in range(self.width) if not self._is_blank(column)]

    def _is_data(self, rows: list[Row]) -> bool:
        cells = rows[0].cells
        filled = [cell for cell in cells if cell]
        if cells[0].startswith("#") or not any(map(is_number, cells)):
            return False
        usual = max((sum(map(bool, row.cells)) for row in rows[1:]), default=0)
        if not is_number(filled[0]) and 2 * len(filled) <= usual:
            return False  # a line of a title, such as "Rate,100"
        has_label_name = any(name_key(cell) in ("label", "class", "target") for cell in cells)
        return not has_label_name and not _is_pandas_header(cells, rows[1:])

    def _read_preamble(self, rows: list[Row]) -> None:
        def rank(row: Row) -> tuple[int, int]:
            return len(set(filter(None, row.cells))), row.number

        best = max(rows, key=rank, default=None)
        if best and len(best.cells) >= self.width - 1 and 2 * rank(best)[0] >= self.width:
            self._header_cells = best.cells
            names = [best.cells[0].removeprefix("# "), *best.cells[1:]]
            # R leaves the index out of the header; a spreadsheet may leave out a last, empty cell.
            is_ragged = all(not row.cells[-1] for row in itertools.islice(self.rows(), 9))
            names = ["", *names] if len(names) < self.width and not is_ragged else names
            self.header = [*names, ""][: self.width]
            rows = [row for row in rows if row is not best]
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
            is_comment = cells[0].startswith("#") and not any(map(is_number, cells[1:]))
            if row.number < self._first_row or is_comment or cells == self._header_cells:
                continue
            if any(cells[self.width :]):
                raise DataError(
                    f"{self.path}, row {row.number}: it has {len(cells)} cells, but most rows have "
                    f"{self.width}"
                )
            yield Row(row.number, [*cells, *[""] * self.width][: self.width])

    def name(self, column: int) -> str:
        return name_key(self.header[column]) if self.header else ""

    def describe(self, column: int) -> str:
        title = f" ({self.header[column]!r})" if self.header and self.header[column] else ""
        return f"column {column + 1}{title}"

    def error(self, row: Row, column: int, problem: str) -> DataError:
        return DataError(f"{self.path}, row {row.number}, {self.describe(column)}: {problem}")

    def is_text(self, column: int) -> bool:
        cells = [row.cells[column] for row in self.sample]
        words = [cell for cell in cells if not is_number(cell) and cell.lower() not in MISSING]
        return 2 * len(words) > len(cells)

    def decimal_mark(self, columns: list[int]) -> str:
        if mark := proven_mark(row.cells[column] for row in self.sample for column in columns):
            return mark
        doubtful = None
        for row in self.rows():
            if mark := proven_mark(row.cells[column] for column in columns):
                return mark
            commas = [c for c in columns if "," in row.cells[c] and is_number(row.cells[c])]
            doubtful = doubtful or (commas and (row, commas[0]))
        if doubtful:
            row, column = doubtful
            problem = f"the comma in {row.cells[column]} could mark decimals or thousands"
            raise self.error(row, column, f"{problem}; give the decimal mark with --decimal")
        return "."
