"""Watching a run of `Trainer.fit`."""

from collections.abc import Mapping, Sequence
from typing import Any

from circlet.support.errors import SettingsError


class Callback:
    """Override what you need. An exception raised here stops the run between two steps."""

    def on_step(self, done: int, total: int, loss: float) -> None:
        """After each update; `done` of the epoch's `total` samples have been used.

        With the caller's own batches these count batches, and `total` is 0 if it is unknown.
        """

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        """After each epoch, counted from 1 over the Trainer's life, and its validation."""


def check_callbacks(given: Any) -> None:
    if not isinstance(given, Sequence) or not all(isinstance(each, Callback) for each in given):
        raise SettingsError("callbacks must be a list of circlet.Callback objects")
