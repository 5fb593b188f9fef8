"""What the targets of a model with one output are: a class for each sample, or quantities."""

import numpy as np

from circlet.ir import Array
from circlet.training.step.objective import Batch, StepTasks
from circlet.training.streaming import Scored, pieces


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
