"""Which tasks have exhibits."""

from collections.abc import Callable

from circlet.report import anomalies, answers, boxes, masks, mistakes, sounds, traces
from circlet.report.exhibits import Exhibit, Showing

EXHIBITORS: list[Callable[[Showing], Exhibit | None]] = [
    boxes.exhibit,
    masks.exhibit,
    sounds.exhibit,
    traces.exhibit,
    anomalies.exhibit,
    answers.exhibit,
    mistakes.exhibit,
]
"""Each gives None unless the run is of its task."""


def exhibits_of(showing: Showing) -> list[Exhibit]:
    return [exhibit for make in EXHIBITORS if (exhibit := make(showing))]
