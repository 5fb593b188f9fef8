"""Arrays that take no memory however large they are: built, and read, a few rows at a time."""

import contextlib
import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from circlet.ir import Array
from circlet.ir.blocks import IN_MEMORY, MAPPED_AROUND_BYTES
from circlet.support.errors import DataError, OutputError, setting
from circlet.support.files import file_system_of, temporary_folders
from circlet.support.text import format_bytes

MOST_WINDOWS = 1 << 24
HELD_BYTES = 1 << 20
"""A larger array goes into a nameless temporary file."""
CHUNK_BYTES = 1 << 20
"""About how much is copied, checked or scored at a time."""
ROWS_PER_RELEASE, BYTES_PER_RELEASE = 8, 4 << 20
"""Reading one row can map in megabytes around it. So pages are given back after that many rows, or
after all those within such a stretch of the file."""
WIDE_ROW_BYTES = 4096
"""From here on, a call for each row costs less than copying the rows twice."""


def _folder_on_disk() -> str | None:
    """A file in a folder that is RAM would take memory after all."""
    for folder in temporary_folders():
        with contextlib.suppress(OSError):
            if file_system_of(folder) not in IN_MEMORY and os.access(folder, os.W_OK):
                return str(folder)
    return None


def check_room(size: int, subject: str, advice: str = "") -> None:
    """Before a spool whose size is known, so that no disk is filled only to fail."""
    if size <= HELD_BYTES:
        return
    folder = _folder_on_disk() or tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise DataError(
            f"{subject} would take {format_bytes(size)}, but {folder} has {format_bytes(free)} "
            f"free; set TMPDIR to a folder with room{advice}"
        )


def check_windows(count: int, size: int, subject: object) -> None:
    """For those of a recording or of logs. `size` is the bytes of each that are spooled."""
    advice = f"cut fewer, with a larger {setting('hop', ...)}"
    if count > MOST_WINDOWS:
        raise DataError(
            f"{subject} gives {count:,} windows, above the limit of {MOST_WINDOWS:,}; {advice}"
        )
    check_room(count * size, f"the {count:,} windows of {subject}", f", or {advice}")


class Spool:
    """Takes pieces, which are alike but for their length, and joins them along the first axis."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._rows, self._last = file, 0, np.empty(0, np.float32)

    def add(self, piece: Array) -> None:
        self._rows, self._last = self._rows + len(piece), piece
        try:
            self._file.write(piece.tobytes())
            self._file.flush()
        except OSError as error:
            raise OutputError(f"the temporary folder cannot hold the data: {error}") from error

    def joined(self) -> Array:
        shape, dtype = (self._rows, *self._last.shape[1:]), self._last.dtype
        if self._file.tell() > HELD_BYTES:
            return np.memmap(self._file, dtype, "r", shape=shape)
        self._file.seek(0)
        return np.frombuffer(bytearray(self._file.read()), dtype).reshape(shape)


@contextlib.contextmanager
def spooling() -> Iterator[Spool]:
    """For several arrays that grow side by side. What was joined outlasts it."""
    with tempfile.SpooledTemporaryFile(HELD_BYTES, dir=_folder_on_disk()) as file:
        yield Spool(file)


def spooled(pieces: Iterable[Array]) -> Array:
    with spooling() as spool:
        for piece in pieces:
            spool.add(piece)
        return spool.joined()


def rows_per_chunk(array: Any) -> int:
    return math.ceil(CHUNK_BYTES / max(math.prod(array.shape[1:]) * int(array.dtype.itemsize), 1))


def chunks_of(array: Any) -> Iterator[Array]:
    """`array` may be anything that slices like one."""
    stride = rows_per_chunk(array)
    starts = range(0, max(len(array), 1), stride)
    return (read_rows(array, slice(start, start + stride)) for start in starts)


def converted(array: Any, change: Callable[[Array], Array] = np.asarray) -> Array:
    return spooled(map(change, chunks_of(array)))


class _Pages:
    """Those of a mapped array. Once read, they would stay the process's own."""

    def __init__(self, array: Array, mapping: mmap.mmap) -> None:
        self._mapping, self._stride = mapping, array.strides[0]
        origin = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        spans = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)][1:]
        self._lowest = origin + sum(min(span, 0) for span in spans)
        self._highest = origin + sum(max(span, 0) for span in spans) + array.itemsize

    def release(self, first_row: int, last_row: int) -> None:
        low, high = sorted((first_row * self._stride, last_row * self._stride))
        start = max(self._lowest + low - MAPPED_AROUND_BYTES, 0)
        start -= start % mmap.PAGESIZE
        length = self._highest + high + MAPPED_AROUND_BYTES - start
        with contextlib.suppress(OSError):  # the process has locked its memory
            self._mapping.madvise(mmap.MADV_DONTNEED, start, length)


def _neighbours(ascending: Array, reach: int) -> Iterator[slice]:
    start = 0
    while start < len(ascending):
        near = int(ascending.searchsorted(ascending[start] + reach))
        stop = min(max(near, start + ROWS_PER_RELEASE), len(ascending))
        yield slice(start, stop)
        start = stop


def _gathered(array: Array, rows: Array, pages: _Pages) -> Array:
    """In the file's order, so that no page is mapped in twice."""
    found, places = np.empty((len(rows), *array.shape[1:]), array.dtype), np.argsort(rows)
    ascending, row_bytes = rows[places], array[:1].nbytes
    for near in _neighbours(ascending, BYTES_PER_RELEASE // max(row_bytes, abs(array.strides[0]))):
        some = ascending[near]
        if row_bytes < WIDE_ROW_BYTES:
            found[places[near]] = array[some]
        else:
            for place, row in zip(places[near].tolist(), some.tolist(), strict=True):
                found[place] = array[row]
        pages.release(int(some[0]), int(some[-1]))
    return found


def read_rows(array: Any, rows: slice | Array) -> Array:
    """`rows` is a slice, or indices from 0 up."""
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, mmap.mmap) or getattr(array, "mode", None) != "r" or not array.size:
        return np.asarray(array[rows])
    array, pages = np.asarray(array), _Pages(array, owner)
    if not isinstance(rows, slice):
        return _gathered(array, np.asarray(rows), pages)
    found = np.array(array[rows])
    if taken := range(len(array))[rows]:
        pages.release(taken[0], taken[-1])
    return found


def spooled_rows(array: Any, rows: Array) -> Array:
    stride = rows_per_chunk(array)
    starts = range(0, len(rows), stride)
    return spooled(read_rows(array, rows[start : start + stride]) for start in starts)
