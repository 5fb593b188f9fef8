"""MediaPipe's .task bundle: a zip archive of TFLite models, other bundles and their data."""

import contextlib
import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from circlet.formats.pieces import BUFFER_ALIGNMENT, IDENTIFIERS, ContentStream, Pieces
from circlet.ir.blocks import Content, content_of
from circlet.support import limits
from circlet.support.errors import ModelError, SettingsError, UnsupportedError
from circlet.support.files import PathLike, atomic_write
from circlet.support.text import format_bytes

if TYPE_CHECKING:
    import zipfile

SUFFIX = ".task"
# Google's bundles begin with zeros, which align their first member.
START = re.compile(rb"\0{0,15}PK\x03\x04")
LOCAL_HEADER_BYTES = 30
PADDING_FIELD, PADDING_ID = struct.Struct("<HH"), 0xD935
"""An extra field of a member's header, which readers skip."""
MOST_GROWTH, ALWAYS_UNPACKED = 8, 256 << 20

Route = tuple[str, ...]
"""The name of a model, after that of the inner bundle if one holds it."""


@dataclass(frozen=True, eq=False)
class Bundle:
    path: str
    content: Content
    route: Route
    """To the model that was loaded."""


def _check_unpacked_size(archive: "zipfile.ZipFile", size: int, path: PathLike) -> None:
    total = sum(member.file_size for member in archive.infolist())
    if total > (most := MOST_GROWTH * size + ALWAYS_UNPACKED):
        raise UnsupportedError(
            f"{path} unpacks to {format_bytes(total)}, above the limit of {format_bytes(most)} for "
            "a bundle of its size"
        )


@contextlib.contextmanager
def _opened(content: Content, path: PathLike) -> Iterator["zipfile.ZipFile"]:
    import zipfile

    from circlet.support.archives import ZIP_ERRORS

    try:
        with zipfile.ZipFile(ContentStream(content)) as archive:
            # Of a file that is cut short, zipfile finds the directory of an inner bundle.
            first = min((member.header_offset for member in archive.infolist()), default=0)
            if first != content.find(b"PK"):
                raise zipfile.BadZipFile("its directory is missing")
            _check_unpacked_size(archive, len(content), path)
            yield archive
    except ZIP_ERRORS as error:
        raise ModelError(f"{path} is a damaged zip archive: {error}") from None


def _member(archive: "zipfile.ZipFile", name: str, mapped: bool | None, near: PathLike) -> Content:
    from circlet.support.archives import open_member

    member = archive.getinfo(name)
    limits.check_memory(member.file_size, f"unpacking {name!r} from {near}")
    with open_member(archive, member) as file:
        return content_of(file, member.file_size, mapped, near)


def _routes(content: Content, path: PathLike, is_inner: bool = False) -> list[Route]:
    """Models are known by their content, since those of language models have no extension."""
    from circlet.support.archives import open_member

    routes: list[Route] = []
    with _opened(content, path) as archive:
        for name in dict.fromkeys(archive.namelist()):
            with open_member(archive, archive.getinfo(name)) as file:
                start = file.read(32)
            if start[4:8] == IDENTIFIERS["tflite"]:
                routes.append((name,))
            elif name.endswith(SUFFIX) and START.match(start) and not is_inner:
                inner = _routes(_member(archive, name, None, path), path, is_inner=True)
                routes += [(name, *route) for route in inner]
    return routes


def read(
    content: Content, path: Path, wanted: str, mapped: bool | None
) -> tuple[Content, Bundle] | None:
    """The model named `wanted`, or else the only one. None if the content is no bundle."""
    if not START.match(content):
        return None
    routes = {"/".join(route): route for route in _routes(content, path)}
    if not routes:
        return None
    if not wanted and len(routes) == 1:
        (wanted,) = routes
    if wanted not in routes:
        problem = f"has no model {wanted!r}" if wanted else "holds several models"
        listed = ", ".join(repr(f"{path}/{name}") for name in routes)
        raise SettingsError(f"the bundle {path} {problem}; name one of {listed}")
    model = content
    for name in routes[wanted]:
        with _opened(model, path) as archive:
            model = _member(archive, name, mapped, path)
    return model, Bundle(str(path), content, routes[wanted])


def _aligned(old: "zipfile.ZipInfo", position: int) -> "zipfile.ZipInfo":
    """MediaPipe uses a member where it lies, so it is aligned and not compressed."""
    import zipfile

    member = zipfile.ZipInfo(old.filename, old.date_time)
    member.external_attr = old.external_attr
    header = LOCAL_HEADER_BYTES + len(member.filename.encode()) + PADDING_FIELD.size
    padding = -(position + header) % BUFFER_ALIGNMENT
    member.extra = PADDING_FIELD.pack(PADDING_ID, padding) + bytes(padding)
    return member


def _write(file: IO[bytes], content: Content, route: Route, model: Pieces, path: str) -> None:
    import zipfile

    with _opened(content, path) as source, zipfile.ZipFile(file, "w") as archive:
        for old in source.infolist():
            if (old.filename,) == route:
                pieces = model
            elif old.filename == route[0]:
                inner = io.BytesIO()
                _write(inner, _member(source, old.filename, None, path), route[1:], model, path)
                pieces = Pieces([inner.getbuffer()])
            else:
                pieces = Pieces([memoryview(_member(source, old.filename, None, path))])
            member = _aligned(old, file.tell())
            member.file_size = pieces.size
            with archive.open(member, "w") as target:
                pieces.write_to(target)


def write(path: PathLike, bundle: Bundle, model: Pieces) -> None:
    """The bundle, with `model` in the place of the one that was loaded."""
    with atomic_write(path) as file:
        _write(file, bundle.content, bundle.route, model, bundle.path)
