"""Scoring a model on labelled data: the metrics, and their values by output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from circlet.compiler import StateLayout
from circlet.data.samples import Samples, as_arrays, outputs_left_out
from circlet.ir import Array, Model
from circlet.ir.model import check_is_model, require_weights
from circlet.kernels import host_target
from circlet.passes.variables import Variables
from circlet.runtime.caches import as_data_asks, as_settings_ask
from circlet.runtime.engine import FILE_BATCHES_PER_CALL, Engine, Planner
from circlet.runtime.interface import Interface
from circlet.runtime.session import PLANNED_BATCH
from circlet.support.errors import BudgetError, SettingsError
from circlet.training.step.boxes import BoxTargets
from circlet.training.step.ignoring import IGNORED, normal_ignore_label, with_factors
from circlet.training.step.losses import PROBABILITIES, Weighting, weight_list
from circlet.training.step.objective import Batch, Objective, StepTasks, TaskBuilder
from circlet.training.step.outputs import for_kept_outputs, outputs_for, training_interface
from circlet.training.step.tokens import TokenTargets
from circlet.training.streaming import Bucketed, Scored, kept_counts, pieces_to_run, take_scored
from circlet.training.tallies import (
    OF_BOXES,
    OF_MASKS,
    PER_CLASS,
    Boxes,
    Choices,
    Errors,
    Labels,
    Perplexity,
    Tally,
    YesOrNo,
    top_k_of,
)

Metrics = str | Sequence[str] | None

ALL = "all"
IN_ALL = ("samples", *PER_CLASS, "confusion_pairs", "mae", "mse", *OF_BOXES, *OF_MASKS)
"""Those that take no parameter, and do not grow with the square of the classes."""
FIXED_NAMES = ("loss", "accuracy", "perplexity", "confusion", *IN_ALL)

SHARES_OF_CLASSES = ("average_precision", "iou", "precision", "recall")


OF_THE_WHOLE = ("loss", "samples")


def checked_names(metrics: Metrics) -> list[str]:
    if metrics is None:
        return []
    names = [metrics] if isinstance(metrics, str) else metrics
    if not isinstance(names, list | tuple):
        raise SettingsError(f"metrics must be a list of names, not {metrics!r}")
    for name in names:
        if not isinstance(name, str) or not (name in (ALL, *FIXED_NAMES) or top_k_of(name)):
            raise SettingsError(
                f"unknown metric {name!r}; choose from {', '.join(FIXED_NAMES)}, top_K as in "
                f"top_5, or {ALL}"
            )
    return list(names)


def numbered(name: str, index: int, outputs: int) -> str:
    """The key of one output's metric."""
    return name if outputs == 1 else f"{name}_{index}"


def _mark_one_class(rows: Array) -> bool:
    """But for those that are ignored whole."""
    is_ignored = rows == IGNORED
    is_one = ((rows > 0.5).sum(1) == 1) & ~is_ignored.any(1)
    return bool((is_one | is_ignored.all(1)).all())


def picks_one_class(data: Scored, index: int) -> bool:
    """Whether an output chooses among classes, as opposed to answering yes or no for each."""
    tasks = data.tasks
    loss, layout = tasks.terms[index].loss, tasks.targets[index]
    if loss == "binary_cross_entropy" and layout.classes > 1:
        marks = (each.tasks.targets[index].as_rows(each.targets[index]) for each in data.chunks())
        return all(map(_mark_one_class, marks))
    return loss == "cross_entropy" or tasks.predictions[index].squashing in PROBABILITIES


def _tally_for(data: Scored, index: int, asked: Sequence[str]) -> Tally:
    tasks = data.tasks
    layout = tasks.targets[index]
    if isinstance(layout, BoxTargets):
        return Boxes(layout, asked)
    if isinstance(layout, TokenTargets):
        return Perplexity(layout, asked)
    if picks_one_class(data, index):
        return Choices(layout, asked)
    if tasks.terms[index].loss != "binary_cross_entropy":
        return Errors(layout, asked)
    threshold = 0.5 if tasks.predictions[index].squashing else 0.0
    kind = YesOrNo if layout.classes == 1 else Labels
    return kind(layout, asked, threshold)


def _check_given(names: Sequence[str], tallies: Sequence[Tally], tasks: StepTasks) -> None:
    for name in names:
        if name in (ALL, "loss", "samples") or any(tally.gives(name) for tally in tallies):
            continue
        needs = "a classifier"
        if name in ("mae", "mse"):
            needs = "a regression"
        elif name == "perplexity":
            needs = "a language model with the loss next_token"
        elif name in OF_BOXES:
            needs = "a detector"
        elif name in OF_MASKS:
            needs = "a segmenter"
        elif top_k_of(name) or name == "confusion_pairs":
            needs = "a classifier that picks one of several classes"
        losses = ", ".join(term.loss for term in tasks.terms)
        raise SettingsError(
            f"the metric {name} is for {needs}, and with the loss {losses} the model has no such "
            "output"
        )


def _mended(part: Batch, kept: Sequence[int], samples: int) -> tuple[Sequence[Array], float]:
    """With the factors by which the mean over the samples becomes that over the kept labels."""
    factors = [
        taken[0].size * samples / count if term.ignores else 1.0
        for term, taken, count in zip(part.tasks.terms, part.targets, kept, strict=True)
    ]
    return with_factors(part.arrays, factors)


def evaluate_data(engine: Engine, data: Scored, metrics: Metrics = None) -> dict[str, Any]:
    """With several outputs, all metrics but the loss are numbered: "accuracy_0"."""
    names = checked_names(metrics)
    asked = ["accuracy", *names, *(IN_ALL if ALL in names else ())]
    tallies = [_tally_for(data, index, asked) for index in range(len(data.tasks.terms))]
    _check_given(names, tallies, data.tasks)

    total_loss, kept = 0.0, kept_counts(data) if data.tasks.ignores else None
    for part in pieces_to_run(data, FILE_BATCHES_PER_CALL):
        arrays, factor = _mended(part, kept, data.samples) if kept else (part.arrays, 1.0)
        outputs, loss = engine.run(part.tasks.evaluate, arrays)
        total_loss += loss * factor
        for index, tally in enumerate(tallies):
            if tally.names:
                tally.expect(part.tasks.targets[index])
                tally.add(outputs[index], part.targets[index])

    scores: dict[str, Any] = {"loss": total_loss / data.samples}
    if "samples" in asked:
        scores["samples"] = data.samples
    for index, tally in enumerate(tallies):
        results = tally.results() if tally.names else {}
        scores |= {numbered(name, index, len(tallies)): results[name] for name in tally.names}
    return scores


def evaluate(
    model: Model,
    x: Any,
    y: Any = None,
    loss: str | Sequence[str] | None = None,
    threads: int | None = None,
    *,
    loss_weights: Sequence[float] | None = None,
    metrics: Metrics = None,
    ignore_label: int | None = None,
    outputs: Sequence[str] | None = None,
) -> dict[str, Any]:
    """A model's mean loss, a classifier's accuracy, and any other `metrics`, such as "top_5"."""
    check_is_model(model)
    outputs = outputs_for(loss, outputs)
    if outputs is None:
        model = as_settings_ask(model, loss, loss_weights)
    model = as_data_asks(model, x, y if outputs is None else None)
    interface = training_interface(model, outputs)
    if left_out := outputs_left_out(interface, x, y):
        interface = Interface(interface.model, left_out=left_out)
    samples = as_arrays(interface, x, y)
    objective = scoring_objective(interface, loss, loss_weights, ignore_label)
    return evaluate_within(None, objective, samples, threads, metrics)


def scoring_objective(
    interface: Interface,
    loss: str | Sequence[str] | None,
    loss_weights: Sequence[float] | None,
    ignore_label: int | None,
) -> Objective:
    """One in which nothing trains."""
    factors = None if loss_weights is None else weight_list("loss_weights", loss_weights)
    weighting = Weighting(
        loss_weights=for_kept_outputs(interface, factors),
        ignore_label=None if ignore_label is None else normal_ignore_label(ignore_label),
    )
    builder = TaskBuilder(interface, Variables(), StateLayout(), None, weighting)
    return Objective.named(builder, loss)


def evaluate_within(
    memory: int | None,
    objective: Objective,
    samples: Samples,
    threads: int | None,
    metrics: Metrics,
) -> dict[str, Any]:
    """In that many bytes, or as few more as will do."""
    require_weights(objective.interface.model)
    data = take_scored(objective, samples)
    planner = Planner(host_target(threads), PLANNED_BATCH, memory=memory)
    if isinstance(data, Bucketed):
        planner.add_buckets([tasks.evaluate for tasks in data.all_tasks])
    for tasks in reversed(data.all_tasks) if memory else ():
        try:
            planner.program(tasks.evaluate, PLANNED_BATCH)
        except BudgetError as error:
            planner.memory = error.smallest_bytes
    return evaluate_data(Engine(planner), data, metrics)


@dataclass(frozen=True)
class OutputScores:
    name: str
    metrics: dict[str, Any]
    """Without the output's number in the keys."""
    class_names: list[str]
    """Empty unless there are metrics per class."""

    @property
    def shares(self) -> list[str]:
        """The names of the metrics that give a share for each class."""
        return [name for name in SHARES_OF_CLASSES if name in self.metrics]

    def weakest_first(self) -> list[int]:
        """The classes by recall, then the larger first. Those without samples come last."""
        order = np.lexsort((-self.metrics["support"], self.metrics["recall"]))
        return [int(index) for index in order]


def checked_class_names(names: Any) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str | bytes | Mapping) or not hasattr(names, "__len__"):
        raise SettingsError(f"class_names must be a list with a name per class, not {names!r}")
    return [str(name) for name in names]


def scores_by_output(
    interface: Interface, scores: Mapping[str, Any], class_names: Sequence[str] | None = None
) -> list[OutputScores]:
    """Names, by default the model's, go to the one output with that many classes."""
    model, outputs = interface.model, interface.real_outputs
    groups: list[dict[str, Any]] = [{} for _ in outputs]
    for key, value in scores.items():
        if key not in OF_THE_WHOLE:
            name, index = key.rsplit("_", 1) if len(outputs) > 1 else (key, "0")
            groups[int(index)][name] = value

    counts = [len(group.get("support", ())) for group in groups]
    names = [[str(index) for index in range(count)] for count in counts]
    known = class_names or model.class_names
    if known and counts.count(len(known)) == 1:
        names[counts.index(len(known))] = list(known)
    elif class_names and len(class_names) not in counts:
        found = " and ".join(str(count) for count in counts if count) or "no"
        raise SettingsError(f"got {len(class_names)} class names for a model with {found} classes")
    return [
        OutputScores(output.name, group, labels)
        for output, group, labels in zip(outputs, groups, names, strict=True)
    ]


def scalars(scores: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that are one number each, without the count of samples."""
    return {name: value for name, value in scores.items() if isinstance(value, float)}
