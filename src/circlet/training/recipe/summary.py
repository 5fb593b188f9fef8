"""A recipe as users see it: entries of plain data, and a few sentences."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from circlet.data.sound_augmentation import NO_BACKGROUND
from circlet.support.text import format_metrics
from circlet.training.labels import has_one_label
from circlet.training.recipe.augmenting import AskedChanges
from circlet.training.recipe.tuner import Tuner
from circlet.training.settings import AUTO, DEFAULT, Settings
from circlet.training.step.outputs import OWN_OUTPUTS

Entries = dict[str, dict[str, Any]]
"""For each setting its "value", and "from": "argument", "model", "checkpoint", "chosen" or
"default"."""

CHOSEN = "chosen"
STAGES = (
    "rehearsed",
    "held_out",
    "head_start",
    "cross_validation",
    "trials",
    "calibrated",
    "all_data_after",
)
MAIN_SETTINGS = ("loss", "optimizer", "lr", "batch_size", "trainable", "epochs")
HEAD_STARTS = {
    "solved": "Fitted the last layer alone first, by solving for its weights.",
    "stepped": "Trained the last layer alone first.",
}


def entries_of(tuner: Tuner, given: Settings, changes: AskedChanges) -> Entries:
    recipe, wishes, asked = tuner.recipe, tuner.wishes, given.as_dict()
    values: dict[str, Any] = tuner.settings.as_dict() | {
        "seed": given.seed,
        "epochs": recipe.epochs,
    }
    ours = "checkpoint" if tuner.is_resumed else CHOSEN
    entries, has_chosen_rate = {}, bool(recipe.trials) or recipe.has_usual_rate
    for name, value in values.items():
        origin = given.sources.get(name, DEFAULT)
        is_chosen = value != asked.get(name) or (name == "lr" and has_chosen_rate)
        entries[name] = {
            "value": value,
            "from": ours if origin == DEFAULT and is_chosen else origin,
        }
    entries["loss"]["value"] = ", ".join(tuner.losses)
    entries["class_weights"]["value"] = asked["class_weights"] or values["class_weights"]
    if asked["trainable"] == AUTO or entries["trainable"]["from"] == CHOSEN:
        terms = values["trainable"]
        entries["trainable"]["value"] = (
            terms if isinstance(terms, str) else ",".join(map(str, terms))
        )
    for name in ("schedule", "warmup"):
        value, is_given = getattr(recipe, name), getattr(wishes, name) is not None
        entries[name] = {
            "value": value,
            "from": "argument" if is_given else ours if value else DEFAULT,
        }
    for name, value in (recipe.changes or {}).items():
        if name in changes.given or value not in (0, None, NO_BACKGROUND):
            entries[name] = {"value": value, "from": "argument" if name in changes.given else ours}
    trials = [[rate, loss if math.isfinite(loss) else None] for rate, loss in recipe.trials]
    rehearsed, held_out = recipe.absent_classes, len(recipe.held_rows)
    judged, after = recipe.cross_validation, recipe.all_data_after
    tasks = tuner.data.tasks
    has_classes = has_one_label(tasks) and tasks.targets[0].classes != 1
    calibrated = bool(trials and recipe.is_task_new and has_classes)
    stages = (rehearsed, held_out, recipe.head_start, judged, trials, calibrated, after)
    for name, value in zip(STAGES, stages, strict=True):
        entries[name] = {"value": value, "from": ours if value else DEFAULT}
    return entries


def settings_among(entries: Entries) -> Entries:
    """Those that `sentences` leaves out. Outputs that only a loss has are no setting to show."""
    is_own = not set(entries["outputs"]["value"] or ()).isdisjoint(OWN_OUTPUTS.values())
    hidden = (*STAGES, "outputs") if is_own else STAGES
    return {name: entry for name, entry in entries.items() if name not in hidden}


def notable_settings(entries: Entries) -> Entries:
    """The main ones, and others that are not at their default. The size of a blank layer is only
    of note if the caller gave it."""
    return {
        name: entry
        for name, entry in settings_among(entries).items()
        if (name in MAIN_SETTINGS or entry["from"] != DEFAULT)
        and (name != "blank_size" or entry["from"] == "argument")
    }


def trials_sentence(trials: Sequence[Sequence[Any]], is_calibrated: bool = False) -> str:
    def result(rate: float, loss: float | None) -> str:
        return (
            f"{rate:g} ({loss:.3g})"
            if loss is not None and loss < math.inf
            else f"{rate:g} (diverged)"
        )

    listed = ", ".join(itertools.starmap(result, trials))
    kind = ", once over- and underconfidence are corrected" if is_calibrated else ""
    return f"Tried these rates briefly; in brackets is each one's held-out loss{kind}: {listed}."


def sentences(entries: Entries) -> list[str]:
    values = (entries[name]["value"] for name in STAGES)
    rehearsed, held_out, head_start, judged, trials, calibrated, all_data_after = values
    said = []
    if rehearsed:
        said.append(
            f"The data lacks {len(rehearsed)} of the model's classes, so they are rehearsed on "
            "inputs made from the model itself."
        )
    if held_out:
        said.append(f"Set {held_out:,} of the samples aside to choose by.")
    if head_start:
        said.append(HEAD_STARTS[head_start])
    if judged:
        scores = format_metrics(
            {name: judged[name] for name in ("loss", "accuracy") if name in judged}
        )
        subject = "That alone" if head_start else "Such a run"
        said.append(f"{subject} has {scores} in cross-validation on all samples.")
        if held_out:
            said[-1] += " The few that were set aside may score much higher or lower."
    if trials:
        said.append(trials_sentence(trials, calibrated))
    if calibrated and head_start == "solved":
        said.append(
            "The run starts from that layer, made less sure of the same answers so that the other "
            "layers can learn. Its losses therefore start higher."
        )
    if all_data_after:
        said.append(
            f"If epoch {all_data_after} is the best so far, the later epochs also learn from the "
            "samples that were set aside."
        )
    elif all_data_after == 0:
        said.append("The run trains on all samples.")
    return said
