"""Samples as a loss takes them: held whole, or streamed a few rows or a batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from circlet.data.samples import Arrays, Batches, Samples
from circlet.data.splits import rows_of
from circlet.data.spool import CHUNK_BYTES
from circlet.ir import FLOAT32, Array
from circlet.runtime.interface import Interface
from circlet.support.errors import DataError, RowError
from circlet.training.lengths import Padding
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
        stride = _chunk_rows(interface, samples)
        first = samples.read(slice(interface.file_batch_size))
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


Uniform = Batch | Streamed
"""Its samples have one shape."""


class Scored(Protocol):
    """Data that need only be gone through in order."""

    @property
    def samples(self) -> int: ...
    @property
    def tasks(self) -> StepTasks: ...
    @property
    def all_tasks(self) -> list[StepTasks]: ...
    def chunks(self) -> Iterator[Batch]: ...


@dataclass(frozen=True, eq=False)
class Bucketed:
    """Text, of which each sample runs at the shortest of a few lengths that holds it.

    To whoever does not ask for its parts, it is all of the data at the greatest of those."""

    whole: Uniform
    parts: Sequence[Uniform]
    """The samples of each bucket, the shortest first."""
    buckets: Array
    """Each sample's."""
    take_at: Callable[[Array, int], Batch]
    """From rows and a bucket to those samples at its length."""
    scored_parts: Sequence[Scored]
    """The parts, or what stands in for them behind a frozen backbone."""

    @property
    def samples(self) -> int:
        return self.whole.samples

    @property
    def tasks(self) -> StepTasks:
        return self.whole.tasks

    @property
    def all_tasks(self) -> list[StepTasks]:
        found = (tasks for each in (*self.parts, self.whole) for tasks in each.all_tasks)
        return list(dict.fromkeys(found))

    def pick(self, rows: Array) -> tuple[Batch, Array]:
        return self.whole.pick(rows)

    def chunks(self) -> Iterator[Batch]:
        return self.whole.chunks()

    @property
    def share_of_tokens(self) -> float:
        """Of those that would run at the greatest length."""
        tokens = sum(part.samples * part.tasks.samples[0][0] for part in self.parts)
        return tokens / (self.samples * self.tasks.samples[0][0])

    def rows_in(self, bucket: int) -> Array:
        return np.flatnonzero(self.buckets == bucket)

    def shortest_batch(self, rows: Array) -> Batch:
        return self.take_at(rows, int(self.buckets[rows].max()))


Data = Uniform | Bucketed


def pieces(data: Scored, file_batches: int = 64) -> Iterator[Batch]:
    """In the order of the samples."""
    stride = file_batches * data.tasks.evaluate.file_batch_size
    for chunk in data.chunks():
        for start in range(0, chunk.samples, stride):
            yield chunk.rows(start, start + stride)


def pieces_to_run(data: Scored, file_batches: int = 64) -> Iterator[Batch]:
    """Text comes bucket by bucket, so a result for each sample needs `in_sample_order`."""
    for part in data.scored_parts if isinstance(data, Bucketed) else [data]:
        yield from pieces(part, file_batches)


def in_sample_order(data: Scored, results: Array) -> Array:
    """From a result for each sample of `pieces_to_run`."""
    if not isinstance(data, Bucketed):
        return results
    ordered = np.empty_like(results)
    ordered[np.argsort(data.buckets, kind="stable")] = results
    return ordered


class StreamedBatches:
    """The caller's batches, standing in for a Batch of all the validation data."""

    def __init__(self, objective: Objective, batches: Batches) -> None:
        self._batches = batches.repeatable()
        self._objective = objective = objective.for_labels(self._batches)
        objective.check_is_shifted(self._batches.first())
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
    objective.check_is_shifted(samples)
    if padding := Padding.of(objective, samples):
        return _take_text(objective, samples, padding)
    return _take_uniform(objective, samples)


def _take_text(objective: Objective, samples: Arrays, padding: Padding) -> Data:
    lengths = padding.buckets(objective)
    whole = _take_uniform(objective, padding.cut(samples, lengths[-1]))
    if len(lengths) == 1:
        return whole
    if whole.tasks.ignores:
        objective = objective.expecting_ignored()
    buckets = np.searchsorted(lengths, padding.lengths)

    def take_part(bucket: int) -> Uniform:
        own = rows_of(padding.cut(samples, lengths[bucket]), np.flatnonzero(buckets == bucket))
        return _take_uniform(objective, own)

    def take_at(rows: Array, bucket: int) -> Batch:
        return objective.take(padding.cut(samples.read(rows), lengths[bucket]))

    parts = [take_part(bucket) for bucket in range(len(lengths))]
    return Bucketed(whole, parts, buckets, take_at, parts)


def _take_uniform(objective: Objective, samples: Arrays) -> Uniform:
    if samples.is_large:
        streamed = Streamed(objective, samples)
        streamed.check_values()
        if _ignores_in_part(streamed):
            return _take_uniform(objective.expecting_ignored(), samples)
        return streamed
    batch = objective.take(samples)
    objective.check_values(batch)
    return batch


def take_scored(objective: Objective, samples: Samples) -> Scored:
    if isinstance(samples, Batches):
        return StreamedBatches(objective, samples)
    return take_data(objective, samples)
