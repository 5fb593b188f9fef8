"""Tensors in the files of ONE's tools: raw ones without a header, and HDF5."""

import io
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from circlet.data.readers import array_files
from circlet.data.readers.array_files import HDF5_DAMAGE, ONE_GROUP, map_bytes
from circlet.ir import FLOAT32, Array, Tensor
from circlet.support.errors import DataError
from circlet.support.files import atomic_write


def _map_bytes(path: str) -> Array:
    """Mapped, so that a data set may be larger than the device's memory."""
    try:
        return np.asarray(map_bytes(path))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def _describe(tensors: Sequence[Tensor]) -> str:
    return " and ".join(f"{t.dtype} {list(t.shape)} for {t.name!r}" for t in tensors)


def read_raw(prefix: str, tensors: Sequence[Tensor]) -> list[Array]:
    """One file per tensor: PREFIX.0, PREFIX.1 and so on."""
    arrays = []
    for index, tensor in enumerate(tensors):
        path = f"{prefix}.{index}"
        content = _map_bytes(path)
        if content.size != tensor.nbytes:
            raise DataError(
                f"{path} has {content.size} bytes, but {_describe([tensor])} takes {tensor.nbytes}"
            )
        arrays.append(content.view(tensor.dtype).reshape(tensor.shape).copy())
    return arrays


def write_raw(prefix: str, arrays: Sequence[Array]) -> None:
    for index, array in enumerate(arrays):
        with atomic_write(f"{prefix}.{index}") as file:
            file.write(array.tobytes())


def read_samples(path: str, samples: Sequence[Tensor]) -> list[Array]:
    """All samples of the first tensor, then all of the next. `samples` describe one of each."""
    content = _map_bytes(path)
    sample_bytes = sum(tensor.nbytes for tensor in samples)
    if content.size == 0 or sample_bytes == 0 or content.size % sample_bytes:
        raise DataError(
            f"{path} has {content.size} bytes, but must hold one or more whole samples of "
            f"{sample_bytes} bytes: {_describe(samples)}"
        )
    count = content.size // sample_bytes
    arrays, start = [], 0
    for tensor in samples:
        stop = start + count * tensor.nbytes
        arrays.append(content[start:stop].view(tensor.dtype).reshape(count, *tensor.shape))
        start = stop
    return arrays


def require_h5py() -> ModuleType:
    return array_files.require_h5py(", or use --load:raw and --dump:raw")


def read_hdf5(path: str, tensors: Sequence[Tensor]) -> list[Array]:
    """An array per tensor, in the file's shape, from the datasets "value/0", "value/1" etc."""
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


def write_hdf5(path: str, arrays: Sequence[Array]) -> None:
    content = io.BytesIO()
    with require_h5py().File(content, "w") as file:
        for index, array in enumerate(arrays):
            file[f"{ONE_GROUP}/{index}"] = array.astype(_stored_type(array.dtype))
    with atomic_write(path) as output:
        output.write(content.getbuffer())
