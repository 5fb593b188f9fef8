"""The counts from which each kind of output gets its metrics."""

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from circlet.ir import Array
from circlet.support.errors import SettingsError
from circlet.training.detections import OVERLAPS, Precisions, Suppressor
from circlet.training.overlaps import overlaps
from circlet.training.step.boxes import BoxTargets
from circlet.training.step.ignoring import IGNORED, has_ignored, kept_count
from circlet.training.step.targets import Targets

OF_BOXES = ("mean_ap", "coco_ap", "average_precision")
OF_MASKS = ("mean_iou", "iou")
PER_CLASS = ("precision", "recall", "support")
TOP_K = re.compile(r"top_([1-9][0-9]{0,17})")
MOST_DENSE_CLASSES = 1 << 14
"""A confusion matrix of this many takes 2 GiB."""
LARGEST_EXPONENT = 700


def top_k_of(name: str) -> int | None:
    match = TOP_K.fullmatch(name)
    return int(match[1]) if match else None


def _per_class(hits: Array, predicted: Array, actual: Array) -> dict[str, Array]:
    with np.errstate(invalid="ignore"):  # 0 of 0 is no share at all, and stays NaN
        return {"precision": hits / predicted, "recall": hits / actual, "support": actual}


class Tally:
    """Keeps only what the metrics that are asked for need."""

    def __init__(self, layout: Targets, asked: Collection[str]) -> None:
        self._layout = layout
        self.names = [name for name in asked if self.gives(name)]

    def gives(self, name: str) -> bool:
        raise NotImplementedError

    def expect(self, layout: Targets) -> None:
        """Of what is added next, since batches may differ in length."""
        self._layout = layout

    def add(self, outputs: Array, targets: Array) -> None:
        raise NotImplementedError

    def results(self) -> dict[str, Any]:
        """At least those in `names`."""
        raise NotImplementedError


class Errors(Tally):
    """For quantities."""

    def __init__(self, layout: Targets, asked: Collection[str]) -> None:
        super().__init__(layout, asked)
        self._absolute, self._squared, self._count = 0.0, 0.0, 0

    def gives(self, name: str) -> bool:
        return name in ("mae", "mse")

    def add(self, outputs: Array, targets: Array) -> None:
        errors = np.subtract(outputs.ravel(), targets.ravel(), dtype=np.float64)
        self._absolute += float(np.abs(errors, out=errors).sum())
        self._squared += float(np.square(errors, out=errors).sum())
        self._count += errors.size

    def results(self) -> dict[str, Any]:
        return {"mae": self._absolute / self._count, "mse": self._squared / self._count}


class Choices(Tally):
    """For one class out of several, in each sample or at each of its positions."""

    def __init__(self, layout: Targets, asked: Collection[str]) -> None:
        super().__init__(layout, list(dict.fromkeys(["mean_iou", *asked])))
        self._classes = max(layout.classes, 2)
        if "confusion" in self.names and self._classes > MOST_DENSE_CLASSES:
            raise SettingsError(
                f"a confusion matrix of {self._classes:,} classes is too large; ask for "
                "'confusion_pairs', which lists only the cells that are not zero"
            )
        self._hits, self._count = 0, 0
        self._ks = {name: k for name in self.names if (k := top_k_of(name))}
        self._top_hits: Counter[str] = Counter()
        self._needs_cells = bool(set(self.names) - {"accuracy", *self._ks})
        self._cells: Counter[int] = Counter()
        """Of the confusion matrix, by flat index. With many classes nearly all are empty."""

    def gives(self, name: str) -> bool:
        is_fixed = name in ("accuracy", "confusion", "confusion_pairs", *PER_CLASS)
        return is_fixed or top_k_of(name) is not None or (name in OF_MASKS and self._layout.is_map)

    def add(self, outputs: Array, targets: Array) -> None:
        scores = self._layout.as_rows(outputs)
        is_indices = targets.dtype.kind != "f"
        truth = targets.ravel() if is_indices else self._layout.as_rows(targets).argmax(1)
        if has_ignored(targets):
            is_kept = (truth if is_indices else self._layout.as_rows(targets)[:, 0]) != IGNORED
            scores, truth = scores[is_kept], truth[is_kept]
        self._count_answers(truth, scores.argmax(1))
        if self._ks:
            ranks = _ranks(scores, truth)
            self._top_hits.update({name: int((ranks < k).sum()) for name, k in self._ks.items()})

    def _count_answers(self, truth: Array, answers: Array) -> None:
        self._hits += int(np.count_nonzero(truth == answers))
        self._count += len(truth)
        if self._needs_cells:
            cells, counts = np.unique(truth * self._classes + answers, return_counts=True)
            self._cells.update(dict(zip(cells.tolist(), counts.tolist(), strict=True)))

    def results(self) -> dict[str, Any]:
        results: dict[str, Any] = {"accuracy": self._hits / self._count}
        results |= {name: self._top_hits[name] / self._count for name in self._ks}
        return results | self._from_cells() if self._needs_cells else results

    def _from_cells(self) -> dict[str, Any]:
        cells, counts = np.array(sorted(self._cells.items()), np.int64).T
        truth, answers = np.divmod(cells, self._classes)

        def total(classes: Array, weights: Array) -> Array:
            return np.bincount(classes, weights, self._classes).astype(np.int64)

        hits = total(truth, counts * (truth == answers))
        totals = hits, total(answers, counts), total(truth, counts)
        results: dict[str, Any] = {**_per_class(*totals), **overlaps(*totals)}
        results["confusion_pairs"] = np.stack([truth, answers, counts], axis=1)
        if "confusion" in self.names:
            results["confusion"] = np.zeros((self._classes, self._classes), np.int64)
            results["confusion"][truth, answers] = counts
        return results


def _ranks(scores: Array, truth: Array) -> Array:
    """How many classes beat the true one. The lower index wins a tie, as it does in accuracy."""
    own = np.take_along_axis(scores, truth[:, None], axis=1)
    is_earlier = np.arange(scores.shape[1]) < truth[:, None]
    ranks: Array = np.count_nonzero((scores > own) | ((scores == own) & is_earlier), axis=1)
    return ranks


class YesOrNo(Choices):
    """For a single score, as the classes 0 and 1."""

    def __init__(self, layout: Targets, asked: Collection[str], threshold: float) -> None:
        super().__init__(layout, asked)
        self._threshold = threshold

    def gives(self, name: str) -> bool:
        return super().gives(name) and top_k_of(name) is None

    def add(self, outputs: Array, targets: Array) -> None:
        targets, outputs = targets.ravel(), outputs.ravel()
        if has_ignored(targets):
            targets, outputs = targets[targets != IGNORED], outputs[targets != IGNORED]
        self._count_answers(targets > 0.5, outputs > self._threshold)


class Labels(Tally):
    """For a yes or no to each of several labels."""

    def __init__(self, layout: Targets, asked: Collection[str], threshold: float) -> None:
        super().__init__(layout, asked)
        self._threshold = threshold
        self._tables = np.zeros((layout.classes, 2, 2), np.int64)
        """[label, truth, answer]"""

    def gives(self, name: str) -> bool:
        return name in ("accuracy", "confusion", *PER_CLASS)

    def add(self, outputs: Array, targets: Array) -> None:
        marks = self._layout.as_rows(targets)
        truth, is_kept = marks > 0.5, marks != IGNORED
        answers = self._layout.as_rows(outputs) > self._threshold
        for row, column in np.ndindex(2, 2):
            in_cell = (truth == bool(row)) & (answers == bool(column)) & is_kept
            self._tables[:, row, column] += np.count_nonzero(in_cell, axis=0)

    def results(self) -> dict[str, Any]:
        tables = self._tables
        accuracy = float(tables.trace(axis1=1, axis2=2).sum() / tables.sum())
        per_label = _per_class(tables[:, 1, 1], tables[:, :, 1].sum(1), tables[:, 1].sum(1))
        return {"accuracy": accuracy, "confusion": tables, **per_label}


class Boxes(Tally):
    """For a detector. A hit overlaps its true box by half, but in `coco_ap` by 0.5 to 0.95."""

    def __init__(self, layout: BoxTargets, asked: Collection[str]) -> None:
        super().__init__(layout, ["mean_ap", *asked])
        self._suppressor = Suppressor(layout.scores, layout.sample[0])
        self._precisions = Precisions(layout.scores, OVERLAPS[: None if "coco_ap" in asked else 1])

    def gives(self, name: str) -> bool:
        return name in (*OF_BOXES, *PER_CLASS)

    def add(self, outputs: Array, targets: Array) -> None:
        for candidates, truths in zip(
            outputs.reshape(-1, *self._layout.sample), targets, strict=True
        ):
            self._precisions.add(self._suppressor.detections(candidates), truths)

    def results(self) -> dict[str, Any]:
        curves, confident, hits = self._precisions.by_class()
        support, areas = self._precisions.support, curves.mean(2)
        means = areas[support > 0].mean(0) if support.any() else np.zeros(1)
        return _per_class(hits, confident, support) | {
            "mean_ap": float(means[0]),
            "coco_ap": float(means.mean()),
            "average_precision": areas[:, 0],
        }


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, LARGEST_EXPONENT))


class Perplexity(Tally):
    """For a language model, whose outputs here are the losses at each position."""

    def __init__(self, layout: Targets, asked: Collection[str]) -> None:
        super().__init__(layout, ["perplexity"])
        self._sum, self._count = 0.0, 0

    def gives(self, name: str) -> bool:
        return name == "perplexity"

    def add(self, outputs: Array, targets: Array) -> None:
        self._sum += float(outputs.sum(dtype=np.float64))
        self._count += kept_count(targets)

    def results(self) -> dict[str, Any]:
        return {"perplexity": perplexity_of(self._sum / self._count)}
