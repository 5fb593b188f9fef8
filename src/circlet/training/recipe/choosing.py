"""Completing a tuner's recipe: the head's start, the rate, and the shape of the main run."""

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from circlet.support.errors import NumericalError
from circlet.training.fit.loop import is_better
from circlet.training.fit.resumption import data_digest, weights_digest
from circlet.training.fit.run_folder import CheckpointFolder
from circlet.training.labels import has_one_label, has_quantities
from circlet.training.optimizers import RelativeAdam
from circlet.training.recipe import head_fit, head_start, input_gain, rates
from circlet.training.recipe.coverage import RARE_CLASS
from circlet.training.recipe.effort import (
    FINISHING_SHARE,
    FREE_FLOPS,
    MANY_SAMPLES,
    MOST_HEAD_STEPS_ON_MASKS,
    WARMUP_SHARE,
)
from circlet.training.recipe.found_boxes import MOST_LOSS_ERROR, has_boxes
from circlet.training.recipe.found_masks import has_masks
from circlet.training.recipe.head_start import LinearHead, Values
from circlet.training.recipe.hold_out import SHARE
from circlet.training.recipe.language import has_tokens
from circlet.training.recipe.linear_fit import FOLDS
from circlet.training.recipe.main_run import Starts, loss_error
from circlet.training.recipe.merits import calibrated_loss
from circlet.training.recipe.run_folds import cross_validate_run
from circlet.training.recipe.tuner import Tuner
from circlet.training.streaming import Data


@dataclass(frozen=True)
class Choosing:
    tuner: Tuner
    folder: Path | None
    announce: Callable[[str], None]
    spares_held_out: bool = False
    """They have another use after the run, so they must not train at its end."""

    def _note(self, **chosen: Any) -> None:
        self.tuner.recipe = replace(self.tuner.recipe, **chosen)

    def run(self) -> None:
        """The weights are the original ones again afterwards."""
        tuner, wishes = self.tuner, self.tuner.wishes
        if not tuner.searches:
            if tuner.has_new_head and tuner.given_epochs is None and tuner.learning_rate:
                self._fit_head()
            return
        self._fit_head()
        recipe, epochs = tuner.recipe, tuner.recipe.epochs
        is_at_risk = tuner.starts and recipe.keeps_best and not recipe.is_task_new
        rare = tuner.rare_classes(RARE_CLASS) if is_at_risk else []
        if tuner.given_epochs is None and tuner.starts and (rare or not tuner.validation):
            epochs = 0  # nothing could tell whether more than the head should train
        self._note(
            epochs=epochs,
            schedule=wishes.schedule or "cosine",
            warmup=round(WARMUP_SHARE * epochs, 1) if wishes.warmup is None else wishes.warmup,
            rare_classes=rare,
            all_data_after=self._all_data_after(epochs),
        )
        if not tuner.effort.tries_rates:
            self._note(has_usual_rate=True)
        elif epochs and tuner.validation:
            self._try_rates(tuner.validation)
        if recipe.held_rows and recipe.keeps_best and not tuner.starts:
            self._cross_validate_run()

    def _cross_validate_run(self) -> None:
        tuner, distinct = self.tuner, self.tuner.holding.distinct
        steps = math.ceil(
            tuner.recipe.epochs * (1 - SHARE) * len(distinct) / tuner.settings.batch_size
        )
        is_cheap = FOLDS * steps * tuner.effort.step_flops <= FREE_FLOPS
        tasks = tuner.data.tasks
        is_comparable = (has_one_label(tasks) or has_quantities(tasks)) and tasks.forward.can_pad
        if is_cheap and is_comparable and len(distinct) <= head_fit.FEW_SAMPLES:
            self.announce("Cross-validating the run")
            with contextlib.suppress(NumericalError):
                self._note(cross_validation=cross_validate_run(tuner, distinct, steps))

    def _all_data_after(self, epochs: int) -> int | None:
        tuner, finishing = self.tuner, int(FINISHING_SHARE * epochs)
        if not tuner.recipe.held_rows or tuner.wishes.patience:
            return None
        if not tuner.recipe.keeps_best:
            return 0
        if self.spares_held_out:
            return None
        return epochs - finishing if finishing and tuner.data.samples <= MANY_SAMPLES else None

    def _fit_head(self) -> None:
        tuner = self.tuner
        if has_tokens(tuner.data) or tuner.unseen_tokens:
            return  # the best head for the data is one that never gives the unseen tokens
        self.announce("Fitting the last layer")
        self._note(is_task_new=tuner.has_new_head)
        if tuner.linear:
            self._solve_head(tuner.linear)
        elif tuner.head and tuner.has_new_head:
            # Without a budget the frozen layers' results are kept, which makes steps cheap.
            steps = tuner.effort.trial_steps * (3 if tuner.settings.memory else 12)
            if has_masks(tuner.data):  # the loss at each pixel is much of a whole step
                steps = min(steps, MOST_HEAD_STEPS_ON_MASKS)
            rows = tuner.feed.rows
            if values := head_start.stepped(tuner.runner, tuner.head, tuner.samples, rows, steps):
                tuner.starts = Starts(values, values)
                self._note(head_start="stepped")

    def _solve_head(self, linear: LinearHead) -> None:
        tuner, optimizer = self.tuner, self.tuner.settings.optimizer
        distinct, flops = tuner.holding.distinct, tuner.effort.head_flops
        linear = linear.sharing(tuner.feed)
        solved = head_fit.solve(linear, tuner.data, distinct, tuner.feed.rows, flops)
        judged, head_only = solved.cross_validation, solved.starts.head_only
        self._note(is_task_new=tuner.has_new_head or solved.is_task_new)
        if tuner.has_new_head or (judged["gain"] > 0 if judged else self._is_a_gain(head_only)):
            tuner.starts = solved.starts
            self._note(head_start="solved", penalty=[*solved.penalty], cross_validation=judged)
            if linear.link == "identity" and tuner.searches:
                self._amplify(linear, solved)
        if tuner.has_new_head and tuner.searches and isinstance(optimizer, RelativeAdam):
            tuner.set_blank_size(optimizer.blank_size or float(f"{solved.weight_size:.2g}"))

    def _amplify(self, linear: LinearHead, solved: head_fit.Solved) -> None:
        """For the run alone, which still has to beat the head on the features as they were."""
        tuner, state = self.tuner, self.tuner.runner.state
        first = input_gain.amplified(tuner.runner.spec, tuner.samples.inputs, solved.steps)
        if first is None:
            return
        distinct, flops = tuner.holding.distinct, tuner.effort.head_flops
        state.hold(first)
        try:
            again = head_fit.solve(linear, tuner.data, distinct, tuner.feed.rows, flops)
        finally:
            state.start_over()
        start, plain = {**first, **again.starts.head_only}, solved.starts.head_only
        added = self._scores_with(start)["loss"] - self._scores_with(plain)["loss"]
        if input_gain.has_helped(again.steps / solved.steps, added, solved.variance):
            tuner.starts = Starts(plain, start)

    def _scores_with(self, values: Values) -> dict[str, float]:
        runner = self.tuner.runner
        runner.state.hold(values)
        try:
            return runner.evaluate(self.tuner.scored or self.tuner.data)
        finally:
            runner.state.start_over()

    def _is_a_gain(self, values: Values) -> bool:
        before = self.tuner.runner.evaluate(self.tuner.scored or self.tuner.data)
        after = self._scores_with(values)
        return is_better(after, before) or after["loss"] < before["loss"]

    def _try_rates(self, held_out: Data) -> None:
        tuner, folder = self.tuner, self.folder
        start = tuner.starts.of_run if tuner.starts else {}
        scored = tuner.scored or held_out
        trials = rates.Trials(tuner.runner, tuner.feed, scored, start, tuner.effort.trial_steps)
        if tuner.recipe.is_task_new:
            trials = trials._replace(judge=calibrated_loss)
        journal = rates.Journal(folder, self._key(held_out) if folder else "")

        def loss_at(rate: float) -> float:
            if rate not in journal.losses:
                self.announce(f"Trying a rate of {rate:g}")
                journal.add(rate, trials.loss_at(rate))
            return journal.losses[rate]

        with CheckpointFolder(folder) if folder else contextlib.nullcontext():
            found = self._search(loss_at, held_out.samples)
        tuner.learning_rate = found.rate
        self._note(trials=found.trials)

    def _search(self, loss_at: Callable[[float], float], held_out: int) -> rates.Found:
        optimizer, tolerance = self.tuner.settings.optimizer, loss_error(held_out)
        if has_boxes(self.tuner.data.tasks):
            tolerance = min(tolerance, MOST_LOSS_ERROR)
        if self.tuner.recipe.is_task_new:
            found = rates.search(optimizer, loss_at, tolerance)
            lowest = min(loss for _, loss in found.trials)
            if not self.tuner.starts or lowest < (1 - tolerance) * loss_at(0.0):
                return found
            self._note(is_head_enough=True)
            return rates.gentler(optimizer, found)
        # Only a relative rate has a value that is safe for any network.
        is_noisy = self.tuner.linear and held_out < rates.TRUSTED_SAMPLES
        is_blind = is_noisy or self.tuner.unseen_tokens
        if is_blind and isinstance(optimizer, RelativeAdam):
            return rates.cautious_search(optimizer, loss_at, tolerance)
        return rates.search(optimizer, loss_at)

    def _key(self, held_out: Data) -> str:
        """Of all that a trial's loss depends on."""
        import hashlib

        tuner, runner = self.tuner, self.tuner.runner
        parts: list[Any] = [data_digest(tuner.data), data_digest(held_out)]
        parts += [weights_digest(runner.state), runner.spec.checkpoint_spec.fingerprints]
        parts += [runner.settings_in_effect(), repr(tuner.wishes.augment)]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
