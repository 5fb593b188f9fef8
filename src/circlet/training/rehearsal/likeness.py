"""Telling which synthesized samples are still no more than copies of the user's own.

Such a copy has the user's class, whatever the original says, and rehearsing it would undo training.
"""

import math

import numpy as np

from circlet.ir import Array
from circlet.training.rehearsal.examples import Examples
from circlet.training.rehearsal.scorer import Scorer

MOST_ROWS, MOST_VALUES = 256, 1024
INPUT_RADIUS, LOGIT_RADIUS = 1.0, 2.0
"""In distances from one of the user's samples to the nearest other."""


class _Cloud:
    def __init__(self, points: Array, radius: float) -> None:
        self._centre = points.mean(0)
        self._points = points - self._centre
        distances = np.sort(self._distances(points), axis=1)
        self._radius = radius * np.median(distances[:, 1]) if len(points) > 1 else 0.0

    def _distances(self, others: Array) -> Array:
        others = others - self._centre
        squares = np.square(others).sum(1)[:, None] + np.square(self._points).sum(1)
        return np.asarray(np.sqrt(np.maximum(squares - 2 * others @ self._points.T, 0)))

    def holds(self, others: Array) -> Array:
        return np.asarray(self._distances(others).min(1) <= self._radius)


class Likeness:
    def __init__(self, scorer: Scorer, examples: Examples) -> None:
        rows, size = examples.some_rows(MOST_ROWS), math.prod(examples.shape)
        self._places = np.random.default_rng(0).choice(size, min(size, MOST_VALUES), replace=False)
        values = np.concatenate([self._some_values(piece) for piece in examples.pieces(rows)])
        self._inputs = _Cloud(values, INPUT_RADIUS)
        self._logits = _Cloud(scorer.logits(examples.pieces(rows)), LOGIT_RADIUS)

    def _some_values(self, x: Array) -> Array:
        return np.asarray(x.reshape(len(x), -1)[:, self._places])

    def are_copies(self, x: Array, logits: Array) -> Array:
        """Those that are near the user's samples both as inputs and in what the model says."""
        return np.asarray(self._inputs.holds(self._some_values(x)) & self._logits.holds(logits))
