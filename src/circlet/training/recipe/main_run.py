"""The run that follows a recipe, and which of its weights count as the best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from circlet.ir import Array
from circlet.ir.blocks import stored_copies
from circlet.training.fit.feeds import ArrayFeed
from circlet.training.fit.loop import (
    BestWeights,
    Fitting,
    History,
    accuracy_gain,
    is_better,
    ranking,
)
from circlet.training.recipe.chance import Scores
from circlet.training.recipe.recipe import KEY, Recipe
from circlet.training.step.runner import Runner
from circlet.training.streaming import Scored

LOSS_ERROR = 0.5
"""The standard error of a difference in loss, times the root of the samples, as a share."""
FEW = 15
"""Too few held-out samples to notice that a known task has suffered."""
CLEAR = 2
"""Standard errors, for one of many comparisons."""


class Starts(NamedTuple):
    """Values for the head."""

    head_only: Mapping[str, Array]
    """The result, unless an epoch beats it."""
    of_run: Mapping[str, Array]


def loss_error(samples: int) -> float:
    return LOSS_ERROR / math.sqrt(samples)


def _gain(new: Scores, old: Scores, samples: int) -> tuple[float, float]:
    """In accuracy and in loss, each in standard errors. Two models share most of their mistakes,
    so a difference varies about as much as one accuracy does."""
    names = ranking(new)
    variance = sum(max(old[name] * (1 - old[name]), 1 / samples) for name in names)
    accuracy = accuracy_gain(new, old) / math.sqrt(variance / samples) if names else 0.0
    scale = loss_error(samples) * max(abs(old["loss"]), 1e-30)
    return accuracy, (old["loss"] - new["loss"]) / scale


class WaryBest(BestWeights):
    """For the few samples that a recipe sets aside, on which the best score is often luck.

    So it leans to the epoch that the rate has decayed for, unless that does worse than the head
    alone did, or clearly worse than an earlier epoch.
    """

    def __init__(
        self,
        runner: Runner,
        held_out: Scored,
        recipe: Recipe,
        prefers_run: bool,
        by_loss: bool = False,
        known_scores: Scores | None = None,
    ) -> None:
        super().__init__(runner, held_out, by_loss, known_scores)
        self._recipe, self._prefers_run = recipe, prefers_run
        self._first_scores = self._scores
        self.last: dict[str, Array] | None = None
        """The weights that `restore` replaced."""

    def _is_new_best(self, epoch: int, scores: Scores) -> bool:
        if epoch == 0:
            return True  # a head start is made only if it helps
        if self.best is None or not is_better(scores, self._first_scores):
            return is_better(scores, self._first_scores)
        accuracy, loss = _gain(scores, self._scores, self._held_out.samples)
        gain = accuracy if ranking(scores) else loss
        is_deciding = epoch in (self._recipe.all_data_after, self._recipe.epochs)
        if self.best.epoch:
            return gain > -CLEAR if is_deciding else is_better(scores, self._scores)
        if self._recipe.rare_classes:
            return False
        if is_deciding and self._prefers_run:
            return gain > -CLEAR
        if is_deciding and self._recipe.is_task_new:
            if self._recipe.is_head_enough:
                return gain > 1 or (gain >= 0 and loss >= 0)
            return gain > 0 or (gain > -1 and loss > -1)
        is_blind = not self._recipe.is_task_new and self._held_out.samples < FEW
        return gain > (-1 if is_deciding and not is_blind else CLEAR)

    def _still_stands(self, scores: Scores) -> bool:
        return True  # the recipe names the samples

    def restore(self) -> None:
        self.last = stored_copies(self._runner.state.model_values)
        super().restore()


@dataclass(frozen=True)
class MainRun(Fitting):
    feed: ArrayFeed
    recipe: Recipe
    starts: Starts | None
    rewinds_to: int | None = None
    """An epoch after which the held-out samples trained, in a run that has been extended."""

    @property
    def is_finishing(self) -> bool:
        """Whether the held-out samples train too. They do only if the run was the best by then."""
        after, best = self.recipe.all_data_after, self.keeper and self.keeper.best
        return after == 0 or bool(best and best.epoch == after)

    def _recorded_settings(self) -> dict[str, Any]:
        return super()._recorded_settings() | {KEY: self.recipe.as_dict()}

    def _run_from(self, first_epoch: int) -> History:
        state, keeper = self.runner.state, self.keeper
        if self.starts and not state.progress.counters.step:
            state.hold(self.starts.head_only)
            if keeper and self.held_out:
                keeper.offer(0, self.runner.evaluate(self.held_out))
            if self.epochs:
                state.hold(self.starts.of_run)
        if keeper and keeper.best and keeper.best.epoch == self.rewinds_to:
            state.hold(keeper.best.model_values)
            state.start_epoch(state.progress.epoch, 0)
        return super()._run_from(first_epoch)

    def _finish_epoch(self, first_epoch: int) -> dict[str, float]:
        if self.is_finishing:
            self.feed.use_all_rows()
            if self.keeper:  # scores on the held-out samples no longer mean anything
                return Fitting._finish_epoch(replace(self, held_out=None), first_epoch)
        return super()._finish_epoch(first_epoch)
