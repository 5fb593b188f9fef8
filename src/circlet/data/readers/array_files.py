"""NumPy and safetensors files, mapped where they can be."""

import io
import math
import tokenize
import zipfile
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.names import Skipped
from circlet.data.readers.archives import Entry, from_archive
from circlet.data.spool import converted
from circlet.formats.weights import safetensors_file
from circlet.ir import Array, Model, Shape
from circlet.ir.blocks import open_unchanging, private_copy, read_or_map, release
from circlet.support.archives import open_member
from circlet.support.errors import DataError, ModelError
from circlet.support.files import PathLike
from circlet.support.limits import MAX_TENSOR_BYTES, extent

MAPPED_BYTES = 8 << 20

ZIP, NPY = b"PK\x03\x04", b"\x93NUMPY"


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


def _read_npy(path: Path) -> Array:

    with open_unchanging(path) as (file, size):
        return map_copy(file, size or 0, path)


def _npy_entry(path: Path) -> Entry:

    with path.open("rb") as file:
        return Entry(shape_in(file, path.stat().st_size), partial(_read_npy, path))


def npy_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.npy"))


def _read_npz(path: Path, model: Model | None, label: str | None, skip: Skipped) -> Dataset:
    import zipfile

    from circlet.support.archives import open_member

    with zipfile.ZipFile(path) as archive:
        entries = {}
        for member in archive.infolist():
            with open_member(archive, member) as content:
                shape = shape_in(content, member.file_size)
            read = partial(read_member, archive, path, member)
            entries[member.filename.removesuffix(".npy")] = Entry(shape, read)
        if entries and not any(name.endswith(".npy") for name in archive.namelist()):
            raise DataError(f"{path} holds no arrays; unpack it, or save it as CSV or .xlsx")
        return from_archive(entries, str(path), model, label, skip)


def read_numpy(path: Path, model: Model | None, label: str | None, skip: Skipped) -> Dataset:
    """A folder of .npy files counts as an archive."""
    from circlet.support.archives import ZIP_ERRORS

    try:
        if path.is_dir():
            entries = {each.stem: _npy_entry(each) for each in npy_files(path)}
            return from_archive(entries, str(path), model, label, skip)
        with path.open("rb") as file:
            start = file.read(len(NPY))
        if start.startswith(ZIP):
            return _read_npz(path, model, label, skip)
        if start != NPY:
            raise DataError(f"{path} is not a NumPy .npz or .npy file")
        if label not in (None, "none"):
            raise DataError(f"{path} holds only inputs; name its folder, with {label}.npy in it")
        return Dataset(str(path), Split(_read_npy(path), None), None)
    except ZIP_ERRORS as error:
        raise DataError(f"{path} is damaged, or holds more than plain arrays: {error}") from error


def _released(rows: Array) -> Array:
    copy = np.array(rows)
    release(rows)
    return copy


def read_safetensors(path: Path, model: Model | None, label: str | None, skip: Skipped) -> Dataset:
    try:
        arrays = safetensors_file.read(read_or_map(path))
    except ModelError as error:
        raise DataError(f"cannot read {path} as safetensors: {error}") from error
    entries = {
        key: Entry(array.shape, partial(converted, np.atleast_1d(array), _released))
        for key, array in arrays.items()
    }
    return from_archive(entries, str(path), model, label, skip)
