"""Noticing logs that lack the scaling which a model's application gives to its readings.

Training would adapt the model to them, and it would then fail in that application. A model that
Circlet has tuned remembers the size of its readings. For any other, its scores are the evidence.
"""

import logging
from dataclasses import replace

import numpy as np

from circlet.analysis.logits import with_logits
from circlet.data import Dataset
from circlet.data.loader import Reading
from circlet.data.spool import read_rows
from circlet.ir import Array, Model, has_grid
from circlet.ir.storage import widen
from circlet.runtime.session import Session
from circlet.support.errors import CircletError, DataError, setting

WINDOWS_LOOKED_AT = 64
WIDEST_SPREAD = 300
"""Of a usual window's logits. Trained models give tens, and rarely more than a hundred."""
TINY, LEAST_VARIATION = 0.01, 0.25
"""The size of the inputs, and the standard deviation of a logit from window to window."""

log = logging.getLogger("circlet")


def _logits(model: Model, windows: Array, has_classes: bool) -> Array | None:
    """[window, class]; None if the model gives none."""
    graph, found = with_logits(model.graph)
    if 0 not in found and not has_classes:
        return None
    tensor = found[0].tensor if 0 in found else graph.outputs[0]
    try:
        alone = replace(model, graph=replace(graph, outputs=(tensor,)).pruned())
        scores = Session(alone, threads=1).run(windows)[0]
    except CircletError:
        return None  # whatever takes the data will say why
    if scores.shape[:1] != windows.shape[:1]:
        return None
    return np.asarray(widen(scores, tensor.quantization)).reshape(len(windows), -1)


def check_log_scale(data: Dataset, original: Model, reading: Reading) -> None:
    """`original` still has its own head. Only a given `scale` says that the unit is right."""
    card, given = original.card.input(0), reading.scaling()
    is_settled = given.has_scale if given else data.is_scaled
    if data.source != "log" or is_settled or card.raw_sizes or card.scaling:
        return
    x = np.asanyarray(data.for_evidence().x)
    windows = read_rows(x, np.arange(0, len(x), len(x) // WINDOWS_LOOKED_AT + 1))
    size = float(np.sqrt(np.square(windows, dtype=np.float64).mean()))
    flags = f"{setting('scale')}, {setting('mean')} and {setting('std')}"
    has_own_range = has_grid(original.inputs[0])  # which reading has checked
    logits = None if has_own_range else _logits(original, windows, bool(data.class_names))
    if logits is not None and (sign := _misfit(logits, size if given else None)):
        raise DataError(
            f"{data.path} gives {original.label} values of about {size:.3g}, which seem {sign}. "
            f"Say with {flags} how to get from the logs' unit to what your application feeds the "
            f"model; if these values are right, add {setting('scale', 1)}"
        )
    if not given:
        log.info(
            "The model gets the readings unscaled, as values of about %.3g. If your application "
            "scales them, say how with %s",
            *(size, flags),
        )


def _misfit(logits: Array, scaled_size: float | None) -> str | None:
    """Dull scores alone may be those of an untrained model, or of one for another task."""
    spreads = np.ptp(logits, axis=1) if logits.shape[1] > 1 else np.abs(logits)
    if (spread := np.median(spreads)) > WIDEST_SPREAD:
        return f"far too large for it: its scores lie {spread:,.0f} apart, and tens are usual"
    is_dull = len(logits) > 1 and 0 < logits.std(axis=0).max() < LEAST_VARIATION
    if is_dull and scaled_size is not None and scaled_size < TINY:
        return "far too small for it: it scores all windows alike"
    return None
