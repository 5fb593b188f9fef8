"""Samples of many lengths: how long one may be, and all of them as padded rows."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from circlet.analysis.language import TextInputs
from circlet.data.provenance import Provenance
from circlet.data.spool import CHUNK_BYTES, Spool, read_rows, spooled
from circlet.ir import Array
from circlet.support.errors import DataError, SettingsError, setting

USUAL_LIMIT = 2048
"""The longest sample decides the memory of training, so more has to be asked for."""
USUAL_WINDOW = 512
FEWEST_TOKENS, MOST_TOKENS = 4, 1 << 15
MOST_CHARACTERS = 1 << 19
"""Of a sample that is not divided. A longer one is refused without counting its tokens."""
MOST_PADDED_TOKENS = 1 << 28
LENGTH_STEP = 8


@dataclass(frozen=True)
class Limit:
    tokens: int
    window: int
    """Of plain text."""
    positions: int
    """The most that the model takes."""
    truncates: bool

    @classmethod
    def of(
        cls, positions: int | None, asked: int | None, stored: int | None, cuts: bool
    ) -> "Limit":
        """What a card has `stored` divides and cuts text as in training, but refuses no more."""
        most = min(positions or MOST_TOKENS, MOST_TOKENS)
        if asked is not None and asked > most:
            raise SettingsError(f"{setting('max_tokens')} can be at most {most:,} for this model")
        chosen = asked or (stored and max(stored, FEWEST_TOKENS))
        tokens = chosen if chosen and (asked or cuts) else max(chosen or 0, USUAL_LIMIT)
        return cls(min(tokens, most), min(chosen or USUAL_WINDOW, most), most, cuts)

    def refusal(self, count: int) -> DataError:
        cut = f"cut such samples with {setting('truncate', True)}"
        if count > self.positions:
            return DataError(
                f"it has {count:,} tokens, but the model takes {self.positions:,}; shorten it, or "
                f"{cut}"
            )
        return DataError(
            f"it has {count:,} tokens, above the limit of {self.tokens:,}; raise that with "
            f"{setting('max_tokens', ...)}, or {cut}"
        )


def check_characters(count: int) -> None:
    if count > MOST_CHARACTERS:
        raise DataError(f"it has {count:,} characters, above the limit of {MOST_CHARACTERS:,}")


def padded_length(longest: int, inputs: TextInputs, limit: Limit) -> int:
    return inputs.length or min(longest + -longest % LENGTH_STEP, limit.tokens)


def digest(content: object) -> int:
    own = hashlib.blake2b(ascii(content).encode(), digest_size=8)
    return int.from_bytes(own.digest(), signed=True)


def _numbered(keys: Sequence[int]) -> Array:
    """From 0, in the order in which they first occur."""
    _, firsts, members = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(firsts))[members])


class Rows:
    """Each token has an id and a companion, which is its label or its segment."""

    def __init__(self, spool: Spool, vocabulary: int) -> None:
        self._spool, self._vocabulary = spool, vocabulary
        self._lengths, self._groups, self._contents = array("q"), array("q"), array("q")
        self._are_windows = False
        self.longest = 0

    def __len__(self) -> int:
        return len(self._lengths)

    def add(self, ids: Sequence[int], companions: Sequence[int], group: int | None = None) -> None:
        """Samples of one `group` stay on one side of a split, as do equal ones."""
        if not ids:
            raise DataError("it has no tokens")
        if max(ids) >= self._vocabulary:
            raise DataError(
                f"it has the token {max(ids):,}, but the model's end at {self._vocabulary - 1:,}"
            )
        self.longest = max(self.longest, len(ids))
        if (len(self) + 1) * self.longest > MOST_PADDED_TOKENS:
            raise DataError(
                f"{len(self) + 1:,} samples padded to {self.longest:,} tokens are above the limit "
                f"of {MOST_PADDED_TOKENS:,} in all; use fewer, or shorten the longest"
            )
        self._spool.add(np.array([ids, companions], np.int32).T)
        self._lengths.append(len(ids))
        self._contents.append(digest(ids))
        self._groups.append(self._contents[-1] if group is None else group)

    def add_window(self, ids: Sequence[int], labels: Sequence[int], text: int | None) -> None:
        """Each window of a long `text` is evidence of its own, unlike each answer to one prompt."""
        self._are_windows = True
        self.add(ids, labels, text)

    def provenance(self) -> Provenance:
        # If all have one prompt, it cannot be held out, and the answers are what is learned.
        keys = self._groups if len(set(self._groups)) > 1 else self._contents
        blocks = _numbered(self._contents) if self._are_windows else None
        return Provenance(_numbered(keys), blocks=blocks, lengths=np.array(self._lengths))

    def _masks(self, length: int) -> Iterator[Array]:
        lengths, stride = np.array(self._lengths), CHUNK_BYTES // (8 * length) + 1
        for start in range(0, len(lengths), stride):
            yield np.arange(length) < lengths[start : start + stride, None]

    def _padded(self, column: int, length: int, padding: int, dtype: np.dtype) -> Iterator[Array]:
        tokens, start = self._spool.joined(), 0
        for mask in self._masks(length):
            rows, stop = np.full(mask.shape, padding, dtype), start + int(mask.sum())
            rows[mask] = read_rows(tokens, slice(start, stop))[:, column]
            start = stop
            yield rows

    def ids(self, length: int, padding: int, dtype: np.dtype) -> Array:
        return spooled(self._padded(0, length, padding, dtype))

    def companions(self, length: int, padding: int, dtype: np.dtype) -> Array:
        return spooled(self._padded(1, length, padding, dtype))

    def mask(self, length: int, dtype: np.dtype) -> Array:
        return spooled(mask.astype(dtype) for mask in self._masks(length))

    def positions(self, length: int, dtype: np.dtype) -> Array:
        counting = np.arange(length, dtype=dtype)
        return spooled(np.broadcast_to(counting, mask.shape) for mask in self._masks(length))
