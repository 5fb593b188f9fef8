"""A segmenter's exhibit: some pictures with their true masks, and the masks before and after."""

from collections.abc import Iterator

import numpy as np
from markupsafe import Markup

from circlet.analysis.logits import class_axes, endings
from circlet.data.dataset import IGNORED
from circlet.data.pixels import picture_layout
from circlet.data.samples import Arrays
from circlet.ir import Array
from circlet.report.charts import Chart, svg
from circlet.report.exhibits import (
    Exhibit,
    Showing,
    Stage,
    as_pixels,
    colour_of,
    embedded,
    worst_to_best,
)
from circlet.training.overlaps import mask_merit
from circlet.training.step.targets import Targets

PICTURES, WIDTH = 4, 240
OPACITY = 150
LEFT_OUT = "#808080"


def _found(stage: Stage, samples: Arrays, ignored: int | None) -> Iterator[tuple[Array, Array]]:
    """For each picture, the model's mask and the true one."""
    graph, output = stage.model.graph, stage.model.outputs[0]
    axis, is_squashed = class_axes(graph).get(output, -1), endings(graph)[output] == "squashed"
    for some, (scores,) in stage.answers(samples):
        layout = Targets("the masks", scores.shape[1:], scores.shape[axis], axis, True, ignored)
        answers = layout.answers(scores, is_squashed).reshape(np.delete(scores.shape, axis))
        truths = layout.true_classes(some.targets[0]).reshape(answers.shape)
        yield from zip(answers, truths, strict=True)


def _colour(label: int) -> str:
    return LEFT_OUT if label == IGNORED else colour_of(label - 1)


def _overlay(mask: Array, width: float, height: float) -> Markup:
    """Class 0 stays clear."""
    pixels = np.zeros((*mask.shape, 4), np.uint8)
    for label in np.setdiff1d(mask, [0]).tolist():
        pixels[mask == label] = *bytes.fromhex(_colour(label)[1:]), OPACITY
    return embedded(pixels, width, height, is_photo=False)


def exhibit(showing: Showing) -> Exhibit | None:
    before, after, samples = showing.before, showing.after, showing.samples
    (scores, *others), ignored = after.scores.outputs, showing.ignore_label
    is_of_masks = not others and "iou" in scores.metrics and samples.targets
    if not is_of_masks or not picture_layout(after.model.inputs[0]):
        return None
    merits = [mask_merit(*pair) for pair in _found(after, samples, ignored)]
    figures: list[Chart] = []
    labels: set[int] = set()
    for row in worst_to_best(merits, PICTURES):
        one = samples.read(slice(row, row + 1))
        (old, truth), (new, _) = (next(_found(stage, one, ignored)) for stage in (before, after))
        pixels = as_pixels(one.inputs[0][0], after.model)
        height = WIDTH * pixels.shape[0] / pixels.shape[1]
        photo, title = embedded(pixels, WIDTH, height), f"Picture {row + 1:,}"
        figures.append(Chart(title, svg(WIDTH, height, title, [photo])))
        views = {
            "True mask": truth,
            f"Before: mean IoU {mask_merit(old, truth):.0%}": old,
            f"After: mean IoU {mask_merit(new, truth):.0%}": new,
        }
        for title, mask in views.items():
            layers = [photo, _overlay(mask, WIDTH, height)]
            figures.append(Chart(title, svg(WIDTH, height, title, layers)))
            labels.update(np.unique(mask).tolist())
    names = dict(enumerate(scores.class_names)) | {IGNORED: "not scored"}
    remark = (
        "From the picture that the trained model does worst on to the one that it does best on. "
        f"Pixels of the first class, {names[0]}, are left clear."
    )
    legend = [(_colour(label), names[label]) for label in sorted(labels - {0}, key=abs)]
    return Exhibit("Masks", remark, figures, "quarters", legend)
