"""The user's data as a rehearsal reads it: real values, and a class for each sample."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from circlet.analysis.logits import score_count
from circlet.compiler import StateLayout
from circlet.data.samples import as_arrays
from circlet.data.spool import CHUNK_BYTES, read_rows
from circlet.ir import FLOAT32, Array, Model, Shape, has_grid
from circlet.ir.storage import widen
from circlet.passes.variables import Variables
from circlet.runtime.interface import Interface
from circlet.training.step.losses import Weighting
from circlet.training.step.objective import Objective, TaskBuilder
from circlet.training.streaming import take_data


class Examples:
    """Only `labels` and `classes` mean anything for a model with several inputs."""

    def __init__(self, model: Model, x: Any, y: Any, loss: str | None = None) -> None:
        self._input = model.inputs[0]
        interface = Interface(model)
        arrays = as_arrays(interface, x, y)
        self._x = arrays.inputs[0]
        self.shape: Shape = self._x.shape[1:]
        self.labels = np.empty(0, np.int64)
        """Empty unless the model gives each sample one class."""
        self.classes = 0
        if len(model.outputs) != 1 or not arrays.targets:
            return
        builder = TaskBuilder(interface, Variables(), StateLayout(), None, Weighting())
        data = take_data(Objective.named(builder, loss), arrays)
        (targets,), (term,) = data.tasks.targets, data.tasks.terms
        suits = "cross_entropy" if targets.classes > 1 else "binary_cross_entropy"
        is_softmax = data.tasks.predictions[0].squashing == "softmax"
        if (term.loss == suits or is_softmax) and np.prod(targets.sample) == targets.classes:
            self.labels = np.concatenate([_labels(chunk.targets[0]) for chunk in data.chunks()])
            self.classes = max(targets.classes, 2)

    @classmethod
    def of_classifier(cls, model: Model, x: Any, y: Any) -> "Examples":
        is_binary = score_count(model.graph) == 1
        return cls(model, x, y, "binary_cross_entropy" if is_binary else "cross_entropy")

    def __len__(self) -> int:
        return len(self._x)

    def read(self, rows: Array) -> Array:
        values = read_rows(self._x, rows)
        if has_grid(self._input) and values.dtype == self._input.dtype:
            return widen(values, self._input.quantization)
        return values.astype(FLOAT32)

    def pieces(self, rows: Array) -> Iterator[Array]:
        return map(self.read, in_pieces(rows, self.shape))

    def some_rows(self, most: int, below: int | None = None) -> Array:
        """Spread over the classes, or the first few of them, and over the samples of each."""
        count = len(self) if below is None else int(np.count_nonzero(self.labels < below))
        places = np.linspace(0, count - 1, min(most, count)).round().astype(np.int64)
        return np.sort(np.argsort(self.labels, kind="stable")[places])


def _labels(taken: Array) -> Array:
    rows = taken.reshape(len(taken), -1)
    if rows.dtype.kind != "f":
        return rows[:, 0]
    return np.asarray(rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0] > 0.5, np.int64)


def in_pieces(rows: Array, sample: Shape, size: int = CHUNK_BYTES) -> list[Array]:
    """The rows in groups whose samples take about `size` bytes."""
    stride = max(size // (FLOAT32.itemsize * int(np.prod(sample))), 1)
    return [rows[start : start + stride] for start in range(0, len(rows), stride)]


def pieces_of(x: Array) -> Iterator[Array]:
    return (read_rows(x, rows) for rows in in_pieces(np.arange(len(x)), x.shape[1:]))
