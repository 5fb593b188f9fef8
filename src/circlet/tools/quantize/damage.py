"""How far an int8 model is from the float one, and whether that has ruined it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from circlet.analysis.detector import find_detector
from circlet.analysis.tail import is_real, network_of
from circlet.ir import Array, Model
from circlet.ir.storage import widen
from circlet.runtime.session import Session
from circlet.support.errors import ComparisonError, setting
from circlet.support.text import format_metric
from circlet.tools.quantize.calibration import Selection, groups_at_once
from circlet.training.fit.loop import ranking
from circlet.training.recipe.chance import PLAIN_ERRORS

FAR_FALL = 0.15
"""As a share of the float model's score."""
FAR_DIFFERENCE = 0.5
"""Of an output's size. It decides where no labels do."""


@dataclass
class Difference:
    """Between an output of the float model and the int8 one, where the former is finite."""

    name: str
    largest: float
    relative_rms: float | None
    """The norm of the difference over that of the float output. None if that is 0."""


def differences(
    model: Model, written: Model, samples: Selection, threads: int | None
) -> list[Difference]:
    if find_detector(model.graph):  # a list of detections changes its order, which is no error
        model, written = network_of(model), network_of(written)
    sessions = Session(model, threads), Session(written, threads)
    largest, errors, energies = np.zeros((3, len(model.outputs)))
    for batch in samples.batches(groups_at_once(model)):
        before, after = (session.run(*batch) for session in sessions)
        for index, tensor in enumerate(written.outputs):
            is_finite = np.isfinite(before[index])
            expected = before[index][is_finite].astype(np.float64)
            actual = (
                widen(after[index], tensor.quantization) if tensor.quantization else after[index]
            )
            error = actual[is_finite] - expected
            largest[index] = max(largest[index], np.abs(error).max(initial=0))
            errors[index] += np.square(error).sum()
            energies[index] += np.square(expected).sum()
    return [
        Difference(tensor.name, float(peak), math.sqrt(error / energy) if energy else None)
        for tensor, peak, error, energy in zip(
            model.outputs, largest, errors, energies, strict=True
        )
    ]


def largest_share(model: Model, found: Sequence[Difference]) -> float:
    """Among the outputs that are quantities. An index may jump at a tie."""
    indices = {tensor.name for tensor in model.outputs if not is_real(tensor)}
    return max((each.relative_rms or 0 for each in found if each.name not in indices), default=0)


def _change(name: str, old: float, new: float) -> str:
    return f"{name} goes from {format_metric(name, old)} to {format_metric(name, new)}"


def _falls(
    before: Mapping[str, float], after: Mapping[str, float], counts: Mapping[str, int]
) -> Iterator[str]:
    for name, count in counts.items():
        old, new = before[name], after[name]
        good, bad = (1 - old, 1 - new) if name.endswith("alarms") else (old, new)
        chance = PLAIN_ERRORS * math.sqrt((old * (1 - old) + new * (1 - new)) / count)
        if good - bad > max(chance, FAR_FALL * good):
            yield _change(name, old, new)
    # Its inverse is the likelihood of a typical token.
    old, new = before.get("perplexity", 0), after.get("perplexity", 0)
    if old < (1 - FAR_FALL) * new:
        yield _change("perplexity", old, new)


def check_not_ruined(
    model: Model,
    before: Mapping[str, float],
    after: Mapping[str, float],
    samples: int,
    marks: Array | None,
    found: Sequence[Difference],
) -> None:
    """The scores are of so many `samples`, among which `marks` shows any anomalies."""
    anomalies = 0 if marks is None else int(marks.sum())
    normal = samples - anomalies
    counts = dict.fromkeys(ranking(before), samples)
    counts |= {"auc": min(anomalies, normal), "caught": anomalies}
    counts |= {"false_alarms": normal, "alarms": normal}
    counts = {name: count for name, count in counts.items() if name in before and name in after}
    harms, share = list(_falls(before, after, counts)), largest_share(model, found)
    if not (ranking(before) or "auc" in counts) and share > FAR_DIFFERENCE:
        harms.append(f"an output differs by {share:.0%} (RMS)")
    if harms:
        unchecked = setting("no_compare", True, python="compare=False")
        raise ComparisonError(
            f"in int8, {' and '.join(harms)}, so the model was discarded. Check that the data is "
            "scaled as in training and has no outliers, which coarsen every step. A model that "
            "was tuned on much smaller values than it was made for needs tuning again, with a "
            f"smaller {setting('std', ...)}. Or give {unchecked} to take it all the same, and "
            "train the int8 file to win some of it back"
        )
