"""A folder that holds one run's two newest checkpoints."""

import contextlib
import fcntl
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from circlet.formats.checkpoints import CheckpointSpec, Setup, Snapshot, read_checkpoint
from circlet.ir.blocks import read_or_map
from circlet.support.errors import (
    CheckpointError,
    DamagedCheckpointError,
    NumericalError,
    OutputError,
    SettingsError,
    setting,
)
from circlet.support.files import PathLike, check_writable

NAME = re.compile(r"checkpoint-(\d+)\.safetensors")
READ_ATTEMPTS = 3

log = logging.getLogger("circlet")


class Newest(NamedTuple):
    path: Path
    snapshot: Snapshot
    unreadable: list[Path]
    """Newer files that gave read errors, and so may yet be sound."""
    problems: list[str]
    """Of all newer files."""

    def warn_of_fallback(self) -> None:
        if self.problems:
            problems = "; ".join(self.problems)
            log.warning("%s; falling back on the previous checkpoint, %s", problems, self.path)


def folder_path(value: Any) -> Path:
    """What the user gave as `checkpoint`, if it can name a folder."""
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name or "\0" in name:
        raise SettingsError(f"{setting('checkpoint')} must be the path of a folder, not {value!r}")
    if os.path.isfile(name):  # noqa: PTH113 (Path.is_file raises on some errors)
        raise SettingsError(
            f"{setting('checkpoint')} takes a folder to keep the run in, but {name} is a file; to "
            "start from a checkpoint file, use `circlet compat onert_train --checkpoint` or "
            "`Trainer.load_checkpoint`"
        )
    return Path(name)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot keep checkpoints in {folder}: {error.strerror}") from error


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    """The checkpoints, newest first."""
    matches = ((NAME.fullmatch(path.name), path) for path in folder.glob("checkpoint-*"))
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _is_read_fault(error: CheckpointError) -> bool:
    """Missing permission is not one: the user can put that right, and the file is sound."""
    cause = error.__cause__
    return isinstance(cause, OSError) and not isinstance(cause, PermissionError)


def _read_with_retries(path: Path, spec: CheckpointSpec) -> Snapshot:
    for _ in range(READ_ATTEMPTS - 1):
        try:
            return read_checkpoint(path, spec)
        except CheckpointError as error:
            if not _is_read_fault(error):
                raise
    return read_checkpoint(path, spec)


def read_newest(folder: Path, spec: CheckpointSpec) -> Newest | None:
    """The newest checkpoint that is not damaged; None if there are none at all."""
    problems: list[str] = []
    unreadable: list[Path] = []
    paths = [path for _, path in _numbered(folder)]
    for path in paths:
        try:
            snapshot = _read_with_retries(path, spec)
        except CheckpointError as error:
            if _is_read_fault(error):
                unreadable.append(path)
            elif not isinstance(error, DamagedCheckpointError):
                raise
            problems.append(str(error))
            continue
        return Newest(path, snapshot, unreadable, problems)
    if problems:
        names = " and ".join(map(str, paths))
        raise DamagedCheckpointError(f"{'; '.join(problems)}; to start afresh, remove {names}")
    return None


def read_file_or_folder(path: PathLike, spec: CheckpointSpec) -> Snapshot:
    if not Path(path).is_dir():
        return read_checkpoint(path, spec)
    if newest := read_newest(folder_path(path), spec):
        newest.warn_of_fallback()
        return newest.snapshot
    raise CheckpointError(f"the folder {path} holds no checkpoint-*.safetensors file")


def saved_setup(source: Path) -> Setup | None:
    """That of a checkpoint, or of a folder's run. Faults are left for loading to report."""
    from circlet.formats.checkpoints.native import read_setup

    with contextlib.suppress(OSError):
        for _, path in _numbered(source) if source.is_dir() else [(0, source)]:
            with contextlib.suppress(OSError, CheckpointError):
                return read_setup(read_or_map(path))
    return None


@contextlib.contextmanager
def explaining_divergence(folder: Path | None) -> Iterator[None]:
    """A lower learning rate alone does not help a run that resumes from exploded weights."""
    try:
        yield
    except NumericalError as error:
        if folder is None or not _numbered(folder):
            raise
        raise NumericalError(
            f"{error}. The run saved in {folder} may have diverged already, so use a new folder"
        ) from None


class CheckpointFolder:
    """While it is open, no other run can use the folder. The lock ends with the process."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._last_good: Path | None = None
        self._unreadable: list[Path] = []

    def __enter__(self) -> Self:
        make_folder(self.path)
        try:
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise OutputError(
                f"cannot keep checkpoints in {self.path}: {error.strerror}"
            ) from error
        try:
            self._claim()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another run is using {self.path}; give each its own") from None
        except OSError as error:
            raise OutputError(f"cannot lock {self.path}: {error.strerror}") from error
        check_writable(self.path / "checkpoint-0.safetensors")

    def __exit__(self, *error: object) -> None:
        os.close(self._lock)

    def newest(self, spec: CheckpointSpec) -> Snapshot | None:
        newest = read_newest(self.path, spec)
        if newest is None:
            return None
        newest.warn_of_fallback()
        self._last_good, self._unreadable = newest.path, newest.unreadable
        return newest.snapshot

    def add(self, write: Callable[[Path], None]) -> None:
        """Older checkpoints go only once the new one is safe; the last good one stays."""
        older = _numbered(self.path)
        path = self.path / f"checkpoint-{older[0][0] + 1 if older else 1:08d}.safetensors"
        write(path)
        previous, self._last_good = self._last_good, path
        for _, stale in older:
            try:
                if stale != previous and stale not in self._unreadable:
                    stale.unlink()
            except OSError as error:
                log.warning("cannot remove the old checkpoint %s: %s", stale, error.strerror)
