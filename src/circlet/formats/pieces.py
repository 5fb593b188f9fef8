"""A Circle or TFLite file as mere bytes, which is all that a package or a bundle knows of it."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

from circlet.ir.blocks import Content, byte_blocks, release

IDENTIFIERS = {"circle": b"CIR0", "tflite": b"TFL3"}
BUFFER_ALIGNMENT = 16


class _Tail(io.BytesIO):
    """The end of a file, from `start` on."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._start + super().seek(offset - self._start * (whence == io.SEEK_SET), whence)


@dataclass(frozen=True)
class Pieces:
    parts: Sequence[bytes | memoryview]
    appended: Sequence[tuple[Any, bytes]] = ()
    """The members of a zip archive that ends the file."""
    copied: Sequence[tuple[Any, memoryview]] = ()
    """More of them, each as it lay in another archive: compressed, and with its header."""

    @property
    def size(self) -> int:
        return sum(map(len, self.parts)) + len(self._archive)

    @cached_property
    def _archive(self) -> bytes:
        """It counts its offsets from the start of the file."""
        if not (self.appended or self.copied):
            return b""
        import zipfile

        tail = _Tail(sum(map(len, self.parts)))
        with zipfile.ZipFile(tail, "w") as archive:
            for member, data in self.appended:
                # A bare name would get the time of day, and no two saves would be alike.
                is_new = isinstance(member, str)
                archive.writestr(zipfile.ZipInfo(member) if is_new else member, data)
            for member, raw in self.copied:  # zipfile itself can only unpack and pack again
                member.header_offset = tail.tell()
                tail.write(raw)
                archive.filelist.append(member)
                archive.start_dir = tail.tell()
        return tail.getvalue()

    def write_to(self, file: IO[bytes]) -> None:
        file.writelines(byte_blocks(*self.parts, self._archive))

    def joined(self) -> bytes:
        stream = io.BytesIO()
        self.write_to(stream)
        return stream.getvalue()


class ContentStream(io.RawIOBase):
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
        release(memoryview(self._content)[self._position : end])
        self._position += len(data)
        return data
