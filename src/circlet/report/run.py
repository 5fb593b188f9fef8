"""All that a page shows, as plain data, in bounded memory per epoch."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from circlet.training.anomalies import Detection
from circlet.training.fit.callbacks import Callback
from circlet.training.metrics import OutputScores
from circlet.training.step.plan import Plan

MOST_STEP_POINTS = 400


class StepLog(Callback):
    """The losses and times of a run's steps, and its epochs' metrics."""

    def __init__(self) -> None:
        self.epochs: list[int] = []
        self.history: dict[str, list[float]] = {}
        self.count = 0
        self.seconds = 0.0
        self.timed_steps, self.timed_samples, self.timed_seconds = 0, 0, 0.0
        """Without the first step, which also waits for the compiler."""
        self._points: list[tuple[float, float]] = []
        self._pending_loss, self._pending_steps, self._steps_per_point = 0.0, 0, 1
        self._done = 0
        self._last = time.perf_counter()

    def _lap(self) -> float:
        before, self._last = self._last, time.perf_counter()
        self.seconds += self._last - before
        return self._last - before

    def on_step(self, done: int, total: int, loss: float) -> None:
        seconds = self._lap()
        if self.count and done > self._done:
            self.timed_steps += 1
            self.timed_samples += done - self._done
            self.timed_seconds += seconds
        self.count += 1
        self._done = done
        self._pending_loss += loss
        self._pending_steps += 1
        if self._pending_steps == self._steps_per_point and total:
            self._add_point(len(self.epochs) + done / total)

    def _add_point(self, position: float) -> None:
        self._points.append((position, self._pending_loss / self._pending_steps))
        self._pending_loss, self._pending_steps = 0.0, 0
        if len(self._points) == MOST_STEP_POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [(end, (first + second) / 2) for (_, first), (end, second) in pairs]
            self._steps_per_point *= 2

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        self._lap()
        self._done = 0
        self.epochs.append(epoch)
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)

    def losses(self) -> list[tuple[float, float]]:
        """Means over equal runs of steps, each at the fractional epoch where it ends."""
        start = self.epochs[0] - 1 if self.epochs else 0
        return [(start + position, loss) for position, loss in self._points]


@dataclass(frozen=True)
class Evaluation:
    whole: dict[str, Any]
    """As `evaluate` returns it."""
    outputs: list[OutputScores]
    detection: Detection | None = None
    """An anomaly detector's."""


@dataclass(frozen=True)
class RunRecord:
    title: str
    scored_on: str
    settings: dict[str, Any]
    before: Evaluation
    after: Evaluation
    epochs: list[int]
    history: dict[str, list[float]]
    """A value for each of `epochs`."""
    best_epoch: int | None
    steps: StepLog
    plan: Plan
    budget: int | None
    threads: int
    remarks: list[str]
