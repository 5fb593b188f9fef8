"""Whether a score on held-out samples could be chance."""

import math
from collections.abc import Mapping

import numpy as np

from circlet.data.groups import independent_count
from circlet.ir import Array
from circlet.training.fit.loop import accuracy_gain, ranking
from circlet.training.labels import all_labels, has_quantities
from circlet.training.streaming import Scored, pieces

Scores = Mapping[str, float]

CONVINCING = 4.0
"""The logarithm of a likelihood ratio that chance reaches less than once in fifty times."""
RARE, RARE_IF_FLAWLESS, RARE_IN_FOLDS = 1e-4, 0.02, 1e-7
"""How unlikely chance must be to reach an accuracy. That is the best of many, and the folds of a
cross-validation are not independent."""
SIGNIFICANT = 1.645
"""Standard errors. Chance goes further once in twenty times."""
PLAIN_ERRORS = 3
PLAIN_RISE = 0.1


def is_plainly_worse(new: Scores, old: Scores, samples: int) -> bool:
    """Whether the accuracy fell by more than chance explains; or without one, the loss rose."""
    names = ranking(new)
    if not names:
        return new["loss"] > old["loss"] + PLAIN_RISE * abs(old["loss"])
    variance = sum(each[name] * (1 - each[name]) for name in names for each in (new, old))
    return -accuracy_gain(new, old) > PLAIN_ERRORS * math.sqrt(variance / samples)


def chance_of(right: int, samples: int, share: float) -> float:
    """Of at least so many right answers, if each is right with that probability."""
    counts = np.arange(1, samples + 1)
    steps = np.log((samples - counts + 1) / counts * share / (1 - share))
    logs = samples * math.log1p(-share) + np.concatenate([[0], np.cumsum(steps)])
    return float(np.exp(logs[right:]).sum())


def beats_guessing(
    training: Scored,
    labels: Array,
    blocks: Array | None,
    accuracy: float,
    loss: float,
    rare: float = RARE,
) -> bool:
    """Whether the inputs tell a model more than the labels' frequencies do.

    Where labels have nothing to do with the inputs, a good model scores badly and a ruined one
    better, so that a gain alone proves nothing. The samples of one of the `blocks` count as one.
    """
    counts = np.bincount(np.concatenate([all_labels(training), labels]))
    if np.count_nonzero(counts) == 1:
        return True
    count = independent_count(len(labels), blocks)
    evidence = count * (-np.log(counts[labels] / counts.sum()).mean() - loss)
    usual = max(float(np.mean(labels == counts.argmax())), counts.max() / counts.sum())
    chance = chance_of(round(accuracy * count), count, usual) if usual < 1 else 1.0
    return bool(evidence > CONVINCING or chance < (RARE_IF_FLAWLESS if accuracy == 1 else rare))


def beats_the_mean(data: Scored, blocks: Array | None, mean_loss: float) -> bool:
    """The same for quantities, under the squared error."""
    if not has_quantities(data.tasks) or data.samples < 2:
        return True
    sums, squares = 0.0, 0.0
    for piece in pieces(data):
        targets = piece.targets[0].astype(np.float64)
        sums, squares = sums + targets.sum(0), squares + np.square(targets).sum(0)
    variance = np.mean(squares - np.square(sums) / data.samples) / (data.samples - 1)
    is_constant = variance <= 1e-9 * np.mean(squares) / data.samples
    count = independent_count(data.samples, blocks)
    return bool(is_constant or mean_loss < variance * math.exp(-2 * CONVINCING / count))
