"""A file to be written, as views of what is in memory or mapped already."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from circlet.ir.mapped_file import Content


@dataclass(frozen=True)
class Pieces:
    parts: Sequence[bytes | memoryview]
    appended: Sequence[tuple[Any, bytes]] = ()
    """The members of a zip archive that ends the file."""

    def write_to(self, file: BinaryIO) -> None:
        for part in self.parts:
            file.write(part)
        if self.appended:
            import zipfile

            with zipfile.ZipFile(file, "w") as archive:
                for member, data in self.appended:
                    archive.writestr(member, data)

    def joined(self) -> bytes:
        stream = io.BytesIO()
        self.write_to(stream)
        return stream.getvalue()


class _Stream(io.RawIOBase):
    """Reads content as a file, which BytesIO would copy first."""

    def __init__(self, content: Content) -> None:
        self._content, self._position = content, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        bases = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._content)}
        self._position = max(bases[whence] + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = len(self._content) if size < 0 else self._position + size
        data = self._content[self._position : end]
        self._position += len(data)
        return data


def appended_files(content: Content) -> list[tuple[Any, bytes]]:
    """TFLite's metadata tools append label files and the like as a zip archive."""
    import zipfile

    try:
        with zipfile.ZipFile(_Stream(content)) as archive:
            return [(member, archive.read(member)) for member in archive.infolist()]
    except zipfile.BadZipFile:
        return []
