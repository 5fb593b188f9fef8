"""From a file's bytes to text, in whatever encoding it was saved."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from circlet.support.errors import DataError
from circlet.support.text import format_bytes

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
BLOCK_BYTES, LONGEST_BLOCK = 1 << 16, 1 << 20
MOST_LINE_CHARACTERS = 1 << 24
LARGEST_LIST = 64 << 20


def _blocks(path: Path) -> Iterator[bytes]:
    """None of them ends within a character, unless there is no ASCII for very long."""
    with path.open("rb") as file:
        while block := bytearray(file.read(BLOCK_BYTES)):
            while (
                not block[-2:].isascii() and len(block) < LONGEST_BLOCK and (more := file.read(2))
            ):
                block += more
            yield bytes(block)


def detected_encoding(path: Path) -> str | None:
    """None if it is no text."""
    from chardet import detect

    # A large file takes no memory, and its first accent may come late.
    blocks = _blocks(path)
    sample = next(blocks, b"") + next(itertools.filterfalse(bytes.isascii, blocks), b"")
    return detect(sample, include_encodings=ENCODINGS, compat_names=False)["encoding"]


def read_text(path: Path, largest: int) -> str:
    if path.exists() and not path.is_file():
        raise DataError(f"{path} is a folder, a pipe or a device, and no file of text")
    if (size := path.stat().st_size) > largest:
        raise DataError(
            f"{path} has {format_bytes(size)}, and such a file may have {format_bytes(largest)}"
        )
    with contextlib.suppress(UnicodeError):
        if encoding := detected_encoding(path):
            return path.read_text(encoding)
    raise DataError(f"{path} is no text; save it as UTF-8")


def read_lines(path: Path) -> list[str]:
    """Those that are not blank."""
    return list(filter(None, map(str.strip, read_text(path, LARGEST_LIST).splitlines())))
