"""Keys that first appear after the samples by which a file's columns were chosen."""

import contextlib
import logging
from collections.abc import Callable

from circlet.data.names import Skipped
from circlet.data.readers.texts.columns import (
    CONTEXT_NAMES,
    KNOWN_NAMES,
    SYSTEM_NAMES,
    Columns,
    Fields,
    key_of,
)
from circlet.data.readers.texts.records import Record
from circlet.support.errors import DataError, setting
from circlet.support.text import first_few

MOST_WEIGHED = 16
"""Beyond so many, only keys with a known meaning have the columns chosen again."""
MEANINGFUL = KNOWN_NAMES.union(SYSTEM_NAMES, CONTEXT_NAMES)

log = logging.getLogger("circlet")


class LateFields:
    """Each is read as if it had come early, or refused, or left out with a note."""

    def __init__(
        self, fields: Fields, choose: Callable[[Fields], Columns], skip: Skipped, may_grow: bool
    ) -> None:
        self._fields, self._choose, self._skip, self._may_grow = fields, choose, skip, may_grow
        self._met = set(fields.all)
        self._left_out: list[str] = []
        self._first_place = ""

    def columns_for(self, record: Record, columns: Columns) -> Columns:
        if record.is_row or self._met.issuperset(record.fields):
            return columns
        filled = (name for name, value in record.fields.items() if value not in (None, ""))
        new = [name for name in filled if name not in self._met]
        self._met.update(new)
        new = [name for name in new if not self._skip.has(name)]
        is_whole = all(name in record.fields for name in (columns.texts[0], columns.target) if name)
        if not (new and is_whole):  # reading it will say what it lacks
            return columns
        if len(self._left_out) < MOST_WEIGHED or MEANINGFUL.intersection(map(key_of, new)):
            columns = self._chosen_again(record, new, columns)
        if used := [name for name in new if name in columns.names]:
            log.info("Reading %s too, from %s on", first_few(used), record.place)
        self._left_out += [name for name in new if name not in used]
        if self._left_out:
            self._first_place = self._first_place or record.place
        return columns

    def _chosen_again(self, record: Record, new: list[str], columns: Columns) -> Columns:
        self._fields = self._fields.with_record(record)
        with contextlib.suppress(DataError):
            chosen = self._choose(self._fields)
            if chosen == columns or (self._may_grow and chosen.extends(columns)):
                return chosen
        raise DataError(
            f"it has {first_few(new)}, which the first samples lack; give all "
            f"samples the same keys, or leave some out with {setting('skip', ...)}"
        )

    def note(self) -> None:
        if self._left_out:
            names = first_few(self._left_out)
            log.info("Leaving out %s, first met in %s", names, self._first_place)
