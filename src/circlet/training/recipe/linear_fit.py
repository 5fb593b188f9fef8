"""A penalized linear model on a backbone's features, with its penalty cross-validated.

It corrects the scores that the layer gave before, so a new layer and a kept one are one case.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from circlet.ir import FLOAT32, Array
from circlet.training.recipe.hold_out import folds

Link = Literal["softmax", "logistic", "identity"]

FOLDS = 5
ROWS_TO_JUDGE_BY = 400
"""Folds are tried until they have held out this many rows."""
MOST_DIRECTIONS, MOST_ROWS = 512, 4096
LEAST_FITS, USUAL_PENALTIES = 4, 12
BYTES_PER_VALUE = 32
"""For all the copies of the features that a fit makes."""
ITERATIONS, REMEMBERED, TOLERANCE = 60, 8, 1e-4


class Penalty(NamedTuple):
    trust: float
    """The factor on the scores from before."""
    shrinkage: float
    """Of the features' covariance within classes, toward a sphere."""
    strength: float


CHOICES = {
    "trust": (0.0, 0.25, 0.5, 1.0),
    "shrinkage": (0.003, 0.03, 0.3, 3.0),
    "strength": (1e-6, 1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0, 100.0),
}
FOR_A_NEW_LAYER, FOR_A_KEPT_LAYER = Penalty(0.0, 3.0, 0.1), Penalty(0.5, 0.3, 0.01)
FOR_QUANTITIES = Penalty(1.0, 3.0, 1.0)
"""Where the search begins. With few samples it seldom finds a sound reason to leave."""
LEAST_GAIN = 0.4
"""As a share of the loss, times the root of the rows."""


@dataclass(frozen=True)
class Rows:
    link: Link
    features: Array
    scores: Array
    """As the layer gave them before."""
    targets: Array
    """In the shape of the scores."""
    weights: Array
    groups: Array | None = None
    """Each row's recording, if rows share any."""

    def __getitem__(self, rows: Array) -> "Rows":
        arrays = (self.features, self.scores, self.targets, self.weights)
        features, scores, targets, weights = (array[rows] for array in arrays)
        groups = None if self.groups is None else self.groups[rows]
        return Rows(self.link, features, scores, targets, weights, groups)

    def __len__(self) -> int:
        return len(self.features)

    def scores_by(self, fitted: "Linear") -> Array:
        return np.asarray(fitted.trust * self.scores + self.features @ fitted.matrix + fitted.bias)

    def loss(self, fitted: "Linear") -> float:
        return float(self.errors(self.scores_by(fitted))[0] @ self.weights)

    def merits(self, scores: Array) -> Array:
        """As `merits.merits` has them."""
        if self.link == "identity":
            return np.asarray(-np.square(scores - self.targets).mean(1), np.float64)
        if scores.shape[1] == 1:
            return np.asarray((scores > 0) == (self.targets > 0.5), np.float64).ravel()
        return np.asarray(scores.argmax(1) == self.targets.argmax(1), np.float64)

    def errors(self, scores: Array) -> tuple[Array, Array]:
        """Each row's loss, and its gradient."""
        if self.link == "softmax":
            shifted = scores - scores.max(1, keepdims=True)
            logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
            return -(logs * self.targets).sum(1), np.exp(logs) - self.targets
        if self.link == "logistic":
            softplus = np.logaddexp(0, scores)
            losses = softplus - scores * self.targets
            return losses.sum(1), np.exp(scores - softplus) - self.targets
        return np.square(scores - self.targets).sum(1) / 2, scores - self.targets


class Linear(NamedTuple):
    """scores = trust * earlier scores + features @ matrix + bias"""

    trust: float
    matrix: Array
    bias: Array


def _direction(gradient: Array, history: list[tuple[Array, Array]]) -> Array:
    """L-BFGS's, from pairs of a move and the change in the gradient that it caused."""
    direction, shares = -gradient, []
    for move, change in reversed(history):
        shares.append(np.vdot(move, direction) / np.vdot(move, change))
        direction = direction - shares[-1] * change
    if not history:
        return np.asarray(direction / max(float(np.linalg.norm(gradient)), 1.0))
    move, change = history[-1]
    direction = direction * (np.vdot(move, change) / np.vdot(change, change))
    for (move, change), share in zip(history, reversed(shares), strict=True):
        direction = direction + move * (share - np.vdot(change, direction) / np.vdot(move, change))
    return np.asarray(direction)


def _minimized(function: Callable[[Array], tuple[float, Array]], point: Array) -> Array:
    history: list[tuple[Array, Array]] = []
    value, gradient = function(point)
    for _ in range(ITERATIONS):
        move = _direction(gradient, history)
        for _ in range(20):
            new_value, new_gradient = function(point + move)
            if new_value <= value:
                break
            move = move / 3
        else:
            break
        if np.vdot(move, new_gradient - gradient) > 0:
            history = [*history[1 - REMEMBERED :], (move, new_gradient - gradient)]
        gain, point, value, gradient = value - new_value, point + move, new_value, new_gradient
        if gain <= TOLERANCE * value:
            break
    return point


def _principal_axes(centred: Array) -> Array:
    """[feature, direction], from whichever of the two products is the smaller."""
    is_wide = centred.shape[1] > len(centred)
    wide = centred.astype(np.float64)
    squares, axes = np.linalg.eigh(wide @ wide.T if is_wide else wide.T @ wide)
    kept = np.flatnonzero(squares > 1e-10 * squares[-1])[-MOST_DIRECTIONS:]
    return np.asarray(
        wide.T @ (axes[:, kept] / np.sqrt(squares[kept])) if is_wide else axes[:, kept]
    )


class _Solver:
    """It works in the directions along which the rows vary, scaled by their spread in a class."""

    def __init__(self, rows: Rows, has_bias: bool) -> None:
        self._rows, self._has_bias = rows, has_bias
        self._mean = rows.features.mean(0) * has_bias
        axes = _principal_axes(rows.features - self._mean)
        spread = (rows.features - self._mean) @ axes
        if rows.link == "softmax":
            class_means = rows.targets.T @ spread / np.maximum(rows.targets.sum(0), 1e-9)[:, None]
            spread = spread - rows.targets @ class_means
        variances, turn = np.linalg.eigh(spread.T @ spread / len(rows))
        self._axes, self._variances = (axes @ turn).astype(FLOAT32), np.maximum(variances, 0)
        self._turned = (rows.features - self._mean) @ self._axes

    def fit(self, penalty: Penalty) -> Linear:
        rows, variances = self._rows, self._variances
        mean_variance = variances.sum() / rows.features.shape[1] or 1.0
        scales = (variances + penalty.shrinkage * mean_variance) ** -0.5
        scales /= np.sqrt(np.square(self._turned * scales).sum(1).mean()) or 1.0
        ones = np.full((len(rows), 1), self._has_bias)
        design = np.hstack([self._turned * scales, ones]).astype(FLOAT32)
        earlier, weights = penalty.trust * rows.scores, rows.weights[:, None]
        offset = np.zeros(earlier.shape[1])
        if rows.link == "identity":  # an offset is no sign of overfitting, and may dwarf the rest
            residuals = rows.targets.astype(np.float64) - earlier
            offset = residuals.mean(0) * self._has_bias
            rows = replace(rows, targets=(residuals - offset).astype(FLOAT32))
            earlier = np.zeros_like(earlier)

        def objective(matrix: Array) -> tuple[float, Array]:
            losses, gradients = rows.errors(earlier + design @ matrix)
            value = losses @ rows.weights + penalty.strength / 2 * np.vdot(matrix, matrix)
            return float(value), design.T @ (gradients * weights) + penalty.strength * matrix

        solved = _minimized(objective, np.zeros((design.shape[1], rows.scores.shape[1]), FLOAT32))
        matrix = ((self._axes * scales) @ solved[:-1]).astype(FLOAT32)
        return Linear(
            penalty.trust, matrix, (offset + solved[-1] - self._mean @ matrix).astype(FLOAT32)
        )


def fit(rows: Rows, penalty: Penalty, has_bias: bool) -> Linear:
    return _Solver(rows, has_bias).fit(penalty)


def _flops_of_a_fit(rows: int, features: int, classes: int) -> float:
    return 2.0 * ITERATIONS * rows * min(rows, features, MOST_DIRECTIONS) * classes


def most_rows(features: int, classes: int, flops: float, memory: int) -> int:
    """As many as leave room for a few fits."""
    rows = min(max(memory // (BYTES_PER_VALUE * (features + classes)), 64), MOST_ROWS)
    while rows > 64 and _flops_of_a_fit(rows, features, classes) > flops / LEAST_FITS:
        rows = rows * 4 // 5
    return rows


def _folds(rows: Rows, rng: "np.random.Generator") -> list[Array]:
    classes = rows.targets.argmax(1) if rows.link == "softmax" else np.zeros(len(rows), np.int64)
    return folds(classes, FOLDS, rng, rows.groups)


def out_of_fold(rows: Rows, penalty: Penalty, has_bias: bool, seed: int) -> Array:
    """Each row's scores, from a fit that has not seen it."""
    scores = np.empty_like(rows.scores)
    for fold in _folds(rows, np.random.default_rng([seed, 1])):
        scores[fold] = rows[fold].scores_by(fit(rows[~fold], penalty, has_bias))
    return scores


def choose_penalty(rows: Rows, has_bias: bool, flops: float, seed: int) -> Penalty:
    """Walks along each part of the penalty in turn, for as long as the held-out loss falls."""
    is_kept = bool(rows.scores.any())
    best = FOR_A_KEPT_LAYER if is_kept else FOR_A_NEW_LAYER
    best = FOR_QUANTITIES if rows.link == "identity" else best
    if len(rows) < 2 * (rows.targets.any(0).sum() if rows.link == "softmax" else 1):
        return best  # a fold would hold a class's only sample
    fits = flops / _flops_of_a_fit(len(rows), rows.features.shape[1], rows.scores.shape[1])
    count = min(
        max(int(fits / USUAL_PENALTIES), 1), math.ceil(ROWS_TO_JUDGE_BY * FOLDS / len(rows))
    )
    masks = _folds(rows, np.random.default_rng(seed))[:count]
    pairs = [(_Solver(rows[~fold], has_bias), rows[fold]) for fold in masks]
    losses: dict[Penalty, float] = {}

    def loss(penalty: Penalty) -> float:
        if penalty not in losses and len(losses) * len(pairs) < max(fits, LEAST_FITS):
            losses[penalty] = sum(unseen.loss(solver.fit(penalty)) for solver, unseen in pairs)
        return losses.get(penalty, math.inf)

    share = 1 - LEAST_GAIN / math.sqrt(sum(len(unseen) for _, unseen in pairs))
    for name in ("strength", "shrinkage", *(["trust"] if is_kept else []), "strength"):
        place, lowest = CHOICES[name].index(getattr(best, name)), best
        for way in (1, -1):
            for value in CHOICES[name][place::way][1:]:
                if not loss(lowest) > loss(candidate := best._replace(**{name: value})):
                    break
                lowest = candidate
        if loss(lowest) < share * loss(best):
            best = lowest
    return best
