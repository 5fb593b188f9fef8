"""How a model does on each held-out sample, and how two models compare there."""

import numpy as np

from circlet.data.groups import group_sums
from circlet.ir import Array
from circlet.training.labels import has_one_label, has_quantities, labels_of
from circlet.training.recipe.found_boxes import has_boxes, picture_merits
from circlet.training.recipe.found_masks import has_masks, mask_merits
from circlet.training.recipe.language import has_tokens, text_merits
from circlet.training.step.runner import Runner
from circlet.training.streaming import Scored, in_sample_order, pieces_to_run

SHARPNESSES = np.geomspace(0.5, 8, 13)
LEAST_PROBABILITY = 1e-4
"""A quantized one may be 0."""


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
    is_squashed, found = bool(data.tasks.predictions[0].squashing), []
    for piece in pieces_to_run(data):
        scores = runner.engine.run(piece.tasks.evaluate, piece.arrays)[0][0]
        if has_quantities(data.tasks):
            errors = scores - piece.targets[0].reshape(scores.shape).astype(np.float64)
            found.append(-np.square(errors).mean(1))
        else:
            answers = piece.tasks.targets[0].answers(scores, is_squashed)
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
