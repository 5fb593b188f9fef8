"""Large content that stays on disk: nameless files, which nobody else can change or cut short."""

import contextlib
import errno
import logging
import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from circlet import limits
from circlet.errors import OutputError, SettingsError
from circlet.files import PathLike, file_system_of, temporary_folders

log = logging.getLogger("circlet")

MAPPED_FROM_BYTES = 4 << 20
BLOCK_BYTES = 1 << 18
"""How much is copied at a time."""
MOST_LEFT_FREE_BYTES = 2 << 30
MAPPED_AROUND_BYTES = 2 << 20
"""Reading one byte can map in a huge page."""
IN_MEMORY = ("tmpfs", "ramfs")

Content = bytes | mmap.mmap


def _on_disk(folder: Path, size: int) -> BinaryIO | None:
    """It leaves as much room again, for the result that is still to be saved."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        has_room = shutil.disk_usage(folder).free >= size + min(size, MOST_LEFT_FREE_BYTES)
        if has_room and file_system_of(folder) not in IN_MEMORY:
            file = opened.enter_context(tempfile.TemporaryFile(dir=folder))
            os.posix_fallocate(file.fileno(), 0, size)
            opened.pop_all()
            return file
    return None


def scratch_file(size: int, near: PathLike | None = None) -> BinaryIO:
    """A nameless file of that size, on a disk if any has room: if need be, beside `near`."""
    size = max(size, 1)  # an empty file cannot be mapped
    for folder in (*temporary_folders(), Path(near).parent if near else Path()):
        if file := _on_disk(folder, size):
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
