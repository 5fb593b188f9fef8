"""Labels that are left out of the loss, and the mean over those that are kept.

A task gives an ignored position a loss of 0, and still divides by all positions. How many of a
batch's are kept is known only outside its micro-batches, so a factor from there mends the mean.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.data.dataset import IGNORED as IGNORED
from circlet.ir import FLOAT32, INT32, Array, Tensor
from circlet.ops import Builder
from circlet.support.arguments import whole_number
from circlet.support.errors import SettingsError

LARGEST_LABEL = 1 << 24
"""Float32 holds all up to here."""


def normal_ignore_label(given: Any) -> int:
    label = whole_number("ignore_label", given, -LARGEST_LABEL)
    if label > LARGEST_LABEL:
        raise SettingsError(f"ignore_label must be at most {LARGEST_LABEL}, not {label}")
    return label


def has_ignored(taken: Array) -> bool:
    return bool(taken.size and taken.min() == IGNORED)


def kept_count(taken: Array) -> int:
    return int(np.count_nonzero(taken != IGNORED))


def split_labels(g: Builder, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Labels that any loss can take, and 1 where they are the real ones or else 0."""
    is_index = labels.dtype != FLOAT32
    reals = g.cast(labels, FLOAT32)
    kept = g.clamp(g.affine(reals, 1, 1), 0, 1)
    usable = g.clamp(reals, 0, classes - 1 if is_index else 1)
    return g.cast(usable, INT32) if is_index else usable, kept


def with_factors(
    arrays: Sequence[Array], factors: Sequence[float], rows: Array | None = None
) -> tuple[Sequence[Array], float]:
    """The arrays for a task that ignores labels, and the factor for its whole loss.

    With several outputs each has a factor of its own, which the task takes as its last input.
    """
    if len(factors) == 1:
        return arrays, factors[0]
    table = np.zeros((len(arrays[0]), len(factors)), FLOAT32)
    table[slice(None) if rows is None else rows] = factors
    return [*arrays, table], 1.0
