"""A table's rows of cells, from text as spreadsheets and people save it."""

import codecs
import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from circlet.data.table_numbers import is_number
from circlet.errors import DataError, SettingsError

DELIMITERS = "\t;,| "
SAMPLED_ROWS = 200
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

log = logging.getLogger("circlet")


class Row(NamedTuple):
    number: int
    """Its first line in the file."""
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
        log.info("%s is not UTF-8, so it is read as Windows-1252; --encoding names another", path)
        return "cp1252"
    return "utf-8-sig"


def _checked_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError, ValueError):
        raise SettingsError(f"unknown encoding {name!r}; they are named like cp1250") from None
    return name


class TableText:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._encoding = _encoding(path) if encoding is None else _checked_encoding(encoding)
        declared = SEPARATOR_LINE.fullmatch(next(self._lines(), ""))
        self._has_separator_line = declared is not None
        is_usable = declared and declared[1] in DELIMITERS
        self.delimiter = declared[1] if declared and is_usable else max(DELIMITERS, key=self._fit)

    def _lines(self) -> Iterator[str]:
        # Other Windows encodings use the five bytes that this one lacks.
        errors = "backslashreplace" if self._encoding == "cp1252" else "strict"
        try:
            with self.path.open(encoding=self._encoding, errors=errors, newline="") as file:
                for line in file:
                    if "\0" in line:
                        raise UnicodeError
                    # Joined files keep their byte order marks, and DOS marks the end.
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
        except UnicodeError:
            raise DataError(
                f"{self.path} is no table of text, nor a NumPy or HDF5 file; "
                "a raw file's name ends in .bin or .raw"
            ) from None

    def _rows(self, delimiter: str) -> Iterator[Row]:
        reader = csv.reader(self._lines(), delimiter=delimiter, skipinitialspace=True)
        line = 1 + self._has_separator_line
        try:
            for cells in itertools.islice(reader, self._has_separator_line, None):
                if any(stripped := [cell.strip() for cell in cells]):
                    yield Row(line, stripped)
                line = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{self.path}, row {line}: {error}") from None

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
        return self._rows(self.delimiter)


def usual_width(rows: list[list[str]]) -> int:
    counts = Counter(len(row) for row in reversed(rows) if any(map(is_number, row)))
    return max(counts, key=lambda width: (counts[width], width), default=0)
