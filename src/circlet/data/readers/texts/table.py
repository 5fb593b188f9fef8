"""A table of text. Unlike one of numbers, only its header and its shape show how it is laid out."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from circlet.data.names import Skipped, is_bookkeeping
from circlet.data.readers.tables.cells import (
    SAMPLED_ROWS,
    Row,
    Sheet,
    TableText,
    is_number,
    is_workbook,
)
from circlet.data.readers.tables.layout import is_comment
from circlet.data.readers.texts.columns import KNOWN_NAMES, TEXT_NAMES, key_of
from circlet.data.readers.texts.records import Record
from circlet.support.errors import DataError

DELIMITERS = ",;|\t"
MOST_TITLE_ROWS = 12
MOST_HEADER_WORDS = 3
REGULAR_SHARE = 0.9

Cells = list[str]

log = logging.getLogger("circlet")


def are_mostly_numbers(words: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, words)) > len(words)


def _filled(cells: Cells) -> int:
    return sum(map(bool, cells))


def _named_header(top: Sequence[Cells], names: frozenset[str]) -> int | None:
    """The first row that names a column. A title of one cell may do so too, but comes before."""
    rows = enumerate(top[:MOST_TITLE_ROWS])
    naming = [n for n, cells in rows if names.intersection(map(key_of, cells))]
    # A label may be called "question", but the text beside it is no name.
    naming = [n for n in naming if _is_like_names(top[n]) and not _recurs(top[n], top[n + 1 :])]
    return next((n for n in naming if _filled(top[n]) > 1), next(iter(naming), None))


def _is_like_names(cells: Cells) -> bool:
    return all(len(cell.split()) <= 2 * MOST_HEADER_WORDS for cell in cells)


def _recurs(cells: Cells, later: Sequence[Cells]) -> bool:
    """Whether a cell comes again in its column, other than in a repeat of the whole row."""
    pairs = (pair for row in later if row != cells for pair in zip(cells, row, strict=False))
    return sum(bool(mine) and mine == theirs for mine, theirs in pairs) > 1


def _is_header(cells: Cells, later: Sequence[Cells]) -> bool:
    if len(cells) == 1:  # one word above sentences
        return " " not in cells[0] and bool(later) and all(" " in row[0] for row in later)
    are_short = all(len(cell.split()) <= MOST_HEADER_WORDS for cell in cells)
    are_words = not any(map(is_number, cells))
    return _filled(cells) > 1 and are_short and are_words and not _recurs(cells, later)


class _Prose(TableText):
    """A quote that is never closed would swallow the rows after it, so that is refused."""

    is_strict = True

    def __init__(self, path: Path, encoding: str | None, names: frozenset[str]) -> None:
        self._names = names
        super().__init__(path, encoding, None)
        # Many programs write tabs between cells and never quote, so a text may start with a quote.
        if self.delimiter == "\t" and not self._parses():
            self.has_quotes = False

    def _parses(self) -> bool:
        try:
            return all(self.rows())
        except DataError:
            return False

    def _likeliest(self, decimal: str | None) -> str:
        def fit(delimiter: str) -> tuple[int, bool, float]:
            top = self._top(delimiter)
            header = _named_header(top, self._names)
            widths = Counter(len(cells) for cells in top if len(cells) > 1)
            share = max(widths.values(), default=0) / max(len(top), 1)
            named = 0 if header is None else min(len(top[header]), 2)
            return named, share >= REGULAR_SHARE and delimiter == "\t", share if named != 1 else 0

        self.is_strict = False
        delimiter = max(DELIMITERS, key=fit)
        self.is_strict = True
        return delimiter


class TextTable:
    def __init__(
        self, path: Path, encoding: str | None, skip: Skipped, names: Sequence[str] = ()
    ) -> None:
        """`names` are columns that it is expected to have."""
        known = KNOWN_NAMES.union(map(key_of, names))
        self.path = path
        self._cells = (
            Sheet(path, None, skip, of_text=True)
            if is_workbook(path)
            else _Prose(path, encoding, known)
        )
        top = [row.cells for row in itertools.islice(self._cells.rows(), SAMPLED_ROWS)]
        usual = max(Counter(map(_filled, top)).items(), key=lambda c: c[::-1], default=(0, 0))[0]
        start = _named_header(top, known)
        self.has_header = start is not None
        if start is None:
            full = (n for n, row in enumerate(top) if _filled(row) >= min(usual, 2))
            start = next(full, 0)
            self.has_header = bool(top) and _is_header(top[start], top[start + 1 :])
        self._first = top[start] if top else []
        self._skipped = start + self.has_header
        self.sample = top[self._skipped :]

    def _names(self) -> list[str]:
        """A column without a name has its number."""
        header = self._first if self.has_header else [""] * len(self._first)
        names = [name or str(number) for number, name in enumerate(header, 1)]
        for name, count in Counter(map(key_of, names)).items():
            if count > 1:
                raise DataError(f"{self.path} has {count} columns called {name!r}")
        return names

    @property
    def holds_ids(self) -> bool:
        """Whether it is a table of tokens' numbers, perhaps with labels, and not of text."""
        names = self._first if self.has_header else []
        for column, name in enumerate(names):
            cells = [row[column] for row in self.sample if column < len(row)]
            if key_of(name) in TEXT_NAMES and not all(map(is_number, cells)):
                return False
        notes = {column for column, name in enumerate(names) if is_bookkeeping(name)}
        cells = [cell for row in self.sample for n, cell in enumerate(row) if n not in notes]
        return are_mostly_numbers([word for cell in cells for word in cell.split()])

    def _is_data(self, row: Row) -> bool:
        """Joined files repeat their header."""
        is_note = len(row.cells) == 1 < len(self._first) and is_comment(row.cells)
        return not (is_note or (self.has_header and row.cells == self._first))

    def records(self) -> Iterator[Record]:
        names = self._names()
        if titles := self._skipped - self.has_header:
            log.info("Leaving out the first %d row(s) of %s, as a title", titles, self.path)
        for row in filter(self._is_data, itertools.islice(self._cells.rows(), self._skipped, None)):
            place = f"{self.path}, line {row.number}"
            if any(row.cells[len(names) :]):
                raise DataError(
                    f"{place} has {len(row.cells)} cells, but the table has {len(names)} "
                    f"column(s); a text with {self._cells.delimiter!r} in it needs quotes"
                )
            cells = (cell.replace("\r\n", "\n") for cell in row.cells[: len(names)])
            yield Record(place, dict(itertools.zip_longest(names, cells, fillvalue="")), True)
