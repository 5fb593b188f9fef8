"""Keeping the weights that score best on the validation data."""

import math
from collections.abc import Mapping

from circlet.formats.checkpoints import Best
from circlet.ir import Array
from circlet.ir.blocks import stored_copies
from circlet.training.learner import Learner
from circlet.training.state import assign, uninterrupted
from circlet.training.streaming import Scored

STANDARD_ERRORS = 3
RELATIVE_NOISE = 1e-6
"""A loss that is lower by less than this may differ only by rounding."""


def is_better(new: Mapping[str, float], old: Mapping[str, float]) -> bool:
    """By the accuracy, summed over any outputs that have one, and at a tie by the loss."""
    gain = sum(new[name] - old[name] for name in new if name.startswith("accuracy"))
    if abs(gain) > 1e-12:
        return gain > 0
    return new["loss"] < old["loss"] - RELATIVE_NOISE * abs(old["loss"])


def is_plainly_worse(new: Mapping[str, float], old: Mapping[str, float], samples: int) -> bool:
    """Whether the accuracy, over any outputs that have one, fell by more than chance explains."""
    names = [name for name in new if name.startswith("accuracy")]
    drop = sum(old[name] - new[name] for name in names)
    variance = sum(each[name] * (1 - each[name]) for name in names for each in (new, old))
    return drop > STANDARD_ERRORS * math.sqrt(variance / samples)


class Keeper:
    """The weights that the trainer has at first are the ones to beat."""

    def __init__(self, learner: Learner, held_out: Scored) -> None:
        self._learner, self._held_out = learner, held_out
        self._first = stored_copies(learner.state.weights)
        self._scores = learner.evaluate(held_out)
        self.best: Best | None = None

    def offer(self, epoch: int, scores: Mapping[str, float]) -> None:
        if is_better(scores, self._scores):
            self._scores = dict(scores)
            self.best = Best(epoch, stored_copies(self._learner.state.weights))

    def offer_saved(self, saved: Best) -> None:
        """It is scored again, since the validation data may have changed."""
        current = stored_copies(self._learner.state.weights)
        try:
            self._hold(saved.weights)
            scores = self._learner.evaluate(self._held_out)
            if not is_better(self._scores, scores):  # the trainer may have begun with these
                self._scores, self.best = scores, saved
        finally:
            self._hold(current)

    def restore(self) -> None:
        self._hold(self.best.weights if self.best else self._first)

    def _hold(self, weights: Mapping[str, Array]) -> None:
        with uninterrupted():
            assign(self._learner.state.weights, weights)
