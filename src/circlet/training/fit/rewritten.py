"""Noticing that a callback has written to the caller's arrays.

A run holds things that it has made of them: labels of another type, and frozen layers' features.
"""

import math
import zlib

from circlet.data.samples import Arrays, Samples
from circlet.data.spool import CHUNK_BYTES
from circlet.ir import Array

MOST_READ_BYTES = 64 << 20
"""Of one array. Of a larger one, rows at even distances are read."""


def _checksum(array: Array) -> int:
    rows = array[:: math.ceil(array.nbytes / MOST_READ_BYTES)]
    stride, checksum = math.ceil(CHUNK_BYTES * len(rows) / rows.nbytes), 0
    for start in range(0, len(rows), stride):
        checksum = zlib.crc32(rows[start : start + stride].tobytes(), checksum)
    return checksum


class Watch:
    def __init__(self, *given: Samples | None) -> None:
        held = (samples for samples in given if isinstance(samples, Arrays))
        arrays = (array for samples in held for array in (*samples.inputs, *samples.targets))
        self._arrays = [array for array in arrays if array.ndim and array.size]
        self._checksums = list(map(_checksum, self._arrays))

    def has_changed(self) -> bool:
        """Since it was last asked."""
        before, self._checksums = self._checksums, list(map(_checksum, self._arrays))
        return before != self._checksums
