"""Arrays that take no memory however large they are: built, and read, a few rows at a time."""

import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from circlet.ir import Array
from circlet.support.errors import OutputError

HELD_BYTES = 1 << 20
"""A larger array goes into a nameless temporary file."""
CHUNK_BYTES = 1 << 20
"""About how much is copied, checked or scored at a time."""
ROWS_PER_RELEASE = 8
"""Reading one row can map in megabytes around it."""


def spooled(pieces: Iterable[Array]) -> Array:
    """The pieces, which are alike but for their length, joined along the first axis."""
    rows, last = 0, np.empty(0, np.float32)
    with tempfile.SpooledTemporaryFile(HELD_BYTES) as file:
        for last in pieces:
            rows += len(last)
            try:
                file.write(last.tobytes())
                file.flush()
            except OSError as error:
                raise OutputError(f"the temporary folder cannot hold the data: {error}") from error
        shape = (rows, *last.shape[1:])
        if file.tell() > HELD_BYTES:
            return np.memmap(file, last.dtype, "r", shape=shape)
        file.seek(0)
        return np.frombuffer(bytearray(file.read()), last.dtype).reshape(shape)


def rows_per_chunk(array: Any) -> int:
    return math.ceil(CHUNK_BYTES / max(math.prod(array.shape[1:]) * int(array.dtype.itemsize), 1))


def converted(array: Any, change: Callable[[Array], Array] = np.asarray) -> Array:
    """`array` may be anything that slices like one."""
    stride = rows_per_chunk(array)
    starts = range(0, max(len(array), 1), stride)
    return spooled(change(read_rows(array, slice(start, start + stride))) for start in starts)


def _few_at_a_time(rows: slice | Array) -> Sequence[slice | Array]:
    if isinstance(rows, slice):
        return [rows]
    return np.array_split(rows, math.ceil(len(rows) / ROWS_PER_RELEASE))


def read_rows(array: Any, rows: slice | Array) -> Array:
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, mmap.mmap) or getattr(array, "mode", None) != "r":
        return np.asarray(array[rows])
    parts = []
    for some in _few_at_a_time(rows):
        parts.append(np.array(array[some]))
        owner.madvise(mmap.MADV_DONTNEED)  # else every page read would stay the process's own
    return np.concatenate(parts)
