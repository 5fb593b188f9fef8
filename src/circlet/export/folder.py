"""An export's folder, which is written whole or not at all."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from circlet.support.errors import OutputError
from circlet.support.files import PathLike, atomic_folder, atomic_write

MANIFEST = ".circlet-export"
"""The digest of each file that the last export wrote."""
INSIDE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
"""A path that cannot leave the folder, whatever became of the manifest."""


Files = dict[str, Iterable[bytes]]


def _digest(path: Path) -> str:
    import hashlib

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _untouched(folder: Path) -> set[str]:
    """The files of an earlier export that are as it left them."""
    try:
        listed = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return set()
    known = listed if isinstance(listed, dict) else {}
    present = [name for name in known if INSIDE.fullmatch(name) and (folder / name).is_file()]
    return {name for name in present if known[name] == _digest(folder / name)}


def _remove(folder: Path, name: str) -> None:
    """With the folders that it leaves empty."""
    (folder / name).unlink()
    with contextlib.suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def exported_files(folder: Path) -> list[Path]:
    """Those that the next export will replace or remove."""
    return [folder / name for name in _untouched(folder)]


def check_folder(path: PathLike) -> None:
    if Path(path).exists() and not Path(path).is_dir():
        raise OutputError(f"cannot write {path}: it is a file, and an export is a folder")


def write_folder(path: PathLike, files: Mapping[str, Iterable[bytes]]) -> None:
    """It replaces an earlier export's files, and leaves all others alone."""
    import hashlib

    with atomic_folder(path) as folder:
        ours = _untouched(folder)
        if theirs := [name for name in files if (folder / name).exists() and name not in ours]:
            raise OutputError(
                f"cannot write {path}: {', '.join(theirs)} would be lost, having been changed or "
                "not written by Circlet; move that away, or choose another folder"
            )
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        # Nothing is replaced until every file is complete.
        with contextlib.ExitStack() as pending:
            manifest, digests = pending.enter_context(atomic_write(folder / MANIFEST)), {}
            for name, parts in files.items():
                file, digest = pending.enter_context(atomic_write(folder / name)), hashlib.sha256()
                for part in parts:
                    file.write(part)
                    digest.update(part)
                file.flush()
                digests[name] = digest.hexdigest()
            manifest.write(json.dumps(digests, indent=1).encode())
        for stale in ours - files.keys():
            _remove(folder, stale)
