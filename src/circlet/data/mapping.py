"""Mapping data from private copies, so that its file may change during a run."""

import io
import math
import tokenize
import zipfile
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from circlet.files import PathLike
from circlet.ir import Array, Shape
from circlet.ir.mapped_file import open_unchanging, private_copy
from circlet.limits import MAX_TENSOR_BYTES, extent
from circlet.unzipping import open_member

MAPPED_BYTES = 8 << 20


class _Header(NamedTuple):
    shape: Shape
    order: Literal["F", "C"]
    dtype: np.dtype[Any]


def shape_in(file: IO[bytes], size: int) -> Shape | None:
    """Of the array in that .npy content, or None if it is no plain one."""
    try:
        return _read_header(file, size).shape
    except ValueError:
        return None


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


def map_copy(source: IO[bytes], size: int, path: PathLike) -> Array:
    """The array of the .npy content that comes next."""
    with private_copy(source, size, path) as copy:
        shape, order, dtype = _read_header(copy, size)
        return np.memmap(copy, dtype, "r", copy.tell(), shape, order)


def read_member(archive: zipfile.ZipFile, path: PathLike, member: zipfile.ZipInfo) -> Array:
    with open_member(archive, member) as content:
        if member.file_size >= MAPPED_BYTES:
            return map_copy(content, member.file_size, path)
        whole = io.BytesIO(content.read(member.file_size))
        _read_header(whole, member.file_size)
        whole.seek(0)
        return np.lib.format.read_array(whole, allow_pickle=False)


def map_bytes(path: PathLike) -> Array:
    """Raises OSError."""
    with open_unchanging(path) as (file, size):
        if not size:  # empty, or a pipe
            return np.frombuffer(file.read(), np.uint8)
        with private_copy(file, size, path) as copy:
            return np.memmap(copy, np.uint8, "r")
