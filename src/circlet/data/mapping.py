"""Mapping the large arrays of an .npz file, which NumPy would read whole."""

import shutil
import struct
import tempfile
import zipfile
from typing import IO, Literal

import numpy as np

from circlet.ir import Array

MAPPED_BYTES = 8 << 20
LOCAL_HEADER = struct.Struct("<26xHH")
BLOCK_BYTES = 1 << 20


def _map(file: IO[bytes], start: int, size: int) -> Array:
    """The array of the .npy content that lies at `start`."""
    file.seek(start)
    layout = np.lib.format
    is_first = layout.read_magic(file) == (1, 0)
    read_header = layout.read_array_header_1_0 if is_first else layout.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    order: Literal["F", "C"] = "F" if is_fortran else "C"
    offset = file.tell()
    array = np.memmap(file, dtype, "r", offset, shape, order)
    if offset + array.nbytes > start + size:
        raise ValueError("an array is shorter than its shape")
    return array


def read_member(archive: zipfile.ZipFile, file: IO[bytes], member: zipfile.ZipInfo) -> Array:
    """A large array is mapped: where it lies, or if compressed from a nameless temporary file."""
    with archive.open(member) as content:
        if member.file_size < MAPPED_BYTES:
            return np.lib.format.read_array(content, allow_pickle=False)
        if member.compress_type != zipfile.ZIP_STORED:
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(content, unpacked, BLOCK_BYTES)
                return _map(unpacked, 0, member.file_size)
        while content.read(BLOCK_BYTES):  # reading to the end verifies the checksum
            pass
    file.seek(member.header_offset)
    lengths = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
    return _map(file, member.header_offset + LOCAL_HEADER.size + sum(lengths), member.file_size)
