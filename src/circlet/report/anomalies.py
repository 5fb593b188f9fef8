"""How an anomaly detector's scores are spread, beside its threshold."""

import math
from collections.abc import Iterator

import numpy as np
from markupsafe import Markup

from circlet.ir import Array
from circlet.report.charts import BOTTOM, HEIGHT, LEFT, RIGHT, TOP, WIDTH, Chart, svg, tag
from circlet.report.exhibits import Exhibit, Showing, colour_of
from circlet.support.text import format_metrics
from circlet.training.anomalies import Detection

BARS, TICKS = 48, 5
WIDEST = 1e6
"""The ratio of the highest score shown to the lowest. A perfect copy scores 0."""
NORMAL, ANOMALOUS = colour_of(1), colour_of(0)
HEADROOM = 16


def _edges(found: Detection) -> Array:
    """Of the bars, evenly on a logarithmic axis."""
    marked = [] if found.threshold is None else [found.threshold]
    scores = np.concatenate([found.normal, found.anomalous, marked])
    high = 1.05 * float(scores[np.isfinite(scores)].max(initial=0)) or 1.0
    return np.geomspace(max(float(np.nanmin(scores)) / 1.05, high / WIDEST), high, BARS + 1)


def _across(score: float, edges: Array) -> float:
    share = math.log(max(score, edges[0]) / edges[0]) / math.log(edges[-1] / edges[0])
    return LEFT + (RIGHT - LEFT) * share


def _bars(scores: Array, edges: Array, colour: str) -> Iterator[Markup]:
    counts = np.histogram(scores.clip(edges[0], edges[-1]), edges)[0]
    for index in np.flatnonzero(counts):
        height = max((BOTTOM - TOP - HEADROOM) * float(counts[index] / counts.max()), 2.0)
        yield tag(
            "rect",
            tag("title", f"{edges[index]:.4g} to {edges[index + 1]:.4g}: {counts[index]:,}"),
            x=_across(edges[index], edges),
            y=BOTTOM - height,
            width=(RIGHT - LEFT) / BARS - 1,
            height=height,
            fill=colour,
            opacity=0.65,
        )


def _figure(stage: str, found: Detection) -> Chart:
    edges = _edges(found)
    shapes = [*_bars(found.normal, edges, NORMAL), *_bars(found.anomalous, edges, ANOMALOUS)]
    shapes.append(tag("line", x1=LEFT, x2=RIGHT, y1=BOTTOM, y2=BOTTOM, class_="grid"))
    for tick in np.geomspace(edges[0], edges[-1], TICKS).tolist():
        x = _across(tick, edges)
        shapes.append(tag("text", f"{tick:.3g}", x=x, y=BOTTOM + 17, text_anchor="middle"))
    shapes.append(
        tag("text", "score (log scale)", x=(LEFT + RIGHT) / 2, y=HEIGHT - 4, class_="axis")
    )
    if found.threshold is not None:
        x = _across(found.threshold, edges)
        side = "end" if x > WIDTH / 2 else "start"
        shapes.append(tag("line", x1=x, x2=x, y1=TOP + 4, y2=BOTTOM, class_="best"))
        shapes.append(tag("text", f"threshold {found.threshold:.4g}", x=x, y=TOP, text_anchor=side))
    metrics = format_metrics(found.metrics()).replace("_", " ").replace("auc", "AUC")
    title = f"{stage}: {metrics}" if metrics else stage
    return Chart(title, svg(WIDTH, HEIGHT, title, shapes))


def exhibit(showing: Showing) -> Exhibit | None:
    before, after = showing.before.scores.detection, showing.after.scores.detection
    if before is None or after is None or not len(after.normal) + len(after.anomalous):
        return None
    kinds = [
        (NORMAL, "normal" if after.is_labelled else "without labels", after.normal),
        (ANOMALOUS, "anomalous", after.anomalous),
    ]
    remark = (
        "A sample's score is its mean squared difference from the model's copy of it. Each kind of "
        "sample is drawn to its own height."
    )
    if after.threshold is not None:
        remark += " Each model has the threshold that held-out normal data gives it."
    return Exhibit(
        "Anomaly scores",
        remark,
        [_figure("Before", before), _figure("After", after)],
        legend=[(colour, f"{name} ({len(own):,})") for colour, name, own in kinds if len(own)],
    )
