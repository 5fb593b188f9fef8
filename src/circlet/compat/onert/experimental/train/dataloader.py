"""onert's DataLoader."""

import math
import os
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from circlet.compat.onert.native.libnnfw_api_pybind.exception import as_onert_errors
from circlet.ir import Array, Shape
from circlet.support.arguments import whole_number
from circlet.support.errors import DataError, SettingsError
from circlet.support.files import PathLike

Dataset = Sequence[Array] | Array | PathLike
Batch = tuple[list[Array], list[Array]]


class DataLoader:
    """Batches of (inputs, expecteds), in order. The last one may be short.

    A data set is an array, a list with one per model input, or a .npy, .bin or .raw file. The
    shapes and `dtype` describe raw files, with the number of samples first.
    """

    @as_onert_errors()
    def __init__(
        self,
        input_dataset: Dataset,
        expected_dataset: Dataset,
        batch_size: int,
        input_shape: Shape | None = None,
        expected_shape: Shape | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.inputs = _arrays(input_dataset, input_shape, dtype, "input")
        self.expecteds = _arrays(expected_dataset, expected_shape, dtype, "expected")
        self.num_samples = len(self.inputs[0])
        counts = [len(array) for array in (*self.inputs, *self.expecteds)]
        if set(counts) != {self.num_samples}:
            raise DataError(
                f"the input and expected arrays must have equally many samples, but have {counts}"
            )
        starts = range(0, self.num_samples, self.batch_size)
        self.batched_inputs = [_rows(self.inputs, n, n + self.batch_size) for n in starts]
        self.batched_expecteds = [_rows(self.expecteds, n, n + self.batch_size) for n in starts]
        self._cursor = iter(self)

    def __len__(self) -> int:
        return len(self.batched_inputs)

    def __iter__(self) -> Iterator[Batch]:
        # Each loop has its own position; next(loader) continues the latest one, as in onert.
        self._cursor = zip(self.batched_inputs, self.batched_expecteds, strict=True)
        return self._cursor

    def __next__(self) -> Batch:
        return next(self._cursor)

    @as_onert_errors()
    def split(self, validation_split: float) -> tuple["DataLoader", "DataLoader"]:
        """Loaders for training and for validation, which gets that share from the end."""
        if not isinstance(validation_split, Real) or not 0 <= validation_split <= 1:
            raise SettingsError(f"validation_split must be from 0 to 1, not {validation_split!r}")
        border = int(self.num_samples * (1 - validation_split))
        return self._part(0, border), self._part(border, self.num_samples)

    def _part(self, start: int, stop: int) -> "DataLoader":
        inputs, expecteds = _rows(self.inputs, start, stop), _rows(self.expecteds, start, stop)
        return DataLoader(inputs, expecteds, self.batch_size)


def _rows(arrays: Sequence[Array], start: int, stop: int) -> list[Array]:
    return [array[start:stop] for array in arrays]


def _arrays(dataset: Dataset, shape: Shape | None, dtype: DTypeLike, kind: str) -> list[Array]:
    if isinstance(dataset, str | os.PathLike):
        dataset = _read(Path(dataset), shape, dtype, kind)
    arrays = list(dataset) if isinstance(dataset, list | tuple) else [dataset]
    checked = [array for array in arrays if isinstance(array, np.ndarray) and array.ndim]
    if not arrays or len(checked) != len(arrays):
        raise DataError(
            f"{kind}_dataset must be a NumPy array with the samples along its first axis, a list "
            "of such arrays, or a path"
        )
    return checked


def _read(path: Path, shape: Shape | None, dtype: DTypeLike, kind: str) -> Array:
    if path.suffix not in (".npy", ".bin", ".raw"):
        raise DataError(f"cannot tell how to read {path}: use .npy, .bin or .raw")
    try:
        with path.open("rb") as file:
            if path.suffix == ".npy":
                return np.lib.format.read_array(file, allow_pickle=False)
            if shape is None:
                raise DataError(f"{path} has no header, so it needs {kind}_shape")
            content = file.read()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise DataError(f"cannot read {path} as a NumPy array: {error}") from error
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if len(content) != needed:
        raise DataError(
            f"{path} has {len(content)} bytes, but {np.dtype(dtype)} of {kind}_shape "
            f"{tuple(shape)} takes {needed}"
        )
    return np.frombuffer(content, dtype).reshape(shape)
