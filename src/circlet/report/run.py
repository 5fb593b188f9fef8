"""All that a page shows, as plain data."""

from dataclasses import dataclass
from typing import Any

from circlet.report.timeline import Timeline
from circlet.training.output_scores import OutputScores
from circlet.training.plan import Plan


@dataclass(frozen=True)
class Scored:
    whole: dict[str, Any]
    """As `evaluate` returns it."""
    outputs: list[OutputScores]


@dataclass(frozen=True)
class Run:
    title: str
    scored_on: str
    settings: dict[str, Any]
    before: Scored
    after: Scored
    epochs: list[int]
    history: dict[str, list[float]]
    """A value for each of `epochs`."""
    best_epoch: int | None
    timeline: Timeline
    plan: Plan
    budget: int | None
    threads: int
