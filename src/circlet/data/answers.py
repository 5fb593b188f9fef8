"""What a model's own answers say about labelled samples."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from circlet.analysis.head import find_head
from circlet.analysis.logits import score_count, with_logits
from circlet.data.dataset import IGNORED, Dataset
from circlet.data.spool import read_rows, rows_per_chunk
from circlet.formats.class_names import class_count
from circlet.ir import Array, Model
from circlet.ir.model import missing_weights
from circlet.ir.storage import widen
from circlet.runtime.session import Session
from circlet.support.errors import CircletError

PROBED, PROBED_PER_CLASS = 256, 12
MOST_LABEL_VALUES = 1 << 24
LEAST_SKILL = 0.5
"""Of the way from chance to all right."""
ODDS, MARGIN = 2, 8
"""One reading beats another if the samples that only it gets right are ODDS times those that only
the other does, and MARGIN more. Chance does that less than once in a hundred times."""


def learned_classes(model: Model) -> Array:
    """A mask. A class that a new head has made has no weights yet."""
    count = class_count(model)
    if missing_weights(model.graph):
        return np.zeros(count, bool)
    with contextlib.suppress(CircletError):
        is_learned = ~find_head(model, model.graph).blank_classes()
        return is_learned if len(is_learned) == count else np.full(count, is_learned.any())
    return np.ones(count, bool)


def _class_indices(y: object, classes: int) -> Array | None:
    if not isinstance(y, np.ndarray) or y.dtype.kind not in "fiub" or not y.ndim:
        return None
    if not 0 < y.size <= MOST_LABEL_VALUES:
        return None
    rows = y.reshape(len(y), -1)
    if rows.shape[1] == 1:
        are_indices = np.isin(rows, [IGNORED, *range(classes)]).all()
        return rows[:, 0].astype(np.int64) if are_indices else None
    is_one_hot = rows.shape[1] == classes and (np.count_nonzero(rows, 1) == 1).all()
    return np.asarray(rows.argmax(1)) if is_one_hot else None


class Probe(NamedTuple):
    """Some samples of each class that the model has learned, as many of each as can be."""

    model: Model
    inputs: list[Array]
    rows: Array
    labels: Array

    @classmethod
    def of(cls, data: Dataset, model: Model, most: int | None = None) -> "Probe | None":
        """None if the answers can tell nothing."""
        split = data.for_evidence()
        inputs = split.x if isinstance(split.x, list) else [split.x]
        y = _class_indices(split.y, class_count(model)) if model.outputs else None
        if y is None or any(not array.ndim or len(array) != len(y) for array in inputs):
            return None
        learned = learned_classes(model)
        if data.is_order_assumed:  # nothing says yet which labels are the learned ones
            learned[:] = learned.any()
        rows = np.random.default_rng(0).permutation(len(y))
        rows = rows[y[rows] != IGNORED]
        rows = rows[learned[y[rows]]]
        rows = rows[np.argsort(y[rows], kind="stable")]
        classes = len(np.unique(y[rows]))
        if classes < 2:
            return None
        rank_in_class = np.arange(len(rows)) - np.searchsorted(y[rows], y[rows])
        count = most or max(PROBED, PROBED_PER_CLASS * classes)
        rows = np.sort(rows[np.argsort(rank_in_class, kind="stable")[:count]])
        return cls(model, inputs, rows, y[rows])

    def answers(self, change: Callable[[Array], Array] = np.asarray) -> Array | None:
        """The class that the model gives each sample, after a change to the first input."""
        stride, answers = rows_per_chunk(self.inputs[0]), []
        with contextlib.suppress(CircletError):  # whatever takes the data will say why
            session = Session(self.model, threads=1)
            for start in range(0, len(self.rows), stride):
                rows = self.rows[start : start + stride]
                first, *others = (read_rows(array, rows) for array in self.inputs)
                scores = session.run(change(first), *others)[0]
                if scores.size != len(rows) * score_count(self.model.graph):
                    return None
                answers.append(self._best(scores.reshape(len(rows), -1)))
            return np.concatenate(answers)
        return None

    def _best(self, scores: Array) -> Array:
        if scores.shape[1] > 1:
            return np.asarray(scores.argmax(1))
        threshold = 0.5 if with_logits(self.model.graph)[1] else 0
        is_yes = widen(scores, self.model.outputs[0].quantization)[:, 0] > threshold
        return is_yes.astype(np.int64)


def is_far_better(is_right: Array, is_rival_right: Array) -> bool:
    wins, losses = np.sum(is_right & ~is_rival_right), np.sum(is_rival_right & ~is_right)
    return bool(wins >= ODDS * losses + MARGIN)


def share_right(labels: Array, is_right: Array) -> float:
    """With every class counting alike, so that always giving the commonest earns nothing."""
    return float(np.mean([is_right[labels == label].mean() for label in np.unique(labels)]))


def shows_skill(labels: Array, is_right: Array) -> bool:
    chance = 1 / len(np.unique(labels))
    return share_right(labels, is_right) >= chance + LEAST_SKILL * (1 - chance)


def confusion(labels: Array, answers: Array, count: int) -> Array:
    """[label, answer]"""
    return np.bincount(labels * count + answers, minlength=count**2).reshape(count, count)


def best_places(counts: Array) -> Array:
    """For each row another column, so that their sum is largest: the Hungarian method."""
    size = len(counts)
    costs = (counts.max() - counts).astype(np.float64)
    row_prices, column_prices = np.zeros(size), np.zeros(size)
    owners, places = np.full(size, -1), np.full(size, -1)
    for start in range(size):
        # The shortest path from this row to a free column, by way of the rows that own columns.
        distances, comes_from = np.full(size, np.inf), np.full(size, start)
        is_reached, row, length = np.zeros(size, bool), start, 0.0
        while row >= 0:
            offers = length + costs[row] - row_prices[row] - column_prices
            is_nearer = (offers < distances) & ~is_reached
            distances[is_nearer], comes_from[is_nearer] = offers[is_nearer], row
            open_distances = np.where(is_reached, np.inf, distances)
            column = int(np.lexsort((owners >= 0, open_distances))[0])
            is_reached[column], row, length = True, owners[column], distances[column]
        is_passed = is_reached & (owners >= 0)
        row_prices[start] += length
        row_prices[owners[is_passed]] += length - distances[is_passed]
        column_prices[is_reached] -= length - distances[is_reached]
        while column >= 0:
            row = comes_from[column]
            owners[column], places[row], column = row, column, places[row]
    return places


def are_places_clear(counts: Array, places: Array) -> bool:
    """Whether they are far better than all others, which differ by classes moving in a ring."""
    by_place = counts[:, places]
    margins = (np.diag(by_place)[:, None] - ODDS * by_place).astype(np.float32)
    np.fill_diagonal(margins, np.inf)
    for via in range(len(margins)):  # Floyd and Warshall: the diagonal becomes the weakest ring
        np.minimum(margins, margins[:, via, None] + margins[via], out=margins)
        if np.diag(margins).min() < MARGIN:
            return False
    return True
