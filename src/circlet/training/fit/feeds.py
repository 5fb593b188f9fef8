"""The steps of an epoch: from arrays, or from the caller's batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from circlet.data.augmentation import RESULT, Hook, augmented
from circlet.data.samples import NO_BATCHES, Arrays, Batches, Samples
from circlet.ir import Array
from circlet.support.errors import DataError, SettingsError, named_errors
from circlet.training.fit.features import Features
from circlet.training.state import data_tag
from circlet.training.step.learner import Learner
from circlet.training.step.objective import Batch, Tasks
from circlet.training.streaming import Data, Scored, take_data, take_scored


class Step(NamedTuple):
    start: int
    end: int
    """How far the epoch has come before and after it, on the scale of the feed's `total`."""
    run: Callable[[], float]


def _augmented(
    learner: Learner, hook: Hook, given: Arrays, like: Tasks, place: Sequence[int]
) -> Batch:
    """`place` tells this batch's random numbers from the others' in the epoch."""
    objective, progress = learner.objective, learner.progress
    rng = np.random.default_rng([progress.seed, progress.epoch, *place])
    given = replace(given, targets=given.targets or objective.take(given).targets)
    changed = augmented(objective.interface, hook, given, rng)
    with named_errors(RESULT):
        batch = objective.take(changed, like, is_augmented=True)
        objective.check_values(batch)
    return batch


def _in_order(learner: Learner, batch: Batch) -> float:
    return learner.update(batch, batch.samples, np.arange(batch.samples, dtype=np.int64))


class ArrayFeed:
    """It can go on within an epoch, and counts samples."""

    def __init__(
        self, learner: Learner, data: Data, source: Arrays, shuffle: bool, hook: Hook | None
    ) -> None:
        self._learner, self.data, self._shuffle, self._hook = learner, data, shuffle, hook
        self._source = source
        self.total = data.samples

    @cached_property
    def _features(self) -> Features | None:
        return self._learner.features_of(self.data)

    def _update(self, rows: Array, start: int) -> float:
        learner = self._learner
        if self._hook:
            given = self._source.read(rows)
            batch = _augmented(learner, self._hook, given, self.data.tasks, (start, 1))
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

    def __init__(self, learner: Learner, batches: Batches, hook: Hook | None, epochs: int) -> None:
        self._learner, self._batches, self._hook = learner, batches, hook
        self.total = batches.total
        self.like = learner.objective.tasks_for(batches.preview(may_start=epochs > 0))
        """Holds the losses that the targets call for, if they were open."""

    def _update(self, given: Arrays, index: int) -> float:
        learner = self._learner
        with named_errors(f"batch {index}"):
            batch = learner.objective.take(given, self.like)
            if self._hook:
                batch = _augmented(learner, self._hook, given, batch.tasks, (index,))
            learner.check_step(batch)
            return _in_order(learner, batch)

    def steps(self) -> Iterator[Step]:
        learner = self._learner
        learner.progress = learner.progress.starting_epoch(learner.progress.epoch, 0)
        for index, given in enumerate(self._batches):
            yield Step(index, index + 1, partial(self._update, given, index))
        if not learner.progress.counters.position:
            raise DataError(NO_BATCHES)


Feed = ArrayFeed | BatchFeed


def _take_validation(
    learner: Learner, samples: Samples | None, like: Tasks | None
) -> Scored | None:
    if samples is None:
        return None
    with named_errors("the validation data"):
        return take_scored(learner.objective, samples, like)


def take_fitting_data(
    learner: Learner,
    samples: Samples,
    validation: Samples | None,
    epochs: int,
    shuffle: bool,
    hook: Hook | None,
) -> tuple[Feed, Scored | None]:
    if hook is not None and not callable(hook):
        raise SettingsError(
            "augment must be a circlet.Augment, or a function (x, y, rng) -> (x, y)"
        )
    if isinstance(samples, Batches):
        if epochs > 1 and not samples.is_repeatable:
            raise SettingsError(
                f"an iterator lasts for one epoch, not {epochs}; pass epochs=1, or batches that "
                "can be gone through again, such as a list or a DataLoader"
            )
        feed = BatchFeed(learner, samples, hook, epochs)
        return feed, _take_validation(learner, validation, feed.like)
    data = take_data(learner.objective, samples)
    if learner.balance_classes(data):
        data = take_data(learner.objective, samples)
    held_out = _take_validation(learner, validation, data.tasks)
    learner.check_batch_size(data.tasks)
    for tasks in data.all_tasks:
        learner.reserve(tasks, *(held_out.all_tasks if held_out else ()))
    learner.objective.settle(data.tasks)
    return ArrayFeed(learner, data, samples, shuffle, hook), held_out
