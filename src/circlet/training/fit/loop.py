"""The loop over epochs, with or without a checkpoint folder, and the best weights so far."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from circlet.formats.checkpoints import Best, write_checkpoint
from circlet.ir import Array
from circlet.ir.blocks import stored_copies
from circlet.support.errors import NumericalError
from circlet.training.fit.callbacks import Callback
from circlet.training.fit.feeds import Feed
from circlet.training.fit.resumption import enter_run, leave_run
from circlet.training.fit.run_folder import Checkpointer, CheckpointFolder, explaining_divergence
from circlet.training.fit.schedules import Schedule
from circlet.training.state import assign, uninterrupted
from circlet.training.step.learner import Learner
from circlet.training.streaming import Scored

STANDARD_ERRORS = 3
PLAIN_RISE = 0.1
RELATIVE_NOISE = 1e-6
"""A loss that is lower by less than this may differ only by rounding."""

log = logging.getLogger("circlet")


def is_better(new: Mapping[str, float], old: Mapping[str, float]) -> bool:
    """By the accuracy, summed over any outputs that have one, and at a tie by the loss."""
    gain = sum(new[name] - old[name] for name in new if name.startswith("accuracy"))
    if abs(gain) > 1e-12:
        return gain > 0
    return new["loss"] < old["loss"] - RELATIVE_NOISE * abs(old["loss"])


def is_plainly_worse(new: Mapping[str, float], old: Mapping[str, float], samples: int) -> bool:
    """Whether the accuracy fell by more than chance explains; or without one, the loss rose."""
    names = [name for name in new if name.startswith("accuracy")]
    if not names:
        return new["loss"] > old["loss"] + PLAIN_RISE * abs(old["loss"])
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


class History(dict[str, list[float]]):
    """A list for each metric, with a value for each epoch."""

    best_epoch: int | None = None
    """With `keep_best` or `patience`. None if no epoch beat the weights from before."""


@dataclass(frozen=True)
class Fitting:
    """One call of `Trainer.fit`, with its arguments checked."""

    learner: Learner
    feed: Feed
    held_out: Scored | None
    epochs: int
    shuffle: bool
    callbacks: Sequence[Callback]
    schedule: Schedule | None
    patience: int | None
    keep_best: bool

    def _keeper(self) -> Keeper | None:
        is_wanted = self.keep_best or self.patience is not None
        return Keeper(self.learner, self.held_out) if is_wanted and self.held_out else None

    def run(self) -> History:
        return self._run_from(self.learner.progress.epoch, self._keeper())

    def run_in_folder(self, path: Path, seconds: float) -> History:
        """Start or resume the folder's run, and bring it to `epochs` in all."""
        learner, keeper = self.learner, self._keeper()
        with CheckpointFolder(path) as folder, explaining_divergence(path):
            run, best = enter_run(learner, folder, self.feed.data, self.epochs, self.shuffle)
            if keeper and best:
                keeper.offer_saved(best)

            def write(file: Path) -> None:
                settings = learner.settings_in_effect() | {"shuffle": self.shuffle}
                best = keeper.best if keeper else None
                snapshot = replace(learner.snapshot(run, settings), best=best)
                write_checkpoint(file, snapshot, learner.subject, "circlet")

            try:
                with Checkpointer(folder, write, seconds).around(self.callbacks) as callbacks:
                    return replace(self, callbacks=callbacks)._run_from(run.first_epoch, keeper)
            finally:
                leave_run(learner, run, is_rewound=self.keep_best)

    def _run_from(self, first_epoch: int, keeper: Keeper | None) -> History:
        history, learner = History(loss=[]), self.learner
        try:
            while learner.progress.epoch < first_epoch + self.epochs:
                if self._is_out_of_patience(first_epoch, keeper):
                    break
                for name, value in self._finish_epoch(first_epoch, keeper).items():
                    history.setdefault(name, []).append(value)
        except NumericalError:
            if not self.keep_best:
                raise
            log.warning("Training has diverged, and stops here; try a lower learning rate")
        finally:
            learner.rate_factor = 1.0
        if keeper and self.keep_best:
            keeper.restore()
        history.best_epoch = keeper.best.epoch if keeper and keeper.best else None
        return history

    def _is_out_of_patience(self, first_epoch: int, keeper: Keeper | None) -> bool:
        best_epoch = keeper.best.epoch if keeper and keeper.best else first_epoch
        if self.patience is None or self.learner.progress.epoch - best_epoch < self.patience:
            return False
        log.info("Stopping early: %d epoch(s) have brought no better score", self.patience)
        return True

    def _finish_epoch(self, first_epoch: int, keeper: Keeper | None) -> dict[str, float]:
        learner = self.learner
        metrics = {"loss": self._run_steps(learner.progress.epoch - first_epoch)}
        if self.held_out:
            scores = learner.evaluate(self.held_out)
            metrics |= {f"val_{name}": value for name, value in scores.items()}
            if keeper:
                keeper.offer(learner.progress.epoch, scores)
        if self.schedule:
            metrics["lr"] = learner.rate
        for callback in self.callbacks:
            callback.on_epoch(learner.progress.epoch, metrics)
        return metrics

    def _run_steps(self, epochs_done: int) -> float:
        """Run the current epoch, or what is left of it, and return its mean loss."""
        learner, total = self.learner, self.feed.total
        for step in self.feed.steps():
            if self.schedule:
                start, end = (epochs_done + done / total for done in (step.start, step.end))
                learner.rate_factor = self.schedule.factor(start, end)
            loss = step.run()
            for callback in self.callbacks:
                callback.on_step(step.end, total, loss)
        progress, samples = learner.progress, learner.progress.counters.position
        loss = learner.on_step_scale(progress.counters.loss_sum / samples, samples)
        learner.progress = progress.starting_epoch(progress.epoch + 1, progress.epoch_data)
        return loss
