"""What `finetune` adds for an anomaly detector: a threshold, and a look at known anomalies."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circlet.data.anomalies import only_normal
from circlet.data.dataset import Dataset, Split, rows_where
from circlet.data.groups import independent_count
from circlet.data.samples import Arrays
from circlet.data.splits import rows_of
from circlet.ir import Array, Model
from circlet.quant.rounding import rounded_model
from circlet.support.errors import setting
from circlet.training.anomalies import (
    FALSE_ALARMS,
    Detection,
    anomaly_scores,
    area_under_curve,
    threshold_for,
)
from circlet.training.recipe.chance import SIGNIFICANT
from circlet.training.recipe.guard import Objection
from circlet.training.recipe.tuner import Tuner

NOTICEABLE = 0.01
"""A fall of the AUC."""

log = logging.getLogger("circlet")


def _anomalies_in(data: Dataset, *parts: Split | None) -> list[Split]:
    marked = ((part, data.marks_of(part)) for part in parts)
    return [
        each for part, marks in marked if marks is not None and (each := rows_where(part, marks))
    ]


def _placements(found: Detection) -> tuple[Array, Array]:
    """For each sample, the share of the other kind that lies on the right side of it."""
    normal, anomalous = np.sort(found.normal), np.sort(found.anomalous)
    above = 1 - anomalous.searchsorted(found.normal, "right") / len(anomalous)
    return above, normal.searchsorted(found.anomalous, "left") / len(normal)


def has_fallen(before: Detection, after: Detection) -> bool:
    """The AUC, by more than chance explains: DeLong's test."""
    if not (len(after.normal) and len(after.anomalous)):
        return False
    fall = area_under_curve(*before[:2]) - area_under_curve(*after[:2])
    pairs = zip(_placements(before), _placements(after), strict=True)
    variance = sum(np.var(old - new) / len(old) for old, new in pairs)
    return bool(fall > max(NOTICEABLE, SIGNIFICANT * math.sqrt(variance)))


@dataclass(frozen=True)
class Calibration:
    """The samples that an autoencoder is judged by, none of which it trains on."""

    known: list[Split]
    """Anomalies that have a say."""
    tested: list[Split]
    """Those of the test part."""
    test: Split | None
    """Its other samples."""
    is_test_labelled: bool
    false_alarms: float
    threads: int | None
    held_out: Arrays | None = None
    """Normal samples, for the threshold."""

    @classmethod
    def of(
        cls, data: Dataset, false_alarms: float | None, threads: int | None
    ) -> tuple["Calibration", Dataset]:
        """With the data that is left to train on."""
        normal, test = only_normal(data), data.for_testing()
        calibration = cls(
            _anomalies_in(data, data.train, data.for_validation()),
            _anomalies_in(data, test),
            normal.for_testing(),
            data.marks_of(test) is not None,
            false_alarms or FALSE_ALARMS,
            threads,
        )
        return calibration, normal

    def holding(self, tuner: Tuner) -> "Calibration":
        """With all the samples that its recipe never trains on."""
        recipe = tuner.recipe
        if tuner.unseen is None or recipe.all_data_after:
            return self
        if not recipe.twin_rows:
            return replace(self, held_out=tuner.unseen)
        rows = np.sort([*recipe.held_rows, *recipe.twin_rows])
        return replace(self, held_out=rows_of(tuner.samples, rows))

    def _scores(self, model: Model, parts: list[Any]) -> Array:
        return np.concatenate([[], *(anomaly_scores(model, x, self.threads) for x in parts)])

    def _on_held_out(self, model: Model, anomalies: list[Split]) -> Detection:
        normal = self._scores(model, [self.held_out] if self.held_out else [])
        threshold = threshold_for(normal, self.false_alarms) if len(normal) else None
        return Detection(normal, self._scores(model, [each.x for each in anomalies]), threshold)

    def detection(self, model: Model) -> Detection:
        """At the threshold that the held-out samples give it; on test data where there is any."""
        found = self._on_held_out(model, self.tested or self.known)
        if self.test is None:
            return found
        normal = self._scores(model, [self.test.x])
        if self.is_test_labelled:
            return found._replace(normal=normal)
        return Detection.of(normal, None, found.threshold)

    def objection(self, original: Model, trained: Model) -> Objection | None:
        """A model that copies everything better may also copy anomalies better."""
        if not (self.known and self.held_out):
            return None
        before, after = (
            self._on_held_out(rounded_model(model), self.known) for model in (original, trained)
        )
        if not has_fallen(before, after):
            return None
        old, new = (area_under_curve(*each[:2]) for each in (before, after))
        return Objection(
            f"The trained model tells the anomalies from normal data worse than {original.label}: "
            f"its AUC fell from {old:.1%} to {new:.1%}",
            "Check that no anomalies are among the normal samples",
        )

    def with_threshold(self, model: Model) -> Model:
        threshold = self._on_held_out(rounded_model(model), []).threshold
        if self.held_out is None:
            log.warning(
                "No samples were held out, so the model gets no threshold; %s sets some aside",
                setting("validation_split", 0.2),
            )
        elif self.held_out.count < (needed := math.ceil(1 / self.false_alarms) - 1):
            log.warning(
                "%d held-out sample(s) are too few for %g%% of false alarms, which takes %d; "
                "expect about %.2g%%",
                *(self.held_out.count, 100 * self.false_alarms, needed),
                100 / (self.held_out.count + 1),
            )
        return replace(model, card=replace(model.card, threshold=threshold))

    def remark(self, threshold: float) -> str:
        assert self.held_out
        count = self.held_out.count
        apart = independent_count(count, self.held_out.groups)
        source = f" of about {apart:,} recording(s) or stretches of time" if apart < count else ""
        return (
            f"A score above {threshold:.6g} is anomalous. That threshold is for "
            f"{100 * self.false_alarms:g}% of false alarms, on {count:,} held-out normal "
            f"samples{source}."
        )
