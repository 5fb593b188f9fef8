"""Which of the classes that a model knows are missing from its data, or rare in it."""

import math
from collections.abc import Collection

import numpy as np

from circlet.analysis.vocabulary import is_vocabulary
from circlet.ir import Array, Model
from circlet.training.labels import all_labels, has_one_label
from circlet.training.recipe.found_boxes import has_boxes
from circlet.training.step.boxes import DETECTION
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.targets import CROSS_ENTROPIES
from circlet.training.step.tokens import NEXT_TOKEN
from circlet.training.streaming import Scored

ENOUGH = 10
"""Of a class, so that a fifth of them can show whether it is kept."""
RARE_CLASS, VERY_RARE_CLASS = 5, 10
"""How many times as large the largest class is."""


def class_counts(data: Scored, output: int = 0) -> Array | None:
    """None unless the output's targets mark classes."""
    loss, counts = data.tasks.terms[output].loss, np.zeros(1)
    if loss not in (*CROSS_ENTROPIES, DETECTION, NEXT_TOKEN):
        return None
    if has_one_label(data.tasks):  # smoothed labels give every class a little
        return np.bincount(all_labels(data), minlength=max(data.tasks.targets[0].classes, 2))
    for chunk in data.chunks():
        marks = chunk.targets[output]
        if loss == "binary_cross_entropy" and not np.isin(marks, (0, 1, IGNORED)).all():
            return None
        counts = counts + chunk.tasks.targets[output].class_counts(marks)
    return counts


def token_outputs(network: Model, data: Scored) -> list[int]:
    """Those that predict, at every position, one of the tokens that the model takes."""
    return [
        output
        for output, targets in enumerate(data.tasks.targets)
        if data.tasks.terms[output].loss in ("cross_entropy", NEXT_TOKEN)
        and math.prod(targets.sample) > targets.classes
        and is_vocabulary(network.graph, targets.classes)
    ]


def unseen_tokens(data: Scored, output: int) -> int:
    counts = class_counts(data, output)
    assert counts is not None
    is_wanted = np.arange(len(counts)) != data.tasks.targets[output].ignored_class
    return int(np.count_nonzero((counts == 0) & is_wanted))


def absent_classes(data: Scored, blank: Array, exempt: Collection[int] = ()) -> list[int]:
    """Of the first output that lacks any. A lone sample among many protects its class no better
    than none. `blank` marks the classes that the head has yet to learn. `exempt` are outputs."""
    for output in range(len(data.tasks.terms)):
        counts = None if output in exempt else class_counts(data, output)
        if counts is None:
            continue
        is_outnumbered = has_one_label(data.tasks) and counts.max() >= VERY_RARE_CLASS
        is_wanted = ~blank & (np.arange(len(counts)) != data.tasks.targets[output].ignored_class)
        if (absent := ((counts == 0) | (is_outnumbered & (counts == 1))) & is_wanted).any():
            return [int(each) for each in np.flatnonzero(absent)]
    return []


def rare_classes(data: Scored, held_out: Scored | None, blank: Array, factor: int) -> list[int]:
    """Known ones that another outnumbers by that factor, and that held-out data hardly holds."""
    counts = class_counts(data) if has_one_label(data.tasks) or has_boxes(data.tasks) else None
    if counts is None:
        return []
    watched = class_counts(held_out) if held_out else None
    is_rare = (counts > 0) & (counts < ENOUGH) & (factor * counts <= counts.max()) & ~blank
    return [int(c) for c in np.flatnonzero(is_rare) if watched is None or watched[c] < 2]
