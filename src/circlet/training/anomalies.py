"""An autoencoder as an anomaly detector: its scores, a threshold for them, and how well it does."""

import math
from typing import Any, NamedTuple

import numpy as np

from circlet.analysis.tail import network_of
from circlet.data.anomalies import is_autoencoder
from circlet.data.samples import as_arrays
from circlet.data.spool import rows_per_chunk
from circlet.ir import FLOAT32, Array, Model, is_byte
from circlet.ir.model import check_is_model
from circlet.ir.storage import widen
from circlet.quant.fixed_point import quantized_like
from circlet.runtime.arrays import check_finite
from circlet.runtime.interface import Interface
from circlet.runtime.session import Session
from circlet.support.errors import ModelError, RowError

FALSE_ALARMS = 0.01
"""The share of normal samples that a threshold is to let exceed it."""


def anomaly_scores(model: Model, x: Any, threads: int | None = None) -> Array:
    """For each sample, the mean of the squared differences between it and the model's output.

    A quantized input counts with the real values of its codes, which are all that a board has.
    """
    check_is_model(model)
    return _scores(network_of(model), x, threads, is_real=False)


def _scores(model: Model, x: Any, threads: int | None, is_real: bool) -> Array:
    """If `x` `is_real`, its integers are values and no codes."""
    if not is_autoencoder(model):
        raise ModelError(f"{model.label} is no autoencoder, whose output would match its input")
    interface, session = Interface(model), Session(model, threads)
    samples, group = as_arrays(interface, x), interface.file_batch_size
    stride, found = math.ceil(rows_per_chunk(samples.inputs[0]) / group) * group, []
    for start in range(0, samples.count, stride):
        try:
            (some,) = samples.read(slice(start, start + stride)).inputs
            inputs = interface.convert_inputs([some.astype(FLOAT32) if is_real else some])
            check_finite(inputs[0], interface.input_labels[0])
        except RowError as error:
            raise error.moved(start) from None
        if is_byte(model.inputs[0]) and inputs[0].dtype.kind == "f":
            inputs = [quantized_like(inputs[0], model.inputs[0])]
        ends = zip((*inputs, *session.run(*inputs)), (*model.inputs, *model.outputs), strict=True)
        given, copy = (widen(a, t.quantization).reshape(len(inputs[0]), -1) for a, t in ends)
        found.append(np.square(np.subtract(given, copy, dtype=np.float64)).mean(1))
    return np.concatenate(found)


def threshold_for(normal: Array, false_alarms: float) -> float:
    """The lowest of these scores that a new sample of their kind exceeds at most so often, on
    average. Of too few, the highest."""
    rank = math.ceil((len(normal) + 1) * (1 - false_alarms) - 1e-9)
    return float(np.sort(normal)[min(max(rank, 1), len(normal)) - 1])


def area_under_curve(normal: Array, anomalous: Array) -> float:
    """Of the ROC: how often an anomalous sample scores above a normal one. Ties count half."""
    ordered = np.sort(normal)
    below = ordered.searchsorted(anomalous, "left") + ordered.searchsorted(anomalous, "right")
    return float(below.mean() / (2 * len(normal)))


class Detection(NamedTuple):
    """A model's scores. Either kind of sample may be missing."""

    normal: Array
    anomalous: Array
    threshold: float | None
    is_labelled: bool = True
    """Without labels, all samples are among the `normal` ones."""

    @classmethod
    def of(cls, scores: Array, marks: Array | None, threshold: float | None) -> "Detection":
        if marks is None:
            return cls(scores, scores[:0], threshold, is_labelled=False)
        return cls(scores[~marks], scores[marks], threshold)

    def metrics(self) -> dict[str, float]:
        found = {}
        if len(self.normal) and len(self.anomalous):
            found["auc"] = area_under_curve(self.normal, self.anomalous)
        if self.threshold is not None:
            kinds = {"false_alarms" if self.is_labelled else "alarms": self.normal}
            for name, scores in (kinds | {"caught": self.anomalous}).items():
                if len(scores):
                    found[name] = float(np.mean(scores > self.threshold))
        return found


def detection_on(
    model: Model, x: Any, marks: Array | None, threads: int | None, is_real: bool = False
) -> Detection:
    """At the threshold on the model's card."""
    scores = _scores(network_of(model), x, threads, is_real)
    return Detection.of(scores, marks, model.card.threshold)
