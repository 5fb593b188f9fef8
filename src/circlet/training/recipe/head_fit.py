"""A solved head, with what cross-validation says of it."""

from typing import NamedTuple

import numpy as np

from circlet.ir import Array
from circlet.training.recipe import linear_fit
from circlet.training.recipe.head_start import LinearHead, Values
from circlet.training.recipe.hold_out import changes, has_one_label
from circlet.training.recipe.linear_fit import Penalty, Rows
from circlet.training.recipe.main_run import Starts
from circlet.training.streaming import Data

FEW_SAMPLES = 500
"""A fifth of these says too little about a head, which is cheap enough to be judged on all."""
SHARPNESS = 0.25
"""A new head is sure of the samples that it was solved for, so it would pass back few gradients."""


class Solved(NamedTuple):
    starts: Starts
    penalty: Penalty
    cross_validation: dict[str, float] | None
    weight_size: float
    """That of random weights which would give scores of the size that is needed."""


def _cross_validation(rows: Rows, scores: Array) -> dict[str, float]:
    is_right = rows.are_right(scores)
    mended, broke = changes(rows.are_right(rows.scores), is_right)
    loss = float(rows.errors(scores)[0].mean())
    return {"loss": loss, "accuracy": float(is_right.mean()), "mended": mended, "broke": broke}


def solve(linear: LinearHead, data: Data, training: Array, flops: float) -> Solved:
    """On the `training` rows of the data."""
    has_bias, seed = linear.bias is not None, linear.runner.spec.settings.seed
    is_few = len(training) < data.samples <= min(FEW_SAMPLES, linear.most_rows(flops))
    is_few &= has_one_label(data.tasks)
    rows = linear.rows(data, np.arange(data.samples) if is_few else training, flops)
    own = rows[training] if is_few else rows
    penalty, judged = linear_fit.choose_penalty(own, has_bias, flops, seed), None
    if is_few:
        judged = _cross_validation(rows, linear_fit.out_of_fold(rows, penalty, has_bias, seed))
    fitted = linear_fit.fit(own, penalty, has_bias)
    sharpness = 1.0 if penalty.trust or linear.link == "identity" else SHARPNESS
    starts = Starts(linear.values(fitted, own), linear.values(fitted, own, sharpness))
    needed = own.targets.std(0).mean() if linear.link == "identity" else 1.0
    length = np.linalg.norm(own.features, axis=1).mean()
    return Solved(starts, penalty, judged, float(needed / length) if length else 0.0)


def solve_for_all(linear: LinearHead, data: Data, penalty: Penalty, flops: float) -> Values:
    rows = linear.rows(data, np.arange(data.samples), flops)
    return linear.values(linear_fit.fit(rows, penalty, linear.bias is not None), rows)
