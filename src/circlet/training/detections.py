"""From a picture's candidates to its detections, and the average precision of those."""

from typing import NamedTuple

import numpy as np

from circlet.analysis.detector import Scores
from circlet.analysis.layers import model_of
from circlet.ir import FLOAT32, Array, Graph, Tensor, constant
from circlet.ops.boxes import overlaps
from circlet.ops.shortlists import ONNX_SUPPRESSION
from circlet.ops.tracing import Tracer
from circlet.runtime.session import Session

MOST_CONSIDERED = 3000
"""Of a picture's pairs of a candidate and a class."""
CLOSED = -1.0
"""In the place of a score that is not considered."""
OVERLAPS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
CONFIDENT = 0.5
MISS, HIT, UNSCORED = 0, 1, 2


class Detections(NamedTuple):
    """The surest first."""

    boxes: Array
    classes: Array
    scores: Array

    def taking(self, rows: Array | slice | list[int]) -> "Detections":
        return Detections(*(each[rows] for each in self))


def _probabilities(logits: Array, scores: Scores) -> Array:
    """Of each class of objects, as the file rounds them."""
    if scores.scoring == "softmax":
        shares = np.exp(logits - logits.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
    else:
        shares = 1 / (1 + np.exp(-logits.clip(min=-80)))
    if scores.step:
        shares = np.minimum(np.rint(shares / scores.step), 255) * scores.step
    if scores.scoring == "objectness":
        return np.asarray(shares[:, :1] * shares[:, 1:])
    return np.asarray(shares[:, -scores.classes :])


class Suppressor:
    """Turns a picture's candidates into detections. Each suppresses the less sure ones that
    overlap it too much."""

    def __init__(self, scores: Scores, candidates: int) -> None:
        self._scores, rules, tracer = scores, scores.suppression, Tracer()
        lists = scores.classes if rules.is_by_class else 1
        inputs = Tensor("boxes", (1, candidates, 4)), Tensor("scores", (1, lists, candidates))
        limits = (constant(limit, FLOAT32) for limit in (rules.most_overlap, CLOSED))
        rows = tracer.op(ONNX_SUPPRESSION, *inputs, *limits, kept=min(rules.most, candidates))
        self._session = Session(model_of(Graph(inputs, (rows,), tuple(tracer.nodes))), threads=1)

    def detections(self, candidates: Array) -> Detections:
        shares, rules = _probabilities(candidates[:, 4:], self._scores), self._scores.suppression
        lists = shares.T if rules.is_by_class else shares.max(1)[None]
        open_pairs = np.flatnonzero(lists >= rules.least_score)
        surest = open_pairs[np.argsort(-lists.flat[open_pairs], kind="stable")[:MOST_CONSIDERED]]
        considered = np.full(lists.shape, CLOSED, FLOAT32)
        considered.flat[surest] = lists.flat[surest]
        (rows,) = self._session.run(candidates[None, :, :4], considered[None])
        _, classes, places = rows[rows[:, 0] >= 0].T
        if not rules.is_by_class:
            classes = shares[places].argmax(1)
        found = Detections(candidates[places, :4], classes, shares[places, classes])
        return found.taking(np.argsort(-found.scores, kind="stable")[: rules.most])


def outcomes(found: Detections, truths: Array, least_overlaps: Array) -> Array:
    """[least overlap, detection]. As COCO counts: each takes the free box of its class that fits
    it best, and one that has only a crowd is not scored."""
    truths = truths[truths[:, 0] >= 0]
    is_crowd = truths[:, 5] > 0
    fits = overlaps(found.boxes.astype(np.float64), truths[:, 1:5].astype(np.float64), is_crowd)
    fits *= found.classes[:, None] == truths[:, 0]
    is_in_crowd = fits[:, is_crowd].max(1, initial=0) >= least_overlaps[:, None]
    results, fits = np.where(is_in_crowd, UNSCORED, MISS).astype(np.uint8), fits[:, ~is_crowd]
    is_free, levels = np.ones((len(results), fits.shape[1]), bool), np.arange(len(results))
    for row in np.flatnonzero(fits.max(1, initial=0) >= least_overlaps.min()):
        open_fits = fits[row] * is_free
        is_hit = open_fits.max(1) >= least_overlaps
        is_free[levels[is_hit], open_fits.argmax(1)[is_hit]] = False
        results[is_hit, row] = HIT
    return results


def precision_curve(results: Array, support: int) -> Array:
    """At each of RECALLS, the best precision from there on. `results` are the surest first."""
    hits = np.cumsum(results[results != UNSCORED] == HIT)
    precisions = np.append(hits / np.arange(1, len(hits) + 1), 0)
    return np.maximum.accumulate(precisions[::-1])[::-1][np.searchsorted(hits / support, RECALLS)]


def picture_merit(found: Detections, truths: Array) -> float:
    """One picture's average precision, with its classes pooled. If it has no objects, how far it
    is from a sure detection."""
    results = outcomes(found, truths, OVERLAPS[:1])[0]
    if support := np.count_nonzero((truths[:, 0] >= 0) & (truths[:, 5] <= 0)):
        return float(precision_curve(results, int(support)).mean())
    return 1 - float(found.scores[results == MISS].max(initial=0))


class Precisions:
    """Gathers the outcome of each detection, which takes some bytes."""

    def __init__(self, scores: Scores, least_overlaps: Array = OVERLAPS) -> None:
        self._scores, self._least_overlaps = scores, least_overlaps
        self._parts: list[tuple[Array, Array, Array]] = []
        self.support = np.zeros(scores.classes, np.int64)

    def add(self, found: Detections, truths: Array) -> None:
        results = outcomes(found, truths, self._least_overlaps)
        self._parts.append((found.classes.astype(np.int32), found.scores, results.T))
        labels = truths[(truths[:, 0] >= 0) & (truths[:, 5] <= 0), 0].astype(np.int64)
        self.support += np.bincount(labels, minlength=len(self.support))

    def by_class(self) -> tuple[Array, Array, Array]:
        """The curves [class, least overlap, recall], NaN for a class without boxes; and at the
        lowest overlap, how many confident detections there are, and how many of those hit."""
        classes, scores, results = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(-scores, kind="stable")
        curves = np.full((len(self.support), results.shape[1], len(RECALLS)), np.nan)
        for label in np.flatnonzero(self.support):
            own = results[order[classes[order] == label]]
            curves[label] = [precision_curve(each, self.support[label]) for each in own.T]
        is_counted = (scores >= CONFIDENT) & (results[:, 0] != UNSCORED)
        confident = np.bincount(classes[is_counted], minlength=len(self.support))
        hits = np.bincount(classes[is_counted & (results[:, 0] == HIT)], minlength=len(confident))
        return curves, confident, hits
