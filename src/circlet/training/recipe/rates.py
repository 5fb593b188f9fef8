"""Finding a learning rate by brief runs from one start."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from circlet.ir import Array
from circlet.support.errors import NumericalError
from circlet.support.files import atomic_write
from circlet.training.fit.feeds import ArrayFeed
from circlet.training.optimizers import SGD, Optimizer, RateSchedule
from circlet.training.step.runner import Runner
from circlet.training.streaming import Scored

FACTOR = math.sqrt(10)
MOST_TRIALS = 5
CLIFF = 2
"""A rate keeps its distance from one whose loss is so many times the best."""
WARMUP_SHARE = 0.2
JOURNAL = "trials.json"


def first_rate(optimizer: Optimizer) -> tuple[float, float]:
    """Where to begin, and the factor between trials. Absolute rates lie further apart."""
    if optimizer.is_by_channel:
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


def brief_run(runner: Runner, feed: ArrayFeed, steps: int, rate: float) -> None:
    settings = runner.spec.settings
    rng, size = np.random.default_rng(settings.seed), min(settings.batch_size, feed.total)
    passes = math.ceil(steps * size / feed.total)
    order = np.concatenate([rng.permutation(feed.rows) for _ in range(passes)])
    schedule = RateSchedule("cosine", WARMUP_SHARE * steps, steps)
    runner.set_learning_rate(rate)
    for step in range(steps):
        feed.update(order[step * size :][:size], step, schedule.factor(step, step + 1))


def trial(
    runner: Runner,
    feed: ArrayFeed,
    held_out: Scored,
    start: Mapping[str, Array],
    steps: int,
    rate: float,
) -> float:
    """The held-out loss after a brief run."""
    runner.state.start_over()
    runner.state.hold(start)
    try:
        brief_run(runner, feed, steps, rate)
        return float(runner.evaluate(held_out)["loss"])
    except NumericalError:
        return math.inf


def _boldest(losses: Mapping[int, float], tolerance: float) -> tuple[int, float]:
    """The highest place whose loss is as good as the best, and how far past it that still holds.

    A long run bears a higher rate than a brief one does, and gains more from it.
    """
    limit = min(losses.values()) + tolerance * abs(min(losses.values()))
    if not math.isfinite(limit):
        return min(losses), 0.0
    place = max(place for place, loss in losses.items() if loss <= limit)
    following = losses.get(place + 1)
    if following is None:
        return place, 0.0
    if following > CLIFF * limit:
        return place, -0.25
    return place, min((limit - losses[place]) / (following - losses[place]), 0.5)


def search(
    optimizer: Optimizer, loss_at: Callable[[float], float], tolerance: float, journal: Journal
) -> tuple[float, dict[float, float]]:
    """A rate, and the loss at each that was tried. `tolerance` is the share by which two losses
    may differ by chance. It climbs until both sides are worse."""
    first, factor = first_rate(optimizer)
    losses: dict[int, float] = {}

    def rate_at(place: int) -> float:
        return float(f"{first * factor**place:.1g}")

    best, further, untried = 0, 0.0, [0]
    while untried and len(losses) < MOST_TRIALS:
        rate = rate_at(untried[0])
        if rate not in journal.losses:
            journal.add(rate, loss_at(rate))
        losses[untried[0]] = journal.losses[rate]
        best, further = _boldest(losses, tolerance)
        untried = [place for place in (best + 1, best - 1) if place not in losses]
    tried = {rate_at(place): losses[place] for place in sorted(losses)}
    return float(f"{rate_at(best) * factor**further:.2g}"), tried
