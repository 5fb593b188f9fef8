"""What a Trainer works on: the compiled step, the state that it updates, and the progress."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.compiler import Task
from circlet.data.samples import as_arrays
from circlet.formats.checkpoints import Run, Snapshot, Subject
from circlet.ir import FLOAT32, Array, Model
from circlet.ir.blocks import holds_everywhere, release
from circlet.ir.model import require_weights
from circlet.kernels import Target, constants, host_target
from circlet.quant.fixed_point import quantized_like
from circlet.runtime.engine import Engine, Planner
from circlet.runtime.executable import Executable, Shortcut
from circlet.runtime.interface import Interface
from circlet.runtime.profile import KernelTime, kernel_times, profiling
from circlet.runtime.session import Predictor
from circlet.support.errors import (
    BudgetError,
    CheckpointError,
    DataError,
    NumericalError,
    SettingsError,
    named_errors,
    setting,
)
from circlet.training.fit.features import Features, compute_features, split_task
from circlet.training.metrics import Metrics, evaluate_data
from circlet.training.select.selection import Trained, as_in_version_1, select
from circlet.training.settings import Settings
from circlet.training.state import Progress, State, assign, copies, uninterrupted, views_by_name
from circlet.training.step.budget_advice import with_advice
from circlet.training.step.loss_weights import BALANCED, Weighting, balanced_weights
from circlet.training.step.objective import Batch, Objective, Tasks
from circlet.training.step.plan import Plan, plan_of
from circlet.training.step.targets import CROSS_ENTROPIES
from circlet.training.streaming import Data, Scored


class Learner:
    """It neither locks nor checks arguments; the Trainer does both.

    Until `make_ready` it only plans: it allocates no arena and reads no weight.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings,
        target: Target,
        is_trial: bool = False,
    ) -> None:
        self.model, self.settings = model, settings
        interface = Interface(model, settings.input_shapes)
        self.trained = trained = Trained(model, select(model, settings.trainable, not is_trial))
        averaged_over = settings.batch_size if settings.reduction == "mean" else 1
        rule = replace(settings.optimizer.rule(averaged_over), is_fused=settings.fused_update)
        name, layout = settings.optimizer.name, trained.layout
        self.subject = Subject(model, trained.tensors, name, rule.moments, averaged_over)
        self.predictor = Predictor(interface, trained.variables, layout)
        weighting = Weighting(
            settings.label_smoothing, settings.class_weights, settings.loss_weights
        )
        self.objective = Objective(
            interface, trained.variables, layout, settings.loss, rule, weighting
        )
        state_bytes = target.control_bytes + 4 * layout.count * (1 + len(rule.moments))
        if target.has_fixed_arena:
            state_bytes += -state_bytes % target.alignment  # the workspace follows at once
        self.planner = Planner(target, settings.batch_size, state_bytes, settings.memory)
        self.engine = Engine(self.planner)
        self.progress = Progress(settings.seed)
        self.rate_factor = 1.0
        """What a schedule makes of the learning rate just now."""
        self._state: State | None = None
        self._exported: dict[Tasks, Task] = {}
        self._shortcut: Shortcut | None = None
        self._split = functools.lru_cache(1)(split_task)
        self.left_runs: dict[str, tuple[str, bool]] = {}
        """For each checkpointed run, by its start, how `fit` left it: see `leave_run`."""

    def rebuilt(
        self, model: Model, settings: Settings, is_trial: bool = False, runs: bool = False
    ) -> "Learner":
        """One that `runs` does so on this machine, even if this one plans for an export."""
        target = self.planner.target
        if runs and not target.runs_here:
            target, settings = host_target(), replace(settings, memory=None)
        return Learner(model, settings, target, is_trial)

    def with_settings(self, settings: Settings) -> "Learner":
        """One that goes on from this one's state, as far as it has the same weights and moments."""
        if replace(settings, loss=self.settings.loss) == self.settings:
            learner = copy.copy(self)  # a second arena would double the memory
            learner.settings, learner._shortcut = settings, None
            learner.objective = self.objective.with_loss(settings.loss)
            return learner
        learner = self.rebuilt(self.model, settings)
        learner.check_budget()
        old, new = self.state, learner.state
        for kind, views in {"weight": new.weights, **new.moments}.items():
            held = {"weight": old.weights, **old.moments}.get(kind, {})
            assign(
                views, {n: a for n, a in held.items() if n in views and a.shape == views[n].shape}
            )
        if self.progress.counters.step:
            learner.progress, learner.left_runs = self.progress, self.left_runs
        return learner

    def _as_in_version_1(self) -> "Learner | None":
        """One whose `trainable` means what it did to old checkpoints, if that is something else."""
        trainable = as_in_version_1(self.model, self.settings.trainable)
        try:
            learner = self.rebuilt(self.model, replace(self.settings, trainable=trainable), True)
        except SettingsError:
            return None
        names = [[tensor.name for tensor in each.trained.tensors] for each in (self, learner)]
        return None if names[0] == names[1] else learner

    def reading(self, read: Callable[[Subject], Snapshot]) -> tuple["Learner", Snapshot]:
        """A checkpoint, and the learner that it fits: this one, or one for an old checkpoint."""
        try:
            return self, read(self.subject)
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                if older := self._as_in_version_1():
                    return older, read(older.subject)
            raise

    def make_ready(self) -> State:
        if self._state is None:
            require_weights(self.model)
            state = State(self.trained.layout, self.engine.arena.state, self.subject.moments)
            state.load(self.trained.first_values(self.settings.seed))
            self._state = state
        return self._state

    @property
    def state(self) -> State:
        return self.make_ready()

    def current_model(self) -> Model:
        values = self.make_ready().weights
        if broken := [name for name, v in values.items() if not holds_everywhere(np.isfinite, v)]:
            raise NumericalError(f"training has diverged: {broken[0]!r} is no longer finite")
        return self.trained.model_with(values)

    def release_memory(self) -> None:
        self.engine.release_workspace()
        self._shortcut = None
        for tensor in self.model.graph.tensors:
            release(tensor.data)

    def predict(self, inputs: tuple[Any, ...]) -> list[Array]:
        """Quantized outputs have the scales that `current_model` would give them."""
        moved = self.trained.quantizations(self.make_ready().weights)
        results = self.predictor.run(self.engine, inputs)
        for index, output in enumerate(self.model.graph.outputs):
            if output.quantization and results[index].dtype == FLOAT32:
                current = replace(output, quantization=moved.get(output.name, output.quantization))
                results[index] = quantized_like(results[index], current)
        return results

    def plan(self) -> Plan:
        if not self.objective.knows_shapes:
            raise SettingsError(
                f"{self.model.label} has inputs of unknown size, which a plan depends on; give "
                f"their largest shapes ({setting('input_shapes', ...)}), or some data"
            )
        tasks = self.objective.planned_tasks()
        self.check_batch_size(tasks)
        self.reserve(tasks)
        return plan_of(self.planner, tasks.train, self.beside_training(tasks), self.model.graph)

    def check_batch_size(self, tasks: Tasks) -> None:
        with named_errors(f"the batch size ({setting('batch_size', ...)}) does not fit"):
            self.objective.interface.check_count(tasks.forward, self.settings.batch_size)

    def beside_training(self, tasks: Tasks) -> list[Task]:
        """The other tasks that share the arena."""
        if not self.planner.target.streams_samples:
            return [tasks.evaluate, self.predictor.task_for(tasks.samples)[1]]
        if tasks not in self._exported:
            forward = tasks.whole_forward.with_real_outputs()
            pending = 0 if self.settings.fused_update else 4 * self.trained.layout.count
            task = Task(
                forward, tasks.train.group_size, self.trained.layout, reserved_bytes=pending
            )
            self._exported[tasks] = task
        return [self._exported[tasks]]

    def check_budget(self) -> None:
        """Fail now if it is too small, unless the data has a say in the plan."""
        if self.settings.memory is not None and self.objective.can_plan():
            self.reserve(self.objective.planned_tasks())

    def reserve(self, tasks: Tasks, *validation: Tasks) -> None:
        """Check that training, evaluating and predicting all fit the budget."""
        if self.settings.memory is None:
            return
        others = [*self.beside_training(tasks), *(each.evaluate for each in validation)]
        try:
            self.planner.reserve(tasks.train, others)
        except BudgetError as error:
            named = replace(self.settings, loss=[term.loss for term in tasks.terms])
            would_fit = functools.partial(self._would_fit, tasks)
            raise with_advice(error, self.model, named, would_fit) from None

    def fits_readily(self, like: Tasks) -> bool:
        """For the shapes and losses of another learner's tasks, or the largest shapes declared."""
        tasks = self.objective.adopt(Batch([], like)).tasks
        self.objective.settle(tasks)
        planned = self.objective.planned_tasks()
        steps = dict.fromkeys([tasks.train, planned.train])
        return all(map(self.planner.fits_readily, [*steps, *self.beside_training(planned)]))

    def _would_fit(self, like: Tasks, settings: Settings) -> bool:
        return self.rebuilt(self.model, settings, is_trial=True).fits_readily(like)

    def balance_classes(self, data: Data) -> bool:
        """Settle `class_weights="balanced"`. If it did, the data has to be taken again."""
        if self.objective.weighting.class_weights != BALANCED:
            return False
        layout = data.tasks.targets[0]
        counts = sum(layout.class_counts(chunk.targets[0]) for chunk in data.chunks())
        self.settings = replace(self.settings, class_weights=balanced_weights(np.asarray(counts)))
        weighting = replace(self.objective.weighting, class_weights=self.settings.class_weights)
        self.objective.reweigh(weighting)
        return True

    def check_step(self, batch: Batch) -> None:
        if self.settings.fused_update and batch.samples > 1:
            raise DataError(f"with fused_update a step takes one sample, not {batch.samples}")
        if self.settings.class_weights == BALANCED:
            raise SettingsError(
                "class_weights='balanced' counts the labels of whole arrays, and has seen none; "
                "call fit(x, y, epochs=0) first, or list the weights"
            )
        self.reserve(batch.tasks)

    @property
    def rate(self) -> float:
        return self.settings.optimizer.lr * self.rate_factor

    def step(self, x: Any, y: Any) -> float:
        given, shortcut = (x, y), self._shortcut
        is_repeat = shortcut is not None and shortcut.fits(given, self.engine.arena)
        if shortcut and is_repeat:
            status = self._run(shortcut.executable, given, shortcut.samples)
            # Bad data changes nothing, so the long way can repeat the run to find the cause.
            if status != constants.CIRCLET_BAD_DATA:
                return self._loss_of(shortcut.executable, status)
        batch = self.objective.take(as_arrays(self.objective.interface, x, y))
        self.check_step(batch)
        loss = self.update(batch, batch.samples)
        # Only Python checks that probabilities lie between 0 and 1.
        skips_no_check = not self.objective.awaits_evidence and all(
            t.takes_indices or t.loss not in CROSS_ENTROPIES for t in batch.tasks.terms
        )
        if y is not None and skips_no_check:
            executable = self.engine.executable(batch.tasks.train, batch.samples)
            self._shortcut = Shortcut.find(executable, given, batch.arrays)
        return loss

    def _run(
        self,
        executable: Executable,
        arrays: Sequence[Array],
        samples: int,
        order: Array | None = None,
    ) -> int:
        settings = self.settings
        scale = 1 / samples if settings.reduction == "mean" else 1.0
        if settings.clip_norm:
            executable.clip_gradients(self.trained.layout.learned, settings.clip_norm)
        return executable.run(arrays, samples, order, scale, self.rate, self.progress.counters)

    def _loss_of(self, executable: Executable, status: int) -> float:
        if status:
            is_partial = self.settings.fused_update and status == constants.CIRCLET_BAD_GRADIENT
            outcome = (
                "later layers may be updated already" if is_partial else "no weight was changed"
            )
            executable.check(status, f", so {outcome}; try a lower learning rate")
        return executable.loss

    def update(self, batch: Batch, samples: int, order: Array | None = None) -> float:
        executable = self.engine.executable(batch.tasks.train, samples)
        if status := self._run(executable, batch.arrays, samples, order):
            self.objective.check_values(batch)
        loss = self._loss_of(executable, status)
        self.objective.settle(batch.tasks)
        return loss

    def update_from(self, features: Features, rows: Array) -> float:
        executable = self.engine.executable(features.task, len(rows))
        return self._loss_of(executable, self._run(executable, features.arrays, len(rows), rows))

    def gradients(self, batch: Batch) -> dict[str, Array]:
        """Summed over the batch. For plain SGD only, whose update at a rate of 0 does nothing."""
        self.engine.run(batch.tasks.train, batch.arrays)
        summed = self.engine.gradients(batch.tasks.train, batch.samples)
        return copies(views_by_name(self.trained.layout, summed))

    def features_of(self, data: Data) -> Features | None:
        if self.settings.memory is not None:
            return None
        return compute_features(self.engine, data, self._split(data.tasks.train))

    def profile(self, batch: Batch, steps: int) -> list[KernelTime]:
        """Times real steps, and then undoes them."""
        vectors, progress = self.state.vectors.copy(), self.progress
        executable = self.engine.executable(batch.tasks.train, batch.samples)
        try:
            self.progress = Progress(progress.seed, progress.counters.step)
            self.update(batch, batch.samples)  # warms the caches
            with profiling(executable):
                for _ in range(steps):
                    self.update(batch, batch.samples)
        finally:
            self.state.vectors[...] = vectors
            self.progress = progress
        return kernel_times(executable, steps)

    def evaluate(self, data: Scored, metrics: Metrics = None) -> dict[str, Any]:
        scores = evaluate_data(self.engine, data, metrics)
        return scores | {"loss": self.on_step_scale(scores["loss"], data.samples)}

    def on_step_scale(self, mean_loss: float, samples: int) -> float:
        """A mean per sample, as a step on a full batch would report it."""
        if self.settings.reduction == "mean":
            return mean_loss
        return mean_loss * min(samples, self.settings.batch_size)

    def settings_in_effect(self) -> dict[str, Any]:
        """With the losses that the labels settled, and the seed that a checkpoint brought."""
        losses = list(self.objective.loss_names)
        loss = losses[0] if len(losses) == 1 else losses
        return self.settings.as_dict() | {"loss": loss, "seed": self.progress.seed}

    def snapshot(
        self, run: Run | None = None, settings: Mapping[str, Any] | None = None
    ) -> Snapshot:
        progress, counters = self.progress, self.progress.counters
        return Snapshot(
            self.state.weights,
            self.state.moments,
            step=counters.step,
            epoch=progress.epoch,
            position=counters.position,
            epoch_data=progress.epoch_data,
            loss_sum=counters.loss_sum,
            seed=progress.seed,
            settings=settings or self.settings_in_effect(),
            run=run,
        )

    def restore(self, snapshot: Snapshot) -> None:
        progress = Progress(
            self.settings.seed if snapshot.seed is None else snapshot.seed,
            snapshot.step,
            snapshot.epoch,
            snapshot.position,
            snapshot.epoch_data,
            snapshot.loss_sum,
        )
        with uninterrupted():
            self.state.replace_all(snapshot.weights, snapshot.moments)
            self.progress = progress
