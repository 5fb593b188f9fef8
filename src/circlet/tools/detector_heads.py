"""How a detector's new classes start: rare, and with room to grow where they are quantized."""

import math

import numpy as np

from circlet.analysis.class_layers import ClassLayers, find_class_layers
from circlet.analysis.detector import Detector
from circlet.analysis.resizing import Resizing
from circlet.ir import Model, Quantization, Tensor, has_grid
from circlet.quant.ranges import ScaleGroups, quantization_for, with_quantizations
from circlet.quant.simulation import range_of

RARE = 0.005
"""A new class's probability: under the least score that counts, and over one step of a byte."""
LOGIT_REACH = 8.0
"""A sigmoid that is rounded to a byte has reached its ends by 6.3."""
NEARLY_CERTAIN = 0.99
FLOOR_SHARE = 0.9
"""Of the lowest logit that a range holds. One that is cut off there would get no gradient."""


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def _own_ranges(model: Model, found: ClassLayers) -> set[Tensor]:
    """The quantized tensors that share their range with no box."""
    groups = ScaleGroups(model.graph)
    quantized = [tensor for tensor in model.graph.tensors if has_grid(tensor)]
    shared = {groups.of(tensor) for tensor in quantized if not found.has_only_classes(tensor)}
    scores = found.logits | found.probabilities
    return {tensor for tensor in quantized if tensor in scores and groups.of(tensor) not in shared}


def _wanted_logit(detector: Detector, classes: int, keep: bool) -> float:
    scoring = detector.scores.scoring
    if scoring == "softmax":  # all new classes together take that much of the background's share
        return _logit(RARE / max(classes - detector.classes if keep else classes, 1))
    if scoring == "objectness" and not keep:  # which says by itself that objects are rare
        return _logit(1 / (classes + 1))
    return _logit(RARE)


def _first_logit(model: Model, classes: int, keep: bool) -> float:
    found = find_class_layers(model, model.graph)
    shared = filter(has_grid, found.logits - _own_ranges(model, found))
    floors = [-FLOOR_SHARE * range_of(tensor)[0] for tensor in shared]
    return max([_wanted_logit(found.detector, classes, keep), *floors])


def detector_resizing(model: Model, found: ClassLayers, classes: int, keep: bool) -> Resizing:
    """Weights start at zero. But a logit that joins a trained softmax means something only beside
    the others, so there a new class starts as a less likely copy of the background."""
    is_softmax = found.detector.scores.scoring == "softmax"
    follows_background = is_softmax and keep
    biases = np.full(classes + found.detector.has_background, _first_logit(model, classes, keep))
    if is_softmax:
        biases[0] = 0
    first = {"matrix": 0.0, "shift": 0.0, "filler": 0.0, "scale": float(not follows_background)}
    return Resizing(
        found.axes,
        found.constants,
        found.run_length,
        biases.size,
        keep,
        {**first, "bias": biases},
        found.runs,
        follows_background,
        found.turning,
    )


def with_room_for_classes(model: Model, old: Detector, keep: bool) -> Model:
    """The old classes' ranges say nothing of new ones, but those that hold boxes too must stay.

    For kept classes, whose rounding would change, a range moves only if the new ones fall out."""
    if not any(map(has_grid, model.graph.tensors)):
        return model
    found = find_class_layers(model, model.graph)
    depth = -_wanted_logit(old, found.detector.classes, keep) / FLOOR_SHARE
    ranges: dict[str, Quantization] = {}
    for tensor in _own_ranges(model, found):
        below, above = range_of(tensor)
        if tensor in found.logits and (below < depth or not keep):
            bounds = [max(depth, LOGIT_REACH), above if keep else LOGIT_REACH]
        elif tensor in found.probabilities and above < NEARLY_CERTAIN:
            bounds = [0.0, 1.0]
        else:
            continue
        ranges[tensor.name] = quantization_for(np.array(bounds), tensor.dtype)
    return with_quantizations(model, ranges)
