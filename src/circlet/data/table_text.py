"""A table's rows of cells, from text as spreadsheets and people save it."""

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

DELIMITERS = "\t;| ,"
SAMPLED_ROWS = 200
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
BLOCK_BYTES = 1 << 16

log = logging.getLogger("circlet")


class Row(NamedTuple):
    number: int
    """Its first line in the file."""
    cells: list[str]


def _blocks(path: Path) -> Iterator[bytes]:
    """None of them ends within a character."""
    with path.open("rb") as file:
        while block := bytearray(file.read(BLOCK_BYTES)):
            while not block[-2:].isascii() and (more := file.read(2)):
                block += more
            yield bytes(block)


def _encoding(path: Path) -> str:
    from chardet import detect

    # A large table takes no memory, and its first accent may come late.
    blocks = _blocks(path)
    sample = next(blocks, b"") + next(itertools.filterfalse(bytes.isascii, blocks), b"")
    encoding = detect(sample, include_encodings=ENCODINGS, compat_names=False)["encoding"]
    if encoding is None:
        raise _unreadable(path)
    if encoding == "cp1252":
        log.info("%s is not UTF-8, so it is read as Windows-1252; --encoding names another", path)
    return encoding


def _unreadable(path: Path) -> DataError:
    return DataError(
        f"{path} is no table of text, nor a NumPy or HDF5 file; if it is a table, name its "
        "encoding with --encoding; a raw file's name ends in .bin or .raw"
    )


def _checked_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError, ValueError):
        raise SettingsError(f"unknown encoding {name!r}; they are named like cp1250") from None
    return name


class TableText:
    def __init__(self, path: Path, encoding: str | None, decimal: str | None) -> None:
        self.path = path
        self._encoding = _encoding(path) if encoding is None else _checked_encoding(encoding)
        declared = SEPARATOR_LINE.fullmatch(next(self._lines(), ""))
        self._has_separator_line = declared is not None
        is_usable = declared and declared[1] in DELIMITERS
        self.delimiter = declared[1] if declared and is_usable else self._likeliest(decimal)

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self._encoding, newline="") as file:
                for line in file:
                    if "\0" in line:
                        raise UnicodeError
                    # Joined files keep their byte order marks, and DOS marks the end.
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
        except UnicodeError:
            raise _unreadable(self.path) from None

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

    def _top(self, delimiter: str) -> list[list[str]]:
        try:
            return [row.cells for row in itertools.islice(self._rows(delimiter), SAMPLED_ROWS)]
        except DataError:
            return []

    def _fit(self, delimiter: str) -> tuple[bool, bool, float, int]:
        """Whether it divides the rows, and surely so; the share of numbers; the rows alike."""
        top = self._top(delimiter)
        width = usual_width(top)
        rows = [row for row in top if len(row) == width]
        cells = [cell for row in rows for cell in row if cell]
        numbers = sum(is_number(cell) and not cell.endswith(",") for cell in cells)
        divides = width > 1 and numbers > 0
        # Commas and spaces also occur within numbers, but the others do not.
        is_sure = divides and delimiter not in ", " and 2 * len(rows) > len(top)
        return divides, is_sure, numbers / max(len(cells), 1), len(rows)

    def _likeliest(self, decimal: str | None) -> str:
        delimiter = max(DELIMITERS, key=self._fit)
        if delimiter != "," or decimal != ",":
            return delimiter
        # Commas can be both only if the decimal ones are in quotes, or a header counts the cells.
        top = self._top(",")
        width = usual_width(top)
        has_header = any(len(row) == width and not any(map(is_number, row)) for row in top)
        if has_header or any("," in cell for row in top for cell in row if is_number(cell)):
            return ","
        delimiter = max(DELIMITERS.replace(",", ""), key=self._fit)
        if not usual_width(self._top(delimiter)):
            raise DataError(
                f"{self.path}: nothing tells its decimal commas from those between cells; put the "
                "decimal commas in quotes, or save it with semicolons"
            )
        return delimiter

    def rows(self) -> Iterator[Row]:
        """Without the empty ones."""
        return self._rows(self.delimiter)


def usual_width(rows: list[list[str]]) -> int:
    counts = Counter(len(row) for row in reversed(rows) if any(map(is_number, row)))
    return max(counts, key=lambda width: (counts[width], width), default=0)
