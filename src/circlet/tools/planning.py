"""Planning a step, and exporting it as C, from the settings and data that `finetune` takes."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from circlet.data import Dataset, Split
from circlet.data.front_ends import front_end_in_c
from circlet.export import export_c, plan
from circlet.export.budgets import Budgets
from circlet.export.folder import exported_files
from circlet.ir import Model
from circlet.ir.model import missing_weights
from circlet.tools.copied_labels import check_not_copied
from circlet.tools.inputs import (
    Head,
    Reading,
    labelled_data,
    network_for_data,
    outputs_for_data,
    with_given_names,
    with_given_scaling,
)
from circlet.tools.log_scale import check_log_scale
from circlet.tools.overwriting import check_output
from circlet.training.recipe.board_rate import board_rate
from circlet.training.recipe.summary import trials_sentence
from circlet.training.recipe.unlabelled import without_unlabelled
from circlet.training.settings import DEFAULT, resolve_settings
from circlet.training.step.outputs import outputs_for
from circlet.training.step.plan import Plan as Plan

OF_THE_OPTIMIZER = ("lr", "momentum", "weight_decay")

log = logging.getLogger("circlet")


def _trainer_arguments(model: Model, step: Mapping[str, Any]) -> dict[str, Any]:
    """With an optimizer in the place of its single settings."""
    optimizer = resolve_settings(model, has_budget=True, **step).optimizer
    others = {name: value for name, value in step.items() if name not in OF_THE_OPTIMIZER}
    return others | {"optimizer": optimizer}


def _for_data(
    step: Mapping[str, Any], model: Model, data: Path | None, reading: Reading
) -> Mapping[str, Any]:
    outputs = outputs_for(step.get("loss"), step.get("outputs"))
    return {**step, "outputs": outputs_for_data(model, outputs, data, reading)}


def _labelled(data: Path, model: Model, reading: Reading, step: Mapping[str, Any]) -> Dataset:
    keywords = {name: step.get(name) for name in ("ignore_label", "outputs")}
    found = labelled_data(data, model, reading, True, **keywords)
    check_not_copied(found, network_for_data(model, keywords["outputs"]), keywords["ignore_label"])
    return found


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
    model, step = head.applied(model), _for_data(step, model, data, reading)
    if plot:
        check_output(plot, model, data)
    training, frontend = None, reading.frontend
    if data:
        dataset = _labelled(data, model, reading, step)
        training, frontend = dataset.for_training(), dataset.card.input(0).frontend
    arguments = _trainer_arguments(model, step)
    return plan(model, data=training, frontend=frontend, **keywords, **arguments)


def _rate(
    model: Model, step: Mapping[str, Any], data: Dataset, keywords: Mapping[str, Any]
) -> float | None:
    """The one that is given or stored, or else the best of a few trials."""
    more = {name: keywords.get(name) for name in ("epochs", "input_shapes")}
    budgets = Budgets(model, keywords.get("target", "host"), keywords.get("flash"))
    settings = budgets.settings(model, **step, **more)
    if settings.sources["lr"] != DEFAULT or missing_weights(model.graph):
        return settings.optimizer.lr
    data = without_unlabelled(data, model, settings)
    training = data.for_training()
    spec = budgets.spec(model, settings, training)
    found = board_rate(spec, training, data.for_validation())
    if found is None:
        return None
    log.info("%s The firmware's rate is %g", trials_sentence(found.trials), found.rate)
    return found.rate


def _example_data(model: Model, data: Dataset) -> tuple[Split, Split | None]:
    """To train and to test on. An export with a front end gets the clips themselves."""
    training, test = data.for_training(), data.for_evaluation() if data.test else None
    if data.sound is None or data.provenance is None or front_end_in_c(model) is None:
        return training, test
    training = Split(data.provenance.spooled_waveforms(), training.y)
    source = data.validation_provenance if data.is_test_validation else data.test_provenance
    if test is None or test is not data.test or source is None:
        return training, None
    return training, Split(source.spooled_waveforms(), test.y)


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
    original = model
    model, step = head.applied(model), _for_data(step, model, data, reading)
    for earlier in exported_files(output):
        check_output(earlier, model, data, weights=[weights])
    if data:
        dataset = _labelled(data, model, reading, step)
        check_log_scale(dataset, original, reading)
        model = head.named(model, dataset)
        keywords["data"], keywords["validation"] = _example_data(model, dataset)
        step = {**step, "lr": _rate(model, step, dataset, keywords)}
    else:
        model = with_given_scaling(with_given_names(model, reading.class_names), reading)
    return export_c(model, output, **keywords, **_trainer_arguments(model, step))
