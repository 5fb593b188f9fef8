"""Finding a learning rate by brief runs from one start."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from circlet.ir import Array
from circlet.support.errors import NumericalError
from circlet.support.files import atomic_write
from circlet.training.fit.feeds import ArrayFeed
from circlet.training.optimizers import SGD, Optimizer, RateSchedule, RelativeAdam
from circlet.training.step.runner import Runner
from circlet.training.streaming import Scored

FACTOR = math.sqrt(10)
MOST_TRIALS = 5
BOLDEST_PLACE = 2
"""Counted in steps from the first rate. A higher one has to be clearly better."""
RELATIVE_RATES = (3e-4, 0.1)
"""Below these little is learned. Above them a brief run may thrive, but a long one collapses."""
CLIFF = 2
"""A rate keeps its distance from one whose loss is so many times the best."""
WARMUP_SHARE = 0.2
TRUSTED_SAMPLES = 100
JOURNAL = "trials.json"


def first_rate(optimizer: Optimizer) -> tuple[float, float]:
    """Where to begin, and the factor between trials. Absolute rates lie further apart."""
    if isinstance(optimizer, RelativeAdam):
        return 10**-2.5, FACTOR
    return (1e-3, FACTOR**2) if isinstance(optimizer, SGD) else (10**-3.5, FACTOR)


class Journal:
    """The trials so far, kept in a run's folder so that a power cut costs one at most."""

    def __init__(self, folder: Path | None, key: str) -> None:
        self._path, self._key = folder and folder / JOURNAL, key
        self.losses: dict[float, float] = {}
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # they are run again
            saved = json.loads(self._path.read_bytes())[key] if self._path else []
            self.losses = {float(rate): float(loss) for rate, loss in saved}

    def add(self, rate: float, loss: float) -> None:
        self.losses[rate] = loss
        if self._path:
            with atomic_write(self._path) as file:
                file.write(json.dumps({self._key: list(self.losses.items())}).encode())


def brief_run(
    runner: Runner, feed: ArrayFeed, steps: int, rate: float, is_scheduled: bool = True
) -> None:
    settings = runner.spec.settings
    rng, size = np.random.default_rng(settings.seed), min(settings.batch_size, feed.total)
    passes = math.ceil(steps * size / feed.total)
    order = np.concatenate([rng.permutation(feed.rows) for _ in range(passes)])
    schedule = RateSchedule("cosine", WARMUP_SHARE * steps, steps)
    runner.set_learning_rate(rate)
    update = feed.updating(order[: steps * size], by_step=True)
    for step in range(steps):
        factor = schedule.factor(step, step + 1) if is_scheduled else 1.0
        update(step * size, (step + 1) * size, factor)


def _plain_loss(runner: Runner, data: Scored) -> float:
    return float(runner.evaluate(data)["loss"])


class Trials(NamedTuple):
    runner: Runner
    feed: ArrayFeed
    held_out: Scored
    start: Mapping[str, Array]
    """What differs from the model's own weights."""
    steps: int
    is_scheduled: bool = True
    judge: Callable[[Runner, Scored], float] = _plain_loss

    def loss_at(self, rate: float) -> float:
        """On the held-out samples. The state is a new one's again afterwards."""
        self.runner.state.hold(self.start)
        try:
            if rate:
                brief_run(self.runner, self.feed, self.steps, rate, self.is_scheduled)
            return self.judge(self.runner, self.held_out)
        except NumericalError:
            return math.inf
        finally:
            self.runner.state.start_over()


class Found(NamedTuple):
    rate: float
    trials: list[list[float]]
    """Pairs of a rate and its loss."""


def _rate_at(optimizer: Optimizer, place: int) -> float:
    first, factor = first_rate(optimizer)
    return float(f"{first * factor**place:.1g}")


def _boldest(losses: Mapping[int, float], tolerance: float) -> tuple[int, float]:
    """The highest place whose loss is as good as the best, and how far past it that still holds.

    A long run bears a higher rate than a brief one does, and gains more from it.
    """
    limit = min(losses.values()) + tolerance * abs(min(losses.values()))
    if not math.isfinite(limit):
        return min(losses), 0.0
    tied = [place for place, loss in losses.items() if loss <= limit]
    place = max((each for each in tied if each <= BOLDEST_PLACE), default=min(tied))
    following = losses.get(place + 1)
    if following is None or following > CLIFF * limit:
        return place, -0.25
    if place >= BOLDEST_PLACE:
        return place, 0.0
    return place, min((limit - losses[place]) / (following - losses[place]), 0.5)


def search(
    optimizer: Optimizer,
    loss_at: Callable[[float], float],
    tolerance: float = 0.0,
    most_trials: int = MOST_TRIALS,
) -> Found:
    """It climbs until both sides are worse. Losses that differ by the share `tolerance` tie."""
    losses: dict[int, float] = {}
    rate_at, factor = partial(_rate_at, optimizer), first_rate(optimizer)[1]
    lowest, highest = RELATIVE_RATES if isinstance(optimizer, RelativeAdam) else (0, math.inf)
    best, further, untried = 0, 0.0, [0]
    while untried and len(losses) < most_trials:
        losses[untried[0]] = loss_at(rate_at(untried[0]))
        best, further = _boldest(losses, tolerance)
        beside = (place for place in (best + 1, best - 1) if lowest <= rate_at(place) <= highest)
        untried = [place for place in beside if place not in losses]
    tried = [[rate_at(place), losses[place]] for place in sorted(losses)]
    return Found(float(f"{rate_at(best) * factor**further:.2g}"), tried)


def cautious_search(
    optimizer: Optimizer, loss_at: Callable[[float], float], tolerance: float
) -> Found:
    """For a model that knows its task, and few held-out samples. They cannot show what a high rate
    destroys, so it stays near the first rate, and leaves that only for a clear reason."""
    lower, first, higher = (_rate_at(optimizer, place) for place in (-1, 0, 1))
    losses = {rate: loss_at(rate) for rate in (lower, first, higher)}
    rate, margin = first, 1 + 2 * tolerance
    if losses[first] > margin * losses[lower]:
        rate = lower
    elif losses[first] > margin * losses[higher]:
        rate = float(f"{math.sqrt(first * higher):.2g}")
    return Found(rate, [list(pair) for pair in losses.items()])


def gentler(optimizer: Optimizer, found: Found) -> Found:
    """For features that no trial improved. A long run at a low rate still may."""
    if not isinstance(optimizer, RelativeAdam):
        return found
    rate = min(max(found.rate, _rate_at(optimizer, -1)), _rate_at(optimizer, 0))
    return found._replace(rate=rate)
