"""How much each class's pixels count for a new head. Unweighted, it passes over small objects."""

import numpy as np

from circlet.ir import Array

MOST_WEIGHT = 20
"""Times that of the commonest class."""


def pixel_weights(counts: Array) -> tuple[float, ...]:
    """By the root of a class's rarity: with equal shares, objects would be drawn far too large.
    The mean over the pixels is 1."""
    weights = np.sqrt(counts.max() / counts.clip(min=1)).clip(max=MOST_WEIGHT)
    return tuple(float(f"{each:.2g}") for each in weights / np.average(weights, weights=counts))
