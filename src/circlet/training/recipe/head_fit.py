"""A solved head, with what cross-validation says of it."""

from typing import NamedTuple

import numpy as np

from circlet.ir import Array
from circlet.training.labels import has_one_label, has_quantities
from circlet.training.recipe import linear_fit
from circlet.training.recipe.head_start import LinearHead, Values, blank_classes
from circlet.training.recipe.input_gain import steps_of
from circlet.training.recipe.linear_fit import Linear, Penalty, Rows
from circlet.training.recipe.main_run import Starts
from circlet.training.recipe.merits import paired_gain
from circlet.training.streaming import Data

FEW_SAMPLES = 500
"""A fifth of these says too little about a head, which is cheap enough to be judged on all."""
SHARPNESS = 0.25
"""A new head is sure of the samples that it was solved for, so it would pass back few gradients."""
SHARE = 0.5
"""Of a kept head's correction. The cause is often earlier, so those layers get the rest to do."""
KNOWN = 0.2
"""The share of the way from chance to perfect, or the correlation, from which a task is known."""


class Solved(NamedTuple):
    starts: Starts
    penalty: Penalty
    cross_validation: dict[str, float] | None
    is_task_new: bool
    weight_size: float
    """That of random weights which would give scores of the size that is needed."""
    steps: float
    """Of int8, by which the features vary."""
    variance: float
    """Of the targets."""


def _cross_validation(rows: Rows, scores: Array) -> dict[str, float]:
    merits = rows.merits(scores)
    before = rows.merits(rows.scores)
    found = {"gain": paired_gain(before, merits, rows.groups), "samples": len(rows)}
    if rows.link == "identity":
        return found | {"loss": -float(merits.mean())}
    labels = (
        rows.targets.argmax(1) if rows.link == "softmax" else np.int64(rows.targets[:, 0] > 0.5)
    )
    sizes = np.bincount(labels)[labels]
    found["gain_by_class"] = paired_gain(before / sizes, merits / sizes, rows.groups)
    return found | {"loss": float(rows.errors(scores)[0].mean()), "accuracy": float(merits.mean())}


def _is_task_new(rows: Rows) -> bool:
    """Whether the original's answers have little to do with the targets."""
    scores, targets = (each - each.mean(0) for each in (rows.scores, rows.targets))
    if rows.link == "softmax":
        counts = rows.targets.sum(0)
        recalls = (rows.merits(rows.scores) @ rows.targets)[counts > 0] / counts[counts > 0]
        chance = 1 / len(recalls)
        return bool(recalls.mean() - chance <= KNOWN * (1 - chance))
    return bool(
        np.vdot(scores, targets) <= KNOWN * np.linalg.norm(scores) * np.linalg.norm(targets)
    )


def solve(linear: LinearHead, data: Data, distinct: Array, training: Array, flops: float) -> Solved:
    """On those of the `distinct` rows that are among the `training` ones."""
    has_bias, seed = linear.bias is not None, linear.runner.spec.settings.seed
    blank = blank_classes(linear.head)
    trains = np.isin(distinct, training)
    is_few = not trains.all() and len(distinct) <= min(FEW_SAMPLES, linear.most_rows(flops))
    is_few &= has_one_label(data.tasks) or has_quantities(data.tasks)
    rows = linear.rows(data, distinct if is_few else distinct[trains], flops)
    own = rows[trains] if is_few else rows
    penalty, judged = linear_fit.choose_penalty(own, has_bias, flops, seed), None
    if is_few:
        judged = _cross_validation(rows, linear_fit.out_of_fold(rows, penalty, has_bias, seed))
    fitted = linear_fit.fit(own, penalty, has_bias)
    is_grown = blank.any() and not blank.all()
    is_task_new = not is_grown and _is_task_new(own)
    kept, share = (0.0, SHARPNESS) if is_task_new else (1 - SHARE, SHARE)
    start = Linear(kept + share * fitted.trust, share * fitted.matrix, share * fitted.bias)
    start = fitted if is_task_new and linear.link == "identity" else start
    starts = Starts(linear.values(fitted, own), linear.values(start, own))
    needed = own.targets.std(0).mean() if linear.link == "identity" else 1.0
    length = np.linalg.norm(own.features, axis=1).mean()
    size = float(needed / length) if length else 0.0
    variance = float(own.targets.var(0).mean())
    return Solved(starts, penalty, judged, is_task_new, size, steps_of(own.features), variance)


def solve_for_all(
    linear: LinearHead, data: Data, distinct: Array, penalty: Penalty, flops: float
) -> Values:
    rows = linear.rows(data, distinct, flops)
    return linear.values(linear_fit.fit(rows, penalty, linear.bias is not None), rows)
