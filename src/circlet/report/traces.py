"""Windows of a sensor log as traces, each with its label and the model's answers."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from circlet.ir import Array, InputCard
from circlet.report.charts import Chart, svg, tag
from circlet.report.exhibits import Exhibit, Showing, colour_of, labels_of

SHOWN = 12
WIDTH, HEIGHT, MARGIN = 330, 130, 4
MOST_POINTS, MOST_CHANNELS = 400, 8


class _Window(NamedTuple):
    row: int
    label: int
    before: int
    after: int


def _in_turns(kinds: Iterable[list[_Window]]) -> list[_Window]:
    return [window for turn in itertools.zip_longest(*kinds) for window in turn if window]


def _chosen(showing: Showing) -> list[_Window]:
    """Up to half are mistakes. Each pair of a label and an answer gives a window in turn."""
    before, after = (each.verdicts(showing.samples)[0] for each in (showing.before, showing.after))
    labels = labels_of(showing.samples)
    kinds = defaultdict[tuple[int, int], list[_Window]](list)
    for row in np.random.default_rng(0).permutation(len(labels)).tolist():
        window = _Window(row, int(labels[row]), int(before[row]), int(after[row]))
        kind = kinds[window.label, window.after]
        if window.label >= 0 and len(kind) < SHOWN:
            kind.append(window)
    wrong = _in_turns(kinds[label, answer] for label, answer in sorted(kinds) if label != answer)
    right = _in_turns(kinds[label, answer] for label, answer in sorted(kinds) if label == answer)
    wrong = wrong[: max(SHOWN // 2, SHOWN - len(right))]
    return wrong + sorted(right[: SHOWN - len(wrong)], key=lambda window: window.label)


def _as_rows(sample: Array, card: InputCard) -> Array:
    """[row, channel]"""
    assert card.window
    if card.channels == "first":
        return np.asarray(sample.reshape(-1, card.window).T[:, :MOST_CHANNELS], np.float64)
    return np.asarray(sample.reshape(card.window, -1)[:, :MOST_CHANNELS], np.float64)


def _figure(title: str, rows: Array, low: float, high: float, is_wrong: bool) -> Chart:
    picked = np.unique(np.linspace(0, len(rows) - 1, MOST_POINTS).round().astype(int))
    across = MARGIN + (WIDTH - 2 * MARGIN) * picked / max(len(rows) - 1, 1)
    down = HEIGHT - MARGIN - (HEIGHT - 2 * MARGIN) * (rows[picked] - low) / (high - low or 1)
    frame = "fill:#fdeee4" if is_wrong else "fill:#f4f6f9"
    shapes = [tag("rect", width=WIDTH, height=HEIGHT, rx=6, style=frame)]
    for channel, heights in enumerate(down.T):
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, heights, strict=True))
        style = f"color:{colour_of(channel)};stroke-width:1"
        shapes.append(tag("polyline", points=points, style=style))
    return Chart(title, svg(WIDTH, HEIGHT, title, shapes))


def _caption(window: _Window, names: list[str]) -> str:
    label, before, after = (names[each] for each in window[1:])
    was = "" if before == after else f", was {before}"
    return f"{'✓' if window.after == window.label else '✗'} {label}: answers {after}{was}"


def exhibit(showing: Showing) -> Exhibit | None:
    card, outputs = showing.after.model.card.input(0), showing.after.scores.outputs
    if not (card.window and card.channels and len(outputs) == 1):
        return None
    samples = showing.samples
    metrics = outputs[0].metrics
    if "confusion_pairs" not in metrics or metrics["support"].sum() > samples.count:
        return None
    windows = _chosen(showing)
    inputs = samples.read(np.array([window.row for window in windows])).inputs[0]
    traces = np.array([_as_rows(each, card) for each in inputs])
    low, high = float(traces.min()), float(traces.max())
    figures = []
    for window, rows in zip(windows, traces, strict=True):
        title = _caption(window, outputs[0].class_names)
        figures.append(_figure(title, rows, low, high, window.after != window.label))
    names = card.columns or [f"channel {index + 1}" for index in range(traces.shape[2])]
    seconds = f" ({card.window / card.sample_rate:.3g} s)" if card.sample_rate else ""
    remark = (
        f"Windows of {card.window:,} rows{seconds} as the model takes them, all drawn from "
        f"{low:.3g} to {high:.3g}. Each has its label and the trained model's answer, and any "
        "mistakes come first."
    )
    legend = [(colour_of(index), name) for index, name in enumerate(names[:MOST_CHANNELS])]
    return Exhibit("Windows", remark, figures, "thirds", legend)
