"""Tensors in files without a header."""

from collections.abc import Sequence

import numpy as np

from circlet.data.readers.array_files import map_bytes
from circlet.ir import Array, Tensor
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


def read_tensors(prefix: str, tensors: Sequence[Tensor]) -> list[Array]:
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


def write_tensors(prefix: str, arrays: Sequence[Array]) -> None:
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
