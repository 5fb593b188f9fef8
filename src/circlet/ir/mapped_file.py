"""Using a large file where it lies, and noticing when someone writes into it."""

import errno
import mmap
import os
import stat
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from circlet.errors import ModelError, SettingsError
from circlet.files import PathLike

MAPPED_FROM_BYTES = 8 << 20


def _stamp(descriptor: int) -> tuple[int, int]:
    """Writing changes it; renaming or deleting the file does not."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


class MappedFile(mmap.mmap):
    """A whole file, read-only. It stays mapped for as long as any array views it."""

    _path: str
    _descriptor: int
    _first_stamp: tuple[int, int]

    @classmethod
    def of(cls, descriptor: int, path: PathLike) -> "MappedFile":
        stamp = _stamp(descriptor)
        file = cls(descriptor, 0, access=mmap.ACCESS_READ)
        file._path, file._descriptor, file._first_stamp = str(path), os.dup(descriptor), stamp
        weakref.finalize(file, os.close, file._descriptor)
        return file

    def check_unchanged(self) -> None:
        if _stamp(self._descriptor) != self._first_stamp:
            raise ModelError(
                f"{self._path} was overwritten while a model had it mapped; load it again. To "
                "update such a file, rename a new one over it, or load with mapped=False"
            )


Content = bytes | MappedFile


def check_mapped_setting(mapped: object) -> None:
    if mapped is not None and not isinstance(mapped, bool):
        raise SettingsError(f"mapped must be True, False or None, not {mapped!r}")


def read_or_map(path: PathLike, mapped: bool | None) -> Content:
    """With None, the size decides. Raises OSError."""
    with Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        is_wanted = status.st_size >= MAPPED_FROM_BYTES if mapped is None else mapped
        if is_wanted and status.st_size and stat.S_ISREG(status.st_mode):
            try:
                return MappedFile.of(file.fileno(), path)
            except OSError as error:
                if mapped or error.errno != errno.ENODEV:  # a file system that cannot map
                    raise
        return file.read()


def files_behind(holders: Iterable[object]) -> tuple[MappedFile, ...]:
    """The mapped files that these arrays or contents lie in, each once."""
    files = {}
    for holder in holders:
        while isinstance(holder, np.ndarray | memoryview):
            holder = holder.obj if isinstance(holder, memoryview) else holder.base
        if isinstance(holder, MappedFile):
            files[id(holder)] = holder
    return tuple(files.values())
