"""A picture's true boxes as targets, and the loss of a detector's candidates."""

import numpy as np

from circlet.analysis.detector import Scores
from circlet.analysis.logits import Prediction
from circlet.ir import FLOAT32, INT32, Array, Shape, Tensor
from circlet.ops import Builder
from circlet.ops.candidates import NEGATIVE, PER_BOX, UNUSED
from circlet.runtime import arrays
from circlet.support.errors import DataError, SettingsError
from circlet.training.step.targets import Targets

DETECTION = "detection"
COLUMNS = 6
FEWEST_ROWS = 32
"""Rows are filled up to a power of two from here, so that few steps are compiled."""
BOX_WEIGHT = 3.0
LEAST_AREA = 1e-9
FURTHEST = 0.01
"""That a box may reach out of its picture."""


def with_crowd_column(array: Array, rows: int = 0) -> Array:
    """Boxes may be given without it. They are filled up to that many `rows`."""
    whole = np.full((len(array), max(rows, array.shape[1]), COLUMNS), -1, FLOAT32)
    whole[:, : array.shape[1], : array.shape[2]] = array
    return whole


class BoxTargets(Targets):
    """[picture, row, column]: the class, left, top, right and bottom, and whether it is a crowd.
    A row whose class is -1 only fills up."""

    def __init__(self, label: str, sample: Shape, scores: Scores) -> None:
        super().__init__(label, sample, scores.classes, -1, True)
        self.scores = scores

    def class_counts(self, taken: Array) -> Array:
        labels = taken[(taken[..., 0] >= 0) & (taken[..., 5] <= 0), 0]
        return np.bincount(labels.astype(np.int64), minlength=self.classes)

    def take(self, array: Array, loss: str) -> Array:
        if loss != DETECTION:
            raise SettingsError(f"a detector's candidates take the loss {DETECTION}, not {loss}")
        if array.ndim != 3 or array.shape[2] not in (COLUMNS - 1, COLUMNS):
            raise DataError(
                f"the boxes have shape {array.shape}, but a detector takes (N, boxes, 5): for "
                "each box its class, left, top, right and bottom, and rows of -1 to fill up"
            )
        rows = max(1 << (array.shape[1] - 1).bit_length(), FEWEST_ROWS)
        taken = with_crowd_column(array, rows)
        arrays.check_finite(taken, self.label)
        labels, boxes, is_listed = taken[..., :1], taken[..., 1:5], taken[..., :1] != -1
        is_no_class = (labels != np.rint(labels)) | (labels < 0) | (labels >= self.classes)
        classes = f"the model has {self.classes} classes of objects, 0 to {self.classes - 1}"
        self._refuse(labels, is_listed & is_no_class, classes)
        is_outside = is_listed & (np.abs(boxes - 0.5) > 0.5 + FURTHEST)
        self._refuse(boxes, is_outside, "a box's sides are fractions of the picture, from 0 to 1")
        is_empty = is_listed & (boxes[..., 2:] <= boxes[..., :2])
        self._refuse(boxes[..., 2:], is_empty, "a box is its left and top, then right and bottom")
        return taken


def _area(g: Builder, low: Tensor, high: Tensor) -> Tensor:
    sides = g.clamp(g.sub(high, low), 0)
    return g.mul(g.slice(sides, -1, 0, 1), g.slice(sides, -1, 1, 2))


def _misfit(g: Builder, boxes: Tensor, truths: Tensor) -> Tensor:
    """1 - GIoU, which still has a slope where the two do not touch."""
    lows, highs = ([g.slice(x, -1, i, i + 2) for x in (boxes, truths)] for i in (0, 2))
    shared = _area(g, g.emit("maximum", *lows), g.emit("minimum", *highs))
    hull = g.clamp(_area(g, g.emit("minimum", *lows), g.emit("maximum", *highs)), LEAST_AREA)
    both = g.add(_area(g, lows[0], highs[0]), _area(g, lows[1], highs[1]))
    union = g.clamp(g.sub(both, shared), LEAST_AREA)
    return g.affine(g.add(g.div(shared, union), g.div(union, hull)), -1, 2)


def _probabilities(g: Builder, logits: Tensor, scoring: str | None) -> Tensor:
    """Of each class of objects."""
    if scoring == "softmax":
        return g.slice(g.emit("softmax", logits), -1, 1, None)
    shares = g.emit("logistic", logits)
    if scoring == "logistic":
        return shares
    return g.mul(g.slice(shares, -1, 0, 1), g.slice(shares, -1, 1, None))


def _surprise(g: Builder, logits: Tensor, marks: Tensor) -> Tensor:
    """The binary cross-entropy of a row, for marks of 0 and 1."""
    return g.sum(g.emit("softplus", g.mul(logits, g.affine(marks, -2, 1))), [-1])


def _class_loss(
    g: Builder, logits: Tensor, labels: Tensor, is_positive: Tensor, scoring: str | None
) -> Tensor:
    classes = logits.shape[-1] - (scoring != "logistic")
    distances = g.emit("abs", g.sub(labels, g.constant(np.arange(classes))))
    marks = g.mul(g.clamp(g.affine(distances, -1, 1), 0), is_positive)
    if scoring == "softmax":
        return g.emit(
            "cross_entropy", logits, g.concatenate([g.affine(is_positive, -1, 1), marks], -1)
        )
    if scoring == "logistic":
        return _surprise(g, logits, marks)
    of_class = g.mul(_surprise(g, g.slice(logits, -1, 1, None), marks), is_positive)
    return g.add(_surprise(g, g.slice(logits, -1, 0, 1), is_positive), of_class)


def detection(g: Builder, prediction: Prediction, target: Tensor) -> Tensor:
    """For each picture, over the number of its positives: the cross-entropy of those and of the
    negatives that `match` lists, and how badly the positives' boxes fit."""
    table, scoring = prediction.output, prediction.squashing
    scores = _probabilities(g, g.slice(table, -1, 4, None), scoring)
    pairs = g.emit("match", g.slice(table, -1, 0, 4), scores, target)
    pairs = g.emit("stop_gradient", pairs)
    places, owners = (g.slice(pairs, -1, column, column + 1) for column in (0, 1))
    is_positive, is_used = (
        g.clamp(g.affine(owners, 1, -each), 0, 1) for each in (NEGATIVE, UNUSED)
    )

    def rows_of(whole: Tensor, rows: Tensor) -> Tensor:
        indices = g.cast(g.reshape(g.clamp(rows, 0), rows.shape[:-1]), INT32)
        return g.take(whole, indices, 1, batch_dims=1)

    rows, truths = rows_of(table, places), rows_of(target, owners)
    logits, labels = g.slice(rows, -1, 4, None), g.slice(truths, -1, 0, 1)
    of_class = g.keep(_class_loss(g, logits, labels, is_positive, scoring), is_used)
    of_box = g.keep(_misfit(g, g.slice(rows, -1, 0, 4), g.slice(truths, -1, 1, 5)), is_positive)
    total = g.sum(g.add(of_class, g.affine(of_box, BOX_WEIGHT)), [1])
    return g.div(total, g.clamp(g.sum(is_positive, [1]), PER_BOX))
