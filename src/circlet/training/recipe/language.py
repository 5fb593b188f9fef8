"""What a recipe chooses for a language model that learns from text."""

import math
from dataclasses import replace

import numpy as np

from circlet.analysis.branches import find_branches, rank_of
from circlet.ir import Array, Model
from circlet.training.optimizers import Adam, AdamW
from circlet.training.recipe.effort import in_file_batches
from circlet.training.select.branching import USUAL_RANK
from circlet.training.select.selection import lora_rank
from circlet.training.settings import Settings
from circlet.training.step.runner import Runner
from circlet.training.step.tokens import NEXT_TOKEN
from circlet.training.streaming import Scored, in_sample_order, kept_counts, pieces_to_run
from circlet.training.tallies import perplexity_of

RATE = 1e-3
"""At the usual rank. A keeps the size of a layer's input, so it hardly depends on the model."""
BATCH_SIZE = 4
"""A text has many labels, so the same work is better spent on more steps."""
STEPS, MOST_EPOCHS = 150, 8
MOST_HELD_OUT = 100


def has_tokens(data: Scored) -> bool:
    return data.tasks.terms[0].loss == NEXT_TOKEN


def usual_trainable(model: Model) -> str:
    """A model that was tuned before goes on with the branches that it has."""
    ranks = (rank_of(branch, weight) for weight, branch in find_branches(model.graph).items())
    return f"lora:{next(ranks, USUAL_RANK)}"


def usual_rate(model: Model, settings: Settings) -> float | None:
    """None where it takes trials to find one."""
    rank = lora_rank(model, settings.trainable)
    if not rank or type(settings.optimizer) not in (Adam, AdamW):
        return None
    return float(f"{RATE * math.sqrt(USUAL_RANK / rank):.2g}")


def with_usual_settings(model: Model, settings: Settings, file_batch_size: int) -> Settings:
    if settings.leaves_open("trainable"):
        settings = replace(settings, trainable=usual_trainable(model))
    if settings.leaves_open("batch_size") and not settings.fused_update:
        settings = replace(settings, batch_size=in_file_batches(BATCH_SIZE, file_batch_size))
    return settings


def epochs_for(steps_per_epoch: float) -> int:
    return min(max(round(STEPS / steps_per_epoch), 1), MOST_EPOCHS)


def text_merits(runner: Runner, data: Scored) -> Array:
    """For each sample, the logarithm of its answer's probability."""
    runs = (runner.engine.run(each.tasks.evaluate, each.arrays) for each in pieces_to_run(data))
    sums = [outputs[0].sum(1, dtype=np.float64) for outputs, _ in runs]
    return -in_sample_order(data, np.concatenate(sums))


def scores_of(runner: Runner, data: Scored, merits: Array) -> dict[str, float]:
    """What `evaluate` would give."""
    loss = -float(merits.sum()) / kept_counts(data)[0]
    factor = (runner.spec.settings.loss_weights or [1.0])[0]
    shown = runner.on_step_scale(factor * loss, data.samples)
    return {"loss": shown, "perplexity": perplexity_of(loss)}
