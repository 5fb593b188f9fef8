"""ONE's nnpackage: a folder or zip archive of a model and its metadata/MANIFEST."""

import errno
import json
import os
import posixpath
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from circlet.formats.pieces import ContentStream, Pieces
from circlet.ir.blocks import Content, content_of, read_or_map
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError
from circlet.support.files import PathLike, atomic_folder, atomic_write

MANIFEST = "metadata/MANIFEST"
MAX_UNPACKED_BYTES = 4 << 30
FOLDER_SUFFIXES = (".nnpackage", ".nnpkg")


@dataclass(frozen=True, eq=False)
class Package:
    """All that a package holds besides its main model."""

    manifest: Mapping[str, Any]
    files: Mapping[str, Content]
    paths: tuple[str, ...] = ()
    """Of those files and the manifest, if they lie in a folder."""

    @property
    def model_name(self) -> str:
        return _inside(self.manifest["models"][0])


NEW_PACKAGE = Package(
    {
        "major-version": "1",
        "minor-version": "3",
        "patch-version": "0",
        "models": ["model.circle"],
        "model-types": ["circle"],
    },
    {},
)


def is_package_folder(path: PathLike) -> bool:
    return (Path(path) / MANIFEST).is_file()


def _inside(name: str) -> str:
    """The normal form of a path, which must stay within the package."""
    normal = posixpath.normpath(name.replace("\\", "/"))
    if normal.startswith(("/", "../")) or normal == ".." or normal[1:2] == ":":
        raise ModelError(f"its member {name!r} lies outside the package")
    return normal


def _is_manifest(name: str) -> bool:
    return name == MANIFEST or name.endswith(f"/{MANIFEST}")


def _check_size(total: int) -> None:
    if total > MAX_UNPACKED_BYTES:
        raise ModelError(f"it holds {total:,} bytes, above the limit of {MAX_UNPACKED_BYTES:,}")
    limits.check_memory(total, "unpacking it")


def _is_leftover(name: str) -> bool:
    """Whether it is, or lies in, the temporary of a write that was cut short."""
    return any(part.startswith(".") and part.endswith(".partial") for part in name.split("/"))


def _check_link(link: Path, name: str, root: Path) -> None:
    try:
        link.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise ModelError(f"its member {name!r} is a loop of links") from None
    if not Path(os.path.realpath(link)).is_relative_to(root):
        raise ModelError(f"its member {name!r} links to outside the package")


def read_folder(folder: Path, mapped: bool | None) -> tuple[Content, Package]:
    root = folder.resolve()
    members = {}
    for path in root.rglob("*"):
        name = path.relative_to(root).as_posix()
        if _is_leftover(name):
            continue
        if path.is_symlink():
            _check_link(path, name, root)
        if path.is_file():
            members[name] = path
    _check_size(sum(path.stat().st_size for path in members.values()))
    model, package = _split({name: read_or_map(path, mapped) for name, path in members.items()})
    others = (str(path) for name, path in members.items() if name != package.model_name)
    return model, replace(package, paths=tuple(others))


def read_archive(
    content: Content, path: Path, mapped: bool | None
) -> tuple[Content, Package] | None:
    """None if the archive is no nnpackage. No member is extracted under its name."""
    import zipfile

    from circlet.support.archives import ZIP_ERRORS, open_member

    try:
        with zipfile.ZipFile(ContentStream(content)) as archive:
            if not any(map(_is_manifest, archive.namelist())):
                return None
            listed = [m for m in archive.infolist() if not m.filename.endswith("/")]
            members = {_inside(member.filename): member for member in listed}
            _check_size(sum(member.file_size for member in members.values()))
            # Zipping a package's folder puts its name before every member.
            manifest = min(filter(_is_manifest, members), key=len)
            top = manifest.removesuffix(MANIFEST)
            inner = {n.removeprefix(top): m for n, m in members.items() if n.startswith(top)}
            files = {}
            for name, member in inner.items():
                if not _is_leftover(name):
                    with open_member(archive, member) as file:
                        files[name] = content_of(file, member.file_size, mapped, path)
            return _split(files)
    except ZIP_ERRORS as error:
        raise ModelError(f"it is a damaged zip archive: {error}") from None


def _split(files: dict[str, Content]) -> tuple[Content, Package]:
    limits.check_json_size(len(files[MANIFEST]), f"its {MANIFEST}")
    try:
        manifest = json.loads(files.pop(MANIFEST)[:])
    except (ValueError, RecursionError) as error:
        raise ModelError(f"its {MANIFEST} is not valid JSON: {error}") from None
    models = manifest.get("models") if isinstance(manifest, dict) else None
    if not isinstance(models, list) or not models or not all(isinstance(m, str) for m in models):
        raise ModelError(f"its {MANIFEST} lists no models")
    if missing := [name for name in models if _inside(name) not in files]:
        raise ModelError(f"it lacks the model {missing[0]!r} that its MANIFEST lists")
    if manifest.get("model-connect"):
        raise UnsupportedError("it connects several models; load one of their files instead")
    return files.pop(_inside(models[0])), Package(manifest, files)


def _members(package: Package, model: Pieces, model_type: str) -> dict[str, Pieces]:
    """The manifest comes last, so that it never lists a file that is not there yet."""
    types = package.manifest.get("model-types")
    others = types[1:] if isinstance(types, list) else []
    manifest = {**package.manifest, "model-types": [model_type, *others]}
    text = json.dumps(manifest, indent=2) + "\n"
    files = {name: Pieces([memoryview(content)]) for name, content in package.files.items()}
    return {**files, package.model_name: model, MANIFEST: Pieces([text.encode()])}


def write_archive(path: PathLike, package: Package, model: Pieces, kind: str) -> None:
    import zipfile

    with atomic_write(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, pieces in _members(package, model, kind).items():
            member = zipfile.ZipInfo(name, time.localtime()[:6])
            member.compress_type, member.file_size = archive.compression, pieces.size
            with archive.open(member, "w") as content:
                pieces.write_to(content)


def write_folder(path: PathLike, package: Package, model: Pieces, kind: str) -> None:
    with atomic_folder(path) as folder:
        for name, pieces in _members(package, model, kind).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / name) as file:
                pieces.write_to(file)
