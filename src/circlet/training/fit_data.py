"""Checking what `Trainer.fit` is given against the model, the batch size and the budget."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

from circlet.errors import DataError, SettingsError, named_errors
from circlet.training.augmenting import Hook
from circlet.training.feeds import ArrayFeed, BatchFeed, Feed, ScoredBatches, is_batches
from circlet.training.learner import Learner
from circlet.training.objective import Tasks
from circlet.training.splitting import split
from circlet.training.streaming import Scored, take_data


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
