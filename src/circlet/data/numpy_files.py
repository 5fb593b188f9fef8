"""Data in .npz, .npy and safetensors files. Nothing is ever unpickled."""

from functools import partial
from pathlib import Path

import numpy as np

from circlet.data.archives import Entry, from_archive
from circlet.data.dataset import Dataset, Split
from circlet.data.names import Skipped
from circlet.data.spool import converted
from circlet.errors import DataError, ModelError
from circlet.formats.offline import safetensors_file
from circlet.ir import Array, Model
from circlet.ir.mapped_file import open_unchanging, read_or_map, release

ZIP, NPY = b"PK\x03\x04", b"\x93NUMPY"


def _read_npy(path: Path) -> Array:
    from circlet.data.mapping import map_copy

    with open_unchanging(path) as (file, size):
        return map_copy(file, size or 0, path)


def _npy_entry(path: Path) -> Entry:
    from circlet.data.mapping import shape_in

    with path.open("rb") as file:
        return Entry(shape_in(file, path.stat().st_size), partial(_read_npy, path))


def npy_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.npy"))


def _read_npz(path: Path, model: Model | None, label: str | None, skip: Skipped) -> Dataset:
    import zipfile

    from circlet.data.mapping import read_member, shape_in
    from circlet.unzipping import open_member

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
    from circlet.unzipping import ZIP_ERRORS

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
