"""Going through arrays, and making new ones, without ever holding a large one in memory."""

import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from circlet.errors import OutputError
from circlet.files import PathLike
from circlet.ir.mapped_file import (
    MAPPED_AROUND_BYTES,
    map_whole,
    mapping_behind,
    release,
    scratch_file,
    should_map,
)
from circlet.ir.tensor import Array, Shape

BLOCK_VALUES = 1 << 17
GATHERED_VALUES = 1 << 20
ALIGNMENT = 64

Buffer = bytes | memoryview | mmap.mmap | Array
Index = tuple[Any, ...]
"""A slice for each axis, then `...`, with which even a scalar gives an array."""


def block_indices(shape: Shape, most: int | None = None) -> Iterator[Index]:
    """They cover the shape in C order."""
    whole, most = [slice(0, size) for size in shape], most or BLOCK_VALUES
    if math.prod(shape) <= most:
        yield (*whole, ...)
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    stride = most // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], stride):
            rows = slice(start, min(start + stride, shape[axis]))
            yield (*(slice(i, i + 1) for i in outer), rows, *whole[axis + 1 :], ...)


def in_blocks(*arrays: Array) -> Iterator[list[Array]]:
    """The same part of each array. The others broadcast to the first."""
    shape = arrays[0].shape
    whole = [each if each.shape == shape else np.broadcast_to(each, shape) for each in arrays]
    for index in block_indices(shape):
        parts = [array[index] for array in whole]
        try:
            yield parts
        finally:
            for part in parts:
                release(part)


def byte_blocks(*buffers: Buffer) -> Iterator[memoryview]:
    """Their bytes, one after the other, and those of an array in C order."""
    for buffer in buffers:
        if isinstance(buffer, bytes) and len(buffer) <= BLOCK_VALUES:
            yield memoryview(buffer)
            continue
        array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
        for (block,) in in_blocks(array):
            yield np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


def holds_everywhere(test: Callable[..., Any], *arrays: Array) -> bool:
    return all(np.all(test(*parts)) for parts in in_blocks(*arrays))


def extremes(array: Array, across: tuple[int, ...] | None = None) -> tuple[Array, Array]:
    """In float64, the lowest and highest values along those axes, or all. The rank stays."""
    across = tuple(range(array.ndim)) if across is None else across
    shape = [1 if axis in across else size for axis, size in enumerate(array.shape)]
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)
    for index in block_indices(array.shape):
        own = (*(slice(1) if axis in across else index[axis] for axis in range(array.ndim)), ...)
        low[own] = np.minimum(low[own], array[index].min(across, keepdims=True))
        high[own] = np.maximum(high[own], array[index].max(across, keepdims=True))
        release(array[index])
    return low, high


def copy_into(target: Array, source: Array) -> None:
    for part, values in in_blocks(target, source):
        part[...] = values


def _gathered(array: Array) -> Iterator[Array]:
    """Each block of a transposed array lies all over its file, so read it in that order."""
    order = np.argsort(array.strides)[::-1]
    for index in block_indices(array.shape, GATHERED_VALUES):
        source = array[index].transpose(order)
        block, rows = (
            np.empty(source.shape, array.dtype),
            MAPPED_AROUND_BYTES // source.strides[0] + 1,
        )
        for start in range(0, len(source), rows):
            copy_into(block[start : start + rows], source[start : start + rows])
        yield block.transpose(np.argsort(order))


class Store:
    """Room for new arrays of these sizes: in a scratch file, if together they are large."""

    def __init__(
        self, sizes: Iterable[int], mapped: bool | None = None, near: PathLike | None = None
    ) -> None:
        self._room = sum(size + -size % ALIGNMENT for size in sizes)
        self._is_mapped, self._near = should_map(self._room, mapped), near
        self._content: Array | None = None
        self._used = 0

    def add(self, blocks: Iterable[Buffer], shape: Shape, dtype: Any) -> Array:
        """A read-only array of the blocks' bytes. It stays in memory if the room is used up."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._used + size <= self._room and self._has_file():
            return np.ndarray(shape, dtype, self._written(blocks, size))
        array, end = np.empty(shape, dtype), 0
        for block in (part for each in blocks for part in byte_blocks(each)):
            array.reshape(-1).view(np.uint8)[end : end + len(block)] = block
            end += len(block)
        array.flags.writeable = False
        return array

    def copy(self, array: Array) -> Array:
        is_scattered = mapping_behind(array) and not array.flags.c_contiguous
        return self.add(_gathered(array) if is_scattered else [array], array.shape, array.dtype)

    def computed(self, function: Callable[..., Array], dtype: Any, *arrays: Array) -> Array:
        """`function` works value by value."""
        blocks = (np.asarray(function(*parts), dtype) for parts in in_blocks(*arrays))
        return self.add(blocks, arrays[0].shape, dtype)

    def _has_file(self) -> bool:
        """A limit on the size or number of files must not cost a trained result."""
        if self._is_mapped and self._content is None:
            try:
                self._file = scratch_file(self._room, self._near)
                weakref.finalize(self, self._file.close)
                self._content = np.frombuffer(map_whole(self._file), np.uint8)
            except OSError:
                self._is_mapped = False
        return self._is_mapped

    def _written(self, blocks: Iterable[Buffer], size: int) -> Array:
        assert self._content is not None
        start = end = self._used
        self._used += size + -size % ALIGNMENT
        for block in (part for each in blocks for part in byte_blocks(each)):
            try:
                while block:
                    count = os.pwrite(self._file.fileno(), block, end)
                    block, end = block[count:], end + count
            except OSError as error:
                raise OutputError(f"cannot write a temporary file: {error.strerror}") from error
        return self._content[start : start + size]


def stored_copies(arrays: Mapping[str, Array]) -> dict[str, Array]:
    store = Store(array.nbytes for array in arrays.values())
    return {name: store.copy(array) for name, array in arrays.items()}
