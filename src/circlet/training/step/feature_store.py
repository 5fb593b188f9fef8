"""Where the features of a data set are kept: in memory, or in a nameless file."""

import errno
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from circlet.ir import Array


def arrays_like(examples: Sequence[Array], rows: int) -> list[Array]:
    return [np.empty((rows, *example.shape[1:]), example.dtype) for example in examples]


class MemoryStore:
    """Some arrays with a row for each sample. A row takes memory once it is written."""

    def __init__(self, examples: Sequence[Array], rows: int) -> None:
        self._arrays = arrays_like(examples, rows)

    def write(self, rows: Array, parts: Sequence[Array]) -> None:
        for array, part in zip(self._arrays, parts, strict=True):
            array[rows] = part

    def read(self, rows: Array) -> list[Array]:
        return [array.take(rows, 0) for array in self._arrays]


class FileStore:
    """The same, with each sample's rows side by side in a file. Its methods raise OSError.

    The file is not mapped, so its pages never count as the process's own, and a disk that fails
    gives an error instead of a signal.
    """

    def __init__(self, examples: Sequence[Array], file: BinaryIO) -> None:
        self._examples, self._descriptor = arrays_like(examples, 0), file.fileno()
        self._row_bytes = sum(example[:1].nbytes for example in examples)
        weakref.finalize(self, file.close)

    def _records(self, rows: Array, arrays: Sequence[Array]) -> Iterator[tuple[list[Any], int]]:
        flat = [array.reshape(len(rows), -1) for array in arrays]
        for row, *buffers in zip(rows.tolist(), *flat, strict=True):
            yield buffers, row * self._row_bytes

    def _check(self, moved: int) -> None:
        if moved != self._row_bytes:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def write(self, rows: Array, parts: Sequence[Array]) -> None:
        for buffers, offset in self._records(rows, parts):
            self._check(os.pwritev(self._descriptor, buffers, offset))

    def read(self, rows: Array) -> list[Array]:
        arrays = arrays_like(self._examples, len(rows))
        for buffers, offset in self._records(rows, arrays):
            self._check(os.preadv(self._descriptor, buffers, offset))
        return arrays


FeatureStore = MemoryStore | FileStore
