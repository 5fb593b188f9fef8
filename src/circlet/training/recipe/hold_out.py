"""The samples that a recipe is judged on, and which of them a model gets right."""

from collections.abc import Iterator

import numpy as np

from circlet.data.samples import Arrays
from circlet.data.splits import classes_of, held_out_mask
from circlet.ir import Array
from circlet.support.errors import DataError
from circlet.training.step.objective import Batch, StepTasks
from circlet.training.step.runner import Runner
from circlet.training.streaming import Scored

SHARE, MOST = 0.2, 1000
ROWS_AT_ONCE = 64


def pieces(data: Scored) -> Iterator[Batch]:
    stride = ROWS_AT_ONCE * data.tasks.evaluate.file_batch_size
    for chunk in data.chunks():
        for start in range(0, chunk.samples, stride):
            yield chunk.rows(start, start + stride)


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


def right_answers(runner: Runner, data: Scored) -> Array | None:
    """A mask over the samples, if each has one label."""
    if not has_one_label(data.tasks):
        return None
    threshold, masks = 0.5 if data.tasks.predictions[0].squashing else 0.0, []
    for piece in pieces(data):
        scores = runner.engine.run(piece.tasks.evaluate, piece.arrays)[0][0]
        answers = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > threshold
        masks.append(answers == labels_of(piece))
    return np.concatenate(masks)


def changes(before: Array, after: Array) -> tuple[int, int]:
    """From two such masks, how many answers were mended and how many broken."""
    return int(np.sum(after & ~before)), int(np.sum(before & ~after))


def held_rows(samples: Arrays, data: Scored, is_right: Array | None, seed: int) -> Array:
    """Each class gives its share, and so do the model's mistakes, so that the score to beat is not
    one of chance. There may be none."""
    tasks, share = data.tasks, min(SHARE, MOST / samples.count)
    classes = all_labels(data) if has_one_label(tasks) else classes_of(samples)
    try:
        rows = np.flatnonzero(held_out_mask(classes, share, seed, is_right))
    except DataError:
        return np.empty(0, np.int64)
    group = 1 if tasks.forward.can_pad else tasks.train.file_batch_size
    return rows[: len(rows) // group * group]
