"""The loop over epochs, with or without a checkpoint folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from circlet.errors import named_errors
from circlet.formats.checkpoints import write_checkpoint
from circlet.training.callbacks import Callback
from circlet.training.checkpoint_folder import CheckpointFolder, explaining_divergence
from circlet.training.checkpointing import Checkpointer
from circlet.training.features import Features
from circlet.training.learner import Learner
from circlet.training.progress import data_tag
from circlet.training.resuming import enter_run, leave_run
from circlet.training.streaming import Data, take_data

History = dict[str, list[float]]


def take_fitting_data(
    learner: Learner, training: Sequence[Any], validation: Sequence[Any] | None
) -> tuple[Data, Data | None]:
    """Both pairs (x, y), checked against the model, the batch size and the budget."""
    data, held_out = take_data(learner.objective, training[0], training[1]), None
    if validation:
        with named_errors("the validation data"):
            held_out = take_data(learner.objective, validation[0], validation[1], data.tasks)
    learner.check_batch_size(data.tasks)
    for tasks in data.all_tasks:
        learner.reserve(tasks, *(held_out.all_tasks if held_out else ()))
    learner.objective.settle(data.tasks)
    return data, held_out


@dataclass(frozen=True)
class Fitting:
    """One call of `Trainer.fit`, with its data checked."""

    learner: Learner
    data: Data
    held_out: Data | None
    shuffle: bool
    callbacks: Sequence[Callback]

    def run_until(self, last_epoch: int) -> History:
        history: History = {"loss": []}
        has_work = self.learner.progress.epoch < last_epoch
        features = self.learner.features_of(self.data) if has_work else None
        while self.learner.progress.epoch < last_epoch:
            metrics = {"loss": self._run_epoch(features)}
            if self.held_out:
                scores = self.learner.evaluate(self.held_out)
                metrics |= {f"val_{name}": value for name, value in scores.items()}
            for name, value in metrics.items():
                history.setdefault(name, []).append(value)
            for callback in self.callbacks:
                callback.on_epoch(self.learner.progress.epoch, metrics)
        return history

    def run_in_folder(self, path: Path, epochs: int, seconds: float) -> History:
        """Start or resume the folder's run, and bring it to `epochs` in all."""
        learner = self.learner
        with CheckpointFolder(path) as folder, explaining_divergence(path):
            run = enter_run(learner, folder, self.data, epochs, self.shuffle)

            def write(file: Path) -> None:
                settings = learner.settings_in_effect() | {"shuffle": self.shuffle}
                write_checkpoint(file, learner.snapshot(run, settings), learner.subject, "circlet")

            try:
                with Checkpointer(folder, write, seconds).around(self.callbacks) as callbacks:
                    return replace(self, callbacks=callbacks).run_until(run.first_epoch + epochs)
            finally:
                leave_run(learner, run)

    def _run_epoch(self, features: Features | None) -> float:
        """Run the current epoch, or what is left of it, and return its mean loss."""
        learner, data = self.learner, self.data
        total, epoch = data.samples, learner.progress.epoch
        tag = data_tag(data, self.shuffle)
        if learner.progress.epoch_data != tag:
            learner.progress = learner.progress.starting_epoch(epoch, tag)
        order = np.arange(total, dtype=np.int64)
        if self.shuffle:
            np.random.default_rng([learner.progress.seed, epoch]).shuffle(order)
        while (start := learner.progress.counters.position) < total:
            rows = order[start : start + learner.settings.batch_size]
            if features:
                loss = learner.update_from(features, rows)
            else:
                batch, picked = data.pick(rows)
                loss = learner.update(batch, len(rows), picked)
            for callback in self.callbacks:
                callback.on_step(start + len(rows), total, loss)
        loss = learner.on_step_scale(learner.progress.counters.loss_sum / total, total)
        learner.progress = learner.progress.starting_epoch(epoch + 1, tag)
        return loss
