"""`plan`: what a step needs, on this machine or as an export."""

from typing import Any, Unpack

from circlet.data.front_ends import with_front_end
from circlet.export.budgets import Budgets
from circlet.export.clips import as_features
from circlet.export.sizes import sized_plan
from circlet.ir import Model
from circlet.ir.model import check_is_model
from circlet.kernels import host_target
from circlet.support.errors import SettingsError, setting
from circlet.training.resolution import require_choice, resolve
from circlet.training.settings import (
    SettingArguments,
    checked_arguments,
    resolve_settings,
    shows_settings,
)
from circlet.training.step.plan import Plan, plan_step, planner_for


@shows_settings
def plan(
    model: Model,
    *,
    threads: int | None = None,
    data: tuple[Any, Any] | None = None,
    target: str | None = None,
    flash: int | str | None = None,
    frontend: str | None = None,
    **given: Unpack[SettingArguments],
) -> Plan:
    """What `Trainer(model, ...).plan` would be; or with a `target`, the plan of `export_c`.

    It allocates no arena and needs no weights.
    """
    check_is_model(model)
    arguments, model = checked_arguments(given), with_front_end(model, frontend)
    data = None if data is None else as_features(model, data)
    if target is not None:
        budgets = Budgets(model, target, flash)
        spec = budgets.spec(model, budgets.settings(model, **arguments), data)
        return sized_plan(budgets.firmware(spec))
    if flash is not None:
        raise SettingsError(
            f"{setting('flash')} is a budget for an export, so it needs {setting('target', ...)}"
        )
    settings, machine = resolve_settings(model, **arguments), host_target(threads)
    spec = resolve(model, settings, data, machine)
    require_choice(spec)
    return plan_step(spec, planner_for(spec, machine))
