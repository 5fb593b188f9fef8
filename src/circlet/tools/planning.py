"""Planning a step, and exporting it as C, from the settings and data that `finetune` takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from circlet.export import export_c
from circlet.export.project import exported_files
from circlet.ir import Model
from circlet.tools.inputs import (
    Head,
    Reading,
    check_output,
    labelled_data,
    with_given_names,
    with_given_scaling,
)
from circlet.training.resolution import plan
from circlet.training.settings import resolve_settings
from circlet.training.step.plan import Plan as Plan

OF_THE_OPTIMIZER = ("lr", "momentum", "weight_decay")


def _trainer_arguments(model: Model, step: Mapping[str, Any]) -> dict[str, Any]:
    """With an optimizer in the place of its single settings."""
    optimizer = resolve_settings(model, **step).optimizer
    others = {name: value for name, value in step.items() if name not in OF_THE_OPTIMIZER}
    return others | {"optimizer": optimizer}


def plan_step(
    model: Model,
    step: Mapping[str, Any],
    *,
    head: Head,
    data: Path | None,
    reading: Reading,
    plot: Path | None,
    **keywords: Any,
) -> Plan:
    """`keywords` are those of `circlet.plan`. `plot` is only checked: the caller draws it."""
    model = head.applied(model)
    if plot:
        check_output(plot, model, data)
    training = labelled_data(data, model, reading).for_training() if data else None
    return plan(model, data=training, **keywords, **_trainer_arguments(model, step))


def export_step(
    model: Model,
    output: Path,
    step: Mapping[str, Any],
    *,
    head: Head,
    data: Path | None,
    reading: Reading,
    weights: Path | None,
    **keywords: Any,
) -> Plan:
    """`keywords` are those of `circlet.export_c`. `weights` is the file that the model took."""
    model = head.applied(model)
    for earlier in exported_files(output):
        check_output(earlier, model, data, weights=[weights])
    if data:
        dataset = labelled_data(data, model, reading)
        model = head.named(model, dataset)
        keywords["data"] = dataset.for_training()
        keywords["validation"] = dataset.for_evaluation() if dataset.test else None
    else:
        model = with_given_scaling(with_given_names(model, reading.class_names), reading)
    return export_c(model, output, **keywords, **_trainer_arguments(model, step))
