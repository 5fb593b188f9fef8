"""Noticing that a callback has written to the caller's arrays.

A run holds things that it has made of them: labels of another type, and frozen layers' features.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from circlet.data.spool import chunks_of
from circlet.ir import Array
from circlet.support.errors import DataError
from circlet.training.fit.callbacks import Callback


def _writable_arrays(given: Any) -> Iterator[Array]:
    if isinstance(given, Mapping | list | tuple):
        for each in given.values() if isinstance(given, Mapping) else given:
            yield from _writable_arrays(each)
    elif getattr(given, "ndim", 0) and getattr(given, "mode", None) != "r":
        yield np.asarray(given)


def _checksum(array: Array) -> int:
    checksum = 0
    for rows in chunks_of(array):
        checksum = zlib.crc32(rows.tobytes(), checksum)
    return checksum


class Watch:
    """Of the arrays in any lists and dicts."""

    def __init__(self, given: Any) -> None:
        self._arrays = list(_writable_arrays(given))
        self._checksums = list(map(_checksum, self._arrays))

    def has_changed(self) -> bool:
        """Since it was last asked."""
        before, self._checksums = self._checksums, list(map(_checksum, self._arrays))
        return before != self._checksums


class KeepsUnchanged(Callback):
    """For a run whose recipe and verdict rest on the data as it was at the start."""

    def __init__(self, given: Any) -> None:
        self._watch = Watch(given)

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        if self._watch.has_changed():
            raise DataError(
                f"the data was changed in epoch {epoch}, but finetune chooses and judges by the "
                "data as it was given; to rewrite it between epochs, use Trainer.fit"
            )
