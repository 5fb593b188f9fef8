"""How a detector does on each held-out picture, and whether it looks at the pictures at all."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from circlet.ir import Array
from circlet.training.detections import Detections, Suppressor, picture_merit
from circlet.training.step.boxes import BoxTargets
from circlet.training.step.objective import StepTasks
from circlet.training.step.runner import Runner
from circlet.training.streaming import Scored, pieces

FLAWLESS = 0.9
"""Where objects are always in one place, a guess is as good as the best detector."""
CLEAR, CLEAR_SHARE = 3.0, 0.7
"""Standard errors; or on few pictures, this share of the most that so many can show."""
MOST_LOSS_ERROR = 0.05
"""As a share. Even a good detector keeps most of its loss, since boxes never fit exactly."""


def has_boxes(tasks: StepTasks) -> bool:
    return isinstance(tasks.targets[0], BoxTargets)


def _found(runner: Runner, data: Scored) -> Iterator[tuple[Detections, Array]]:
    layout = data.tasks.targets[0]
    assert isinstance(layout, BoxTargets)
    suppressor = Suppressor(layout.scores, layout.sample[0])
    for piece in pieces(data):
        tables = runner.engine.run(piece.tasks.evaluate, piece.arrays)[0][0]
        for table, truths in zip(tables.reshape(-1, *layout.sample), piece.targets[0], strict=True):
            yield suppressor.detections(table), truths


def picture_merits(runner: Runner, data: Scored) -> Array:
    return np.array([picture_merit(*pair) for pair in _found(runner, data)])


def are_clear_gains(gains: Array) -> bool:
    needed = min(CLEAR, CLEAR_SHARE * math.sqrt(len(gains)))
    return bool(gains.sum() > needed * np.linalg.norm(gains))


def _has_objects(truths: Array) -> bool:
    return bool(((truths[:, 0] >= 0) & (truths[:, 5] <= 0)).any())


def beats_other_pictures(runner: Runner, held_out: Scored, training: Scored) -> bool:
    """Whether what it finds fits a picture's own boxes better than those of another picture."""
    every = (truths for piece in pieces(training) for truths in piece.targets[0])
    others = [*itertools.islice(filter(_has_objects, every), held_out.samples)]
    own = (pair for pair in _found(runner, held_out) if _has_objects(pair[1]))
    merits = np.array(
        [
            (picture_merit(found, truths), picture_merit(found, other))
            for (found, truths), other in zip(own, itertools.cycle(reversed(others)), strict=False)
        ]
    )
    if not len(merits):
        return False
    return bool(merits[:, 0].mean() >= FLAWLESS or are_clear_gains(merits[:, 0] - merits[:, 1]))
