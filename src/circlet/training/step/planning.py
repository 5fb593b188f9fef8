"""Planning a step without building a Trainer."""

from dataclasses import replace
from typing import Any, Unpack

from circlet.data.samples import as_arrays
from circlet.ir import Model
from circlet.ir.model import check_is_model
from circlet.kernels import Target, host_target
from circlet.kernels.target import export_target
from circlet.support.errors import SettingsError, setting
from circlet.training.select.auto import choose_trainable, least_trainable
from circlet.training.settings import (
    AUTO,
    SettingArguments,
    Settings,
    checked_arguments,
    resolve_settings,
    shows_settings,
)
from circlet.training.step.learner import Learner
from circlet.training.step.plan import Plan
from circlet.training.streaming import take_data


def planned_learner(
    model: Model,
    settings: Settings,
    target: Target,
    data: tuple[Any, Any] | None = None,
) -> Learner:
    """`data` settles the loss and `trainable="auto"`, as it would in `fit`."""
    must_choose = settings.trainable == AUTO
    if must_choose and data is None:
        raise SettingsError(
            f"{setting('trainable', AUTO)} chooses from the data, so it needs some "
            f"({setting('data', ...)})"
        )
    first = replace(settings, trainable=least_trainable(model)) if must_choose else settings
    learner = Learner(model, first, target, is_trial=must_choose)
    if data is None:
        return learner
    sample = as_arrays(learner.objective.interface, *data)
    taken = take_data(learner.objective, sample)
    if learner.balance_classes(taken):
        settings = replace(settings, class_weights=learner.settings.class_weights)
        taken = take_data(learner.objective, sample)
    if must_choose:
        chosen = choose_trainable(learner, taken)
        learner = learner.rebuilt(model, replace(settings, trainable=chosen))
    learner.objective.settle(taken.tasks)
    return learner


@shows_settings
def plan(
    model: Model,
    *,
    threads: int | None = None,
    data: tuple[Any, Any] | None = None,
    target: str | None = None,
    **given: Unpack[SettingArguments],
) -> Plan:
    """What `Trainer(model, ...).plan` would be; or with a `target`, the plan of `export_c`.

    It allocates no arena and needs no weights.
    """
    check_is_model(model)
    settings = resolve_settings(model, **checked_arguments(given))
    machine = host_target(threads) if target is None else export_target(target)
    return planned_learner(model, settings, machine, data).plan()
