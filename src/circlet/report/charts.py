"""Drawing metrics over the epochs, and confusion matrices, as SVG."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup, escape

from circlet.ir import Array
from circlet.report.run import RunRecord
from circlet.support.text import format_metric, is_share, printable

TICKS = 5
LOGARITHMIC_FROM = 100
"""The ratio of the largest value to the smallest."""

WIDTH, HEIGHT = 480, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 466, 10, 212
MOST_DOTS = 30
MOST_EPOCHS_WITH_STEPS = 30
"""Beyond that, the steps add nothing to the epochs' own curve."""
TITLES = {
    "lr": "Learning rate",
    "auc": "AUC",
    "caught": "Anomalies caught",
    "mae": "MAE",
    "mse": "MSE",
    "mean_ap": "mAP at IoU 0.5",
    "coco_ap": "mAP at IoU 0.5 to 0.95",
    "mean_iou": "Mean IoU",
}

Points = Sequence[tuple[float, float]]

CHOSEN = 14
MATRIX_WIDTH = 480
LARGEST_CELL = 64
LONGEST_LABEL = 16
LETTER_WIDTH = 6.6
AXIS_TITLE = 22


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    legend: Sequence[tuple[str, str]] = ()
    """The style class and the name of each line."""
    note: str = ""
    """Shown below an exhibit's figure."""


def _escaped(value: object) -> Markup:
    return value if isinstance(value, Markup) else escape(printable(str(value)))


def tag(element: str, /, *children: object, **attributes: object) -> Markup:
    """An SVG element. `class_` spells class, and `text_anchor` text-anchor."""
    opening = element
    for name, value in attributes.items():
        shown = f"{round(value, 2):g}" if isinstance(value, float) else value
        opening += f' {name.rstrip("_").replace("_", "-")}="{_escaped(shown)}"'
    return Markup(f"<{opening}>{''.join(map(_escaped, children))}</{element}>")


def svg(width: float, height: float, label: str, shapes: Iterable[Markup]) -> Markup:
    box = f"0 0 {width:.0f} {height:.0f}"
    return tag("svg", *shapes, viewBox=box, width=round(width), role="img", aria_label=label)


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: list[float]
    is_logarithmic: bool = False

    def share(self, value: float) -> float:
        """Where a value lies, from 0 to 1."""
        scale = math.log10 if self.is_logarithmic else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def _round_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / TICKS))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * TICKS >= span * 0.99)


def _linear(low: float, high: float) -> Scale:
    step = _round_step(high - low)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return Scale(first * step, last * step, [index * step for index in range(first, last + 1)])


def _value_scale(values: Sequence[float], may_be_logarithmic: bool) -> Scale:
    low, high = min(values), max(values)
    if may_be_logarithmic and low > 0 and high / low >= LOGARITHMIC_FROM:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / TICKS))
        return Scale(10.0**first, 10.0**last, [10.0**power for power in powers], True)
    if high - low <= 1e-3 * abs(high):  # flat: magnifying it would show only rounding
        low, high = min(low, 0), max(high, 0)
    return _linear(low, high if high > low else 1)


def _share_scale(values: Sequence[float]) -> Scale:
    """At least a few percentage points tall, and within 0 and 1."""
    return _linear(max(min(values) - 0.02, 0), min(max(values) + 0.02, 1))


def _epoch_scale(first: int, last: int) -> Scale:
    """It starts where the first epoch does."""
    step = max(round(_round_step((last - first + 1) / 2)), 1)
    ticks = [float(epoch) for epoch in range(first - 1, last + 1) if epoch % step == 0]
    return Scale(first - 1, last, ticks)


def title_of(name: str, outputs: int) -> str:
    metric, _, index = name.rpartition("_")
    if outputs > 1 and metric and index.isdecimal():
        return f"{title_of(metric, 1)}, output {index}"
    return TITLES.get(name, name.replace("_", " ").capitalize())


@dataclass(frozen=True)
class _Plot:
    metric: str
    across: Scale
    up: Scale

    def x(self, epoch: float) -> float:
        return LEFT + (RIGHT - LEFT) * self.across.share(epoch)

    def y(self, value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * self.up.share(value)

    def level(self, value: float, kind: str) -> Markup:
        return tag("line", x1=LEFT, x2=RIGHT, y1=self.y(value), y2=self.y(value), class_=kind)

    def frame(self) -> Iterator[Markup]:
        for tick in self.up.ticks:
            text = f"{100 * tick:g}%" if is_share(self.metric) else f"{tick:g}"
            yield self.level(tick, "grid")
            yield tag("text", text, x=LEFT - 7, y=self.y(tick) + 4, text_anchor="end")
        for tick in self.across.ticks:
            yield tag("text", f"{tick:.0f}", x=self.x(tick), y=BOTTOM + 17, text_anchor="middle")
        yield tag("text", "epoch", x=(LEFT + RIGHT) / 2, y=HEIGHT - 4, text_anchor="middle")

    def curve(self, kind: str, points: Points) -> Iterator[Markup]:
        corners = " ".join(f"{self.x(epoch):.1f},{self.y(value):.1f}" for epoch, value in points)
        yield tag("polyline", points=corners, class_=kind)
        if kind != "steps" and len(points) <= MOST_DOTS:
            for epoch, value in points:
                tip = tag("title", f"epoch {epoch}: {format_metric(self.metric, value)}")
                yield tag("circle", tip, cx=self.x(epoch), cy=self.y(value), r=3, class_=kind)


def _series(run: RunRecord, metric: str) -> dict[str, Points]:
    series: dict[str, Points] = {}
    if metric == "loss" and len(run.epochs) <= MOST_EPOCHS_WITH_STEPS:
        start, end = run.epochs[0] - 1, run.epochs[-1]
        series["steps"] = [point for point in run.steps.losses() if start < point[0] <= end]
    for kind, name in (("training", metric), ("validation", f"val_{metric}")):
        series[kind] = list(zip(run.epochs, run.history.get(name, ()), strict=False))
    finite = {kind: [p for p in points if math.isfinite(p[1])] for kind, points in series.items()}
    return {kind: points for kind, points in finite.items() if points}


def _curve_chart(run: RunRecord, metric: str) -> Chart | None:
    series, before = _series(run, metric), run.before.whole.get(metric)
    values = [value for points in series.values() for _, value in points]
    if not values:
        return None
    if before is not None:
        values.append(before)
    up = _share_scale(values) if is_share(metric) else _value_scale(values, metric != "lr")
    chart = _Plot(metric, _epoch_scale(run.epochs[0], run.epochs[-1]), up)
    shapes, legend = list(chart.frame()), [(kind, kind) for kind in series]
    if before is not None:
        shapes.append(chart.level(before, "before"))
        legend.append(("before", "before"))
    if run.best_epoch is not None and run.best_epoch in run.epochs:
        x = chart.x(run.best_epoch)
        shapes.append(tag("line", x1=x, x2=x, y1=TOP, y2=BOTTOM, class_="best"))
        legend.append(("best", f"best epoch, {run.best_epoch}"))
    for kind, points in series.items():
        shapes += chart.curve(kind, points)
    title = title_of(metric, len(run.after.outputs))
    title += " (log scale)" if up.is_logarithmic else ""
    return Chart(title, svg(WIDTH, HEIGHT, title, shapes), legend)


def curves(run: RunRecord) -> list[Chart]:
    """One for each metric that has a finite value."""
    metrics = dict.fromkeys(name.removeprefix("val_") for name in run.history if run.epochs)
    return [chart for metric in metrics if (chart := _curve_chart(run, metric))]


def worst_mistakes(pairs: Array) -> Array:
    """The rows (truth, answer, count) that are wrong, the most frequent first."""
    wrong = pairs[pairs[:, 0] != pairs[:, 1]]
    ordered: Array = wrong[np.argsort(-wrong[:, 2], kind="stable")]
    return ordered


def most_confused(before: Array, after: Array) -> list[int]:
    chosen: dict[int, None] = {}
    for pairs in (worst_mistakes(after), worst_mistakes(before), after):
        for index in pairs[:, :2].flat:
            if len(chosen) == CHOSEN:
                break
            chosen[int(index)] = None
    return sorted(chosen)


def _matrix(pairs: Array, shown: Sequence[int], classes: int) -> Array:
    """The classes that are not shown share a last row and column."""
    place = np.full(classes, len(shown))
    place[list(shown)] = np.arange(len(shown))
    size = min(len(shown) + 1, classes)
    matrix = np.zeros((size, size), np.int64)
    np.add.at(matrix, (place[pairs[:, 0]], place[pairs[:, 1]]), pairs[:, 2])
    return matrix


def _shortened(name: str) -> str:
    """Cut in the middle, since long names often differ only at one end."""
    text, half = printable(name), LONGEST_LABEL // 2
    return text if len(text) <= LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def _width_of(label: str) -> float:
    return LETTER_WIDTH * sum(1 if letter.isascii() else 1.7 for letter in label)


def _brief(count: int) -> str:
    if count >= 10**6:
        return f"{count / 10**6:.1f}M"
    return f"{count / 1000:.0f}k" if count >= 10**4 else str(count)


class _MatrixLayout:
    """The layout that the two matrices share."""

    def __init__(self, names: Sequence[str], rows: int) -> None:
        self._names, self._rows = names, rows
        longest = max(_width_of(_shortened(name)) for name in names)
        self._left = AXIS_TITLE + longest + 8
        self._cell = min((MATRIX_WIDTH - self._left) / len(names), float(LARGEST_CELL))
        self._is_slanted = longest > self._cell - 2
        self._right, self._bottom = self._left + self._cell * len(names), self._cell * rows
        self._height = self._bottom + AXIS_TITLE + (0.75 * longest + 16 if self._is_slanted else 20)

    def draw(self, title: str, matrix: Array) -> Chart:
        shapes = list(self._labels())
        for row, counts in enumerate(matrix[: self._rows].tolist()):
            for column, count in enumerate(counts):
                shapes.append(self._square(row, column, count, sum(counts)))
        picture = svg(self._right, self._height, f"{title}: confusion matrix", shapes)
        return Chart(title, picture)

    def _labels(self) -> Iterator[Markup]:
        for index, name in enumerate(self._names):
            label = (_shortened(name), tag("title", name))
            middle = (index + 0.5) * self._cell
            if index < self._rows:
                yield tag("text", *label, x=self._left - 6, y=middle + 4, text_anchor="end")
            x, y = self._left + middle, self._bottom + 14
            if self._is_slanted:
                turn = f"translate({x + 4:.1f} {y - 3:.1f}) rotate(-45)"
                yield tag("text", *label, transform=turn, text_anchor="end")
            else:
                yield tag("text", *label, x=x, y=y, text_anchor="middle")
        turn = f"translate(11 {self._bottom / 2:.1f}) rotate(-90)"
        yield tag("text", "true class", transform=turn, class_="axis")
        centre = (self._left + self._right) / 2
        yield tag("text", "predicted class", x=centre, y=self._height - 4, class_="axis")

    def _square(self, row: int, column: int, count: int, total: int) -> Markup:
        x, y, size = self._left + column * self._cell, row * self._cell, self._cell - 1
        if not count:
            return tag("rect", x=x, y=y, width=size, height=size, class_="empty")
        strength = 0.14 + 0.86 * count / total
        kind = "right" if row == column else "wrong"
        square = tag("rect", x=x, y=y, width=size, height=size, class_=kind, opacity=strength)
        text = _brief(count)
        number = tag(
            "text",
            text,
            x=x + size / 2,
            y=y + size / 2,
            font_size=min(13.0, 0.6 * size, 1.5 * size / len(text)),
            class_="count on-dark" if strength > 0.7 else "count",
        )
        tip = f"{self._names[row]} → {self._names[column]}: {count:,} ({count / total:.1%})"
        return tag("g", tag("title", tip), square, number)


def confusion_matrices(
    pairs: Mapping[str, Array], names: Sequence[str], shown: Sequence[int]
) -> list[Chart]:
    """One for each title in `pairs`, of the classes `shown`."""
    labels = [names[index] for index in shown] + ["(others)"] * (len(shown) < len(names))
    layout = _MatrixLayout(labels, len(shown))
    return [layout.draw(title, _matrix(cells, shown, len(names))) for title, cells in pairs.items()]
