"""Scoring a model on labelled data."""

from collections.abc import Iterator, Sequence
from typing import Any

from circlet.compiler import StateLayout
from circlet.errors import BudgetError, SettingsError
from circlet.ir import Model
from circlet.ir.offline import require_weights
from circlet.kernels import host_target
from circlet.passes.variables import Variables
from circlet.runtime.engine import GROUPS_PER_CALL, Engine
from circlet.runtime.interface import Interface
from circlet.runtime.planner import Planner
from circlet.runtime.session import PLANNED_BATCH
from circlet.training.losses import PROBABILITIES
from circlet.training.metric_names import ALL, IN_ALL, Metrics, checked_names, numbered, top_k_of
from circlet.training.objective import Batch, Objective, Tasks
from circlet.training.streaming import Scored, take_data
from circlet.training.tallies import Choices, Errors, Labels, Tally, YesOrNo
from circlet.training.weighting import Weighting, weight_list


def _picks_one_class(data: Scored, index: int) -> bool:
    """Whether an output chooses among classes, as opposed to answering yes or no for each."""
    tasks = data.tasks
    loss, layout = tasks.terms[index].loss, tasks.targets[index]
    if loss == "binary_cross_entropy" and layout.classes > 1:
        marked = ((layout.as_rows(chunk.targets[index]) > 0.5).sum(1) for chunk in data.chunks())
        return all((counts == 1).all() for counts in marked)
    return loss == "cross_entropy" or tasks.predictions[index].squashing in PROBABILITIES


def _tally_for(data: Scored, index: int, asked: Sequence[str]) -> Tally:
    tasks = data.tasks
    layout = tasks.targets[index]
    if _picks_one_class(data, index):
        return Choices(layout, asked)
    if tasks.terms[index].loss != "binary_cross_entropy":
        return Errors(layout, asked)
    threshold = 0.5 if tasks.predictions[index].squashing else 0.0
    kind = YesOrNo if layout.classes == 1 else Labels
    return kind(layout, asked, threshold)


def _check_given(names: Sequence[str], tallies: Sequence[Tally], tasks: Tasks) -> None:
    for name in names:
        if name in (ALL, "loss", "samples") or any(tally.gives(name) for tally in tallies):
            continue
        needs = "a classifier"
        if name in ("mae", "mse"):
            needs = "a regression"
        elif top_k_of(name) or name == "confusion_pairs":
            needs = "a classifier that picks one of several classes"
        losses = ", ".join(term.loss for term in tasks.terms)
        raise SettingsError(
            f"the metric {name} is for {needs}, and with the loss {losses} the model has no such "
            "output"
        )


def _parts(data: Scored) -> Iterator[Batch]:
    stride = GROUPS_PER_CALL * data.tasks.evaluate.group_size
    for chunk in data.chunks():
        for start in range(0, chunk.samples, stride):
            yield chunk.rows(start, start + stride)


def evaluate_data(engine: Engine, data: Scored, metrics: Metrics = None) -> dict[str, Any]:
    """With several outputs, all metrics but the loss are numbered: "accuracy_0"."""
    names = checked_names(metrics)
    asked = ["accuracy", *names, *(IN_ALL if ALL in names else ())]
    tallies = [_tally_for(data, index, asked) for index in range(len(data.tasks.terms))]
    _check_given(names, tallies, data.tasks)

    total_loss = 0.0
    for part in _parts(data):
        outputs, loss = engine.run(part.tasks.evaluate, part.arrays)
        total_loss += loss
        for tally, output, targets in zip(tallies, outputs, part.targets, strict=True):
            if tally.names:
                tally.add(output, targets)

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
) -> dict[str, Any]:
    """A model's mean loss, a classifier's accuracy, and any other `metrics`, such as "top_5"."""
    return evaluate_within(None, model, x, y, loss, threads, loss_weights, metrics)


def evaluate_within(
    memory: int | None,
    model: Model,
    x: Any,
    y: Any,
    loss: str | Sequence[str] | None,
    threads: int | None,
    loss_weights: Sequence[float] | None,
    metrics: Metrics,
) -> dict[str, Any]:
    """In that many bytes, or as few more as will do."""
    weights = None if loss_weights is None else weight_list("loss_weights", loss_weights)
    weighting = Weighting(loss_weights=weights)
    objective = Objective(Interface(model), Variables(), StateLayout(), loss, None, weighting)
    require_weights(model)
    data = take_data(objective, x, y)
    planner = Planner(host_target(threads), PLANNED_BATCH, memory=memory)
    for tasks in data.all_tasks if memory else ():
        try:
            planner.program(tasks.evaluate, PLANNED_BATCH)
        except BudgetError as error:
            planner.memory = error.smallest_bytes
    return evaluate_data(Engine(planner), data, metrics)
