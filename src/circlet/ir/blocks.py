"""Large arrays that stay on disk, and going through them a block at a time."""

import contextlib
import errno
import logging
import math
import mmap
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from circlet.ir.dtypes import Array
from circlet.ir.tensor import Shape
from circlet.support import limits
from circlet.support.errors import OutputError, SettingsError
from circlet.support.files import PathLike, file_system_of, temporary_folders

MAPPED_FROM_BYTES = 4 << 20
BLOCK_BYTES = 1 << 18
"""How much is copied at a time."""
MOST_LEFT_FREE_BYTES = 2 << 30
MAPPED_AROUND_BYTES = 2 << 20
"""Reading one byte can map in a huge page."""
IN_MEMORY = ("tmpfs", "ramfs")

Content = bytes | mmap.mmap

BLOCK_VALUES = 1 << 17
GATHERED_VALUES = 1 << 20
ALIGNMENT = 64

Buffer = bytes | memoryview | mmap.mmap | Array
Index = tuple[Any, ...]
"""A slice for each axis, then `...`, with which even a scalar gives an array."""

log = logging.getLogger("circlet")


def _on_disk(folder: Path, size: int, spare: int) -> BinaryIO | None:
    """It leaves as much room again, for the result that is still to be saved."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        left_free = max(min(size, MOST_LEFT_FREE_BYTES), spare)
        has_room = shutil.disk_usage(folder).free >= size + left_free
        if has_room and file_system_of(folder) not in IN_MEMORY:
            file = opened.enter_context(tempfile.TemporaryFile(dir=folder))
            os.posix_fallocate(file.fileno(), 0, size)
            opened.pop_all()
            return file
    return None


def disk_file(size: int, near: PathLike | None = None, spare: int = 0) -> BinaryIO | None:
    """A nameless file of that size on a disk that keeps `spare` bytes free, if there is one."""
    for folder in (*temporary_folders(), Path(near).parent if near else Path()):
        if file := _on_disk(folder, size, spare):
            return file
    return None


def scratch_file(size: int, near: PathLike | None = None) -> BinaryIO:
    """A nameless file of that size, on a disk if any has room: if need be, beside `near`."""
    size = max(size, 1)  # an empty file cannot be mapped
    if file := disk_file(size, near):
        return file
    advice = "; set TMPDIR to a folder on a disk with room"
    subject = f"a working copy of {near or 'the weights'}"
    limits.check_memory(size, f"{subject}, for which no disk has room,", OutputError, advice)
    if size >= MAPPED_FROM_BYTES:
        log.warning("No disk has room for %s, so it is held in memory%s", subject, advice)
    file = os.fdopen(os.memfd_create("circlet"), "w+b")
    file.truncate(size)
    return file


def map_whole(file: IO[bytes]) -> mmap.mmap:
    """Read-only. It outlasts the open file, for as long as any array views it."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def blocks_from(source: IO[bytes], size: int) -> Iterator[bytes]:
    """Its next `size` bytes. Raises OSError."""
    while size:
        block = source.read(min(size, BLOCK_BYTES))
        if not block:
            raise OSError(errno.EIO, "it is shorter than it was said to be")
        size -= len(block)
        yield block


def private_copy(source: IO[bytes], size: int, near: PathLike | None = None) -> BinaryIO:
    """A scratch file with the source's next `size` bytes. Raises OSError."""
    with contextlib.ExitStack() as opened:
        copy = opened.enter_context(scratch_file(size, near))
        copy.writelines(blocks_from(source, size))
        copy.seek(0)
        opened.pop_all()
        return copy


@contextlib.contextmanager
def open_unchanging(path: PathLike) -> Iterator[tuple[BinaryIO, int | None]]:
    """The file, and its size unless it is a pipe. A write to it meanwhile raises OSError."""
    with Path(path).open("rb") as file:
        before = os.fstat(file.fileno())
        if not stat.S_ISREG(before.st_mode):
            yield file, None
            return
        try:
            yield file, before.st_size
        finally:  # whatever else went wrong, this is the cause
            after = os.fstat(file.fileno())
            if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
                raise OSError(errno.EBUSY, "it changed while it was being read; try again")


def check_mapped_setting(mapped: object) -> None:
    if mapped is not None and not isinstance(mapped, bool):
        raise SettingsError(f"mapped must be True, False or None, not {mapped!r}")


def should_map(size: int, mapped: bool | None) -> bool:
    """With None, the size decides."""
    return size > 0 and (size >= MAPPED_FROM_BYTES if mapped is None else mapped)


def content_of(source: IO[bytes], size: int, mapped: bool | None, near: PathLike) -> Content:
    if not should_map(size, mapped):
        return source.read(size)
    with private_copy(source, size, near) as copy:
        return map_whole(copy)


def read_or_map(path: PathLike, mapped: bool | None = None) -> Content:
    """What the file holds now, whatever becomes of it later. Raises OSError."""
    with open_unchanging(path) as (file, size):
        return content_of(file, size, mapped, path) if size else file.read()


def mapping_behind(holder: object) -> mmap.mmap | None:
    """The read-only mapping that an array or a view lies in."""
    while isinstance(holder, np.ndarray | memoryview):
        holder = holder.obj if isinstance(holder, memoryview) else holder.base
    return holder if isinstance(holder, mmap.mmap) and memoryview(holder).readonly else None


def release(part: object) -> None:
    """Give back the pages of mapped content, which would count as the process's own once read."""
    mapping = mapping_behind(part)
    if mapping is None:
        return
    array = part if isinstance(part, np.ndarray) else np.frombuffer(part, np.uint8)  # type: ignore[call-overload]
    start = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    end = start + int(np.dot(np.subtract(array.shape, 1), np.abs(array.strides)))
    start -= start % MAPPED_AROUND_BYTES
    if array.size:
        with contextlib.suppress(OSError):  # the process has locked its memory
            mapping.madvise(mmap.MADV_DONTNEED, start, end - end % -MAPPED_AROUND_BYTES - start + 1)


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
