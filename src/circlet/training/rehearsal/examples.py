"""The user's data as a rehearsal reads it: real values, and a class for each sample."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from circlet.analysis.logits import score_count
from circlet.data.samples import as_arrays
from circlet.data.spool import CHUNK_BYTES, read_rows
from circlet.ir import FLOAT32, Array, Model, Shape, has_grid
from circlet.ir.storage import widen
from circlet.runtime.interface import Interface
from circlet.training.labels import all_labels
from circlet.training.metrics import scoring_objective
from circlet.training.streaming import take_data


class Examples:
    """For a model with one input, which gives each sample one class."""

    def __init__(self, model: Model, x: Any, y: Any) -> None:
        self._input, interface = model.inputs[0], Interface(model)
        arrays = as_arrays(interface, x, y)
        self._x = arrays.inputs[0]
        self.shape: Shape = self._x.shape[1:]
        loss = "binary_cross_entropy" if score_count(model.graph) == 1 else "cross_entropy"
        data = take_data(scoring_objective(interface, loss, None, None), arrays)
        self.labels = all_labels(data)
        self.classes = max(data.tasks.targets[0].classes, 2)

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


def in_pieces(rows: Array, sample: Shape, size: int = CHUNK_BYTES) -> list[Array]:
    """The rows in groups whose samples take about `size` bytes."""
    stride = max(size // (FLOAT32.itemsize * int(np.prod(sample))), 1)
    return [rows[start : start + stride] for start in range(0, len(rows), stride)]


def pieces_of(x: Array) -> Iterator[Array]:
    return (read_rows(x, rows) for rows in in_pieces(np.arange(len(x)), x.shape[1:]))
