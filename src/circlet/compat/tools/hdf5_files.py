"""onert_run's HDF5 layout: a group "value" with the datasets "0", "1" and so on."""

import io
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from circlet.data.readers import array_files
from circlet.data.readers.array_files import HDF5_DAMAGE, ONE_GROUP
from circlet.ir import FLOAT32, Array, Tensor
from circlet.support.errors import DataError
from circlet.support.files import atomic_write


def require_h5py() -> ModuleType:
    return array_files.require_h5py(", or use --load:raw and --dump:raw")


def read_tensors(path: str, tensors: Sequence[Tensor]) -> list[Array]:
    """An array per tensor, of the tensor's type and in the file's shape."""
    h5py = require_h5py()
    arrays = []
    try:
        with h5py.File(path, "r") as file:
            for index, tensor in enumerate(tensors):
                name = f"{ONE_GROUP}/{index}"
                dataset = file.get(name)
                if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
                    raise DataError(f"{path} has no dataset {name!r} for input {tensor.name!r}")
                arrays.append(_read(dataset, tensor, f"{name!r} in {path}"))
    except HDF5_DAMAGE as error:
        raise DataError(f"cannot read {path} as HDF5: {error}") from error
    return arrays


def _read(dataset: Any, tensor: Tensor, label: str) -> Array:
    found = dataset.dtype.newbyteorder("=")
    if found != _stored_type(tensor.dtype).newbyteorder("="):
        raise DataError(f"{label} holds {found}, but input {tensor.name!r} is {tensor.dtype}")
    return np.asarray(dataset[()], tensor.dtype)


def _stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype == np.bool_:
        return np.dtype(np.uint8)
    return dtype.newbyteorder(">" if dtype == FLOAT32 else "<")


def write_tensors(path: str, arrays: Sequence[Array]) -> None:
    content = io.BytesIO()
    with require_h5py().File(content, "w") as file:
        for index, array in enumerate(arrays):
            file[f"{ONE_GROUP}/{index}"] = array.astype(_stored_type(array.dtype))
    with atomic_write(path) as output:
        output.write(content.getbuffer())
