"""A table's rows of cells, from text as spreadsheets and people save it."""

import codecs
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from circlet.data.table_numbers import is_number
from circlet.errors import DataError

DELIMITERS = "\t;,| "
SAMPLED_ROWS = 200
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Row(NamedTuple):
    number: int
    """Its line in the file."""
    cells: list[str]


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if marked := [name for mark, name in MARKS.items() if start.startswith(mark)]:
        return marked[0]
    if len(start) > 1 and 0 in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    try:
        with path.open(encoding="utf-8") as text:
            while text.read(1 << 20):
                pass
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


class TableText:
    def __init__(self, path: Path) -> None:
        self.path, self._encoding = path, _encoding(path)
        declared = SEPARATOR_LINE.fullmatch(next(self._lines(), ""))
        self._has_separator_line = declared is not None
        is_usable = declared and declared[1] in DELIMITERS
        self._delimiter = declared[1] if declared and is_usable else max(DELIMITERS, key=self._fit)

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self._encoding, newline="") as file:
                for line in file:
                    if "\0" in line:
                        raise UnicodeError
                    yield line.removesuffix("\x1a")  # DOS's end of file
        except UnicodeError:
            raise DataError(
                f"{self.path} is no table of text, nor a NumPy or HDF5 file; a raw file's name "
                "ends in .bin or .raw"
            ) from None

    def _rows(self, delimiter: str) -> Iterator[Row]:
        reader = csv.reader(self._lines(), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in itertools.islice(reader, self._has_separator_line, None):
                if any(stripped := [cell.strip() for cell in cells]):
                    yield Row(reader.line_num, stripped)
        except csv.Error as error:
            raise DataError(f"{self.path}, row {reader.line_num}: {error}") from None

    def _fit(self, delimiter: str) -> tuple[bool, float]:
        """Whether it divides most rows alike, and how many of the cells are then numbers."""
        try:
            rows = [row.cells for row in itertools.islice(self._rows(delimiter), SAMPLED_ROWS)]
        except DataError:
            return False, 0
        width = usual_width(rows)
        cells = [cell for row in rows if len(row) == width for cell in row if cell]
        numbers = sum(map(is_number, cells))
        return width > 1 and numbers > 0, numbers / max(len(cells), 1)

    def rows(self) -> Iterator[Row]:
        """Without the empty ones."""
        return self._rows(self._delimiter)


def usual_width(rows: list[list[str]]) -> int:
    counts = Counter(len(row) for row in reversed(rows) if any(map(is_number, row)))
    return max(counts, key=lambda width: (counts[width], width), default=0)
