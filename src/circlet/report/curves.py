"""Metrics over the epochs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from circlet.report.axes import Axis, epoch_axis, share_axis, value_axis
from circlet.report.markup import Markup, columns, figure, key, remark, section, svg, table, tag
from circlet.report.run import Run
from circlet.training.metric_names import format_metric, is_share

WIDTH, HEIGHT = 480, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 466, 10, 212
MOST_DOTS = 30
MOST_EPOCHS_WITH_STEPS = 30
"""Beyond that, the steps add nothing to the epochs' own curve."""
TITLES = {"lr": "Learning rate", "mae": "MAE", "mse": "MSE"}

Points = Sequence[tuple[float, float]]


def title_of(name: str, outputs: int) -> str:
    metric, _, index = name.rpartition("_")
    if outputs > 1 and metric and index.isdecimal():
        return f"{title_of(metric, 1)}, output {index}"
    return TITLES.get(name, name.replace("_", " ").capitalize())


@dataclass(frozen=True)
class _Chart:
    metric: str
    across: Axis
    up: Axis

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


def _series(run: Run, metric: str) -> dict[str, Points]:
    series: dict[str, Points] = {}
    if metric == "loss" and len(run.epochs) <= MOST_EPOCHS_WITH_STEPS:
        start, end = run.epochs[0] - 1, run.epochs[-1]
        series["steps"] = [point for point in run.timeline.step_losses() if start < point[0] <= end]
    for kind, name in (("training", metric), ("validation", f"val_{metric}")):
        series[kind] = list(zip(run.epochs, run.history.get(name, ()), strict=False))
    finite = {kind: [p for p in points if math.isfinite(p[1])] for kind, points in series.items()}
    return {kind: points for kind, points in finite.items() if points}


def _figure(run: Run, metric: str) -> Markup | None:
    series, before = _series(run, metric), run.before.whole.get(metric)
    values = [value for points in series.values() for _, value in points]
    if not values:
        return None
    if before is not None:
        values.append(before)
    up = share_axis(values) if is_share(metric) else value_axis(values, metric != "lr")
    chart = _Chart(metric, epoch_axis(run.epochs[0], run.epochs[-1]), up)
    shapes, legend = list(chart.frame()), [key(kind, kind) for kind in series]
    if before is not None:
        shapes.append(chart.level(before, "before"))
        legend.append(key("before", "before"))
    if run.best_epoch is not None and run.best_epoch in run.epochs:
        x = chart.x(run.best_epoch)
        shapes.append(tag("line", x1=x, x2=x, y1=TOP, y2=BOTTOM, class_="best"))
        legend.append(key("best", f"best epoch, {run.best_epoch}"))
    for kind, points in series.items():
        shapes += chart.curve(kind, points)
    title = title_of(metric, len(run.after.outputs))
    title += " (log scale)" if up.is_logarithmic else ""
    return figure(title, svg(WIDTH, HEIGHT, title, shapes), tag("div", *legend, class_="legend"))


def _numbers(run: Run) -> Markup:
    def cell(name: str, row: int) -> str:
        values = run.history[name]
        return format_metric(name, values[row] if row < len(values) else math.nan)

    rows = (
        (epoch, *(cell(name, row) for name in run.history)) for row, epoch in enumerate(run.epochs)
    )
    return tag("details", tag("summary", "Every epoch"), table(("epoch", *run.history), rows))


def curves_section(run: Run) -> Markup:
    if not run.epochs:
        return section("Curves", remark("No epoch ran while this report was recording."))
    metrics = dict.fromkeys(name.removeprefix("val_") for name in run.history)
    resumed = remark(f"The run went on from an earlier one, at epoch {run.epochs[0]}.")
    return section(
        "Curves",
        resumed if run.epochs[0] > 1 else None,
        columns(*(_figure(run, metric) for metric in metrics)),
        _numbers(run),
    )
