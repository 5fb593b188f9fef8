"""The steps of an epoch: from arrays, or from the caller's batches."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from circlet.data.augmentation import RESULT, Hook, augmented
from circlet.data.samples import NO_BATCHES, Arrays, Batches, Samples
from circlet.data.sound_augmentation import Augmentation, ClipAugment
from circlet.ir import Array
from circlet.support.errors import DataError, SettingsError, named_errors
from circlet.training.fit.bucket_steps import BucketSteps
from circlet.training.fit.read_ahead import ReadAhead, window_rows
from circlet.training.fit.rewritten import Watch
from circlet.training.step.features import Features
from circlet.training.step.objective import Batch
from circlet.training.step.runner import Runner
from circlet.training.streaming import (
    Bucketed,
    Data,
    Scored,
    Streamed,
    sample_bytes,
    take_data,
    take_scored,
)

TAGGED_ROWS = 64

Update = Callable[[int, int, float], float]
"""From a step's start and stop in an order of rows, and a factor for the rate, to the loss."""


class Step(NamedTuple):
    start: int
    end: int
    """How far the epoch has come before and after it, on the scale of the feed's `total`."""
    run: Callable[[float], float]
    """From a factor for the learning rate to the loss."""


def _data_tag(data: Data, shuffle: bool) -> int:
    """Cheaply tells whether a position within an epoch refers to this data, in this order."""
    tag = zlib.crc32(f"{data.samples} {bool(shuffle)}".encode())
    if isinstance(data, Bucketed):
        tag = zlib.crc32(data.buckets.tobytes(), tag)
    batch, rows = data.pick(np.arange(0, data.samples, data.samples // TAGGED_ROWS + 1))
    for array in batch.arrays:
        for row in rows:
            tag = zlib.crc32(array[row : row + 1].tobytes(), tag)
    return tag


def _augmented(runner: Runner, hook: Augmentation, given: Arrays, place: Sequence[int]) -> Batch:
    """`place` tells this batch's random numbers from the others' in the epoch."""
    objective, progress = runner.spec.objective, runner.state.progress
    rng = np.random.default_rng([progress.seed, progress.epoch, *place])
    if isinstance(hook, ClipAugment):
        changed = hook.changed(given, rng)
    else:
        given = replace(given, targets=given.targets or objective.take(given).targets)
        changed = augmented(objective.interface, hook, given, rng)
    with named_errors(RESULT):
        batch = objective.take(changed, is_augmented=True)
        objective.check_values(batch)
    return batch


def _in_order(runner: Runner, batch: Batch, rate_factor: float) -> float:
    rows = np.arange(batch.samples, dtype=np.int64)
    return runner.update(batch, batch.samples, rows, rate_factor)


class ArrayFeed:
    """It can go on within an epoch, and counts samples."""

    def __init__(
        self,
        runner: Runner,
        data: Data,
        source: Arrays,
        shuffle: bool,
        hook: Augmentation | None,
        is_reused: bool = True,
    ) -> None:
        """Features are kept only if the data `is_reused`."""
        self._runner, self.data, self._shuffle, self._hook = runner, data, shuffle, hook
        self._source, self._is_reused = source, is_reused
        self.use_all_rows()

    def use_all_rows(self) -> None:
        self.rows: Array = np.arange(self.data.samples, dtype=np.int64)
        """Those that train."""

    @property
    def total(self) -> int:
        return len(self.rows)

    @cached_property
    def features(self) -> Features | None:
        """Augmented samples are new in each step, and so have none."""
        if self._hook or isinstance(self.data, Bucketed):
            return None
        return self._runner.features.for_training(self.data, self._is_reused)

    @cached_property
    def bucket_features(self) -> list[Features]:
        """Text has these in the place of `features`: one for each bucket, or none."""
        if self._hook or not isinstance(self.data, Bucketed):
            return []
        return self._runner.features.for_buckets(self.data, None, self._is_reused)

    def _window_rows(self) -> int:
        source, batch_size = self._source, self._runner.spec.settings.batch_size
        is_mapped = any(isinstance(array, np.memmap) for array in source.inputs + source.targets)
        is_slow = is_mapped or source.is_large
        return window_rows(sample_bytes(source), batch_size) if is_slow else batch_size

    def _augmenting(self, hook: Augmentation, order: Array, by_step: bool) -> Update:
        runner, ahead = self._runner, ReadAhead(self._source.read, order, self._window_rows())

        def update(start: int, stop: int, rate_factor: float) -> float:
            window, picked = ahead.pick(start, stop)
            place = start // (stop - start) if by_step else start
            batch = _augmented(runner, hook, window.read(picked), (place, 1))
            runner.reserve(batch.tasks)
            return _in_order(runner, batch, rate_factor)

        return update

    def _from_features(self, features: Features, order: Array) -> Update:
        runner, ahead = self._runner, ReadAhead(features.read, order, features.window_rows)
        plain = self._plain(order)

        def update(start: int, stop: int, rate_factor: float) -> float:
            window, picked = ahead.pick(start, stop)
            if window is None:
                return plain(start, stop, rate_factor)
            return runner.update_from(window, picked, rate_factor)

        return update

    def _plain(self, order: Array) -> Update:
        runner, data = self._runner, self.data
        ahead = ReadAhead(lambda rows: data.pick(rows)[0], order, self._window_rows())

        def update(start: int, stop: int, rate_factor: float) -> float:
            is_held = isinstance(data, Batch)
            batch, picked = data.pick(order[start:stop]) if is_held else ahead.pick(start, stop)
            return runner.update(batch, len(picked), picked, rate_factor)

        return update

    def updating(self, order: Array, by_step: bool = False) -> Update:
        """For steps that go through these rows. Augmentation draws its random numbers by a step's
        place in the order, or else `by_step`, by its number."""
        if self._hook:
            return self._augmenting(self._hook, order, by_step)
        if isinstance(self.data, Bucketed):
            steps = BucketSteps(self._runner, self.data, self.bucket_features, order, self._shuffle)
            return steps.update
        return self._from_features(self.features, order) if self.features else self._plain(order)

    def steps(self) -> Iterator[Step]:
        state, tag = self._runner.state, _data_tag(self.data, self._shuffle)
        if state.progress.epoch_data != tag:
            state.start_epoch(state.progress.epoch, tag)
        order = self.rows.copy()
        if self._shuffle:
            np.random.default_rng([state.progress.seed, state.progress.epoch]).shuffle(order)
        update = self.updating(order)
        while (start := state.progress.counters.position) < self.total:
            stop = min(start + self._runner.spec.settings.batch_size, self.total)
            yield Step(start, stop, partial(update, start, stop))


class BatchFeed:
    """It starts each epoch afresh, and counts batches. `total` is 0 if their number is unknown."""

    data = None

    def __init__(self, runner: Runner, batches: Batches, hook: Hook | None) -> None:
        self._runner, self._batches, self._hook = runner, batches, hook
        self.total = batches.total

    def _update(self, given: Arrays, index: int, rate_factor: float) -> float:
        runner = self._runner
        with named_errors(f"batch {index}"):
            batch = runner.take_step(given)
            if self._hook:
                batch = _augmented(runner, self._hook, given, (index,))
            runner.check_step(batch)
            return _in_order(runner, batch, rate_factor)

    def steps(self) -> Iterator[Step]:
        state = self._runner.state
        state.start_epoch(state.progress.epoch, 0)
        first_step = state.progress.counters.step
        for index, given in enumerate(self._batches):
            yield Step(index, index + 1, partial(self._update, given, index))
        if not state.progress.counters.position:
            raise DataError(NO_BATCHES)
        if state.progress.counters.step == first_step:
            state.start_epoch(state.progress.epoch, 0)
            raise DataError("every label of every batch is one to ignore, so there is no loss")


Feed = ArrayFeed | BatchFeed
TakeAgain = Callable[[], tuple[Feed, Scored | None] | None]


def check_feed(samples: Samples, epochs: int, hook: Hook | None) -> None:
    if hook is not None and not callable(hook):
        raise SettingsError(
            "augment must be a circlet.Augment, or a function (x, y, rng) -> (x, y)"
        )
    if isinstance(samples, Batches) and epochs > 1 and not samples.is_repeatable:
        raise SettingsError(
            f"an iterator lasts for one epoch, not {epochs}; pass epochs=1, or batches that "
            "can be gone through again, such as a list or a DataLoader"
        )


def _take_validation(runner: Runner, samples: Samples | None) -> Scored | None:
    if samples is None:
        return None
    with named_errors("the validation data"):
        return take_scored(runner.spec.objective, samples)


def scored_often(runner: Runner, scored: Scored, data: Data, is_reused: bool = True) -> Scored:
    """What to score while `data` trains. The caller's batches may differ in every pass, so only
    arrays have their features kept."""
    if isinstance(scored, Bucketed):
        parts = runner.features.for_buckets(scored, data.tasks.train, is_reused) or scored.parts
        runner.compile_buckets([part.tasks.evaluate for part in parts])
        return replace(scored, scored_parts=parts)
    if not isinstance(scored, Batch | Streamed):
        return scored
    return runner.features.for_scoring(scored, data.tasks.train, is_reused) or scored


def take_fitting_data(
    runner: Runner,
    samples: Samples,
    validation: Samples | None,
    shuffle: bool,
    hook: Hook | None,
    epochs: int,
) -> tuple[Feed, Scored | None]:
    if isinstance(samples, Batches):
        feed, held_out = BatchFeed(runner, samples, hook), _take_validation(runner, validation)
        # Under a budget the halves follow the plan of a step, and no step is known yet.
        if isinstance(held_out, Batch | Streamed) and runner.spec.settings.memory is None:
            held_out = scored_often(runner, held_out, held_out, epochs > 1)
        return feed, held_out
    data = take_data(runner.spec.objective, samples)
    held_out = _take_validation(runner, validation)
    runner.prepare(data, held_out)
    held_out = held_out and scored_often(runner, held_out, data, epochs > 1)
    return ArrayFeed(runner, data, samples, shuffle, hook, epochs > 1), held_out


def retaking(
    runner: Runner, samples: Samples, validation: Samples | None, shuffle: bool, hook: Hook | None
) -> TakeAgain:
    """A function that takes the data again, if its arrays have changed since it was last called."""
    held = [each for each in (samples, validation) if isinstance(each, Arrays)]
    watch = Watch([(each.inputs, each.targets) for each in held])

    def take_again() -> tuple[Feed, Scored | None] | None:
        if not watch.has_changed():
            return None
        return take_fitting_data(runner, samples, validation, shuffle, hook, epochs=2)

    return take_again
