"""Running a spec's steps on this machine, in an arena."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from circlet.compiler import Task
from circlet.data.samples import Arrays, as_arrays
from circlet.ir import FLOAT32, Array
from circlet.ir.blocks import release
from circlet.ir.model import require_weights
from circlet.kernels import Target, constants
from circlet.quant.fixed_point import quantized_like
from circlet.runtime.engine import Engine
from circlet.runtime.executable import Executable, Shortcut
from circlet.runtime.profile import KernelTime, kernel_times, profiling
from circlet.support.errors import DataError
from circlet.training.lengths import rounded_up
from circlet.training.metrics import Metrics, evaluate_data
from circlet.training.state import State, copies, views_by_name
from circlet.training.step.features import FeatureMaker
from circlet.training.step.ignoring import kept_count, with_factors
from circlet.training.step.objective import Batch, StepTasks
from circlet.training.step.plan import check_batch_size, check_budget, planner_for, reserve
from circlet.training.step.spec import StepSpec
from circlet.training.step.targets import CROSS_ENTROPIES
from circlet.training.streaming import Bucketed, Data, Scored, kept_counts


def _kept_shares(batch: Batch, order: Array | None) -> list[float]:
    """Of each output's labels in a step."""
    shares = []
    for term, taken in zip(batch.tasks.terms, batch.targets, strict=True):
        labels = taken if order is None else taken[order]
        shares.append(kept_count(labels) / labels.size if term.ignores else 1.0)
    return shares


def _unmended(batch: Batch) -> Sequence[Array]:
    """The arrays for a run in which the size of the gradients does not matter."""
    if not batch.tasks.ignores:
        return batch.arrays
    return with_factors(batch.arrays, [1.0] * len(batch.tasks.terms))[0]


class Runner:
    """It neither locks nor checks arguments; the Trainer does both."""

    def __init__(self, spec: StepSpec, engine: Engine, state: State) -> None:
        self.spec, self.engine, self.state = spec, engine, state
        self._shortcut: Shortcut | None = None
        self.features = FeatureMaker(engine)

    @classmethod
    def start(cls, spec: StepSpec, target: Target, is_trial: bool = False) -> "Runner":
        """In a new arena, with the model's weights. A trial's caller has seen to the budget."""
        planner = planner_for(spec, target)
        if not is_trial:
            check_budget(spec, planner)
        require_weights(spec.model)
        engine = Engine(planner)
        return cls(spec, engine, State(spec, engine.arena.state))

    def continued(self, spec: StepSpec) -> "Runner":
        """One for another spec of the same model, which goes on from this state.

        With the same layout it has this arena, so only one of the two may be used afterwards.
        """
        ours, planner = self.spec, self.engine.planner
        if spec.layout is not ours.layout or spec.rule.moments != ours.rule.moments:
            runner = Runner.start(spec, planner.target)
            runner.state.take_over(self.state)
            return runner
        has_same_tasks = spec.objective.builder is ours.objective.builder
        sizes = (spec.settings.batch_size, spec.settings.memory)
        if has_same_tasks and sizes == (planner.batch_size, planner.memory):
            engine = self.engine
        else:
            self.engine.release_workspace()
            engine = Engine(planner_for(spec, planner.target), self.engine.arena)
        check_budget(spec, engine.planner)
        return Runner(spec, engine, self.state)

    def set_learning_rate(self, rate: float) -> None:
        """No Program depends on it."""
        self.spec = replace(self.spec, settings=self.spec.settings.with_learning_rate(rate))

    def release_memory(self) -> None:
        self.engine.release_workspace()
        self._shortcut = None
        for tensor in self.spec.model.graph.tensors:
            release(tensor.data)

    def predict(self, inputs: tuple[Any, ...]) -> list[Array]:
        """Quantized outputs have the scales that the state's model would give them."""
        moved = self.spec.trained.quantizations(self.state.ranges)
        results = self.spec.predictor.run(self.engine, inputs)
        for index, output in enumerate(self.spec.predicted.model.outputs):
            if output.quantization and results[index].dtype == FLOAT32:
                current = replace(output, quantization=moved.get(output.name, output.quantization))
                results[index] = quantized_like(results[index], current)
        return results

    def reserve(self, tasks: StepTasks, *validation: StepTasks) -> None:
        reserve(self.spec, self.engine.planner, tasks, *validation)

    def prepare(self, data: Data, held_out: Scored | None) -> None:
        """Check that all the steps of an epoch, and the scoring after it, can run."""
        check_batch_size(self.spec, data.tasks)
        for each in (data, held_out):
            if each and each.tasks.ignores:
                kept_counts(each)  # refuses data without any
        planner = self.engine.planner
        for each in (data, held_out):
            if isinstance(each, Bucketed):
                planner.add_buckets([tasks.train for tasks in each.all_tasks])
                planner.add_buckets([tasks.evaluate for tasks in each.all_tasks])
        for tasks in reversed(data.all_tasks) if isinstance(data, Bucketed) else data.all_tasks:
            self.reserve(tasks, *(held_out.all_tasks if held_out else ()))
        self.spec = self.spec.with_example(data.tasks)

    def compile_buckets(self, tasks: Sequence[Task]) -> None:
        """Now, so that a run never waits for one. The longest is the last."""
        planner = self.engine.planner
        planner.add_buckets(tasks)
        for task in reversed(tasks):
            planner.program(task, planner.batch_size)

    def take_step(self, given: Arrays) -> Batch:
        """One of the caller's own batches."""
        batch = self.spec.objective.take(rounded_up(self.spec, given))
        if not self.state.progress.counters.step:
            self.spec.objective.check_is_shifted(given)
        return batch

    def check_step(self, batch: Batch) -> None:
        if self.spec.settings.fused_update and batch.samples > 1:
            raise DataError(f"with fused_update a step takes one sample, not {batch.samples}")
        self.spec.require("class_weights")
        self.reserve(batch.tasks)

    def step(self, x: Any, y: Any) -> float:
        given, shortcut, objective = (x, y), self._shortcut, self.spec.objective
        if shortcut and shortcut.fits(given, self.engine.arena):
            status = self._run(shortcut.executable, given, shortcut.samples)
            # Bad data changes nothing, so the long way can repeat the run to find the cause.
            if status != constants.CIRCLET_BAD_DATA:
                return self._loss_of(shortcut.executable, status)
        batch = self.take_step(as_arrays(objective.interface, x, y))
        self.check_step(batch)
        loss = self.update(batch, batch.samples)
        # Only Python checks that probabilities lie between 0 and 1.
        skips_no_check = not objective.awaits_evidence and all(
            t.takes_indices or t.loss not in CROSS_ENTROPIES for t in batch.tasks.terms
        )
        if y is not None and skips_no_check and not batch.tasks.ignores:
            executable = self.engine.executable(batch.tasks.train, batch.samples)
            self._shortcut = Shortcut.find(executable, given, batch.arrays)
        return loss

    def _run(
        self,
        executable: Executable,
        arrays: Sequence[Array],
        samples: int,
        order: Array | None = None,
        rate_factor: float = 1.0,
        loss_factor: float = 1.0,
    ) -> int:
        settings = self.spec.settings
        scale = loss_factor / samples if settings.reduction == "mean" else loss_factor
        if settings.clip_norm:
            executable.clip_gradients(self.spec.layout.learned_count, settings.clip_norm)
        rate = settings.optimizer.lr * rate_factor
        return executable.run(arrays, samples, order, scale, rate, self.state.progress.counters)

    def _loss_of(self, executable: Executable, status: int | None) -> float:
        if status is None:
            return 0.0
        if status:
            is_partial = self.spec.rule.is_fused and status == constants.CIRCLET_BAD_GRADIENT
            outcome = (
                "later layers may be updated already" if is_partial else "no weight was changed"
            )
            executable.check(status, f", so {outcome}; try a lower learning rate")
        return executable.loss

    def _run_ignoring(
        self,
        executable: Executable,
        batch: Batch,
        order: Array | None,
        rate_factor: float,
        weights: Sequence[float],
    ) -> int | None:
        """None if every label is ignored. Then there is no step, in which moments would act.

        `weights` multiply each output's loss."""
        counters, averages = self.state.progress.counters, self.spec.settings.reduction == "mean"
        done, loss_sum = counters.position, counters.loss_sum
        samples = batch.samples if order is None else len(order)
        shares, status = _kept_shares(batch, order), None
        if any(shares):
            factors = [1 / share if share and averages else 1.0 for share in shares]
            if weights:
                factors = [factor * weight for factor, weight in zip(factors, weights, strict=True)]
            arrays, factor = with_factors(batch.arrays, factors, order)
            status = self._run(executable, arrays, samples, order, rate_factor, factor)
        if order is None or status:
            return status
        counters.position = done + samples
        if averages:
            # An epoch's loss is the mean of its steps', and a skipped one must not lower it.
            loss = loss_sum / max(done, 1) if status is None else executable.loss
            counters.loss_sum = (loss_sum or loss * done) + loss * samples
        return status

    def _train_on(
        self,
        batch: Batch,
        samples: int,
        order: Array | None,
        rate_factor: float,
        weights: Sequence[float],
    ) -> tuple[Executable, int | None]:
        executable = self.engine.executable(batch.tasks.train, samples)
        if batch.tasks.ignores:
            return executable, self._run_ignoring(executable, batch, order, rate_factor, weights)
        return executable, self._run(executable, batch.arrays, samples, order, rate_factor)

    def update(
        self,
        batch: Batch,
        samples: int,
        order: Array | None = None,
        rate_factor: float = 1.0,
        weights: Sequence[float] = (),
    ) -> float:
        executable, status = self._train_on(batch, samples, order, rate_factor, weights)
        if status:
            self.spec.objective.check_values(batch)
        loss = self._loss_of(executable, status)
        if not self.engine.planner.is_shorter_bucket(batch.tasks.train):
            self.spec = self.spec.with_example(batch.tasks)
        return loss

    def update_from(
        self, features: Batch, rows: Array, rate_factor: float, weights: Sequence[float] = ()
    ) -> float:
        """As `update`, for what stands in for the data behind a frozen backbone."""
        return self._loss_of(*self._train_on(features, len(rows), rows, rate_factor, weights))

    def gradients(self, batch: Batch) -> dict[str, Array]:
        """Summed over the batch. For plain SGD only, whose update at a rate of 0 does nothing."""
        self.engine.run(batch.tasks.train, _unmended(batch))
        summed = self.engine.gradients(batch.tasks.train, batch.samples)
        return copies(views_by_name(self.spec.layout, summed))

    def profile(self, batch: Batch, steps: int) -> list[KernelTime]:
        """Times real steps, and then undoes them."""
        executable = self.engine.executable(batch.tasks.train, batch.samples)

        def step() -> None:
            self._loss_of(executable, self._run(executable, _unmended(batch), batch.samples))

        with self.state.undone_afterwards():
            step()  # warms the caches
            with profiling(executable):
                for _ in range(steps):
                    step()
        return kernel_times(executable, steps)

    def evaluate(self, data: Scored, metrics: Metrics = None) -> dict[str, Any]:
        scores = evaluate_data(self.engine, data, metrics)
        return scores | {"loss": self.on_step_scale(scores["loss"], data.samples)}

    def on_step_scale(self, mean_loss: float, samples: int) -> float:
        """A mean per sample, as a step on a full batch would report it."""
        if self.spec.settings.reduction == "mean":
            return mean_loss
        return mean_loss * min(samples, self.spec.settings.batch_size)

    def settings_in_effect(self) -> dict[str, Any]:
        """With the losses that the labels chose, and the seed that a checkpoint brought."""
        losses = list(self.spec.objective.losses)
        loss = losses[0] if len(losses) == 1 else losses
        if self.spec.interface.left_out:  # only some outputs have one
            loss = self.spec.settings.as_dict()["loss"]
        return self.spec.settings.as_dict() | {"loss": loss, "seed": self.state.progress.seed}
