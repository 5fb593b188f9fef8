"""Estimating what a model has lost on classes of which there is no real sample.

A real sample is lost once its margin drops by more than it had. Probes show how far margins drop.
They understate that after training on their like, so the user's own samples have a say too.
"""

from dataclasses import dataclass

import numpy as np

from circlet.ir import Array
from circlet.training.rehearsal.examples import pieces_of
from circlet.training.rehearsal.scorer import Scorer, margins, softmax
from circlet.training.rehearsal.stand_ins import StandIns

LIMIT = 2.5
"""The estimate to accept, where the true loss is to stay within three points."""

SHARE_OF_GAINS = 0.3
"""A margin that grew shows a change that may go the other way on real samples."""
SHARE_OF_DRIFT = 0.5
"""A boundary between old classes that moved for real samples on one side moved for both."""
NEAR = 4.0
"""In logits. A sample further from a class says little about that boundary."""
FEW_WITNESSES = 3
"""So many count for half, since one alone may have a wrong label."""
LOST_PER_WON = 2.0
SAFETY = 4 / 3
"""The factors here were set by comparing estimates with losses on real samples."""
STEEPNESS = 3.5
"""Of the step from kept to lost. A soft one needs fewer probes."""


def _standings(logits: Array) -> Array:
    """For each row, the margin of every class."""
    second, first = np.split(np.partition(logits, -2, axis=1)[:, -2:], 2, axis=1)
    return np.asarray(logits - np.where(logits == first, second, first))


@dataclass(frozen=True, eq=False)
class Gauge:
    absent: tuple[int, ...]
    probes: StandIns
    """Never to be trained on."""
    witnesses: Array
    """The user's samples of old classes."""
    witness_logits: Array
    """The original model's."""

    @property
    def old_classes(self) -> int:
        return int(self.probes.logits.shape[1])

    def logits(self, scorer: Scorer) -> Array:
        """For the probes, and then the witnesses."""
        return np.concatenate(
            [scorer.logits(pieces_of(x)) for x in (self.probes.x, self.witnesses) if len(x)]
        )

    def _drifts(self, logits: Array) -> Array:
        """For each old class, how far its margin has moved on the witnesses that are near it."""
        before, after = _standings(self.witness_logits), _standings(logits)[:, : self.old_classes]
        is_near = np.maximum(before, after) > -NEAR
        squares = np.square(before - after).sum(0, where=is_near)
        return np.asarray(np.sqrt(squares / (is_near.sum(0) + FEW_WITNESSES)))

    def _lost_on_probes(self, probed: Array, witnessed: Array) -> float:
        """With one standard error added."""
        _, before, labels, leads = self.probes
        drops = margins(before, labels) - margins(probed, labels)
        drops = np.maximum(drops, -SHARE_OF_GAINS * drops)
        drops += SHARE_OF_DRIFT * self._drifts(witnessed)[labels]
        odds = (drops / leads) ** STEEPNESS
        chances = odds / (1 + odds)
        weights = 1 / np.bincount(labels)[labels]
        weights /= weights.sum()
        mean = weights @ chances
        return float(mean + np.linalg.norm(weights * (chances - mean)))

    def _lost_in_exchange(self, witnessed: Array) -> float:
        """Where classes overlap, a witness that is won back from one costs that one samples."""
        if not len(witnessed):
            return 0.0
        absent = list(self.absent)
        before, after = (
            softmax(2 * logits)[:, absent].sum(1).mean()  # nearly a count, but smooth
            for logits in (self.witness_logits, witnessed)
        )
        present = self.old_classes - len(absent)
        return float(LOST_PER_WON * (before - after) * present / len(absent))

    def lost(self, logits: Array) -> float:
        """In points of mean accuracy over the absent classes."""
        if not np.isfinite(logits).all():
            return 100.0
        probed, witnessed = np.split(logits.astype(np.float64), [len(self.probes.labels)])
        share = max(self._lost_on_probes(probed, witnessed), self._lost_in_exchange(witnessed))
        return 100 * min(SAFETY * share, 1.0)
