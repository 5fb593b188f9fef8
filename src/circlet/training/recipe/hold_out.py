"""The samples that a recipe is judged on."""

from typing import NamedTuple

import numpy as np

from circlet.data.groups import group_folds, held_out_groups
from circlet.data.samples import Arrays
from circlet.data.splits import classes_of, held_out_mask
from circlet.ir import Array
from circlet.support.errors import DataError
from circlet.training.labels import all_labels, has_one_label
from circlet.training.recipe.effort import MANY_SAMPLES
from circlet.training.recipe.language import MOST_HELD_OUT, has_tokens
from circlet.training.recipe.twins import first_twins
from circlet.training.streaming import Scored

SHARE, MOST = 0.2, 1000
GROUPS_SHARE = 0.1
"""Samples that come in groups may be more than MOST, to make up this share of it in groups."""
LONGEST_RUN = 8
"""Neighbours are often windows of one recording, and would vouch for each other if split up."""


def folds(
    classes: Array, count: int, rng: "np.random.Generator", groups: Array | None = None
) -> list[Array]:
    """Masks, each with its share of every class, in whole groups or else in runs of neighbours."""
    if groups is not None and np.ptp(groups):
        return group_folds(classes, groups, count, rng)
    usual = np.median(np.unique(classes, return_counts=True)[1])
    run = int(np.clip(usual // count, 1, LONGEST_RUN))
    places = np.argsort(np.argsort(classes, kind="stable"))
    fold_of = (places + rng.integers(run)) // run % count
    return [fold_of == fold for fold in np.unique(fold_of)]


class Holding(NamedTuple):
    distinct: Array
    """The rows that are no twin of an earlier one."""
    held: Array
    """Each class gives its share of those. There may be none."""
    twins: Array
    """Of the held rows, and the rest of their recordings. They must not train either."""


def _held_mask(classes: Array, groups: Array | None, count: int, seed: int, most: int) -> Array:
    if groups is None:
        return held_out_mask(classes, min(SHARE, most / count), seed, LONGEST_RUN)
    share = min(SHARE, max(most / count, GROUPS_SHARE * most / len(np.unique(groups))))
    return held_out_groups(classes, groups, share, seed)


def choose_holding(samples: Arrays, data: Scored, seed: int) -> Holding:
    tasks, count = data.tasks, samples.count
    classes = all_labels(data) if has_one_label(tasks) else classes_of(samples)
    group = 1 if tasks.forward.can_pad else tasks.train.file_batch_size
    # A steady machine repeats itself, so an autoencoder's new recordings are near copies too.
    repeats = not samples.targets and samples.groups is not None
    # Ids that lie close are no closer in meaning, and copies of a text are one group already.
    is_text = samples.provenance is not None and samples.provenance.lengths is not None
    is_searched = count <= MANY_SAMPLES and group == 1 and not (repeats or is_text)
    firsts = first_twins(data, classes) if is_searched else np.arange(count)
    distinct, groups = np.unique(firsts), samples.groups
    most = MOST_HELD_OUT if has_tokens(data) else MOST
    try:
        own = None if groups is None else groups[distinct]
        held = distinct[_held_mask(classes[distinct], own, count, seed, most)]
    except DataError:
        held = distinct[:0]
    held = held[: len(held) // group * group]
    is_related = np.isin(firsts, held)
    if groups is not None:
        is_related |= np.isin(groups, groups[held])
    return Holding(distinct, held, np.setdiff1d(np.flatnonzero(is_related), held))
