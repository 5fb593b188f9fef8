"""Intersection over union, by which masks are compared."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.data.names import listed
from circlet.ir import Array
from circlet.support.text import format_metric
from circlet.training.step.ignoring import IGNORED


def overlaps(hits: Array, predicted: Array, actual: Array) -> dict[str, Array | float]:
    """From each class's pixels. The mean is over the classes that the true masks have, so that
    two models are always compared on the same ones."""
    with np.errstate(invalid="ignore"):
        iou = hits / (predicted + actual - hits)
    return {"iou": iou, "mean_iou": float(iou[actual > 0].mean()) if actual.any() else 0.0}


def weakest_first(title: str, by_class: Sequence[tuple[str, float]]) -> str:
    scored = sorted((share, name) for name, share in by_class if not math.isnan(share))
    shown = listed(f"{name}: {format_metric('iou', share)}" for share, name in scored)
    return f"{title} by class, from the weakest, is {shown}."


def mask_merit(answers: Array, truth: Array) -> float:
    """One picture's mean IoU."""
    is_kept = truth != IGNORED
    answers, truth = answers[is_kept], truth[is_kept]
    classes = int(max(answers.max(initial=0), truth.max(initial=0))) + 1
    pixels = (truth[answers == truth], answers, truth)
    return float(overlaps(*(np.bincount(each, minlength=classes) for each in pixels))["mean_iou"])
