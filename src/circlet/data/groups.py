"""Splitting and counting samples that come in groups, as the windows of recordings do.

`groups` has a number for each sample, or is None if each stands alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from circlet.ir import Array
from circlet.support.errors import DataError


class _Group(NamedTuple):
    number: int
    classes: Array
    counts: Array
    """Of its samples in each of those classes."""


def _shuffled(members: Array, groups: Array, rng: "np.random.Generator") -> Iterator[_Group]:
    """`members` are the classes, numbered from 0 without gaps."""
    width = int(members.max()) + 1
    pairs, counts = np.unique(groups * width + members, return_counts=True)
    numbers, starts = np.unique(pairs // width, return_index=True)
    stops = [*starts[1:], len(pairs)]
    for index in rng.permutation(len(numbers)):
        own = slice(starts[index], stops[index])
        yield _Group(int(numbers[index]), pairs[own] % width, counts[own])


def held_out_groups(classes: Array, groups: Array, share: float, seed: int) -> Array:
    """A mask of whole groups with about that share of each class. Every class keeps a group to
    train on, and gives one if it has another."""
    _, members, totals = np.unique(classes, return_inverse=True, return_counts=True)
    order = list(_shuffled(members, groups, np.random.default_rng(seed)))
    taken, held = np.zeros_like(totals), set()

    def brings_nearer(group: _Group) -> bool:
        own = totals[group.classes]
        before = taken[group.classes] / own - share
        return bool(np.square(before + group.counts / own).sum() < np.square(before).sum())

    def fills_a_gap(group: _Group) -> bool:
        return not taken[group.classes].all()

    for is_wanted in (brings_nearer, fills_a_gap):
        for group in order:
            leaves_some = (taken[group.classes] + group.counts < totals[group.classes]).all()
            if group.number not in held and leaves_some and is_wanted(group):
                held.add(group.number)
                taken[group.classes] += group.counts
    if not held:
        raise DataError(f"{len(order)} recording(s) are too few to set any aside for validation")
    return np.isin(groups, list(held))


def group_folds(
    classes: Array, groups: Array, count: int, rng: "np.random.Generator"
) -> list[Array]:
    """Masks of whole groups. Each group joins the fold that has least of its classes so far."""
    _, members, totals = np.unique(classes, return_inverse=True, return_counts=True)
    shares, numbers = np.zeros((count, len(totals))), [list[int]() for _ in range(count)]
    for group in _shuffled(members, groups, rng):
        own = group.counts / totals[group.classes]
        fold = np.lexsort((shares.sum(1), shares[:, group.classes] @ own))[0]
        shares[fold, group.classes] += own
        numbers[fold].append(group.number)
    return [np.isin(groups, each) for each in numbers if each]


def group_sums(values: Array, groups: Array | None) -> Array:
    if groups is None:
        return values
    return np.bincount(np.unique(groups, return_inverse=True)[1], values)


def independent_count(samples: int, groups: Array | None) -> int:
    """How many samples that stand alone would say as much, if a group's all say the same."""
    if groups is None:
        return samples
    sizes = np.unique(groups, return_counts=True)[1].astype(np.float64)
    return round(float(sizes.sum() ** 2 / np.square(sizes).sum()))
