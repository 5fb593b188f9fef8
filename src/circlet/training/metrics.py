"""Scoring a model on labelled data."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from circlet.compiler import StateLayout
from circlet.ir import Array, Model
from circlet.ir.offline import require_weights
from circlet.kernels import host_target
from circlet.passes.variables import Variables
from circlet.runtime.engine import GROUPS_PER_CALL, Engine
from circlet.runtime.interface import Interface
from circlet.runtime.planner import Planner
from circlet.runtime.session import PLANNED_BATCH
from circlet.training.losses import PROBABILITIES
from circlet.training.objective import Batch, Objective, Tasks
from circlet.training.streaming import Scored, take_data
from circlet.training.weighting import Weighting, weight_list


def _picks_one_class(data: Scored, index: int) -> bool:
    """Whether an output chooses among classes, as opposed to answering yes or no for each."""
    tasks = data.tasks
    loss, layout = tasks.terms[index].loss, tasks.targets[index]
    if loss == "binary_cross_entropy" and layout.classes > 1:
        marked = ((layout.as_rows(chunk.targets[index]) > 0.5).sum(1) for chunk in data.chunks())
        return all((counts == 1).all() for counts in marked)
    return loss == "cross_entropy" or tasks.predictions[index].squashing in PROBABILITIES


def _accuracy(
    tasks: Tasks, index: int, outputs: Array, targets: Array, picks_one: bool
) -> float | None:
    """The share of right answers for one output, or None if it does not classify."""
    if picks_one:
        as_rows = tasks.targets[index].as_rows
        truth = as_rows(targets).argmax(1) if targets.dtype.kind == "f" else targets
        return float((as_rows(outputs).argmax(1) == truth.ravel()).mean())
    if tasks.terms[index].loss == "binary_cross_entropy":
        threshold = 0.5 if tasks.predictions[index].squashing else 0.0
        return float(((outputs.ravel() > threshold) == (targets.ravel() > 0.5)).mean())
    return None


def _parts(data: Scored) -> Iterator[Batch]:
    stride = GROUPS_PER_CALL * data.tasks.evaluate.group_size
    for chunk in data.chunks():
        for start in range(0, chunk.samples, stride):
            yield chunk.rows(start, start + stride)


def evaluate_data(engine: Engine, data: Scored) -> dict[str, float]:
    """Means over the samples. With several outputs, accuracies are numbered: "accuracy_0"."""
    picks_one = [_picks_one_class(data, index) for index in range(len(data.tasks.terms))]
    sums: dict[str, float] = defaultdict(float)
    for part in _parts(data):
        tasks = part.tasks
        outputs, loss = engine.run(tasks.evaluate, part.arrays)
        sums["loss"] += loss
        for index, scored in enumerate(zip(outputs, part.targets, picks_one, strict=True)):
            name = "accuracy" if len(outputs) == 1 else f"accuracy_{index}"
            if (share := _accuracy(tasks, index, *scored)) is not None:
                sums[name] += share * part.samples
    return {name: total / data.samples for name, total in sums.items()}


def evaluate(
    model: Model,
    x: Any,
    y: Any = None,
    loss: str | Sequence[str] | None = None,
    threads: int | None = None,
    *,
    loss_weights: Sequence[float] | None = None,
) -> dict[str, float]:
    """A model's mean loss, and for a classifier its accuracy."""
    weights = None if loss_weights is None else weight_list("loss_weights", loss_weights)
    weighting = Weighting(loss_weights=weights)
    objective = Objective(Interface(model), Variables(), StateLayout(), loss, None, weighting)
    require_weights(model)
    data = take_data(objective, x, y)
    return evaluate_data(Engine(Planner(host_target(threads), PLANNED_BATCH)), data)
