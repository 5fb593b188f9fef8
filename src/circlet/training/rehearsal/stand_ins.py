"""Samples that stand in for the absent classes, with the margins that real ones may have."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from circlet.data.spool import spooled
from circlet.ir import FLOAT32, Array
from circlet.support.errors import CircletError
from circlet.support.text import first_few
from circlet.training.rehearsal.examples import Examples, in_pieces
from circlet.training.rehearsal.likeness import Likeness
from circlet.training.rehearsal.scorer import Scorer, margins
from circlet.training.rehearsal.synthesis import KINDS, Synthesizer

NARROWEST_LEAD, WIDEST_LEAD = 0.5, 3.5
"""Bounds on the median margin, in logits, that is assumed for real samples. Good models have 6."""
LEAD_SPREAD = 0.6
"""The standard deviation of its logarithm."""
LOWEST_GOAL = 1.5
"""Samples that are nearer the boundary than this teach little."""
LEAD_PER_KNOWN = 2 / 3
"""Of the margins of the old classes in the data, since the absent ones may be harder."""
SCOUTS, FARTHEST, LEAD_PER_REACH = 32, 100.0, 1 / 6
"""Without any, so many samples go as far as they can. If they get stuck, margins are narrow."""
NEAREST_SHARE = 0.3
"""These aim at the absent class that their start is nearest to, and the rest at each in turn."""
LEAST_MOVE = 2.0
"""In logits. A user's sample that has moved less is still of the user's class."""
FAIR_TRIES, LEAST_YIELD = 10, 1 / 3


class CannotRehearse(CircletError):
    """The message is the cause, as a clause."""


class StandIns(NamedTuple):
    x: Array
    logits: Array
    """The original model's."""
    labels: Array
    leads: Array
    """The margin of the real sample that each stands for."""


class Maker:
    """Each sample has its own random numbers, so a budget changes only rounding."""

    def __init__(
        self, scorer: Scorer, examples: Examples, absent: Array, seed: int, piece_bytes: int
    ) -> None:
        self._scorer, self._absent, self._seed = scorer, absent, seed
        self._shape, self._piece_bytes = examples.shape, piece_bytes
        self._synthesizer = Synthesizer(scorer, examples)
        self._likeness = Likeness(scorer, examples)
        self._turns = np.random.default_rng(seed).permutation(absent)

    def _groups(self, numbers: Array) -> list[Array]:
        return in_pieces(numbers, self._shape, self._piece_bytes)

    def _piece(self, numbers: Array, goal: float, is_scouting: bool = False) -> StandIns:
        """With the samples that failed."""
        rngs = [np.random.default_rng([self._seed, number]) for number in numbers]
        kinds = np.array([rng.choice(KINDS) for rng in rngs])
        x = np.array(list(map(self._synthesizer.start, kinds, rngs)), FLOAT32)
        goals = np.array([rng.lognormal(np.log(goal), LEAD_SPREAD) for rng in rngs])
        takes_nearest = np.array([rng.random() < NEAREST_SHARE for rng in rngs]) & (not is_scouting)
        is_smooth = np.array([rng.random() < 0.5 for rng in rngs]) & (not is_scouting)
        logits = self._scorer.logits([x])
        nearest = self._absent[logits[:, self._absent].argmax(1)]
        labels = np.where(takes_nearest, nearest, self._turns[numbers % len(self._turns)])
        first = margins(logits, labels)
        stays = (kinds == "own") & (np.abs(goals - first) < LEAST_MOVE)
        aims = np.where(stays, first + LEAST_MOVE, goals)
        x = self._synthesizer.ascend(x, logits, labels, aims, is_smooth)
        logits = self._scorer.logits([x])
        return StandIns(x, logits, labels, np.minimum(margins(logits, labels), goals))

    def typical_lead(self, known_margins: Array) -> float:
        """`known_margins` are those of real samples of other old classes, if there are any."""
        rights = known_margins[known_margins > 0]
        if len(rights) >= FAIR_TRIES:
            lead = LEAD_PER_KNOWN * np.median(rights)
        else:
            groups = self._groups(np.arange(SCOUTS))
            reaches = np.concatenate([self._piece(some, FARTHEST, True).leads for some in groups])
            lead = LEAD_PER_REACH * np.median(reaches[reaches > 0]) if (reaches > 0).any() else 0
        return float(np.clip(lead, NARROWEST_LEAD, WIDEST_LEAD))

    def make(self, numbers: Array, lead: float) -> StandIns:
        goal = max(lead, LOWEST_GOAL)
        made: list[tuple[Array, ...]] = []

        def usable() -> Iterator[Array]:
            for some in self._groups(numbers):
                piece = self._piece(some, goal)
                kept = (piece.leads > 0) & ~self._likeness.are_copies(piece.x, piece.logits)
                made.append((piece.logits, piece.labels, piece.leads, kept))
                yield piece.x[kept]

        x = spooled(usable())
        logits, labels, leads, kept = map(np.concatenate, zip(*made, strict=True))
        tried_often = np.flatnonzero(np.bincount(labels) >= FAIR_TRIES)
        if missed := np.setdiff1d(tried_often, labels[kept]).tolist():
            raise CannotRehearse(
                f"no input was found that the model takes for class {first_few(missed)}"
            )
        if kept.mean() < LEAST_YIELD:
            raise CannotRehearse("too few inputs were found that the model takes for them")
        return StandIns(x, logits[kept], labels[kept], leads[kept] * (lead / goal))
