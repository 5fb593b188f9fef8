"""Whether a trained model is better than the one that it would replace, and not by chance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circlet.analysis.tail import network_of
from circlet.data.groups import independent_count
from circlet.ir import Model
from circlet.quant.rounding import rounded_model
from circlet.support.errors import setting
from circlet.support.text import first_few, format_metrics
from circlet.training.fit.loop import is_better, ranking
from circlet.training.labels import all_labels, has_one_label
from circlet.training.metrics import ALL
from circlet.training.recipe.chance import (
    RARE,
    RARE_IF_FLAWLESS,
    RARE_IN_FOLDS,
    SIGNIFICANT,
    Scores,
    beats_guessing,
    beats_the_mean,
    chance_of,
    is_plainly_worse,
)
from circlet.training.recipe.coverage import ENOUGH, RARE_CLASS, VERY_RARE_CLASS
from circlet.training.recipe.found_boxes import beats_other_pictures, has_boxes
from circlet.training.recipe.found_masks import beats_other_answers, has_masks
from circlet.training.recipe.language import has_tokens
from circlet.training.recipe.merits import paired_gain
from circlet.training.recipe.tuner import Tuner
from circlet.training.streaming import Scored
from circlet.training.trainer import score_like

ENOUGH_TO_CONDEMN = 30
"""Fewer held-out samples cannot show that a new head has learned nothing."""


def _has_learned(tuner: Tuner, held_out: Scored, trained: Model) -> bool:
    if has_boxes(held_out.tasks):
        return beats_other_pictures(tuner.runner, held_out, tuner.data)
    if has_masks(held_out):
        return beats_other_answers(tuner.runner, held_out)
    settings, scores = tuner.settings, score_like(tuner, trained, tuner.held_out)
    summed = min(held_out.samples, settings.batch_size) if settings.reduction == "sum" else 1
    loss = scores["loss"] / summed / (settings.loss_weights or [1.0])[0]
    judged = tuner.recipe.cross_validation
    # A short run at a given rate may only be on its way.
    is_tuned = bool(tuner.recipe.trials) or tuner.recipe.has_usual_rate
    held_blocks, blocks = tuner.held_out.blocks if tuner.held_out else None, tuner.samples.blocks
    if not has_one_label(held_out.tasks):
        if judged and beats_the_mean(tuner.data, blocks, judged["loss"]):
            return True
        if not (is_tuned and tuner.samples.targets):
            return True
        return beats_the_mean(held_out, held_blocks, loss)
    if judged:
        distinct = None if blocks is None else blocks[tuner.holding.distinct]
        found = judged["accuracy"], judged["loss"]
        if beats_guessing(tuner.data, tuner.distinct_labels(), distinct, *found, RARE_IN_FOLDS):
            return True
    count = judged["samples"] if judged else held_out.samples
    if tuner.has_new_head and not (is_tuned and count >= ENOUGH_TO_CONDEMN):
        return True
    own = held_out if tuner.recipe.absent_classes else tuner.data  # without made-up samples
    is_judged_anew = not (judged and tuner.is_head_only)
    labels = all_labels(held_out)
    if is_judged_anew and beats_guessing(own, labels, held_blocks, scores["accuracy"], loss):
        return True
    return not (tuner.has_new_head or tuner.recipe.absent_classes) and _were_known(tuner)


def _were_known(tuner: Tuner) -> bool:
    """Whether the original gets the old classes right beyond chance, as mixed-up labels cannot."""
    scores = score_like(tuner, rounded_model(tuner.first_model), tuner.samples, metrics=ALL)
    support = np.asarray(scores.get("support", [0]))
    is_old = (support > 0) & ~tuner.blank_classes
    if is_old.sum() < 2:
        return False
    # Each class counts as often as the smallest, so that always giving one answer gains nothing.
    worth = independent_count(tuner.samples.count, tuner.samples.blocks) / tuner.samples.count
    count = math.ceil(support[is_old].min() * is_old.sum() * worth)
    right = math.floor(np.mean(scores["recall"][is_old]) * count + 1e-9)
    chance = chance_of(right, count, 1 / int(is_old.sum()))
    return chance < (RARE_IF_FLAWLESS if right == count else RARE)


def _rivals(original: Model, tuner: Tuner) -> dict[str, Model]:
    """A new head of the same size must also beat the one that it replaces."""
    start, name = tuner.first_model, original.label
    if not tuner.has_new_head:
        return {name: start}
    names = tuner.settings.outputs
    # The output of an added head is not among the original's tensors.
    own = names if {t.name for t in original.graph.tensors}.issuperset(names or ()) else None
    networks = network_of(original, own), network_of(start, names)
    shapes = [[tensor.shape for tensor in network.outputs] for network in networks]
    return ({name: original} if shapes[0] == shapes[1] else {}) | {"the blank head": start}


class Objection(NamedTuple):
    cause: str
    advice: str


def class_names(model: Model, classes: Sequence[int]) -> list[str]:
    names = model.class_names or ()
    return [names[each] if each < len(names) else str(each) for each in classes]


def _advice(tuner: Tuner) -> str:
    if tuner.has_new_head and not tuner.trains_whole_head:
        return f"Let {setting('trainable')} take in all of the last layer"
    if has_tokens(tuner.data):
        return "Add more samples, with different prompts or texts"
    if tuner.recipe.trials or tuner.recipe.absent_classes or tuner.searches:
        return "Add more samples, above all of what it gets wrong"
    return f"Leave out {setting('lr')} to have a rate chosen, or add more samples"


def _no_gain(tuner: Tuner, rival: Model, name: str, before: Scores) -> Objection:
    if before.get("accuracy") == 1 and score_like(tuner, rival, tuner.samples)["accuracy"] == 1:
        return Objection(f"{name} gets every sample right already", "Add some that it gets wrong")
    part = "held-out" if tuner.validation else "the training"
    cause = f"No epoch beat {name} on {part} data, where it has {format_metrics(before)}"
    return Objection(cause, _advice(tuner))


def _vouching(tuner: Tuner) -> Scores | None:
    """A head's cross-validation also speaks for a run that did no worse than that head."""
    judged = tuner.recipe.cross_validation
    is_a_gain = judged and judged["gain"] >= SIGNIFICANT and not tuner.has_new_head
    return judged if tuner.is_head_only or is_a_gain else None


def _is_a_gain(after: Scores, before: Scores, cross_validation: Scores | None) -> bool:
    """To be surer of the same answers is none."""
    if ranking(after) != ["accuracy"]:
        return is_better(after, before)
    holds_up = not cross_validation or cross_validation["accuracy"] > before["accuracy"]
    return holds_up and after["accuracy"] > before["accuracy"]


def _may_be_chance(tuner: Tuner, cross_validation: Scores | None) -> bool:
    if cross_validation:
        return cross_validation["gain"] < SIGNIFICANT
    before, after = tuner.first_merits, tuner.held_out_merits()
    if before is None or after is None or tuner.held_out is None:
        return False
    return paired_gain(before, after, tuner.held_out.blocks) < SIGNIFICANT


def _endangered(tuner: Tuner, cross_validation: Scores | None) -> list[int]:
    """Rare classes that have suffered, or of which nothing can tell."""
    if tuner.is_head_only and cross_validation:
        has_suffered = cross_validation.get("gain_by_class", 0) < -1
        return tuner.rare_classes(RARE_CLASS) if has_suffered else []
    is_exempt = tuner.is_head_only or tuner.recipe.is_task_new
    return [] if is_exempt else tuner.rare_classes(VERY_RARE_CLASS)


def _loss_of_knowledge(
    tuner: Tuner, name: str, cross_validation: Scores | None
) -> Objection | None:
    """What a model with a kept head risks."""
    if rare := _endangered(tuner, cross_validation):
        listed = first_few(class_names(tuner.first_model, rare))
        cause = f"The classes {listed} have too few samples, beside the others, to be sure to last"
        return Objection(cause, f"Give {ENOUGH} or more of each")
    if _may_be_chance(tuner, cross_validation):
        cause = f"On held-out data, the gain on {name} is so small that it may be chance"
        return Objection(cause, _advice(tuner))
    return None


def objection(tuner: Tuner, trained: Model, original: Model) -> Objection | None:
    """To delivering `trained`: the tuner's weights as a file rounds them, or after a rehearsal,
    what is left of them."""
    cross_validation = _vouching(tuner)
    judged_on = tuner.held_out if tuner.held_out and not cross_validation else tuner.samples
    if not (tuner.validation or tuner.has_new_head or tuner.is_resumed):
        cause = f"The samples are too few to show whether training beat {original.label}"
        wanted = "different prompts or texts" if has_tokens(tuner.data) else "of each class"
        return Objection(cause, f"Give several {wanted}, and no copies")

    after = score_like(tuner, trained, judged_on)
    if tuner.recipe.keeps_best and (known := tuner.first_scores):
        if not is_better(after, known):
            return _no_gain(tuner, original, original.label, known)
        return _loss_of_knowledge(tuner, original.label, None)
    for name, rival in _rivals(original, tuner).items():
        as_saved = rounded_model(rival)
        before = score_like(tuner, as_saved, judged_on)
        # A resumed run may have begun by asking for its last epoch.
        if not (tuner.recipe.keeps_best or is_plainly_worse(after, before, judged_on.count)):
            return None
        is_blank = tuner.has_new_head and rival is tuner.first_model
        if tuner.is_language_model:
            has_gained = is_better({"loss": after["loss"]}, {"loss": before["loss"]})
        elif is_blank:
            has_gained = is_better(after, before)
        else:
            has_gained = _is_a_gain(after, before, cross_validation)
        if not has_gained:
            return _no_gain(tuner, as_saved, name, before)
    has_only_own_masks = not tuner.validation and has_masks(tuner.data)
    if has_only_own_masks and not _has_learned(tuner, tuner.data, trained):
        return Objection("The trained model has not learned even its own masks", _advice(tuner))
    if tuner.validation and not _has_learned(tuner, tuner.validation, trained):
        return Objection(
            "On held-out data, the trained model is not clearly better than a guess that ignores "
            "the inputs",
            "Check that each label belongs to its sample and that the inputs are scaled as in your "
            "application, or add more samples",
        )
    if tuner.has_new_head or tuner.recipe.absent_classes:
        return None
    return _loss_of_knowledge(tuner, original.label, cross_validation)
