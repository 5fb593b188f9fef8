"""How a segmenter does on each held-out picture, and whether it looks at the pictures at all."""

import itertools
from collections.abc import Iterator

import numpy as np

from circlet.ir import Array
from circlet.training.metrics import picks_one_class
from circlet.training.overlaps import mask_merit
from circlet.training.recipe.found_boxes import FLAWLESS, are_clear_gains
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.runner import Runner
from circlet.training.streaming import Scored, pieces


def has_masks(data: Scored) -> bool:
    """Whether the only output gives each pixel one class, as opposed to a shade."""
    (term, *others), layout = data.tasks.terms, data.tasks.targets[0]
    if others or not layout.is_map:
        return False
    if term.loss == "binary_cross_entropy" and layout.classes == 1:
        return all(np.isin(chunk.targets[0], (0, 1, IGNORED)).all() for chunk in data.chunks())
    return term.takes_indices or (term.loss == "binary_cross_entropy" and picks_one_class(data, 0))


def _found(runner: Runner, data: Scored) -> Iterator[tuple[Array, Array]]:
    """For each picture, the class that each pixel is given, and its true one."""
    for piece in pieces(data):
        scores = runner.engine.run(piece.tasks.evaluate, piece.arrays)[0][0]
        layout, is_squashed = piece.tasks.targets[0], bool(piece.tasks.predictions[0].squashing)
        answers = layout.answers(scores, is_squashed).reshape(piece.samples, -1)
        truths = layout.true_classes(piece.targets[0]).reshape(answers.shape)
        yield from zip(answers, truths, strict=True)


def mask_merits(runner: Runner, data: Scored) -> Array:
    return np.array([mask_merit(*pair) for pair in _found(runner, data)])


def beats_other_answers(runner: Runner, data: Scored) -> bool:
    """Whether a mask fits the answer to its own picture better than that to another.

    A model that always gives the same answer, such as background everywhere, gains exactly 0."""
    found = _found(runner, data)
    first = next(found)
    gains, of_objects = [], []
    for (other, _), (own, truth) in itertools.pairwise(itertools.chain([first], found, [first])):
        merit = mask_merit(own, truth)
        gains.append(merit - mask_merit(other, truth))
        if np.ptp(truth[truth != IGNORED]):
            of_objects.append(merit)
    if data.samples == 1:
        commonest = np.bincount(truth[truth != IGNORED]).argmax()
        gains = [merit - mask_merit(np.full_like(own, commonest), truth)]
    is_flawless = bool(of_objects and np.mean(of_objects) >= FLAWLESS)
    return is_flawless or are_clear_gains(np.array(gains)[np.flatnonzero(gains)])
