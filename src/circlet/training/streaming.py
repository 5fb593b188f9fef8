"""Samples as a loss takes them: held whole, or streamed a few rows or a batch at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from circlet.data.samples import Arrays, Batches, Samples
from circlet.data.spool import CHUNK_BYTES
from circlet.ir import FLOAT32, Array
from circlet.runtime.interface import Interface
from circlet.support.errors import DataError, RowError
from circlet.training.step.ignoring import kept_count
from circlet.training.step.objective import Batch, Objective, StepTasks


def sample_bytes(source: Arrays) -> float:
    """As float32."""
    values = sum(array.size for array in (*source.inputs, *source.targets))
    return values * FLOAT32.itemsize / source.count


def _chunk_rows(interface: Interface, source: Arrays) -> int:
    file_batch = interface.file_batch_size
    return math.ceil(CHUNK_BYTES / sample_bytes(source) / file_batch) * file_batch


def label_pieces(
    interface: Interface, samples: Samples, may_start: bool = True
) -> Iterator[Arrays]:
    """The targets that have a say in the losses, with inputs of which only the shapes matter."""
    if isinstance(samples, Batches):
        yield from samples.preview(may_start)
    elif samples.is_large:
        stride, first = (
            _chunk_rows(interface, samples),
            samples.read(slice(interface.file_batch_size)),
        )
        for start in range(0, samples.count, stride):
            yield replace(first, targets=samples.read_targets(slice(start, start + stride)))
    else:
        yield samples


class Streamed:
    """It stands in for a Batch of all the data."""

    def __init__(self, objective: Objective, source: Arrays) -> None:
        self._objective, self.source = objective, source
        self.samples = source.count
        self._stride = _chunk_rows(objective.interface, source)
        self.tasks: StepTasks = self._take(slice(objective.interface.file_batch_size)).tasks
        self.all_tasks = [self.tasks]
        """One more if some batches have soft labels and others do not."""

    def _take(self, rows: slice | Array) -> Batch:
        return self._objective.take(self.source.read(rows), is_whole=False)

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
    def tasks(self) -> StepTasks: ...
    @property
    def all_tasks(self) -> list[StepTasks]: ...
    def chunks(self) -> Iterator[Batch]: ...


def pieces(data: Scored, file_batches: int = 64) -> Iterator[Batch]:
    stride = file_batches * data.tasks.evaluate.file_batch_size
    for chunk in data.chunks():
        for start in range(0, chunk.samples, stride):
            yield chunk.rows(start, start + stride)


class StreamedBatches:
    """The caller's batches, standing in for a Batch of all the validation data."""

    def __init__(self, objective: Objective, batches: Batches) -> None:
        self._batches = batches.repeatable()
        self._objective = objective = objective.for_labels(self._batches)
        self._survey()
        if _ignores_in_part(self):
            self._objective = objective.expecting_ignored()
            self._survey()

    def _survey(self) -> None:
        self.samples = 0
        found: dict[StepTasks, None] = {}
        for chunk in self.chunks():
            self._objective.check_values(chunk)
            self.samples += chunk.samples
            found[chunk.tasks] = None
        if not found:
            raise DataError("there are no batches")
        self.all_tasks = list(found)
        self.tasks = self.all_tasks[0]

    def chunks(self) -> Iterator[Batch]:
        for batch in self._batches:
            yield self._objective.take(batch)


def _ignores_in_part(data: Scored) -> bool:
    """A mean over the kept labels needs tasks for them in every chunk."""
    return len({tasks.ignores for tasks in data.all_tasks}) > 1


def kept_counts(data: Scored) -> list[int]:
    """How many of each output's labels are not ignored."""
    counts = np.sum([list(map(kept_count, chunk.targets)) for chunk in data.chunks()], 0).tolist()
    for count, term, targets in zip(counts, data.tasks.terms, data.tasks.targets, strict=True):
        if term.ignores and not count:
            raise DataError(f"every label of {targets.label} is one to ignore")
    return list(counts)


def take_data(objective: Objective, samples: Arrays) -> Data:
    """All of a data set, with its values checked. For itself, it decides any open loss."""
    objective = objective.for_labels(label_pieces(objective.interface, samples))
    if samples.is_large:
        streamed = Streamed(objective, samples)
        streamed.check_values()
        if _ignores_in_part(streamed):
            return take_data(objective.expecting_ignored(), samples)
        return streamed
    batch = objective.take(samples)
    objective.check_values(batch)
    return batch


def take_scored(objective: Objective, samples: Samples) -> Scored:
    if isinstance(samples, Batches):
        return StreamedBatches(objective, samples)
    return take_data(objective, samples)
