"""Data in HDF5 files: arrays named as in an .npz, or ONE's group "value"."""

import importlib
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.names import Skipped
from circlet.data.readers.archives import Entry, from_archive
from circlet.data.spool import converted, spooled
from circlet.ir import Array, Model
from circlet.support.errors import DataError, UnsupportedError, setting

SIGNATURE = b"\x89HDF"
LONGEST_PREAMBLE = 4096
ONE_GROUP, ONE_NAMES = "value", "name"
MOST_NAMES = 100_000
"""Links to links can multiply them without bound."""
DAMAGE = (OSError, KeyError, RuntimeError, TypeError, ValueError)
"""h5py reports a damaged file as any of these."""


def is_hdf5(start: bytes) -> bool:
    """MATLAB, for one, puts a block of its own first."""
    return any(start.startswith(SIGNATURE, at) for at in (0, 512, 1024, 2048, LONGEST_PREAMBLE))


def require_h5py(alternative: str = "") -> ModuleType:
    try:
        return importlib.import_module("h5py")
    except ImportError:
        raise UnsupportedError(
            f"HDF5 files need h5py: pip install 'circlet[data]'{alternative}"
        ) from None


def _array(dataset: Any) -> Array:
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        places = Path(dataset.file.filename).parent / source.file_name, Path(source.file_name)
        if not any(place.exists() for place in places):  # h5py would give zeros
            raise ValueError(f"{dataset.name} takes values from {source.file_name}, which is gone")
    if require_h5py().check_string_dtype(dataset.dtype):
        return np.array(dataset.asstr(errors="replace")[()], str)
    if members := require_h5py().check_enum_dtype(dataset.dtype):
        names = {value: name for name, value in members.items()}
        return np.asarray(np.vectorize(names.__getitem__, [str])(dataset[()]))
    if dataset.dtype.kind not in "fiub" or not dataset.shape:
        raise ValueError(f"{dataset.name} is not an array of numbers or texts")
    return converted(dataset)


def _one_inputs(group: Any) -> list[Array]:
    """value/INPUT is one batch, for onert_run; value/RECORD/INPUT is several, for calibration."""
    records = [group[str(index)] for index in range(len(group))]
    if hasattr(group["0"], "shape"):
        return list(map(_array, records))
    inputs = []
    for key in map(str, range(len(records[0]))):
        if len({(record[key].shape, record[key].dtype) for record in records}) > 1:
            raise ValueError(f"the records differ in the shape or type of input {key}")
        inputs.append(spooled(_array(record[key]) for record in records))
    return inputs


def _walk(group: Any, skip: Skipped, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Entry]]:
    """Every name of every array. h5py's own visitor passes over links and second names."""
    h5py = require_h5py()
    for name in group:
        item = group.get(name)
        if isinstance(item, h5py.Dataset):
            yield name, Entry(item.shape, partial(_array, item), item.id)
        elif skip.has(name):
            continue
        elif item is None:
            link = group.get(name, getlink=True)
            target = f"{getattr(link, 'filename', '')} {getattr(link, 'path', 'something')}".strip()
            raise ValueError(
                f"{name!r} links to {target}, which is missing; mend it, or leave it out with "
                f"{setting('skip', ...)}"
            )
        elif isinstance(item, h5py.Group) and item not in (*above, group):
            for inner, entry in _walk(item, skip, (*above, group)):
                yield f"{name}/{inner}", entry


def read_hdf5(path: Path, model: Model | None, label: str | None, skip: Skipped) -> Dataset:
    h5py = require_h5py()
    try:
        with h5py.File(path, "r") as file:
            is_alone = all(name in (ONE_GROUP, ONE_NAMES) or skip.has(name) for name in file)
            if isinstance(file.get(ONE_GROUP), h5py.Group) and is_alone and label in (None, "none"):
                return Dataset(str(path), Split(_one_inputs(file[ONE_GROUP]), None), None)
            entries = dict(itertools.islice(_walk(file, skip), MOST_NAMES))
            if len(entries) == MOST_NAMES:
                raise ValueError("it has too many arrays; stack the samples into one")
            return from_archive(entries, str(path), model, label, skip)
    except DAMAGE as error:
        raise DataError(f"cannot read {path} as HDF5: {error}") from error
