"""Carrying an anomaly detector's threshold over to its int8 form, whose rounding adds to scores."""

import logging
from dataclasses import replace

import numpy as np

from circlet.analysis.tail import network_of
from circlet.data.anomalies import is_autoencoder
from circlet.data.spool import read_rows, rows_per_chunk, spooled
from circlet.ir import FLOAT32, Array, Model
from circlet.training.anomalies import anomaly_scores

MOST_SAMPLES = 20_000
FAR = 1.5
"""Samples that score so many times the threshold are anomalies, and say nothing about it."""
NEAR_SHARE, FEWEST_NEAR = 0.01, 5

log = logging.getLogger("circlet")


def _moved(threshold: float, before: Array, after: Array) -> float | None:
    """As far as the scores at its rank have. So it also holds for data that the model trained on,
    whose scores may all lie below it."""
    is_near = before <= FAR * threshold
    before, after = np.sort(before[is_near]), np.sort(after[is_near])
    rank = int(before.searchsorted(threshold, "right"))
    if rank < FEWEST_NEAR:
        return None
    reach = max(round(NEAR_SHARE * rank), FEWEST_NEAR)
    return threshold + float(np.median((after - before)[rank - reach : rank + reach]))


def with_moved_threshold(model: Model, quantized: Model, x: Array, threads: int | None) -> Model:
    threshold, moved = model.card.threshold, None
    if threshold is None:
        return quantized
    if is_autoencoder(network_of(model)):
        rows = np.unique(np.linspace(0, len(x) - 1, MOST_SAMPLES).astype(np.int64))
        pieces = np.split(rows, range(rows_per_chunk(x), len(rows), rows_per_chunk(x)))
        some = spooled(read_rows(x, each).astype(FLOAT32) for each in pieces)
        before, after = (anomaly_scores(m, some, threads) for m in (model, quantized))
        moved = _moved(threshold, before, after)
    if moved is None:
        log.warning("The int8 model has no threshold, as too few of the samples are normal")
    else:
        log.info("The threshold moves with the scores, from %.6g to %.6g", threshold, moved)
    return replace(quantized, card=replace(quantized.card, threshold=moved))
