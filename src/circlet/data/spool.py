"""Arrays that take no memory however large they are: built, and read, a few rows at a time."""

import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from circlet.ir import Array
from circlet.ir.blocks import release
from circlet.support.errors import OutputError

HELD_BYTES = 1 << 20
"""A larger array goes into a nameless temporary file."""
CHUNK_BYTES = 1 << 20
"""About how much is copied, checked or scored at a time."""
ROWS_PER_RELEASE, BYTES_PER_RELEASE = 8, 4 << 20
"""Reading one row can map in megabytes around it. So pages are given back after that many rows, or
after all those within such a stretch of the file."""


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


def _row_bytes(array: Array) -> int:
    return max(array[:1].nbytes, abs(array.strides[0]), 1)


def _give_back(part: Array) -> None:
    backward = [axis for axis, stride in enumerate(part.strides) if stride < 0]
    release(np.flip(part, backward) if backward else part)


def _neighbours(ascending: Array, reach: int) -> Iterator[slice]:
    start = 0
    while start < len(ascending):
        near = int(ascending.searchsorted(ascending[start] + reach))
        stop = min(max(near, start + ROWS_PER_RELEASE), len(ascending))
        yield slice(start, stop)
        start = stop


def _gathered(array: Array, rows: Array) -> Array:
    """In the file's order, so that no page is mapped in twice."""
    found, places = np.empty((len(rows), *array.shape[1:]), array.dtype), np.argsort(rows)
    ascending = rows[places]
    for near in _neighbours(ascending, BYTES_PER_RELEASE // _row_bytes(array)):
        some = ascending[near]
        found[places[near]] = array[some]
        _give_back(array[some[0] : some[-1] + 1])
    return found


def read_rows(array: Any, rows: slice | Array) -> Array:
    """`rows` is a slice, or indices from 0 up. Mapped pages that were read are given back, or they
    would stay the process's own."""
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, mmap.mmap) or getattr(array, "mode", None) != "r":
        return np.asarray(array[rows])
    if not isinstance(rows, slice):
        return _gathered(np.asarray(array), np.asarray(rows))
    found = np.array(array[rows])
    _give_back(array[rows])
    return found
