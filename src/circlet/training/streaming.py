"""Data that stays where it is, on disk or in a narrow type, and is read a batch at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from circlet.data.spool import CHUNK_BYTES, read_rows
from circlet.ir import FLOAT32, Array
from circlet.runtime.arrays import as_numbers, one_each
from circlet.support.errors import DataError, RowError
from circlet.training.step.objective import Batch, Objective, Tasks

STREAMED_BYTES = 32 << 20
"""The size, as float32, from which a mapped array or one of another type is not taken whole."""

Rows = tuple[list[Array], list[Array] | None]


def leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    is_list_of_arrays = isinstance(value, list | tuple) and value and hasattr(value[0], "shape")
    return list(value) if is_list_of_arrays else [value]


def is_large(array: Any) -> bool:
    if not isinstance(array, np.ndarray) or array.size * FLOAT32.itemsize < STREAMED_BYTES:
        return False
    return isinstance(array, np.memmap) or array.dtype != FLOAT32


def as_array(value: Any) -> Array:
    return value if isinstance(value, np.memmap) else as_numbers(value, "the data")


class RowReader:
    """The caller's arrays, one for each input and output. An autoencoder has no targets."""

    def __init__(self, objective: Objective, x: Any, y: Any) -> None:
        interface = objective.interface
        self._inputs = list(map(as_array, one_each(x, interface.model.inputs, "input")))
        targets = [] if y is None else one_each(y, interface.real_outputs, "output")
        self._targets = list(map(as_array, targets))
        self.arrays = self._inputs + self._targets

    def read_targets(self, rows: slice | Array) -> list[Array] | None:
        return [read_rows(array, rows) for array in self._targets] or None

    def read(self, rows: slice | Array) -> Rows:
        return [read_rows(array, rows) for array in self._inputs], self.read_targets(rows)


class Streamed:
    """It stands in for a Batch of all the data."""

    def __init__(self, objective: Objective, x: Any, y: Any, like: Tasks | None) -> None:
        self._objective = objective
        self._reader = RowReader(objective, x, y)
        arrays = self._reader.arrays
        counts = [len(array) if array.ndim else 0 for array in arrays]
        if len(set(counts)) > 1:
            raise DataError(f"the inputs and targets hold different numbers of samples: {counts}")
        self.samples = counts[0]
        group = objective.interface.group_size
        sample_bytes = sum(array.size for array in arrays) * FLOAT32.itemsize / self.samples
        self._stride = math.ceil(CHUNK_BYTES / sample_bytes / group) * group
        self._like = like or objective.tasks_for(self._target_chunks(group))
        self.tasks: Tasks = self._take(slice(group)).tasks
        self._like = self.tasks
        self.all_tasks = [self.tasks]
        """One more if some batches have soft labels and others do not."""

    def _target_chunks(self, group: int) -> Iterator[Rows]:
        """Each with the first inputs, of which only the shapes matter."""
        inputs, _ = self._reader.read(slice(group))
        for start in range(0, self.samples, self._stride):
            yield inputs, self._reader.read_targets(slice(start, start + self._stride))

    def _take(self, rows: slice | Array) -> Batch:
        return self._objective.take(*self._reader.read(rows), self._like, is_whole=False)

    def pick(self, rows: Array) -> tuple[Batch, Array]:
        return self._take(rows), np.arange(len(rows), dtype=np.int64)

    def chunks(self) -> Iterator[Batch]:
        for start in range(0, self.samples, self._stride):
            yield self._take(slice(start, start + self._stride))

    def check_values(self) -> None:
        checked = 0
        try:
            for chunk in self.chunks():
                self._objective.check_values(chunk)
                checked += chunk.samples
                if chunk.tasks not in self.all_tasks:
                    self.all_tasks.append(chunk.tasks)
        except RowError as error:
            raise error.moved(checked) from None
        self._objective.interface.check_count(self.tasks.forward, self.samples)


Data = Batch | Streamed


class Scored(Protocol):
    """Data that need only be gone through in order."""

    @property
    def samples(self) -> int: ...
    @property
    def tasks(self) -> Tasks: ...
    @property
    def all_tasks(self) -> list[Tasks]: ...
    def chunks(self) -> Iterator[Batch]: ...


def take_data(objective: Objective, x: Any, y: Any, like: Tasks | None = None) -> Data:
    """All of a data set, with its values checked. The losses of `like` apply."""
    if any(is_large(array) for array in (*leaves(x), *leaves(y))):
        streamed = Streamed(objective, x, y, like)
        streamed.check_values()
        return streamed
    batch = objective.take(x, y, like)
    objective.check_values(batch)
    return batch
