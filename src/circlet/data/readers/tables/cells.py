"""A table's rows of cells, from text or a workbook as spreadsheets and people save it."""

import csv
import itertools
import json
import logging
import math
import re
import tempfile
import warnings
import weakref
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from circlet.data.names import Skipped, listed
from circlet.data.readers.encodings import MOST_LINE_CHARACTERS, detected_encoding
from circlet.support.archives import ZIP_ERRORS, open_member
from circlet.support.errors import DataError, SettingsError, UnsupportedError, setting

SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})

DELIMITERS = "\t;| ,"
SAMPLED_ROWS = 200
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
MOST_SHEET_ROWS = 1 << 20
"""As in Excel."""
SMALL_PART_BYTES, MOST_PACKING = 2 << 20, 100
"""A larger part of a workbook may unpack to so many times its size. Real ones reach about 20."""
SPARE_CELLS = 1 << 22
"""Empty cells are not stored. A sheet may have so many cells, and one more for each byte."""
DAMAGE = (*ZIP_ERRORS, LookupError, TypeError, SyntaxError, AttributeError)
"""openpyxl reports a damaged file as any of these."""

log = logging.getLogger("circlet")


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


class Row(NamedTuple):
    number: int
    """Its first line in the file."""
    cells: list[str]


def _encoding(path: Path) -> str:
    encoding = detected_encoding(path)
    if encoding is None:
        raise _unreadable(path)
    if encoding == "cp1252":
        other = setting("encoding", ...)
        log.info("%s is not UTF-8, so it is read as Windows-1252; %s names another", path, other)
    return encoding


def _unreadable(path: Path) -> DataError:
    return DataError(
        f"{path} is no table of text, nor a NumPy or HDF5 file; if it is a table, name its "
        f"encoding with {setting('encoding', ...)}; a raw file's name ends in .bin or .raw"
    )


def _checked_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError, ValueError):
        raise SettingsError(f"unknown encoding {name!r}; they are named like cp1250") from None
    return name


def encoding_of(path: Path, given: str | None) -> str:
    return _encoding(path) if given is None else _checked_encoding(given)


class TableText:
    is_strict, has_quotes = False, True

    def __init__(self, path: Path, encoding: str | None, decimal: str | None) -> None:
        self.path = path
        self._encoding = encoding_of(path, encoding)
        declared = SEPARATOR_LINE.fullmatch(next(self._lines(), ""))
        self._has_separator_line = declared is not None
        is_usable = declared and declared[1] in DELIMITERS
        self.delimiter = declared[1] if declared and is_usable else self._likeliest(decimal)

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self._encoding, newline="") as file:
                while line := file.readline(MOST_LINE_CHARACTERS + 1):
                    if "\0" in line:
                        raise UnicodeError
                    if len(line) > MOST_LINE_CHARACTERS:
                        limit = f"{MOST_LINE_CHARACTERS:,} characters"
                        raise DataError(f"{self.path} has a line of more than {limit}")
                    # Joined files keep their byte order marks, and DOS marks the end.
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
        except UnicodeError:
            raise _unreadable(self.path) from None

    def _rows(self, delimiter: str) -> Iterator[Row]:
        reader = csv.reader(
            self._lines(),
            delimiter=delimiter,
            skipinitialspace=True,
            strict=self.is_strict,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
        )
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


def is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except ZIP_ERRORS:
        return path.suffix.lower() in (".xlsx", ".xlsm")


def _spelled(value: object, decimal: str | None) -> str:
    if not isinstance(value, float):
        return "" if value is None else " ".join(str(value).split())
    # Three decimals could pass for thousands, beside numbers that were typed as text.
    text = re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value).removesuffix(".0"))
    return text.replace(".", decimal or ".")


def _unpacked_bytes(path: Path) -> int:
    """openpyxl would parse whatever a part unpacks to, and most parts whole."""
    with zipfile.ZipFile(path) as archive:
        for part in archive.infolist():
            open_member(archive, part).close()
            is_parsed = "/media/" not in part.filename
            if is_parsed and part.file_size > max(
                SMALL_PART_BYTES, MOST_PACKING * part.compress_size
            ):
                raise ValueError(
                    f"{part.filename} unpacks to more than {MOST_PACKING} times its size; save "
                    "the sheet as CSV"
                )
        return sum(part.file_size for part in archive.infolist())


def _filled_rows(sheet: Any, decimal: str | None, most_cells: int) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs declare too few rows
    stored = width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        stored, width = stored + bool(values), max(width, len(values))
        if number > MOST_SHEET_ROWS:
            raise ValueError(f"{sheet.title!r} goes beyond the limit of {MOST_SHEET_ROWS:,} rows")
        if stored * width > most_cells:
            raise ValueError(
                f"{sheet.title!r} reaches column {width:,}, and is nearly all empty cells; delete "
                "the columns to the right of the data"
            )
        cells = [_spelled(value, decimal) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(number, cells)


def _holds_numbers(rows: Iterator[Row]) -> bool:
    """More than the one that notes may have, such as a year."""
    numbers = (cell for row in rows for cell in row.cells if is_number(cell))
    return len(list(itertools.islice(numbers, 2))) > 1


def _holds_rows(rows: Iterator[Row]) -> bool:
    return len(list(itertools.islice(rows, 2))) > 1


class Sheet:
    """The one sheet that holds data. It is parsed once, as rows are read many times."""

    delimiter = None

    def __init__(
        self, path: Path, decimal: str | None, skip: Skipped, of_text: bool = False
    ) -> None:
        try:
            from openpyxl import load_workbook
        except ImportError:
            raise UnsupportedError(
                f"{path} needs openpyxl: pip install 'circlet[data]'; or save the sheet as CSV"
            ) from None
        self.path, self._width = path, 0
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        try:
            with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
                most_cells = SPARE_CELLS + _unpacked_bytes(path)
                book = load_workbook(file, read_only=True, data_only=True)
                sheets = [each for each in book.worksheets if not skip.has(each.title)]
                holds_data = _holds_rows if of_text else _holds_numbers
                filled = [s for s in sheets if holds_data(_filled_rows(s, None, most_cells))]
                if len(filled) > 1:
                    raise DataError(
                        f"{path} has the sheets {listed(each.title for each in filled)}; leave out "
                        f"all but one with {setting('skip', ...)}"
                    )
                if filled and len(sheets) > 1:
                    log.info(
                        "Reading the sheet %r, as no other holds %s",
                        filled[0].title,
                        "text" if of_text else "numbers",
                    )
                self._keep(_filled_rows(filled[0], decimal, most_cells) if filled else iter(()))
        except DAMAGE as error:
            raise DataError(f"cannot read {path} as a workbook: {error}") from error

    def _keep(self, rows: Iterator[Row]) -> None:
        for row in rows:
            self._width = max(self._width, len(row.cells))
            self._copy.write(json.dumps(row).encode() + b"\n")

    def rows(self) -> Iterator[Row]:
        """Without the empty ones, and all as wide, as in the sheet's CSV."""
        position = self._copy.seek(0)
        while line := self._copy.readline():
            position += len(line)
            number, cells = json.loads(line)
            yield Row(number, cells + [""] * (self._width - len(cells)))
            self._copy.seek(position)  # another pass may have come between
