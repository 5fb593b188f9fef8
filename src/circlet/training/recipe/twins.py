"""Samples that are copies of others, or nearly so. One would vouch for the other if held out."""

import numpy as np

from circlet.ir import Array
from circlet.training.streaming import Scored

SKETCH = 64
ROUNDING = 1e-12
NEAR = 0.1
"""As a share of the usual distance within a class."""
FEWEST_VALUES = 8
"""In fewer dimensions samples lie close by chance, so only copies count."""
MOST_COLUMNS = 1024
"""Up to this many values may each have a unit of their own."""


def _sketches(data: Scored) -> tuple[Array, int]:
    """A few signed sums for each sample, which keep its distances; and the values in a sample."""
    found, factors = [], None
    for chunk in data.chunks():
        inputs = chunk.arrays[: -len(chunk.targets)]
        for start in range(0, chunk.samples, SKETCH):
            parts = [array[start : start + SKETCH] for array in inputs]
            values = np.hstack([part.reshape(len(part), -1) for part in parts], dtype=np.float32)
            if factors is None:
                factors = np.random.default_rng(0).choice([-1.0, 1.0], values.shape[1])
                spread = values.std(0) if len(factors) <= MOST_COLUMNS else np.ones(1, np.float32)
                factors /= np.where(spread > 0, spread, 1)
            starts = np.unique(np.linspace(0, len(factors), SKETCH, endpoint=False).astype(int))
            found.append(np.add.reduceat(values * factors, starts, axis=1, dtype=np.float64))
    return np.concatenate(found), 0 if factors is None else len(factors)


def _firsts_within(points: Array, radius: float) -> Array:
    firsts, squares = np.full(len(points), -1), np.square(points).sum(1)
    for row, point in enumerate(points):
        if firsts[row] < 0:
            distances = squares[row:] + squares[row] - 2 * points[row:] @ point
            is_twin = distances <= radius**2 + ROUNDING * squares[row]
            firsts[row:][is_twin & (firsts[row:] < 0)] = firsts[row] = row
    return firsts


def first_twins(data: Scored, classes: Array) -> Array:
    """For each sample, the first of its class that is much the same. That is mostly itself."""
    sketches, values = _sketches(data)
    firsts, rng = np.arange(len(classes)), np.random.default_rng(0)
    for label in np.unique(classes):
        rows = np.flatnonzero(classes == label)
        own = sketches[rows] - np.median(sketches[rows], axis=0)
        usual = np.median(np.linalg.norm(own - rng.permutation(own), axis=1))
        firsts[rows] = rows[_firsts_within(own, NEAR * usual if values >= FEWEST_VALUES else 0.0)]
    return firsts
