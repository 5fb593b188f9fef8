"""Reading zip archives that may be damaged, or lie about their sizes."""

import zipfile
import zlib
from typing import IO

# A RuntimeError stands for encryption, or for a feature that zipfile lacks.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError)
MAX_DEFLATE_RATIO = 1032


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Read it by a count of bytes: without one, zipfile unpacks past the declared size."""
    # With the other methods it does so whatever the count.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{member.filename!r} is neither stored nor deflated")
    if member.file_size > MAX_DEFLATE_RATIO * member.compress_size:
        raise zipfile.BadZipFile(f"{member.filename!r} cannot have the size that it declares")
    return archive.open(member)
