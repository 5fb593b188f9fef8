"""The samples that a recipe is judged on, and how a model does on each."""

from typing import NamedTuple

import numpy as np

from circlet.data.groups import group_folds, group_sums, held_out_groups
from circlet.data.samples import Arrays
from circlet.data.splits import classes_of, held_out_mask
from circlet.ir import Array
from circlet.support.errors import DataError
from circlet.training.recipe.effort import MANY_SAMPLES
from circlet.training.recipe.found_boxes import has_boxes, picture_merits
from circlet.training.recipe.found_masks import has_masks, mask_merits
from circlet.training.recipe.language import MOST_HELD_OUT, has_tokens, text_merits
from circlet.training.recipe.twins import first_twins
from circlet.training.step.objective import Batch, StepTasks
from circlet.training.step.runner import Runner
from circlet.training.streaming import Scored, in_sample_order, pieces, pieces_to_run

SHARE, MOST = 0.2, 1000
GROUPS_SHARE = 0.1
"""Samples that come in groups may be more than MOST, to make up this share of it in groups."""
LONGEST_RUN = 8
"""Neighbours are often windows of one recording, and would vouch for each other if split up."""
ROWS_AT_ONCE = 64
SHARPNESSES = np.geomspace(0.5, 8, 13)
LEAST_PROBABILITY = 1e-4
"""A quantized one may be 0."""


def has_one_label(tasks: StepTasks) -> bool:
    """Whether each sample has one class, be it one of several or yes or no."""
    (term, *others), targets = tasks.terms, tasks.targets[0]
    is_one_row = np.prod(targets.sample) == targets.classes
    is_binary = term.loss == "binary_cross_entropy" and targets.classes == 1
    return bool(not others and is_one_row and (term.loss == "cross_entropy" or is_binary))


def labels_of(batch: Batch) -> Array:
    """For tasks that have one label."""
    targets = batch.targets[0].reshape(batch.samples, -1)
    if targets.shape[1] > 1:
        return np.asarray(targets.argmax(1))
    return np.asarray(targets[:, 0] > 0.5 if targets.dtype.kind == "f" else targets[:, 0], np.int64)


def all_labels(data: Scored) -> Array:
    return np.concatenate([labels_of(piece) for piece in pieces(data)])


def has_quantities(tasks: StepTasks) -> bool:
    return [term.loss for term in tasks.terms] == ["mse"]


def merits(runner: Runner, data: Scored) -> Array | None:
    """For each sample 1 if its one label is found and else 0; or minus its squared error; or
    how well its boxes, its mask or its answer are found."""
    if has_boxes(data.tasks):
        return picture_merits(runner, data)
    if has_tokens(data):
        return text_merits(runner, data)
    if has_masks(data):
        return mask_merits(runner, data)
    if not (has_one_label(data.tasks) or has_quantities(data.tasks)):
        return None
    threshold, found = 0.5 if data.tasks.predictions[0].squashing else 0.0, []
    for piece in pieces_to_run(data):
        scores = runner.engine.run(piece.tasks.evaluate, piece.arrays)[0][0]
        if has_quantities(data.tasks):
            errors = scores - piece.targets[0].reshape(scores.shape).astype(np.float64)
            found.append(-np.square(errors).mean(1))
        else:
            answers = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > threshold
            found.append(np.float64(answers == labels_of(piece)))
    return in_sample_order(data, np.concatenate(found))


def calibrated_loss(runner: Runner, data: Scored) -> float:
    """The loss at the best temperature, where there is one label among several. A head that only
    grows surer of the same answers gains nothing by it."""
    if not has_one_label(data.tasks) or data.tasks.targets[0].classes == 1:
        return float(runner.evaluate(data)["loss"])
    sums = np.zeros(len(SHARPNESSES))
    for piece in pieces_to_run(data):
        scores = runner.engine.run(piece.tasks.evaluate, piece.arrays)[0][0].astype(np.float64)
        if piece.tasks.predictions[0].squashing:
            scores = np.log(np.maximum(scores, LEAST_PROBABILITY))
        logits = np.multiply.outer(SHARPNESSES, scores)
        own = logits[:, np.arange(piece.samples), labels_of(piece)]
        sums += (np.logaddexp.reduce(logits, axis=2) - own).sum(1)
    return float(sums.min() / data.samples)


def paired_gain(before: Array, after: Array, groups: Array | None = None) -> float:
    """From two models' merits, in standard errors. For labels it is McNemar's statistic. A group
    changes as one."""
    changes = group_sums(after - before, groups)
    return float(changes.sum() / np.linalg.norm(changes)) if changes.any() else 0.0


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
