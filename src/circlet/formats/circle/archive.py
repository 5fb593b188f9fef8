"""The zip archive in which TFLite's metadata tools append label files and the like to a model."""

import itertools
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from circlet.formats.pieces import ContentStream, Pieces
from circlet.ir.blocks import Content, release

if TYPE_CHECKING:
    import zipfile

ZIP_END, ZIP_END_REACH = b"PK\x05\x06", 22 + 0xFFFF
"""The last record of an archive, and how far from the file's end it can start."""
ARCHIVE_GROWTH = 16 << 20
"""By how much an archive's files may exceed the whole model file."""
DAMAGE = (zlib.error, EOFError, RuntimeError, ValueError, OverflowError)
"""What zipfile raises besides its own error."""

Files = Mapping[str, bytes]


def _opened(content: Content) -> "zipfile.ZipFile | None":
    tail = memoryview(content)[-ZIP_END_REACH:]
    has_archive = ZIP_END in bytes(tail)
    release(tail)
    if not has_archive:
        return None
    import zipfile

    try:
        return zipfile.ZipFile(ContentStream(content))
    except (zipfile.BadZipFile, *DAMAGE):
        return None  # weights may hold those four bytes by chance


def appended_files(
    content: Content, problems: list[str], only: Collection[str] | None = None
) -> dict[str, bytes]:
    if (archive := _opened(content)) is None:
        return {}
    import zipfile

    found, room = {}, len(content) + ARCHIVE_GROWTH
    for member in archive.infolist():
        if only is not None and member.filename not in only:
            continue
        # The other methods unpack all at once, whatever size the member claims.
        is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        size = max(member.file_size, member.compress_size)
        if not is_bounded or size > room:
            why = "is too large" if is_bounded else "has an unusual compression"
            problems.append(f"the appended file {member.filename!r}, which {why}")
            continue
        room -= size
        try:
            with archive.open(member) as file:
                found[member.filename] = file.read(member.file_size)
        except (zipfile.BadZipFile, *DAMAGE):
            problems.append(f"the appended file {member.filename!r}, which is damaged")
    return found


def with_archive(
    parts: Sequence[bytes | memoryview], source: Content, old: Files, new: Files
) -> Pieces:
    """`old` is what could be read of the source's archive. The rest is copied as it lies.

    An old file keeps its date and compression. MediaPipe needs new ones uncompressed.
    """
    if (archive := _opened(source)) is None:
        return Pieces(parts, list(new.items()))
    members = {member.header_offset: member for member in archive.infolist()}
    starts = sorted(start for start in members if 0 <= start < archive.start_dir)
    copied = [
        (members[start], memoryview(source)[start:end])
        for start, end in itertools.pairwise([*starts, archive.start_dir])
        if members[start].filename not in old and members[start].filename not in new
    ]
    read = {member.filename: member for member in members.values() if member.filename in old}
    return Pieces(parts, [(read.get(name, name), data) for name, data in new.items()], copied)
