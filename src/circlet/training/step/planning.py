"""Planning a spec's step for a target, and what to change when it does not fit the budget."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from circlet.analysis.layers import find_layers
from circlet.compiler import Task
from circlet.ir import FLOAT32, Model
from circlet.kernels import Target
from circlet.runtime.engine import Planner
from circlet.support.errors import BudgetError, CircletError, SettingsError, named_errors, setting
from circlet.training.optimizers import SGD
from circlet.training.settings import Settings
from circlet.training.step.objective import Tasks
from circlet.training.step.plan import Plan, plan_of
from circlet.training.step.spec import StepSpec

Fits = Callable[[Settings], bool]


def planner_for(spec: StepSpec, target: Target) -> Planner:
    values = spec.layout.count * (1 + len(spec.rule.moments))
    state_bytes = target.control_bytes + values * FLOAT32.itemsize
    if target.has_fixed_arena:
        state_bytes += -state_bytes % target.alignment  # the workspace follows at once
    return Planner(target, spec.settings.batch_size, state_bytes, spec.settings.memory)


def _beside_training(spec: StepSpec, target: Target, tasks: Tasks) -> list[Task]:
    """The other tasks that share the arena."""
    if target.streams_samples:
        return [tasks.predict_within_batch]
    return [tasks.evaluate, spec.predictor.task_for(tasks.samples)[1]]


def plan_step(spec: StepSpec, planner: Planner) -> Plan:
    if not spec.knows_shapes:
        raise SettingsError(
            f"{spec.model.label} has inputs of unknown size, which a plan depends on; give "
            f"their largest shapes ({setting('input_shapes', ...)}), or some data"
        )
    tasks = spec.planned_tasks()
    check_batch_size(spec, tasks)
    reserve(spec, planner, tasks)
    others = _beside_training(spec, planner.target, tasks)
    return plan_of(planner, tasks.train, others, spec.model.graph)


def check_batch_size(spec: StepSpec, tasks: Tasks) -> None:
    with named_errors(f"the batch size ({setting('batch_size', ...)}) does not fit"):
        spec.interface.check_count(tasks.forward, spec.settings.batch_size)


def check_budget(spec: StepSpec, planner: Planner) -> None:
    """Fail now if it is too small, unless data has yet to have its say in the plan."""
    can_plan = spec.knows_shapes and spec.assumed.isdisjoint({"loss", "trainable"})
    if spec.settings.memory is not None and can_plan:
        reserve(spec, planner, spec.planned_tasks())


def reserve(spec: StepSpec, planner: Planner, tasks: Tasks, *validation: Tasks) -> None:
    """Check that training, evaluating and predicting all fit the budget."""
    if spec.settings.memory is None:
        return
    others = _beside_training(spec, planner.target, tasks)
    try:
        planner.reserve(tasks.train, [*others, *(each.evaluate for each in validation)])
    except BudgetError as error:
        would_fit = functools.partial(_would_fit, spec, planner.target, tasks)
        raise _with_advice(error, spec.model, spec.settings, would_fit) from None


def fits_readily(spec: StepSpec, target: Target, like: Tasks) -> bool:
    """For the shapes and losses of another spec's tasks, and for the largest shapes declared."""
    tasks = spec.objective.graphs.tasks(like.samples, like.terms)
    planned = spec.with_example(tasks).planned_tasks()
    steps = dict.fromkeys([tasks.train, planned.train])
    fits = planner_for(spec, target).fits_readily
    return all(map(fits, [*steps, *_beside_training(spec, target, planned)]))


def _would_fit(spec: StepSpec, target: Target, like: Tasks, settings: Settings) -> bool:
    return fits_readily(spec.with_settings(settings, is_trial=True), target, like)


def _other_optimizers(settings: Settings) -> Iterator[tuple[str, Settings]]:
    plain = replace(settings, optimizer=SGD())
    has_moments = bool(settings.optimizer.rule(1).moments)
    sgd, fused = setting("optimizer", "sgd"), setting("fused_update", True)
    if has_moments:
        yield sgd, plain
    if not settings.fused_update:
        yield fused, replace(settings, fused_update=True, batch_size=1)
        if has_moments:
            yield f"{sgd} {fused}", replace(plain, fused_update=True, batch_size=1)


def _fewer_weights(model: Model, settings: Settings) -> Iterator[tuple[str, Settings]]:
    count = len(find_layers(model.graph))
    for halvings in range(1, count.bit_length()):
        trainable = f"last:{count >> halvings}"
        yield setting("trainable", trainable), replace(settings, trainable=trainable)
    yield setting("trainable", "last:1@bias"), replace(settings, trainable="last:1@bias")


def _first_that_fits(options: Iterator[tuple[str, Settings]], fits: Fits) -> str | None:
    for flags, settings in options:
        try:
            if fits(settings):
                return flags
        except CircletError:
            continue  # the model has no such weights, or cannot take that batch size
    return None


def _with_advice(error: BudgetError, model: Model, settings: Settings, fits: Fits) -> BudgetError:
    """The error, naming settings that were planned and found to fit."""
    kinds = (_other_optimizers(settings), _fewer_weights(model, settings))
    found = [flags for options in kinds if (flags := _first_that_fits(options, fits))]
    if not found:
        plain = _fewer_weights(model, replace(settings, optimizer=SGD()))
        flags = _first_that_fits(plain, fits)
        found = [f"{setting('optimizer', 'sgd')} {flags}"] if flags else []
    if found:
        advice = f"It would fit with {', or with '.join(found)}"
    else:
        advice = (
            f"Neither freezing layers ({setting('trainable', ...)}) nor "
            f"{setting('optimizer', 'sgd')} saves enough"
        )
    advised = BudgetError(f"{error}. {advice}")
    advised.smallest_bytes = error.smallest_bytes
    return advised
