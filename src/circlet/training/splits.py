"""Setting a share of the data aside for validation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from circlet.data.dataset import Split
from circlet.data.spool import read_rows, rows_per_chunk, spooled
from circlet.ir import Array
from circlet.support.errors import DataError, SettingsError
from circlet.training.settings import whole_number
from circlet.training.step.loss_weights import finite_number
from circlet.training.streaming import as_array, is_large, leaves

MOST_ONE_HOT_VALUES = 1 << 24


def _classes(targets: list[Array], samples: int) -> Array:
    """Each sample's class if the first target gives it one, and else 0."""
    y = targets[0] if targets else np.zeros(samples)
    if y.size == samples and (y.dtype.kind != "f" or np.isin(y, (0, 1)).all()):
        are_quantities = 2 * len(np.unique(y)) > samples
        return np.zeros(samples, np.int64) if are_quantities else np.asarray(y).ravel()
    if y.size <= MOST_ONE_HOT_VALUES:
        rows = y.reshape(samples, -1)
        if np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all():
            return np.asarray(rows.argmax(1))
    return np.zeros(samples, np.int64)


def _held_out(classes: Array, share: float, seed: int) -> Array:
    """A mask. Every class keeps a sample to train on, and the total is as near as that allows."""
    _, members, counts = np.unique(classes, return_inverse=True, return_counts=True)
    rng, wanted = np.random.default_rng(seed), counts * share
    taken = np.floor(wanted).astype(np.int64)
    by_remainder = np.lexsort((rng.random(len(counts)), taken - wanted))
    can_give = by_remainder[taken[by_remainder] < counts[by_remainder] - 1]
    taken[can_give[: max(round(share * len(classes)), 1) - taken.sum()]] += 1
    if not taken.any():
        raise DataError(f"{len(classes)} sample(s) are too few to set any aside for validation")
    order = np.lexsort((rng.random(len(classes)), members))
    rank_in_class = np.arange(len(classes)) - np.repeat(np.cumsum(counts) - counts, counts)
    mask = np.empty(len(classes), bool)
    mask[order] = rank_in_class < np.repeat(taken, counts)
    return mask


def _rows_of(array: Array, rows: Array) -> Array:
    if not is_large(array):
        return np.asarray(array[rows])
    stride = rows_per_chunk(array)
    return spooled(read_rows(array, rows[i : i + stride]) for i in range(0, len(rows), stride))


def _mapped(function: Callable[[Array], Array], given: Any) -> Any:
    if given is None:
        return None
    results = [function(as_array(leaf)) for leaf in leaves(given)]
    if isinstance(given, Mapping):
        return dict(zip(given, results, strict=True))
    return results[0] if leaves(given)[0] is given else results


def split(x: Any, y: Any, share: float, seed: int = 0) -> tuple[Split, Split]:
    """The data as two pairs (x, y), of which the second has `share` of each class."""
    if not finite_number("the validation share", share, below=1):
        raise SettingsError("the validation share must be above 0")
    targets = [] if y is None else list(map(as_array, leaves(y)))
    counts = [len(array) if array.ndim else 0 for array in (*map(as_array, leaves(x)), *targets)]
    if len(set(counts)) > 1 or not counts[0]:
        raise DataError(f"the inputs and targets hold different numbers of samples: {counts}")
    mask = _held_out(_classes(targets, counts[0]), share, whole_number("seed", seed, 0))

    def part(rows: Array) -> Split:
        return Split(*(_mapped(lambda array: _rows_of(array, rows), given) for given in (x, y)))

    return part(np.flatnonzero(~mask)), part(np.flatnonzero(mask))
