"""A detector's exhibit: some pictures with their true boxes, and what was found in them."""

from collections.abc import Iterator, Sequence

import numpy as np
from markupsafe import Markup

from circlet.analysis.detector import candidate_scores
from circlet.data.samples import Arrays
from circlet.ir import Array
from circlet.report.charts import Chart, svg, tag
from circlet.report.exhibits import (
    Exhibit,
    Showing,
    Stage,
    as_pixels,
    colour_of,
    embedded,
    worst_to_best,
)
from circlet.training.detections import CONFIDENT, Detections, Suppressor, picture_merit
from circlet.training.step.boxes import with_crowd_column

PICTURES, MOST_BOXES = 4, 100
WIDTH = 320


def _found(
    stage: Stage, samples: Arrays, suppressor: Suppressor
) -> Iterator[tuple[Detections, Array]]:
    """For each picture, with its true boxes."""
    for some, (tables,) in stage.answers(samples):
        for table, truths in zip(tables, with_crowd_column(some.targets[0]), strict=True):
            yield suppressor.detections(table), truths[truths[:, 0] >= 0]


def _confident(found: Detections) -> Detections:
    return found.taking(found.scores >= CONFIDENT).taking(slice(MOST_BOXES))


def _frame(corners: Array, size: Array, label: int, note: str, **style: object) -> Markup:
    left, top, right, bottom = map(float, corners.clip(0, 1) * np.tile(size, 2))
    place = {"x": left, "y": top, "width": right - left, "height": bottom - top}
    lines = {"fill": "none", "stroke": colour_of(label), "stroke_width": 2}
    return tag("rect", tag("title", note), **place, **lines, **style)


def _true_frames(truths: Array, size: Array, names: Sequence[str]) -> Iterator[Markup]:
    for row in truths[:MOST_BOXES]:
        style = {"stroke_dasharray": "4 3"} if row[5] > 0 else {}
        yield _frame(row[1:5], size, int(row[0]), names[int(row[0])], **style)


def _found_frames(found: Detections, size: Array, names: Sequence[str]) -> Iterator[Markup]:
    for corners, label, score in zip(*found, strict=True):
        yield _frame(corners, size, label, f"{names[label]}, {score:.0%}")


def exhibit(showing: Showing) -> Exhibit | None:
    before, after, samples = showing.before, showing.after, showing.samples
    scores = candidate_scores(after.model.graph)
    if scores is None:
        return None
    suppressor = Suppressor(scores, after.model.outputs[0].shape[1])
    names = after.scores.outputs[0].class_names
    merits = [picture_merit(*pair) for pair in _found(after, samples, suppressor)]
    figures: list[Chart] = []
    labels: set[int] = set()
    for row in worst_to_best(merits, PICTURES):
        one = samples.read(slice(row, row + 1))
        (old, truths), (new, _) = (
            next(_found(stage, one, suppressor)) for stage in (before, after)
        )
        old, new = _confident(old), _confident(new)
        pixels = as_pixels(one.inputs[0][0], after.model)
        height = WIDTH * pixels.shape[0] / pixels.shape[1]
        photo, size = embedded(pixels, WIDTH, height), np.array([WIDTH, height])
        views = {
            f"Picture {row + 1:,}: {len(truths):,} labelled": _true_frames(truths, size, names),
            f"Before: {len(old.scores):,} found": _found_frames(old, size, names),
            f"After: {len(new.scores):,} found": _found_frames(new, size, names),
        }
        for title, frames in views.items():
            figures.append(Chart(title, svg(WIDTH, height, title, [photo, *frames])))
        labels.update(map(int, (*truths[:MOST_BOXES, 0], *old.classes, *new.classes)))
    remark = (
        "From the picture that the trained model does worst on to the one that it does best on. "
        f"A box is drawn if its score is {CONFIDENT:.0%} or more. A dashed one is not scored."
    )
    legend = [(colour_of(label), names[label]) for label in sorted(labels)]
    return Exhibit("Boxes", remark, figures, "thirds", legend)
