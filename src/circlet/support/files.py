"""Writing files so that a failure or power cut loses nothing."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from circlet.support.errors import OutputError

PathLike = str | os.PathLike[str]

PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial", re.DOTALL)
HEADER_BYTES = 512
"""Without these first bytes, no reader takes a file for a model or a checkpoint."""
LASTING_TEMPORARY_FOLDER = "/var/tmp"


def _cannot_write(path: PathLike, error: OSError) -> OutputError:
    return OutputError(f"cannot write {path}: {error.strerror or error}")


def _destination(path: PathLike) -> Path:
    """The file to replace: a link's target, so that the link survives."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise OutputError(f"cannot write {path}: it is a folder; give a file name")
    if not target.parent.is_dir():
        raise OutputError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OutputError(f"cannot write {path}: it is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise OutputError(f"cannot write {path}: it is read-only")
    return target


def _mounts() -> list[list[str]]:
    """The fields of each line of Linux's table of mounts."""
    try:
        table = Path("/proc/self/mountinfo").read_bytes()
    except OSError:
        return []
    return [os.fsdecode(line).split(" ") for line in table.splitlines()]


def file_system_of(path: PathLike) -> str | None:
    """Its type, such as ext4 or tmpfs. Raises OSError."""
    device = Path(path).stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    return next((mount[mount.index("-") + 1] for mount in _mounts() if mount[2] == number), None)


def is_mount_point(path: PathLike) -> bool:
    """Unlike `os.path.ismount`, it sees a file that is bound from the same file system."""
    listed = re.sub(r"[ \t\n\\]", lambda found: f"\\{ord(found[0]):03o}", os.path.realpath(path))
    return any(mount[4] == listed for mount in _mounts())


def _remove(partial: Path) -> None:
    if partial.is_dir():
        shutil.rmtree(partial, ignore_errors=True)
    else:
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """A live write holds a lock on its temporary, and the lock ends with its process."""
    for partial in folder.glob(".*.partial"):
        if not PARTIAL.fullmatch(partial.name):
            continue
        with contextlib.suppress(OSError):
            descriptor = os.open(partial, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                _remove(partial)
            finally:
                os.close(descriptor)


@contextlib.contextmanager
def _temporary_beside(target: Path, is_folder: bool = False) -> Iterator[tuple[Path, int]]:
    """Its path and a descriptor. It is gone after the block, unless the block renames it."""
    _remove_abandoned(target.parent)
    while True:
        partial = target.with_name(f".{target.name[:40]}.{os.urandom(4).hex()}.partial")
        if is_folder:
            partial.mkdir()
        flags = os.O_RDONLY if is_folder else os.O_RDWR | os.O_CREAT | os.O_EXCL
        try:
            descriptor = os.open(partial, flags, 0o666)
        except FileNotFoundError:
            if is_folder:
                continue
            raise
        try:
            with contextlib.suppress(OSError):  # where nobody can lock, nobody cleans up
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if partial.exists():  # else another write took it for abandoned, before the lock
                yield partial, descriptor
                return
        finally:
            os.close(descriptor)
            _remove(partial)


def _sync_folder(folder: Path) -> None:
    """Make a rename durable. Some file systems cannot, and the data is in place either way."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _copy_access(old: Path, descriptor: int) -> bool:
    """Give a new file the owner, group, access lists and mode. False if it is not allowed to."""
    wanted = old.stat()
    for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        for name in os.listxattr(old):
            if name.startswith(("system.", "security.selinux")):
                os.setxattr(descriptor, name, os.getxattr(old, name))
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(wanted.st_mode))
    got = os.fstat(descriptor)
    return (got.st_uid, got.st_gid, got.st_mode) == (wanted.st_uid, wanted.st_gid, wanted.st_mode)


def _spare_name(path: Path) -> str:
    return f"{path.stem[:40]}.rescued-{os.urandom(4).hex()}{path.suffix}"


def _overwrite(target: Path, complete: Path) -> None:
    """In place. Meanwhile the file is no model, rather than a mix of two, and a spare is whole."""
    with target.open("r+b") as file, complete.open("rb") as source:
        fcntl.flock(file, fcntl.LOCK_EX)
        old_size, size = (os.fstat(each.fileno()).st_size for each in (file, source))
        try:
            os.posix_fallocate(file.fileno(), 0, max(size, 1))
        except OSError:
            file.truncate(old_size)
            raise
        spare = complete.rename(target.with_name(_spare_name(target)))
        _sync_folder(target.parent)
        try:
            header = source.read(HEADER_BYTES)
            file.write(bytes(len(header)))
            sync(file)
            shutil.copyfileobj(source, file)
            file.truncate()
            sync(file)
            file.seek(0)
            file.write(header)
            sync(file)
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror}; {spare} is complete") from error
    spare.unlink()


def _has_replaced(target: Path, complete: Path) -> bool:
    try:
        complete.replace(target)
    except OSError as error:
        if error.errno != errno.EBUSY:  # the file is a mount point
            raise
        return False
    return True


def check_writable(path: PathLike) -> None:
    """Fail now, before any long work, if `path` could not be written."""
    try:
        with _temporary_beside(_destination(path)):
            pass
    except OSError as error:
        raise _cannot_write(path, error) from error


@contextlib.contextmanager
def atomic_write(path: PathLike, like: Path | None = None) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only once it is complete and on disk.

    The owner, group and mode stay. A new file gets those of `like`, if that exists.
    """
    try:
        target = _destination(path)
        with _temporary_beside(target) as (temporary, descriptor):
            may_rename = not target.exists() or _copy_access(target, descriptor)
            if like and like.exists() and not target.exists():
                _copy_access(like, descriptor)
            with open(descriptor, "wb", closefd=False) as file:
                yield file
                sync(file)
            if not (may_rename and _has_replaced(target, temporary)):
                _overwrite(target, temporary)
    except OSError as error:
        raise _cannot_write(path, error) from error
    _sync_folder(target.parent)


@contextlib.contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """A folder to fill. A new one appears only when complete; one that exists is used as it is."""
    target = Path(os.path.realpath(path))
    try:
        if target.is_dir():
            yield target
            return
        with _temporary_beside(_destination(path), is_folder=True) as (temporary, _):
            yield temporary
            temporary.rename(target)
    except OSError as error:
        raise _cannot_write(path, error) from error
    _sync_folder(target.parent)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """As `atomic_folder`, with any missing folders above it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(path, error) from error
    with atomic_folder(path) as folder:
        yield folder


@contextlib.contextmanager
def trial_folder(path: Path) -> Iterator[Path]:
    """An empty one that stands for the `new_folder` at `path`, and is gone after the block."""
    first_missing = Path(os.path.realpath(path))
    while not os.path.lexists(first_missing.parent):
        first_missing = first_missing.parent
    try:
        with _temporary_beside(first_missing, is_folder=True) as (temporary, _):
            yield temporary
    except OSError as error:
        raise _cannot_write(path, error) from error


def write_or_rescue(write: Callable[[Path], object], path: PathLike) -> None:
    """For the result of long work: if it cannot go to `path`, the error says where it went."""
    path = Path(path)
    try:
        write(path)
    except OutputError as error:
        for folder in (path.parent, Path(), *temporary_folders()):
            spare = folder / _spare_name(path)
            try:
                write(spare)
            except OutputError:
                continue
            raise OutputError(f"{error}. The result is in {spare.absolute()} instead") from error
        raise


def temporary_folders() -> list[Path]:
    folders = [Path(LASTING_TEMPORARY_FOLDER)]
    with contextlib.suppress(OSError):  # none can be written
        folders.insert(0, Path(tempfile.gettempdir()))
    return folders


def is_same_file(one: PathLike, other: PathLike) -> bool:
    try:
        return Path(one).samefile(other)
    except OSError:  # one of them is still to be written
        return os.path.realpath(one) == os.path.realpath(other)


def check_spares(output: PathLike, inputs: Mapping[str, Iterable[PathLike]]) -> None:
    """Refuse an output that is one of these files, which are listed by what they are."""
    for role, paths in inputs.items():
        if any(is_same_file(output, path) for path in paths):
            raise OutputError(f"cannot write {output}: that would replace the {role}")
