"""Whether a fleet's model is better than the original, from the scores that devices report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from circlet.fleet.protocol import (
    ANSWERED,
    BEST,
    EXAMPLES,
    LAST,
    ORIGINAL,
    START,
    SUPPORT,
    Scores,
)
from circlet.support.text import first_few, format_metrics
from circlet.training.fit.loop import SHARES, is_better

STANDARD_ERRORS = 2.5
"""By which answers must beat chance. It is high since the best of several rounds is tested."""


class Verdict(NamedTuple):
    winner: str | None
    """LAST or BEST; None if nothing is to be written."""
    reason: str


def pooled(reports: Sequence[Scores], model: str) -> dict[str, Any]:
    """Over all devices: the sums of the counts, and the means of the rest."""
    records = [report[model] for report in reports]
    weights = [record[EXAMPLES] for record in records]
    totals: dict[str, Any] = {}
    for name in (name for name in records[0] if all(name in record for record in records)):
        values = [record[name] for record in records]
        if not isinstance(values[0], list):
            totals[name] = float(np.average(values, weights=weights))
        elif len(set(map(len, values))) == 1:
            totals[name] = np.sum(values, axis=0, dtype=np.float64)
    return totals | {EXAMPLES: sum(weights)}


def means(totals: Mapping[str, Any]) -> dict[str, float]:
    return {name: totals[name] for name in ("loss", *SHARES) if name in totals}


def gain_of_last(reports: Sequence[Scores]) -> dict[str, float]:
    """Over the start. Unlike a score, that stays comparable as devices come and go."""
    last, start = (means(pooled(reports, model)) for model in (LAST, START))
    return {name: last[name] - start[name] for name in last if name in start}


def _could_be_chance(totals: Mapping[str, Any]) -> bool:
    """Cohen's test of agreement. Wrong labels are easy to do better on than the original does."""
    if not {SUPPORT, ANSWERED, "accuracy"} <= totals.keys():
        return False
    if len(totals[SUPPORT]) != len(totals[ANSWERED]):
        return False
    samples = totals[EXAMPLES]
    actual, answered = totals[SUPPORT] / samples, totals[ANSWERED] / samples
    chance = float(actual @ answered)
    variance = chance + chance**2 - float(actual * answered @ (actual + answered))
    margin = STANDARD_ERRORS * math.sqrt(max(variance, 0) / samples)
    return bool(totals["accuracy"] <= chance + margin + 1e-9)


def lacking_classes(present: Sequence[Sequence[int]], names: Sequence[str] | None) -> list[str]:
    """Those of which no device has a sample. `present` has a list from each."""
    had = {index for flags in present for index, flag in enumerate(flags) if flag}
    labels = dict(enumerate(names or ()))
    count = min((len(flags) for flags in present if flags), default=0)
    return [labels.get(index, str(index)) for index in range(count) if index not in had]


def decide(reports: Sequence[Scores], lacking: Sequence[str]) -> Verdict:
    """`lacking` are classes that the model knew, and whose loss no score would show."""
    if not reports:
        return Verdict(None, "no device has enough samples to hold any out; record more")
    if lacking:
        return Verdict(
            None,
            f"no device has samples of the class(es) {first_few(lacking)}, which training makes a "
            "model forget; give a device a few of each, or drop them with classes=...",
        )

    totals = {model: pooled(reports, model) for model in reports[0]}
    common = set.intersection(*map(set, totals.values()))
    averages = {
        model: means({name: each[name] for name in common}) for model, each in totals.items()
    }
    winner = BEST if BEST in averages and is_better(averages[BEST], averages[LAST]) else LAST
    is_original_better = ORIGINAL in averages and is_better(averages[ORIGINAL], averages[START])
    rival = ORIGINAL if is_original_better else START
    scores = (
        f"on {totals[winner][EXAMPLES]} held-out samples, the best round has "
        f"{format_metrics(averages[winner])}, and the original {format_metrics(averages[rival])}"
    )
    if not is_better(averages[winner], averages[rival]):
        return Verdict(None, f'{scores}; try more data, more rounds, or trainable="last:1"')
    if _could_be_chance(totals[winner]):
        return Verdict(
            None, f"{scores}, but guessing could do as well; check the labels, or record more data"
        )
    return Verdict(winner, scores)
