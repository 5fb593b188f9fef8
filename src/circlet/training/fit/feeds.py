"""The steps of an epoch: from arrays, or from the caller's batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import cached_property, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from circlet.ir import Array
from circlet.support.errors import DataError, SettingsError, named_errors
from circlet.training.augmentation import Hook, augmented
from circlet.training.fit.features import Features
from circlet.training.splits import split
from circlet.training.state import data_tag
from circlet.training.step.learner import Learner
from circlet.training.step.objective import Batch, Tasks
from circlet.training.streaming import Data, RowReader, Scored, take_data

PREVIEWED_BATCHES = 64


class Step(NamedTuple):
    start: int
    end: int
    """How far the epoch has come before and after it, on the scale of the feed's `total`."""
    run: Callable[[], float]


def is_batches(x: Any, y: Any) -> bool:
    """As opposed to the arrays of an autoencoder."""
    if y is not None or isinstance(x, Mapping | str) or hasattr(x, "shape"):
        return False
    if isinstance(x, list | tuple):
        is_pair = bool(x) and isinstance(x[0], list | tuple) and bool(x[0])
        return is_pair and not np.isscalar(x[0][0])
    return isinstance(x, Iterable)


def as_pair(batch: Any) -> tuple[Any, Any]:
    """Inputs alone are an autoencoder's."""
    if not isinstance(batch, list | tuple):
        return batch, None
    if len(batch) not in (1, 2):
        raise DataError(f"a batch must be a pair (x, y), but this one has {len(batch)} parts")
    return batch[0], batch[1] if len(batch) == 2 else None


def peek(batches: Iterable[Any]) -> tuple[tuple[Any, Any], Iterable[Any]]:
    """The first batch, and all of them as they were."""
    iterator = iter(batches)
    first = next(iterator, None)
    if first is None:
        raise DataError("there are no batches; an iterator can be used only once")
    return as_pair(first), itertools.chain([first], iterator) if iterator is batches else batches


def _in_order(learner: Learner, batch: Batch) -> float:
    return learner.update(batch, batch.samples, np.arange(batch.samples, dtype=np.int64))


class ArrayFeed:
    """It can go on within an epoch, and counts samples."""

    def __init__(
        self, learner: Learner, data: Data, given: tuple[Any, Any], shuffle: bool, hook: Hook | None
    ) -> None:
        self._learner, self.data, self._shuffle, self._hook = learner, data, shuffle, hook
        self._reader = RowReader(learner.objective, *given) if hook else None
        self.total = data.samples

    @cached_property
    def _features(self) -> Features | None:
        return self._learner.features_of(self.data)

    def _update(self, rows: Array, start: int) -> float:
        learner = self._learner
        if self._hook and self._reader:
            rng = np.random.default_rng([learner.progress.seed, learner.progress.epoch, start, 1])
            given = self._reader.read(rows)
            batch = augmented(learner.objective, self._hook, given, self.data.tasks, rng)
            learner.reserve(batch.tasks)
            return _in_order(learner, batch)
        if self._features:
            return learner.update_from(self._features, rows)
        batch, picked = self.data.pick(rows)
        return learner.update(batch, len(rows), picked)

    def steps(self) -> Iterator[Step]:
        learner, tag = self._learner, data_tag(self.data, self._shuffle)
        if learner.progress.epoch_data != tag:
            learner.progress = learner.progress.starting_epoch(learner.progress.epoch, tag)
        order = np.arange(self.total, dtype=np.int64)
        if self._shuffle:
            np.random.default_rng([learner.progress.seed, learner.progress.epoch]).shuffle(order)
        while (start := learner.progress.counters.position) < self.total:
            rows = order[start : start + learner.settings.batch_size]
            yield Step(start, start + len(rows), partial(self._update, rows, start))


class BatchFeed:
    """It starts each epoch afresh, and counts batches. `total` is 0 if their number is unknown."""

    data = None

    def __init__(
        self, learner: Learner, batches: Iterable[Any], hook: Hook | None, epochs: int
    ) -> None:
        self._learner, self._batches, self._hook = learner, batches, hook
        try:
            self.total = len(batches) if isinstance(batches, Sized) else 0
        except TypeError:  # a DataLoader over a stream
            self.total = 0
        self.like = learner.objective.tasks_for(self._preview(epochs))
        """Holds the losses that the targets call for, if they were open."""

    def _preview(self, epochs: int) -> Iterator[tuple[Any, Any]]:
        """All of a list, the start of a loader, and one batch of what may not come again."""
        if isinstance(self._batches, list | tuple):
            yield from map(as_pair, self._batches)
        elif self.total:
            yield from map(as_pair, itertools.islice(self._batches, PREVIEWED_BATCHES))
        elif epochs and isinstance(self._batches, Iterator):
            first, self._batches = peek(self._batches)
            yield first

    def _update(self, given: Any, index: int) -> float:
        learner = self._learner
        with named_errors(f"batch {index}"):
            batch = learner.objective.take(*as_pair(given), self.like)
            if self._hook:
                rng = np.random.default_rng([learner.progress.seed, learner.progress.epoch, index])
                rows = RowReader(learner.objective, *as_pair(given)).read(slice(None))
                batch = augmented(learner.objective, self._hook, rows, batch.tasks, rng)
            learner.check_step(batch)
            return _in_order(learner, batch)

    def steps(self) -> Iterator[Step]:
        learner = self._learner
        learner.progress = learner.progress.starting_epoch(learner.progress.epoch, 0)
        for index, given in enumerate(self._batches):
            yield Step(index, index + 1, partial(self._update, given, index))
        if not learner.progress.counters.position:
            raise DataError("there are no batches; an iterator can be used only once")


Feed = ArrayFeed | BatchFeed


class ScoredBatches:
    """The caller's batches, standing in for a Batch of all the validation data."""

    def __init__(self, learner: Learner, batches: Iterable[Any], like: Tasks | None) -> None:
        self._objective = learner.objective
        self._batches = list(batches) if isinstance(batches, Iterator) else batches
        self._like = like or self._objective.tasks_for(map(as_pair, self._batches))
        self.samples = 0
        found: dict[Tasks, None] = {}
        for chunk in self.chunks():
            self._objective.check_values(chunk)
            self.samples += chunk.samples
            found[chunk.tasks] = None
        if not found:
            raise DataError("there are no batches")
        self.all_tasks = list(found)
        self.tasks = self.all_tasks[0]

    def chunks(self) -> Iterator[Batch]:
        for given in self._batches:
            yield self._objective.take(*as_pair(given), self._like)


def with_validation(x: Any, y: Any, validation: Any, seed: int) -> tuple[Any, Any, Any]:
    """Where `validation` is a share, the data with that much set aside."""
    if not isinstance(validation, Real):
        return x, y, validation
    if is_batches(x, y):
        raise SettingsError("a share of batches cannot be set aside; give the validation data")
    training, held_out = split(x, y, float(validation), seed)
    return *training, held_out


def take_scored(learner: Learner, x: Any, y: Any, like: Tasks | None = None) -> Scored:
    if is_batches(x, y):
        return ScoredBatches(learner, x, like)
    return take_data(learner.objective, x, y, like)


def _take_validation(learner: Learner, given: Any, like: Tasks | None) -> Scored | None:
    if given is None:
        return None
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    # Two batches hold an array each for x and y, where a pair would have one for each input.
    first = given[0] if is_pair else None
    holds_inputs = isinstance(first, list) and len(first) == len(learner.model.inputs)
    if is_batches(given, None) and not holds_inputs:
        given = (given, None)
    elif not is_pair:
        raise DataError("validation must be a pair (x, y), batches, or a share such as 0.2")
    with named_errors("the validation data"):
        return take_scored(learner, given[0], given[1], like)


def take_fitting_data(
    learner: Learner, x: Any, y: Any, validation: Any, epochs: int, shuffle: bool, hook: Hook | None
) -> tuple[Feed, Scored | None]:
    if hook is not None and not callable(hook):
        raise SettingsError(
            "augment must be a circlet.Augment, or a function (x, y, rng) -> (x, y)"
        )
    if is_batches(x, y):
        if isinstance(x, Iterator) and epochs > 1:
            raise SettingsError(
                f"an iterator lasts for one epoch, not {epochs}; pass epochs=1, or batches that "
                "can be gone through again, such as a list or a DataLoader"
            )
        feed = BatchFeed(learner, x, hook, epochs)
        return feed, _take_validation(learner, validation, feed.like)
    data = take_data(learner.objective, x, y)
    if learner.balance_classes(data):
        data = take_data(learner.objective, x, y)
    held_out = _take_validation(learner, validation, data.tasks)
    learner.check_batch_size(data.tasks)
    for tasks in data.all_tasks:
        learner.reserve(tasks, *(held_out.all_tasks if held_out else ()))
    learner.objective.settle(data.tasks)
    return ArrayFeed(learner, data, (x, y), shuffle, hook), held_out
