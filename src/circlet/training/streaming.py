"""Samples as a loss takes them: held whole, or streamed a few rows or a batch at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from circlet.data.samples import Arrays, Batches, Samples
from circlet.data.spool import CHUNK_BYTES
from circlet.ir import FLOAT32, Array
from circlet.support.errors import DataError, RowError
from circlet.training.step.objective import Batch, Objective, Tasks


class Streamed:
    """It stands in for a Batch of all the data."""

    def __init__(self, objective: Objective, source: Arrays, like: Tasks | None) -> None:
        self._objective, self._source = objective, source
        self.samples = source.count
        arrays = source.inputs + source.targets
        group = objective.interface.group_size
        sample_bytes = sum(array.size for array in arrays) * FLOAT32.itemsize / self.samples
        self._stride = math.ceil(CHUNK_BYTES / sample_bytes / group) * group
        self._like = like or objective.tasks_for(self._target_chunks(group))
        self.tasks: Tasks = self._take(slice(group)).tasks
        self._like = self.tasks
        self.all_tasks = [self.tasks]
        """One more if some batches have soft labels and others do not."""

    def _target_chunks(self, group: int) -> Iterator[Arrays]:
        """Each with the first inputs, of which only the shapes matter."""
        first = self._source.read(slice(group))
        for start in range(0, self.samples, self._stride):
            rows = slice(start, start + self._stride)
            yield replace(first, targets=self._source.read_targets(rows))

    def _take(self, rows: slice | Array) -> Batch:
        return self._objective.take(self._source.read(rows), self._like, is_whole=False)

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


class StreamedBatches:
    """The caller's batches, standing in for a Batch of all the validation data."""

    def __init__(self, objective: Objective, batches: Batches, like: Tasks | None) -> None:
        self._objective, self._batches = objective, batches.repeatable()
        self._like = like or objective.tasks_for(self._batches)
        self.samples = 0
        found: dict[Tasks, None] = {}
        for chunk in self.chunks():
            objective.check_values(chunk)
            self.samples += chunk.samples
            found[chunk.tasks] = None
        if not found:
            raise DataError("there are no batches")
        self.all_tasks = list(found)
        self.tasks = self.all_tasks[0]

    def chunks(self) -> Iterator[Batch]:
        for batch in self._batches:
            yield self._objective.take(batch, self._like)


def take_data(objective: Objective, samples: Arrays, like: Tasks | None = None) -> Data:
    """All of a data set, with its values checked. The losses of `like` apply."""
    if samples.is_large:
        streamed = Streamed(objective, samples, like)
        streamed.check_values()
        return streamed
    batch = objective.take(samples, like)
    objective.check_values(batch)
    return batch


def take_scored(objective: Objective, samples: Samples, like: Tasks | None = None) -> Scored:
    if isinstance(samples, Batches):
        return StreamedBatches(objective, samples, like)
    return take_data(objective, samples, like)
