"""Data in HDF5 files: arrays named as in an .npz, or ONE's group "value"."""

import importlib
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from circlet.data.archives import from_archive
from circlet.data.dataset import Dataset, Split
from circlet.data.spool import converted, spooled
from circlet.errors import DataError, UnsupportedError
from circlet.files import PathLike
from circlet.ir import Array, Model

SIGNATURE = b"\x89HDF"
LONGEST_PREAMBLE = 4096
ONE_GROUP = "value"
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


def read_hdf5(path: PathLike, model: Model | None) -> Dataset:
    h5py = require_h5py()
    try:
        with h5py.File(path, "r") as file:
            if isinstance(file.get(ONE_GROUP), h5py.Group):
                return Dataset(str(path), Split(_one_inputs(file[ONE_GROUP]), None), None)
            found: dict[str, Any] = {}
            file.visititems(lambda name, item: found.update({name: item}))
            arrays = {
                n: partial(_array, d) for n, d in found.items() if isinstance(d, h5py.Dataset)
            }
            return from_archive(arrays, str(path), model)
    except DAMAGE as error:
        raise DataError(f"cannot read {path} as HDF5: {error}") from error
