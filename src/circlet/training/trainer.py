"""The Trainer."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from circlet.data.augmentation import Hook
from circlet.data.samples import Samples, as_arrays, as_samples, as_samples_for, outputs_left_out
from circlet.data.splits import with_validation
from circlet.formats.checkpoints import write_checkpoint
from circlet.ir import FLOAT32, Array, Model
from circlet.ir.blocks import release
from circlet.ir.model import check_is_model, missing_weights, require_weights
from circlet.kernels import host_target
from circlet.runtime.caches import as_data_asks, as_settings_ask, with_cache_like
from circlet.runtime.interface import Interface
from circlet.runtime.profile import KernelTime
from circlet.support.arguments import check_switches, whole_number
from circlet.support.errors import CircletError, SettingsError
from circlet.support.files import PathLike
from circlet.support.lazy import importing
from circlet.training.fit.callbacks import DEFAULT_SECONDS, Callback, check_callbacks, check_seconds
from circlet.training.fit.feeds import check_feed, retaking, take_fitting_data
from circlet.training.fit.loop import BestWeights, Fitting, History
from circlet.training.fit.resumption import (
    Resumption,
    read_fitting,
    read_into_trainer,
    run_settings,
    with_run_ranges,
    with_run_settings,
    with_saved_outputs,
)
from circlet.training.fit.run_folder import folder_path
from circlet.training.metrics import Metrics, evaluate_within, scoring_objective
from circlet.training.optimizers import RateSchedule
from circlet.training.resolution import decided_by, resolve
from circlet.training.select.selection import terms_of
from circlet.training.settings import (
    SettingArguments,
    Settings,
    checked_arguments,
    resolve_settings,
    shows_settings,
)
from circlet.training.state import copies
from circlet.training.step.outputs import training_interface
from circlet.training.step.plan import Plan, check_budget, plan_step, planner_for
from circlet.training.step.runner import Runner
from circlet.training.step.spec import StepSpec, specify
from circlet.training.streaming import take_data, take_scored

SPARE_BYTES = 4 << 20

log = logging.getLogger("circlet")


class _Skeleton(NamedTuple):
    """All that a Trainer holds while its model lacks weights."""

    model: Model
    settings: Settings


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
        self._target = host_target(threads)
        self._lock = threading.RLock()
        self._resumption = Resumption()
        self._held = self._started(model, settings)
        if isinstance(self._held, _Skeleton):  # its settings are refused as early as any model's
            spec = self._spec()
            check_budget(spec, planner_for(spec, self._target))

    def _started(self, model: Model, settings: Settings) -> Runner | _Skeleton:
        if settings.outputs is None:
            model = as_settings_ask(model, settings.loss, settings.loss_weights)
        if missing_weights(model.graph):
            return _Skeleton(model, settings)
        return Runner.start(resolve(model, settings), self._target)

    @property
    def _runner(self) -> Runner:
        if isinstance(self._held, _Skeleton):
            require_weights(self._held.model)
        assert isinstance(self._held, Runner)
        return self._held

    @property
    def _chosen(self) -> Runner:
        """For all that depends on which weights train."""
        self._runner.spec.require("trainable")
        return self._runner

    def _spec(self) -> StepSpec:
        return self._held.spec if isinstance(self._held, Runner) else resolve(*self._held)

    def _go_on_with(self, spec: StepSpec) -> Runner:
        old = self._runner.spec
        if spec is not old:
            self._held = self._runner.continued(spec)
        if "trainable" in old.assumed - spec.assumed:
            terms = terms_of(spec.model, spec.settings.trainable)
            log.info("Chose to train %s", ",".join(map(str, terms)))
        return self._runner

    def _decide(self, sample: Samples, may_start: bool = True) -> Runner:
        return self._go_on_with(decided_by(self._runner.spec, sample, self._target, may_start))

    def _leaving_out(self, names: frozenset[str]) -> Interface:
        return self._go_on_with(self._runner.spec.leaving_out(names)).spec.interface

    def _taking_cache(self, x: Any, y: Any) -> Runner:
        spec = self._runner.spec
        model = as_data_asks(spec.model, x, y if spec.settings.outputs is None else None)
        return self._go_on_with(spec if model is spec.model else specify(model, spec.settings))

    def _samples(self, x: Any, y: Any) -> Samples:
        self._taking_cache(x, y)
        return as_samples_for(self._runner.spec.interface, x, y, self._leaving_out)

    @contextlib.contextmanager
    def _keeping_spec_on_failure(self) -> Iterator[None]:
        """A call that fails before its first step has not changed what trains, or how."""
        runner = self._runner
        step = runner.state.progress.counters.step
        try:
            yield
        except CircletError:
            if self._runner.state.progress.counters.step == step:
                self._held = runner
            raise

    @property
    def settings(self) -> Settings:
        """Read-only, since the step is compiled for them. Only `learning_rate` can be set."""
        held = self._held
        return held.spec.settings if isinstance(held, Runner) else held.settings

    @property
    def learning_rate(self) -> float:
        """It can be set between any two steps, at no cost. A schedule multiplies it."""
        return self.settings.optimizer.lr

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        with self._lock:
            if isinstance(self._held, Runner):
                self._held.set_learning_rate(rate)
            else:
                self._held = _Skeleton(self._held.model, self.settings.with_learning_rate(rate))

    @property
    def model(self) -> Model:
        """A model with the current weights, rounded to the file's types to run or to be saved."""
        with self._lock:
            return self._held.state.model() if isinstance(self._held, Runner) else self._held.model

    @property
    def losses(self) -> list[str]:
        """The loss of each output. Until labels have decided it, it may be an error to ask."""
        with self._lock:
            return [term.loss for term in self._spec().planned_tasks().terms]

    @property
    def threads(self) -> int:
        return self._target.threads

    @property
    def plan(self) -> Plan:
        """The memory and work of a step at the full batch size."""
        with self._lock:
            spec = self._spec()
            spec.require("trainable")
            if isinstance(self._held, Runner):
                return plan_step(spec, self._held.engine.planner)
            return plan_step(spec, planner_for(spec, self._target))

    def prepare(self, x: Any, y: Any = None) -> None:
        """Check the data as `fit` does, and let it decide what the settings leave to it."""
        with self._lock, self._keeping_spec_on_failure():
            samples = self._samples(x, y)
            take_fitting_data(self._decide(samples, may_start=False), samples, None, False, None, 0)

    def step(self, x: Any, y: Any = None) -> float:
        """Update the weights once, from all the samples given. Returns the loss from before."""
        with self._lock:
            runner = self._taking_cache(x, y)
            if len(runner.spec.interface.offered_outputs) > 1:
                self._leaving_out(outputs_left_out(runner.spec.interface, x, y))
                runner = self._runner
            if not runner.spec.assumed:
                return runner.step(x, y)
            runner.spec.require("class_weights")
            with self._keeping_spec_on_failure():
                return self._decide(as_arrays(runner.spec.interface, x, y)).step(x, y)

    def profile(self, x: Any, y: Any = None, steps: int = 20) -> list[KernelTime]:
        """Time each kernel over `steps` steps on the first batch of the data. Nothing changes."""
        steps = whole_number("steps", steps, 1)
        with self._lock:
            self._leaving_out(outputs_left_out(self._chosen.spec.interface, x, y))
            spec = self._chosen.spec
            data = take_data(spec.objective, as_arrays(spec.interface, x, y))
            rows = np.arange(min(spec.settings.batch_size, data.samples))
            return self._runner.profile(data.pick(rows)[0].rows(0, len(rows)), steps)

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
        rates = RateSchedule(schedule, warmup, epochs) if schedule is not None or warmup else None
        check_callbacks(callbacks)
        check_switches(keep_best=keep_best, shuffle=shuffle)
        if patience is not None:
            whole_number("patience", patience, 1)
        if validation is None and (keep_best or patience):
            raise SettingsError("keep_best and patience need validation data, or a share like 0.2")
        folder = None if checkpoint is None else folder_path(checkpoint)
        check_seconds(checkpoint_seconds)
        with self._lock, self._keeping_spec_on_failure():
            if folder:
                self._held = with_run_settings(self._runner, folder)
                self._held = with_run_ranges(self._runner, folder)
            samples = self._samples(x, y)
            interface, seed = self._runner.spec.interface, self.settings.seed
            samples, validation = with_validation(interface, samples, validation, seed)
            check_feed(samples, epochs, augment)
            runner, shuffle = self._decide(samples, may_start=epochs > 0), bool(shuffle)
            feed, held_out = take_fitting_data(
                runner, samples, validation, shuffle, augment, epochs
            )
            if rates and not feed.total:
                raise SettingsError("a schedule needs batches that have a length")
            is_ranked = keep_best or patience is not None
            keeper = BestWeights(runner, held_out) if held_out and is_ranked else None
            fitting = Fitting(
                runner,
                feed,
                held_out,
                epochs,
                shuffle,
                callbacks,
                rates,
                patience,
                keep_best,
                keeper,
            )
            if callbacks:
                take_again = retaking(runner, samples, validation, shuffle, augment)
                fitting = replace(fitting, take_again=take_again)
            if folder:
                return fitting.run_in_folder(folder, checkpoint_seconds, self._resumption)
            return fitting.run()

    def predict(self, *inputs: Any) -> list[Array]:
        """The model's outputs with the current weights, as `Session.run` gives them."""
        with self._lock:
            return self._runner.predict(inputs)

    def evaluate(self, x: Any, y: Any = None, *, metrics: Metrics = None) -> dict[str, Any]:
        """As `circlet.evaluate`, with the current weights."""
        with self._lock:
            samples = self._samples(x, y)
            scored = take_scored(self._runner.spec.objective, samples)
            return self._runner.evaluate(scored, metrics)

    def get_weights(self) -> dict[str, Array]:
        """Copies of the weights in training, in float32 and in the file's layout."""
        with self._lock:
            return copies(self._chosen.state.weights)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace some or all of the weights in training. The optimizer's state stays.

        While a skeleton lacks weights, this takes them instead, frozen or not, as `bind` does.
        """
        with self._lock:
            if isinstance(self._held, Runner):
                self._chosen.state.set_weights(weights)
            else:
                with importing():
                    from circlet.formats.weights.skeleton import bind

                self._held = self._started(bind(self._held.model, weights), self.settings)

    def get_optimizer_state(self) -> dict[str, Any]:
        """The "step", and each moment ("m" and "v", or "velocity") as arrays by weight name.

        A quantized model adds the "ranges" of its activations.
        """
        with self._lock:
            return self._chosen.state.optimizer_state()

    def set_optimizer_state(self, state: Mapping[str, Any]) -> None:
        """Replace what `state` holds, in the form that `get_optimizer_state` gives."""
        with self._lock:
            runner = self._chosen
            runner.state.set_optimizer_state(state)
            self._go_on_with(runner.spec.for_ranges(runner.state.ranges))

    def reset_optimizer(self) -> None:
        """Zero the moments and the step count."""
        with self._lock:
            self._runner.state.reset_optimizer()

    def _release_memory(self) -> None:
        """Free all but the weights and the optimizer's state, until the next step or prediction."""
        with self._lock:
            if isinstance(self._held, Runner):
                self._held.release_memory()

    def save_checkpoint(self, path: PathLike, format: str = "circlet") -> None:
        """Write the state atomically; `format` may also be "device", "onert" or "onert-micro"."""
        with self._lock:
            runner = self._chosen
            snapshot = runner.state.snapshot(runner.settings_in_effect())
            write_checkpoint(path, snapshot, runner.spec.checkpoint_spec, format)

    def load_checkpoint(self, path: PathLike) -> None:
        """Load a checkpoint of any format, or the newest sound one of a folder; all or nothing."""
        with self._lock, self._keeping_spec_on_failure():
            spec = with_saved_outputs(self._runner.spec, Path(path))
            if "trainable" in spec.assumed:  # the checkpoint brings the choice back
                trainable = run_settings(spec.model, spec.settings, Path(path)).trainable
                spec = spec.with_settings(replace(spec.settings, trainable=trainable))
                spec.require("trainable")
            spec, snapshot = read_fitting(spec, partial(read_into_trainer, path))
            spec = spec.for_ranges(snapshot.ranges)
            self._go_on_with(spec).state.restore(snapshot, spec.settings.seed)


def interface_like(trainer: Trainer, model: Model) -> Interface:
    """For another model, with the outputs that the trainer has targets for."""
    spec = trainer._spec()
    model = with_cache_like(model, spec.model)
    return training_interface(model, spec.settings.outputs, left_out=spec.interface.left_out)


def score_like(
    trainer: Trainer, model: Model, x: Any, y: Any = None, metrics: str | None = None
) -> dict[str, Any]:
    """Score another model, such as the saved one, with the trainer's losses and in its memory."""
    settings, asked = trainer.settings, ["samples", metrics or "samples"]
    losses, weights = trainer.losses, settings.loss_weights
    plan = trainer.plan
    # What the trainer frees also has to hold the model's own copy of the trained weights, and
    # any one weight while it is prepared.
    largest = max((each.size for each in model.parameters.values() if not each.blocks), default=0)
    taken = plan.state_bytes + plan.weight_bytes + largest * FLOAT32.itemsize
    memory = max(plan.ram_bytes - taken, SPARE_BYTES)
    interface = interface_like(trainer, model)
    samples = as_samples(interface, x, y)
    trainer._release_memory()
    objective = scoring_objective(interface, losses, weights, settings.ignore_label)
    scores = evaluate_within(memory, objective, samples, trainer.threads, asked)
    for tensor in model.graph.tensors:
        release(tensor.data)
    if settings.reduction == "sum":
        scores["loss"] *= min(scores["samples"], settings.batch_size)
    if metrics is None:
        del scores["samples"]
    return scores
