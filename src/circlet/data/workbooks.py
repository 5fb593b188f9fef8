"""A table's rows of cells, from an Excel workbook."""

import itertools
import json
import logging
import re
import tempfile
import warnings
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from circlet.data.names import Skipped, listed
from circlet.data.table_numbers import is_number
from circlet.data.table_text import Row
from circlet.errors import DataError, UnsupportedError
from circlet.unzipping import ZIP_ERRORS

DAMAGE = (*ZIP_ERRORS, LookupError, TypeError, SyntaxError, AttributeError)
"""openpyxl reports a damaged file as any of these."""

log = logging.getLogger("circlet")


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


def _filled_rows(sheet: Any, decimal: str | None) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs declare too few rows
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [_spelled(value, decimal) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(number, cells)


def _holds_numbers(sheet: Any) -> bool:
    """More than the one that notes may have, such as a year."""
    numbers = (cell for row in _filled_rows(sheet, None) for cell in row.cells if is_number(cell))
    return len(list(itertools.islice(numbers, 2))) > 1


class Sheet:
    """The one sheet that holds numbers. It is parsed once, as rows are read many times."""

    delimiter = None

    def __init__(self, path: Path, decimal: str | None, skip: Skipped) -> None:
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
                book = load_workbook(file, read_only=True, data_only=True)
                sheets = [each for each in book.worksheets if not skip.has(each.title)]
                filled = [each for each in sheets if _holds_numbers(each)]
                if len(filled) > 1:
                    raise DataError(
                        f"{path} has the sheets {listed(each.title for each in filled)}; leave out "
                        "all but one with --skip"
                    )
                if filled and len(sheets) > 1:
                    log.info("Reading the sheet %r, as no other holds numbers", filled[0].title)
                self._keep(_filled_rows(filled[0], decimal) if filled else iter(()))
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
