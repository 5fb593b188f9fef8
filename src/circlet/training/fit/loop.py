"""The loop over epochs, with or without a checkpoint folder, and the best weights so far."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from circlet.formats.checkpoints import Best, write_checkpoint
from circlet.ir.blocks import stored_copies
from circlet.support.errors import NumericalError
from circlet.training.fit.callbacks import Callback, Checkpointer
from circlet.training.fit.feeds import Feed, TakeAgain
from circlet.training.fit.resumption import Resumption
from circlet.training.fit.run_folder import CheckpointFolder, explaining_divergence
from circlet.training.optimizers import RateSchedule
from circlet.training.step.runner import Runner
from circlet.training.streaming import Scored

RELATIVE_NOISE = 1e-6
"""A loss that is lower by less than this may differ only by rounding."""
SHARES = ("mean_ap", "mean_iou", "accuracy")

log = logging.getLogger("circlet")


def ranking(scores: Mapping[str, float]) -> list[str]:
    """The shares by which models are compared: for each output, the most telling that it has."""
    found: dict[str, str] = {}
    for share in SHARES:
        for name in scores:
            if name.startswith(share):
                found.setdefault(name.removeprefix(share), name)
    return list(found.values())


def accuracy_gain(new: Mapping[str, float], old: Mapping[str, float]) -> float:
    """Summed over any outputs that have an accuracy, or a share that stands in its place."""
    gain = sum(new[name] - old[name] for name in ranking(new))
    return gain if abs(gain) > 1e-12 else 0.0


def is_better(new: Mapping[str, float], old: Mapping[str, float]) -> bool:
    """By the accuracy, and at a tie by the loss."""
    if gain := accuracy_gain(new, old):
        return gain > 0
    return new["loss"] < old["loss"] - RELATIVE_NOISE * abs(old["loss"])


class BestWeights:
    """The weights that the trainer has at first are the ones to beat."""

    def __init__(
        self,
        runner: Runner,
        held_out: Scored,
        by_loss: bool = False,
        known_scores: Mapping[str, float] | None = None,
    ) -> None:
        self._runner, self._held_out, self._by_loss = runner, held_out, by_loss
        self._first = stored_copies(runner.state.model_values)
        self._scores = self._ranked(known_scores or runner.evaluate(held_out))
        self.best: Best | None = None

    def _ranked(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {"loss": scores["loss"]} if self._by_loss else dict(scores)

    def _is_new_best(self, epoch: int, scores: Mapping[str, float]) -> bool:
        return is_better(scores, self._scores)

    def offer(self, epoch: int, scores: Mapping[str, float]) -> None:
        if self._is_new_best(epoch, self._ranked(scores)):
            self._scores = self._ranked(scores)
            self.best = Best(epoch, stored_copies(self._runner.state.model_values))

    def _still_stands(self, scores: Mapping[str, float]) -> bool:
        return not is_better(self._scores, scores)  # the trainer may have begun with these

    def offer_saved(self, saved: Best) -> None:
        """It is scored again, since the validation data may have changed."""
        current = stored_copies(self._runner.state.model_values)
        try:
            self._runner.state.hold(saved.model_values)
            scores = self._ranked(self._runner.evaluate(self._held_out))
            if self._still_stands(scores):
                self._scores, self.best = scores, saved
        finally:
            self._runner.state.hold(current)

    def score_on(self, held_out: Scored) -> None:
        self._held_out = held_out

    def restore(self) -> None:
        self._runner.state.hold(self.best.model_values if self.best else self._first)


class History(dict[str, list[float]]):
    """A list for each metric, with a value for each epoch."""

    best_epoch: int | None = None
    """With `keep_best` or `patience`. None if no epoch beat the weights from before."""


@dataclass(frozen=True)
class Fitting:
    """One call of `Trainer.fit`, with its arguments checked."""

    runner: Runner
    feed: Feed
    held_out: Scored | None
    epochs: int
    shuffle: bool
    callbacks: Sequence[Callback]
    schedule: RateSchedule | None
    patience: int | None
    keep_best: bool
    keeper: BestWeights | None
    take_again: TakeAgain | None = field(default=None, kw_only=True)
    """It gives the data anew if a callback has rewritten it."""

    def run(self) -> History:
        return self._run_from(self.runner.state.progress.epoch)

    def _recorded_settings(self) -> dict[str, Any]:
        return self.runner.settings_in_effect() | {"shuffle": self.shuffle}

    def run_in_folder(self, path: Path, seconds: float, resumption: Resumption) -> History:
        """Start or resume the folder's run, and bring it to `epochs` in all."""
        runner, keeper = self.runner, self.keeper
        with CheckpointFolder(path) as folder, explaining_divergence(path):
            run, best = resumption.enter(runner, folder, self.feed.data, self.epochs, self.shuffle)
            if keeper and best:
                keeper.offer_saved(best)

            def write(file: Path) -> None:
                settings = self._recorded_settings()
                best = keeper.best if keeper else None
                snapshot = replace(runner.state.snapshot(settings), run=run, best=best)
                write_checkpoint(file, snapshot, runner.spec.checkpoint_spec, "circlet")

            try:
                with Checkpointer(folder, write, seconds).around(self.callbacks) as callbacks:
                    return replace(self, callbacks=callbacks)._run_from(run.first_epoch)
            finally:
                resumption.leave(runner.state, run, is_rewound=self.keep_best)

    def _run_from(self, first_epoch: int) -> History:
        history, runner, keeper, current = History(loss=[]), self.runner, self.keeper, self
        try:
            while runner.state.progress.epoch < first_epoch + self.epochs:
                if self._is_out_of_patience(first_epoch):
                    break
                current = current._with_fresh_data() if history["loss"] else current
                for name, value in current._finish_epoch(first_epoch).items():
                    history.setdefault(name, []).append(value)
        except NumericalError:
            if not self.keep_best:
                raise
            log.warning("Training has diverged, and stops here; try a lower learning rate")
        if keeper and self.keep_best:
            keeper.restore()
        history.best_epoch = keeper.best.epoch if keeper and keeper.best else None
        return history

    def _with_fresh_data(self) -> "Fitting":
        taken = self.take_again() if self.take_again else None
        if taken is None:
            return self
        feed, held_out = taken
        if self.keeper and held_out:
            self.keeper.score_on(held_out)
        return replace(self, feed=feed, held_out=held_out)

    def _is_out_of_patience(self, first_epoch: int) -> bool:
        best_epoch = self.keeper.best.epoch if self.keeper and self.keeper.best else first_epoch
        if self.patience is None or self.runner.state.progress.epoch - best_epoch < self.patience:
            return False
        log.info("Stopping early: %d epoch(s) have brought no better score", self.patience)
        return True

    def _finish_epoch(self, first_epoch: int) -> dict[str, float]:
        runner = self.runner
        loss, rate_factor = self._run_steps(runner.state.progress.epoch - first_epoch)
        metrics = {"loss": loss}
        if self.held_out:
            scores = runner.evaluate(self.held_out)
            metrics |= {f"val_{name}": value for name, value in scores.items()}
            if self.keeper:
                self.keeper.offer(runner.state.progress.epoch, scores)
        if self.schedule:
            metrics["lr"] = runner.spec.settings.optimizer.lr * rate_factor
        for callback in self.callbacks:
            callback.on_epoch(runner.state.progress.epoch, metrics)
        return metrics

    def _run_steps(self, epochs_done: int) -> tuple[float, float]:
        """Run what is left of the epoch. Returns its mean loss, and the last factor of the rate."""
        runner, total, rate_factor = self.runner, self.feed.total, 1.0
        for step in self.feed.steps():
            if self.schedule:
                start, end = (epochs_done + done / total for done in (step.start, step.end))
                rate_factor = self.schedule.factor(start, end)
            loss = step.run(rate_factor)
            for callback in self.callbacks:
                callback.on_step(step.end, total, loss)
        progress, samples = runner.state.progress, runner.state.progress.counters.position
        loss = runner.on_step_scale(progress.counters.loss_sum / samples, samples)
        runner.state.start_epoch(progress.epoch + 1, progress.epoch_data)
        return loss, rate_factor
