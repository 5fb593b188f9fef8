"""Whether a trained model is better than the one that it would replace, and not by chance."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from circlet.ir import Model
from circlet.quant.rounding import rounded_model
from circlet.support.errors import setting
from circlet.support.text import format_metrics
from circlet.training.fit.loop import accuracy_gain, is_better
from circlet.training.recipe.hold_out import (
    all_labels,
    has_one_label,
    has_quantities,
    paired_gain,
    pieces,
)
from circlet.training.recipe.tuner import Tuner
from circlet.training.streaming import Scored
from circlet.training.trainer import score_like

Scores = Mapping[str, float]

CONVINCING = 4.0
"""The logarithm of a likelihood ratio that chance reaches less than once in fifty times."""
RARE, RARE_IF_FLAWLESS, RARE_IN_FOLDS = 1e-4, 0.02, 1e-7
"""How unlikely chance must be to reach an accuracy. That is the best of many, and the folds of a
cross-validation are not independent."""
PLAIN_ERRORS = 3
PLAIN_RISE = 0.1
ENOUGH_TO_CONDEMN = 30
"""Fewer held-out samples cannot show that a new head has learned nothing."""


def is_plainly_worse(new: Scores, old: Scores, samples: int) -> bool:
    """Whether the accuracy fell by more than chance explains; or without one, the loss rose."""
    names = [name for name in new if name.startswith("accuracy")]
    if not names:
        return new["loss"] > old["loss"] + PLAIN_RISE * abs(old["loss"])
    variance = sum(each[name] * (1 - each[name]) for name in names for each in (new, old))
    return -accuracy_gain(new, old) > PLAIN_ERRORS * math.sqrt(variance / samples)


def _chance_of(right: int, samples: int, share: float) -> float:
    """Of at least so many right answers, if each is right with that probability."""
    counts = np.arange(1, samples + 1)
    steps = np.log((samples - counts + 1) / counts * share / (1 - share))
    logs = samples * math.log1p(-share) + np.concatenate([[0], np.cumsum(steps)])
    return float(np.exp(logs[right:]).sum())


def _beats_guessing(
    training: Scored, held_out: Scored, accuracy: float, loss: float, rare: float = RARE
) -> bool:
    """Whether the inputs tell a model more than the labels' frequencies do.

    Where labels have nothing to do with the inputs, a good model scores badly and a ruined one
    better, so that a gain alone proves nothing.
    """
    labels = all_labels(held_out)
    counts = np.bincount(np.concatenate([all_labels(training), labels]))
    if np.count_nonzero(counts) == 1:
        return True
    evidence = -np.log(counts[labels] / counts.sum()).sum() - loss * len(labels)
    usual = max(float(np.mean(labels == counts.argmax())), counts.max() / counts.sum())
    chance = _chance_of(round(accuracy * len(labels)), len(labels), usual) if usual < 1 else 1.0
    return bool(evidence > CONVINCING or chance < (RARE_IF_FLAWLESS if accuracy == 1 else rare))


def _beats_the_mean(data: Scored, mean_loss: float) -> bool:
    """The same for quantities, under the squared error."""
    if not has_quantities(data.tasks) or data.samples < 2:
        return True
    sums, squares = 0.0, 0.0
    for piece in pieces(data):
        targets = piece.targets[0].astype(np.float64)
        sums, squares = sums + targets.sum(0), squares + np.square(targets).sum(0)
    variance = np.mean(squares - np.square(sums) / data.samples) / (data.samples - 1)
    is_constant = variance <= 1e-9 * np.mean(squares) / data.samples
    return bool(is_constant or mean_loss < variance * math.exp(-2 * CONVINCING / data.samples))


def _has_learned(tuner: Tuner, held_out: Scored, scores: Scores) -> bool:
    settings = tuner.settings
    summed = min(held_out.samples, settings.batch_size) if settings.reduction == "sum" else 1
    loss = scores["loss"] / summed / (settings.loss_weights or [1.0])[0]
    is_tuned = bool(tuner.recipe.trials)  # a short run at a given rate may only be on its way
    judged = tuner.recipe.cross_validation
    if not has_one_label(held_out.tasks):
        if judged and _beats_the_mean(tuner.data, judged["loss"]):
            return True
        return not (is_tuned and tuner.samples.targets) or _beats_the_mean(held_out, loss)
    if judged and _beats_guessing(
        tuner.data, tuner.data, judged["accuracy"], judged["loss"], RARE_IN_FOLDS
    ):
        return True
    count = tuner.data.samples if judged else held_out.samples
    if tuner.has_new_head and not (is_tuned and count >= ENOUGH_TO_CONDEMN):
        return True
    if judged and tuner.is_head_only:
        return False
    own = held_out if tuner.recipe.absent_classes else tuner.data  # without made-up samples
    return _beats_guessing(own, held_out, scores["accuracy"], loss)


def _rivals(original: Model, tuner: Tuner) -> list[Model]:
    """A new head of the same size must also beat the one that it replaces."""
    start = tuner.first_model
    shapes = [[tensor.shape for tensor in model.outputs] for model in (original, start)]
    return [start, original] if tuner.has_new_head and shapes[0] == shapes[1] else [start]


def _advice(tuner: Tuner) -> str:
    if tuner.recipe.trials:
        return "Add more samples, above all of what it gets wrong"
    return f"Leave out {setting('lr')} to have a rate chosen, or add more samples"


class Objection(NamedTuple):
    cause: str
    advice: str


def _is_a_gain(tuner: Tuner, trained: Model, rival: Model, after: Scores, before: Scores) -> bool:
    """To be surer of the same answers is none, unless it mends some among the other samples."""
    is_a_tie = "accuracy" in after and not accuracy_gain(after, before)
    if not (is_a_tie and is_better(after, before)):
        return is_better(after, before)
    return accuracy_gain(*(score_like(tuner, each, tuner.samples) for each in (trained, rival))) > 0


def _no_gain(tuner: Tuner, rival: Model, name: str, before: Scores) -> Objection:
    if before.get("accuracy") == 1 and score_like(tuner, rival, tuner.samples)["accuracy"] == 1:
        return Objection(f"{name} gets every sample right already", "Add some that it gets wrong")
    part = "held-out" if tuner.validation else "the training"
    cause = f"No epoch beat {name} on {part} data, where it has {format_metrics(before)}"
    return Objection(cause, _advice(tuner))


def _vouching(tuner: Tuner) -> Scores | None:
    """The head's cross-validation. It also speaks for a run that did no worse than that head."""
    judged = tuner.recipe.cross_validation
    is_a_gain = judged and judged["gain"] >= 1 and not tuner.has_new_head
    return judged if tuner.is_head_only or is_a_gain else None


def _may_be_chance(tuner: Tuner, cross_validation: Scores | None) -> bool:
    """Whether the gain is under a standard error. With no answer changed, it was in the loss."""
    if cross_validation:
        return cross_validation["gain"] < 1
    before, after = tuner.first_merits, tuner.held_out_merits()
    if before is None or after is None or np.array_equal(before, after):
        return False
    return paired_gain(before, after) < 1


def objection(tuner: Tuner, trained: Model, original: Model) -> Objection | None:
    """To delivering `trained`: the tuner's weights as a file rounds them, or after a rehearsal,
    what is left of them."""
    name, judged_on = original.label, tuner.held_out or tuner.samples
    cross_validation = _vouching(tuner)
    if cross_validation:
        judged_on = tuner.samples
    if not (tuner.validation or tuner.has_new_head or tuner.is_resumed):
        cause = f"The samples are too few to show whether training beat {name}"
        return Objection(cause, "Give at least two of a class")

    after = score_like(tuner, trained, judged_on)
    for rival in map(rounded_model, _rivals(original, tuner)):
        before = score_like(tuner, rival, judged_on)
        # A resumed run may have begun by asking for its last epoch.
        if not (tuner.recipe.keeps_best or is_plainly_worse(after, before, judged_on.count)):
            return None
        holds_up = not cross_validation or cross_validation.get("accuracy", 0) >= before.get(
            "accuracy", 0
        )
        if not (holds_up and _is_a_gain(tuner, trained, rival, after, before)):
            return _no_gain(tuner, rival, name, before)
    if tuner.validation and not _has_learned(tuner, tuner.validation, after):
        shown = {name: (cross_validation or after)[name] for name in after}
        return Objection(
            f"With {format_metrics(shown)} on held-out data, the trained model is not "
            "clearly better than a guess that ignores the inputs",
            "Check that each label belongs to its sample, or add more samples",
        )
    is_compared = not (tuner.has_new_head or tuner.recipe.absent_classes)
    if is_compared and _may_be_chance(tuner, cross_validation):
        cause = f"On held-out data, the gain on {name} is so small that it may be chance"
        return Objection(cause, _advice(tuner))
    return None
