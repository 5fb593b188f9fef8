"""From a model, its settings and a sample of the data to a StepSpec."""

from dataclasses import replace
from typing import Any

import numpy as np

from circlet.data.samples import Arrays, Samples, as_arrays, outputs_left_out
from circlet.ir import Model
from circlet.kernels import Target, host_target
from circlet.support.errors import SettingsError, setting
from circlet.training import lengths
from circlet.training.select.auto import MayTrain, choose_trainable
from circlet.training.settings import AUTO, Settings
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.losses import balanced_weights
from circlet.training.step.spec import StepSpec, specify
from circlet.training.streaming import Data, label_pieces, take_data


def _balanced(data: Data) -> tuple[float, ...]:
    targets = data.tasks.targets[0]
    counts = sum(targets.class_counts(chunk.targets[0]) for chunk in data.chunks())
    return balanced_weights(np.asarray(counts))


def decided_by(
    spec: StepSpec,
    sample: Samples,
    target: Target,
    may_start: bool = True,
    may_train: MayTrain | None = None,
) -> StepSpec:
    """The spec with what the data calls for in the place of its assumptions.

    Only whole arrays can balance the classes. Batches that may not come again are looked at only
    if they `may_start`, or if what trains depends on them.
    """
    if "loss" in spec.assumed:
        pieces = label_pieces(spec.interface, sample, may_start)
        spec = replace(spec, objective=spec.objective.for_labels(pieces))
    if isinstance(sample, Arrays):
        objective = lengths.for_training(spec.objective, sample)
        spec = spec if objective is spec.objective else replace(spec, objective=objective)
    balances = "class_weights" in spec.assumed and isinstance(sample, Arrays)
    if not balances and "trainable" not in spec.assumed:
        return spec
    data, settings = take_data(spec.objective, sample.first()), spec.settings
    if "trainable" in spec.assumed:
        settings = replace(settings, trainable=choose_trainable(spec, target, data, may_train))
    if balances:
        settings = replace(settings, class_weights=_balanced(data))
    return spec.with_settings(settings)


def resolve(
    model: Model,
    settings: Settings,
    sample: tuple[Any, Any] | None = None,
    target: Target | None = None,
    may_train: MayTrain | None = None,
) -> StepSpec:
    """A `sample` (x, y) decides the losses, the class weights, the shapes and `trainable="auto"`,
    as it would in `fit`. The last depends on the `target` too, which by default is this machine."""
    spec = specify(model, settings)
    if sample is None:
        return spec
    spec = spec.leaving_out(outputs_left_out(spec.interface, *sample))
    arrays = as_arrays(spec.interface, *sample)
    spec = decided_by(spec, arrays, target or host_target(), may_train=may_train)
    tasks = take_data(spec.objective, arrays).tasks
    if tasks.ignores and settings.ignore_label is None:  # so that the planned step takes them too
        spec = spec.with_settings(replace(spec.settings, ignore_label=IGNORED))
    return spec.with_example(tasks)


def require_choice(spec: StepSpec) -> None:
    """For those who build from a spec at once, and get no data later."""
    if "trainable" in spec.assumed:
        raise SettingsError(
            f"{setting('trainable', AUTO)} chooses from the data, so it needs some "
            f"({setting('data', ...)})"
        )
