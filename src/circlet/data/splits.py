"""Setting a share of the data aside for validation."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from circlet.data.dataset import Split
from circlet.data.groups import held_out_groups
from circlet.data.provenance import BETWEEN
from circlet.data.samples import Arrays, Part, Samples, as_validation, is_large
from circlet.data.spool import spooled_rows
from circlet.ir import Array
from circlet.runtime.arrays import as_numbers
from circlet.runtime.interface import Interface
from circlet.support.arguments import proper_fraction, whole_number
from circlet.support.errors import DataError, SettingsError

MOST_ONE_HOT_VALUES = 1 << 24


def _classes(y: Array, samples: int) -> Array:
    """Each sample's class if the target gives it one, and else 0."""
    if y.size == samples and (y.dtype.kind != "f" or np.isin(y, (0, 1)).all()):
        are_quantities = 2 * len(np.unique(y)) > samples
        return np.zeros(samples, np.int64) if are_quantities else np.asarray(y).ravel()
    if y.size <= MOST_ONE_HOT_VALUES:
        rows = y.reshape(samples, -1)
        if np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all():
            return np.asarray(rows.argmax(1))
    return np.zeros(samples, np.int64)


def classes_of(samples: Arrays) -> Array:
    count = samples.count
    y = samples.targets[samples.leading_target] if samples.targets else np.zeros(count)
    return _classes(y, count)


def held_out_mask(classes: Array, share: float, seed: int, longest_run: int = 1) -> Array:
    """Every class keeps a sample to train on, and the total is as near as that allows. A class
    gives its samples in runs of neighbours."""
    _, members, counts = np.unique(classes, return_inverse=True, return_counts=True)
    rng, wanted = np.random.default_rng(seed), counts * share
    taken = np.floor(wanted).astype(np.int64)
    by_remainder = np.lexsort((rng.random(len(counts)), taken - wanted))
    can_give = by_remainder[taken[by_remainder] < counts[by_remainder] - 1]
    taken[can_give[: max(round(share * len(classes)), 1) - taken.sum()]] += 1
    if not taken.any():
        raise DataError(f"{len(classes)} sample(s) are too few to set any aside for validation")
    rank_in_class = np.arange(len(classes)) - np.repeat(np.cumsum(counts) - counts, counts)
    keys = rng.random(len(classes))
    by_class, lengths = np.argsort(members, kind="stable"), taken.clip(1, longest_run)
    run_starts = np.arange(len(classes)) - rank_in_class % lengths.repeat(counts)
    keys[by_class] = keys[by_class[run_starts]]
    order = np.lexsort((keys, members))
    mask = np.empty(len(classes), bool)
    mask[order] = rank_in_class < np.repeat(taken, counts)
    return mask


def _rows_of(array: Array, rows: Array) -> Array:
    if not is_large(array):
        return np.asarray(array[rows])
    return spooled_rows(array, rows)


def rows_of(whole: Arrays, rows: Array) -> Arrays:
    inputs = [_rows_of(array, rows) for array in whole.inputs]
    targets = [_rows_of(y, rows) for y in whole.targets]
    provenance = whole.provenance and whole.provenance.read(rows)
    return replace(whole, inputs=inputs, targets=targets, provenance=provenance)


def split_of(whole: Arrays, rows: Array) -> Split:
    return rows_of(whole, rows).as_pair()


def _split_arrays(whole: Arrays, share: float, seed: int) -> tuple[Arrays, Arrays]:
    classes, seed = classes_of(whole), whole_number("seed", seed, 0)
    if (groups := whole.groups) is None:
        mask = held_out_mask(classes, share, seed)
    else:
        mask = held_out_groups(classes, groups, share, seed)
    return rows_of(whole, np.flatnonzero(~mask)), rows_of(whole, np.flatnonzero(mask))


def with_validation(
    interface: Interface, samples: Samples, validation: Any, seed: int
) -> tuple[Samples, Samples | None]:
    """What to train on and what to validate on. `validation` is data, a share, or None."""
    if validation is None:
        return samples, None
    if not isinstance(validation, Real):
        return samples, as_validation(interface, validation)
    if not isinstance(samples, Arrays):
        raise SettingsError("a share of batches cannot be set aside; give the validation data")
    return _split_arrays(samples, proper_fraction("validation", validation), seed)


def _is_list_of_arrays(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and hasattr(given[0], "shape")


def _listed(given: Any) -> list[Array]:
    """With no model to say how many arrays there are, the form has to."""
    if isinstance(given, Mapping):
        given = list(given.values())
    elif not _is_list_of_arrays(given):
        given = [given]
    return [as_numbers(each, "the data") for each in given]


def _in_form_of(given: Any, arrays: list[Array]) -> Any:
    if given is None:
        return None
    if isinstance(given, Mapping):
        return dict(zip(given, arrays, strict=True))
    return arrays if _is_list_of_arrays(given) else arrays[0]


def split(x: Any, y: Any, share: float, seed: int = 0) -> tuple[Split, Split]:
    """The data as two pairs (x, y), of which the second has `share` of each class."""
    inputs = _listed(x)
    with_rows = [array for array in inputs if array.ndim]
    whole = Arrays(with_rows or inputs, [] if y is None else _listed(y))

    def inputs_of(part: Arrays) -> list[Array]:
        """An input that is one number holds for both parts."""
        rows = iter(part.inputs)
        return [next(rows) if array.ndim else array for array in inputs]

    kept, held_out = (
        Split(_in_form_of(x, inputs_of(part)), _in_form_of(y, part.targets))
        for part in _split_arrays(whole, proper_fraction("share", share), seed)
    )
    return kept, held_out


def divisible(part: Part) -> Part:
    """Without the windows that would tie the two sides of a split together."""
    samples = part[0]
    if not (isinstance(samples, Arrays) and samples.provenance):
        return part
    is_apart = samples.provenance.recordings != BETWEEN
    return part if is_apart.all() else (rows_of(samples, np.flatnonzero(is_apart)), None)


def split_part(part: Part, share: float, seed: int) -> tuple[Part, Part]:
    if not isinstance(part[0], Arrays):
        return split(*part, share, seed)
    kept, held_out = _split_arrays(part[0], share, seed)
    return (kept, None), (held_out, None)
