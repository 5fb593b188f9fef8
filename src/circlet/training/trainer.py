"""The Trainer."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from circlet.data.augmentation import Hook
from circlet.data.samples import Arrays, as_arrays, as_samples
from circlet.data.splits import with_validation
from circlet.formats.checkpoints import write_checkpoint
from circlet.formats.weights import bind
from circlet.ir import Array, Model
from circlet.ir.model import check_is_model, missing_weights, require_weights
from circlet.kernels import host_target
from circlet.runtime.profile import KernelTime
from circlet.support.arguments import whole_number
from circlet.support.errors import CircletError, SettingsError
from circlet.support.files import PathLike
from circlet.training.fit.callbacks import Callback, check_callbacks
from circlet.training.fit.feeds import take_fitting_data
from circlet.training.fit.loop import Fitting, History
from circlet.training.fit.resumption import run_settings
from circlet.training.fit.run_folder import (
    DEFAULT_SECONDS,
    check_seconds,
    folder_path,
    read_file_or_folder,
    saved_setup,
)
from circlet.training.fit.schedules import Schedule
from circlet.training.metrics import Metrics
from circlet.training.select.auto import choose_trainable, least_trainable
from circlet.training.select.selection import terms_of
from circlet.training.settings import (
    AUTO,
    SettingArguments,
    Settings,
    Trainable,
    checked_arguments,
    resolve_settings,
    shows_settings,
)
from circlet.training.state import assign, read_optimizer_state, write_optimizer_state
from circlet.training.step.learner import Learner
from circlet.training.step.plan import Plan
from circlet.training.streaming import take_data, take_scored

log = logging.getLogger("circlet")


class Trainer:
    """Trains a model's weights. The model passed in never changes; see `model`.

    A call that fails changes nothing. Calls from several threads take turns.
    """

    @shows_settings
    def __init__(
        self, model: Model, *, threads: int | None = None, **given: Unpack[SettingArguments]
    ) -> None:
        check_is_model(model)
        settings = resolve_settings(model, **checked_arguments(given))
        self._must_choose = settings.trainable == AUTO
        if self._must_choose:
            settings = replace(settings, trainable=least_trainable(model))
        target = host_target(threads)
        self._lock = threading.RLock()
        self._learner = Learner(model, settings, target, is_trial=self._must_choose)
        self._skeleton = model if missing_weights(model.graph) else None
        """With the weights that have arrived so far."""
        if not self._must_choose:
            self._learner.check_budget()
        if self._skeleton is None:
            self._learner.make_ready()

    def _ready(self) -> Learner:
        if self._skeleton:
            require_weights(self._skeleton)
        self._learner.make_ready()
        return self._learner

    @property
    def settings(self) -> Settings:
        """Read-only, since the step is compiled for them. Only `learning_rate` can be set."""
        settings = self._learner.settings
        return replace(settings, trainable=AUTO) if self._must_choose else settings

    @property
    def learning_rate(self) -> float:
        """It can be set between any two steps, at no cost. A schedule multiplies it."""
        return self._learner.settings.optimizer.lr

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        with self._lock:
            self._learner.settings = self._learner.settings.with_learning_rate(rate)

    @property
    def model(self) -> Model:
        """A model with the current weights, rounded to the file's types to run or to be saved."""
        with self._lock:
            return self._skeleton or self._learner.current_model()

    @property
    def losses(self) -> list[str]:
        """The loss of each output. Until labels have settled it, it may be an error to ask."""
        with self._lock:
            return [term.loss for term in self._learner.objective.planned_tasks().terms]

    @property
    def threads(self) -> int:
        return self._learner.engine.planner.target.threads

    @property
    def plan(self) -> Plan:
        """The memory and work of a step at the full batch size."""
        with self._lock:
            self._require_choice()
            return self._learner.plan()

    def _require_choice(self) -> None:
        if self._must_choose:
            raise SettingsError(
                "trainable='auto' chooses from the data, and has seen none yet; call "
                "fit(x, y, epochs=0) first"
            )

    @contextlib.contextmanager
    def _undoing_choice(self) -> Iterator[None]:
        """A call that fails before its first step has not changed what trains, or how."""
        learner, must_choose = self._learner, self._must_choose
        step = learner.progress.counters.step
        try:
            yield
        except CircletError:
            if self._learner.progress.counters.step == step:
                self._learner, self._must_choose = learner, must_choose
            raise

    def _choose(self, sample: Arrays) -> None:
        """Settle `trainable="auto"`."""
        data = take_data(self._ready().objective, sample)
        self._take_choice(choose_trainable(self._learner, data))

    def _follow_run(self, folder: Path) -> None:
        """A run that is resumed keeps what it chose, and the defaults that it began with."""
        self._choose_as_saved(folder)
        learner = self._ready()
        settings = run_settings(learner.model, learner.settings, folder)
        if not self._must_choose and settings != learner.settings:
            self._learner = learner.with_settings(settings)

    def _choose_as_saved(self, checkpoint: Path) -> None:
        if self._must_choose and saved_setup(checkpoint):
            saved = run_settings(self._learner.model, self.settings, checkpoint)
            self._take_choice(saved.trainable)

    def _take_choice(self, trainable: Trainable) -> None:
        old = self._learner
        learner = old.rebuilt(old.model, replace(old.settings, trainable=trainable))
        learner.check_budget()
        self._learner, self._must_choose = learner, False
        log.info("Chose to train %s", ",".join(map(str, terms_of(old.model, trainable))))

    def step(self, x: Any, y: Any = None) -> float:
        """Update the weights once, from all the samples given. Returns the loss from before."""
        with self._lock:
            if not self._must_choose:
                return self._ready().step(x, y)
            with self._undoing_choice():
                self._choose(as_arrays(self._ready().objective.interface, x, y))
                return self._ready().step(x, y)

    def profile(self, x: Any, y: Any = None, steps: int = 20) -> list[KernelTime]:
        """Time each kernel over `steps` steps on the first batch of the data. Nothing changes."""
        steps = whole_number("steps", steps, 1)
        with self._lock:
            self._require_choice()
            objective = self._ready().objective
            data = take_data(objective, as_arrays(objective.interface, x, y))
            rows = np.arange(min(self.settings.batch_size, data.samples))
            return self._learner.profile(data.pick(rows)[0].rows(0, len(rows)), steps)

    def fit(
        self,
        x: Any,
        y: Any = None,
        epochs: int | None = None,
        validation: Any = None,
        *,
        shuffle: bool = True,
        schedule: str | Callable[[float, float], float] | None = None,
        warmup: float = 0.0,
        augment: Hook | None = None,
        patience: int | None = None,
        keep_best: bool = False,
        callbacks: Sequence[Callback] = (),
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = DEFAULT_SECONDS,
    ) -> History:
        """Train for `epochs` more epochs, on arrays or on an iterable of batches.

        Arrays are checked before the first step. `validation` is a pair (x, y), batches, or a
        share of the data to set aside.

        With a `checkpoint` folder the run saves itself there and resumes from there, and `epochs`
        is the run's total, counted from where the trainer stood when the run began.

        Returns lists with a value per epoch that this call finished: "loss", and the validation
        metrics as "val_loss" etc.
        """
        epochs = whole_number("epochs", self.settings.epochs if epochs is None else epochs, 0)
        rates = Schedule(schedule, warmup, epochs) if schedule is not None or warmup else None
        check_callbacks(callbacks)
        if patience is not None:
            whole_number("patience", patience, 1)
        if validation is None and (keep_best or patience):
            raise SettingsError("keep_best and patience need validation data, or a share like 0.2")
        folder = None if checkpoint is None else folder_path(checkpoint)
        check_seconds(checkpoint_seconds)
        with self._lock, self._undoing_choice():
            if folder:
                self._follow_run(folder)
            interface, seed = self._ready().objective.interface, self.settings.seed
            samples = as_samples(interface, x, y)
            samples, validation = with_validation(interface, samples, validation, seed)
            if self._must_choose:
                self._choose(samples.first())
            learner, shuffle = self._ready(), bool(shuffle)
            feed, held_out = take_fitting_data(
                learner, samples, validation, epochs, shuffle, augment
            )
            if rates and not feed.total:
                raise SettingsError("a schedule needs batches that have a length")
            fitting = Fitting(
                learner, feed, held_out, epochs, shuffle, callbacks, rates, patience, keep_best
            )
            return fitting.run_in_folder(folder, checkpoint_seconds) if folder else fitting.run()

    def predict(self, *inputs: Any) -> list[Array]:
        """The model's outputs with the current weights, as `Session.run` gives them."""
        with self._lock:
            return self._ready().predict(inputs)

    def evaluate(self, x: Any, y: Any = None, *, metrics: Metrics = None) -> dict[str, Any]:
        """As `circlet.evaluate`, with the current weights."""
        with self._lock:
            objective = self._ready().objective
            scored = take_scored(objective, as_samples(objective.interface, x, y))
            return self._learner.evaluate(scored, metrics)

    def get_weights(self) -> dict[str, Array]:
        """Copies of the weights in training, in float32 and in the file's layout."""
        with self._lock:
            self._require_choice()
            state = self._ready().state
            return state.learned(state.weights)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace some or all of the weights in training. The optimizer's state stays.

        While a skeleton lacks weights, this takes them instead, frozen or not, as `bind` does.
        """
        with self._lock:
            if self._skeleton:
                self._receive(bind(self._skeleton, weights))
                return
            self._require_choice()
            assign(self._ready().state.weights, self._ready().state.checked(weights, "weight"))

    def _receive(self, model: Model) -> None:
        if missing_weights(model.graph):
            self._skeleton = model
            return
        learner = self._learner.rebuilt(model, self._learner.settings, self._must_choose)
        learner.make_ready()
        self._learner, self._skeleton = learner, None

    def get_optimizer_state(self) -> dict[str, Any]:
        """The "step", and each moment ("m" and "v", or "velocity") as arrays by weight name.

        A quantized model adds the "ranges" of its activations.
        """
        with self._lock:
            self._require_choice()
            return read_optimizer_state(self._ready().state, self._learner.progress)

    def set_optimizer_state(self, state: Mapping[str, Any]) -> None:
        """Replace what `state` holds, in the form that `get_optimizer_state` gives."""
        with self._lock:
            self._require_choice()
            write_optimizer_state(self._ready().state, self._learner.progress, state)

    def reset_optimizer(self) -> None:
        """Zero the moments and the step count."""
        with self._lock:
            self._ready().state.vectors[1:] = 0
            self._learner.progress.counters.step = 0

    def release_memory(self) -> None:
        """Free all but the weights and the optimizer's state, until the next step or prediction."""
        with self._lock:
            self._learner.release_memory()

    def save_checkpoint(self, path: PathLike, format: str = "circlet") -> None:
        """Write the state atomically; `format` may also be "device", "onert" or "onert-micro"."""
        with self._lock:
            self._require_choice()
            write_checkpoint(path, self._ready().snapshot(), self._learner.subject, format)

    def load_checkpoint(self, path: PathLike) -> None:
        """Load a checkpoint of any format, or the newest sound one of a folder; all or nothing."""
        with self._lock, self._undoing_choice():
            self._choose_as_saved(Path(path))
            self._require_choice()
            learner, snapshot = self._ready().reading(partial(read_file_or_folder, path))
            if learner is not self._learner:
                learner.check_budget()
            learner.restore(snapshot)
            self._learner = learner
