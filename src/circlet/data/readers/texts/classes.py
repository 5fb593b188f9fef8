"""Samples for an encoder: one text or a pair, and a label."""

import json
import math
from collections.abc import Sequence

import numpy as np

from circlet.data.readers.tables.cells import proven_mark, read_number
from circlet.data.readers.tables.layout import MOST_LABEL_CHARACTERS, NO_LABELS
from circlet.data.readers.texts.columns import Columns
from circlet.data.readers.texts.records import Record, checked_text
from circlet.data.readers.texts.rows import MOST_CHARACTERS, Limit, Rows, check_characters
from circlet.data.tokenizer import Tokenizer
from circlet.ir import FLOAT32, Array
from circlet.support.errors import DataError


def _cut(is_frame: Sequence[bool], size: int) -> list[int]:
    """The places to keep. The longer text loses its end first, and the frame stays."""
    texts: list[list[int]] = [[]]
    for place in range(len(is_frame)):
        if not is_frame[place]:
            texts[-1].append(place)
        elif texts[-1]:
            texts.append([])
    for _ in range(min(len(is_frame) - size, sum(map(len, texts)))):
        max(reversed(texts), key=len).pop()
    return sorted([*np.flatnonzero(is_frame).tolist(), *(n for text in texts for n in text)])


class EncoderSamples:
    def __init__(self, tokenizer: Tokenizer, limit: Limit) -> None:
        self._tokenizer, self._limit = tokenizer, limit

    def _frame(self, ids: list[int], texts: Sequence[str]) -> list[bool]:
        """Which tokens the tokenizer has put around the texts."""
        is_frame, place = [True] * len(ids), len(self._tokenizer.opening)
        for own in map(self._tokenizer.ids, texts):
            while place < len(ids) and ids[place : place + len(own)] != own:
                place += 1
            is_frame[place : place + len(own)] = [False] * len(ids[place : place + len(own)])
            place += len(own)
        return is_frame

    def add(self, rows: Rows, record: Record, columns: Columns) -> bool:
        """Returns whether it was cut."""
        for name in columns.texts:
            if name not in record.fields:
                raise DataError(f"it has no {name!r}")
        texts = [
            checked_text(record.fields[name], f"the text {name!r}").strip()
            for name in columns.texts
        ]
        limit = self._limit
        if limit.truncates:
            texts = [text[: MOST_CHARACTERS // 2] for text in texts]
        check_characters(sum(map(len, texts)))
        ids, segments = self._tokenizer.framed(texts)
        is_long = len(ids) > limit.tokens
        if is_long and limit.truncates:
            kept = _cut(self._frame(ids, texts), limit.tokens)
            ids, segments = [ids[n] for n in kept], [segments[n] for n in kept]
        if len(ids) > limit.tokens:
            raise limit.refusal(len(ids))
        rows.add(ids, segments)
        return is_long


class Labels:
    """Those of one part. All of its samples have one, or none has."""

    def __init__(self) -> None:
        self.origins: dict[str, str] = {}
        self._labels: list[str] = []
        self._spellings: dict[str, str] = {}
        self._first_missing: str | None = None

    def add(self, record: Record, name: str | None) -> None:
        value = record.fields.get(name) if name else None
        if isinstance(value, int | float):
            value = json.dumps(value)
        label = "" if value is None else checked_text(value, "the label", True).strip()
        if len(label) > MOST_LABEL_CHARACTERS:
            raise DataError(f"its label has more than {MOST_LABEL_CHARACTERS} characters")
        if label.lower() in NO_LABELS:
            self._first_missing = self._first_missing or record.place
            return
        whole = label.removesuffix(".0")  # as pandas writes a column that once had gaps
        label = whole if whole.removeprefix("-").isdecimal() else label
        self.origins.setdefault(label, record.place)
        self._labels.append(self._spellings.setdefault(label, label))

    def as_array(self, is_one_score: bool) -> Array | None:
        """Numbers are quantities for a model with one score, and else names or indices."""
        if not self._labels:
            return None
        if self._first_missing:
            raise DataError(f"{self._first_missing}: the label is missing")
        mark = proven_mark(self.origins) or "."
        values = {label: read_number(label, mark) for label in self.origins}
        if is_one_score and all(map(math.isfinite, values.values())):
            return np.array([values[label] for label in self._labels], FLOAT32)
        return np.array(self._labels)
