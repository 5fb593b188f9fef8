"""Mapping the large arrays of an .npz file, which NumPy would read whole."""

import io
import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from circlet.ir import Array, Shape
from circlet.limits import MAX_TENSOR_BYTES, extent
from circlet.unzipping import open_member

MAPPED_BYTES = 8 << 20
LOCAL_HEADER = struct.Struct("<26xHH")
BLOCK_BYTES = 1 << 20


class _Header(NamedTuple):
    shape: Shape
    order: Literal["F", "C"]
    dtype: np.dtype[Any]


def _read_header(file: IO[bytes], end: int) -> _Header:
    """Of an array whose values must lie before `end`. Raises ValueError."""
    layout = np.lib.format
    is_first = layout.read_magic(file) == (1, 0)
    read_header = layout.read_array_header_1_0 if is_first else layout.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read_header(file)
    except (tokenize.TokenError, SyntaxError, TypeError, IndexError, RecursionError):
        raise ValueError("the header of an array is not valid") from None
    if dtype.hasobject:
        raise ValueError("it holds Python objects; save texts with .astype(str)")
    is_possible = min(shape, default=0) >= 0 and extent(shape) <= MAX_TENSOR_BYTES
    if not is_possible or not dtype.itemsize:
        raise ValueError(f"an array of {dtype} has the shape {shape}")
    if file.tell() + math.prod(shape) * dtype.itemsize > end:
        raise ValueError("an array is shorter than its shape")
    return _Header(shape, "F" if is_fortran else "C", dtype)


def map_array(file: IO[bytes], start: int, size: int) -> Array:
    """The array of the .npy content that lies at `start`."""
    file.seek(start)
    shape, order, dtype = _read_header(file, start + size)
    return np.memmap(file, dtype, "r", file.tell(), shape, order)


def read_member(archive: zipfile.ZipFile, file: IO[bytes], member: zipfile.ZipInfo) -> Array:
    """A large array is mapped: where it lies, or if compressed from a nameless temporary file."""
    with open_member(archive, member) as content:
        if member.file_size < MAPPED_BYTES:
            whole = io.BytesIO(content.read(member.file_size))
            _read_header(whole, member.file_size)
            whole.seek(0)
            return np.lib.format.read_array(whole, allow_pickle=False)
        if member.compress_type != zipfile.ZIP_STORED:
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(content, unpacked, BLOCK_BYTES)
                return map_array(unpacked, 0, member.file_size)
        while content.read(BLOCK_BYTES):  # reading to the end verifies the checksum
            pass
    file.seek(member.header_offset)
    lengths = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
    return map_array(
        file, member.header_offset + LOCAL_HEADER.size + sum(lengths), member.file_size
    )
