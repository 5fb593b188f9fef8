"""Scoring another model, such as the saved one, on a trainer's terms."""

from typing import Any

from circlet.ir import Model
from circlet.training.metrics import evaluate
from circlet.training.trainer import Trainer


def score_like(
    trainer: Trainer, model: Model, x: Any, y: Any, metrics: str | None = None
) -> dict[str, Any]:
    """With the trainer's losses, their weights and their scale."""
    settings, asked = trainer.settings, [metrics or "samples"]
    losses, weights = trainer.losses, settings.loss_weights
    scores = evaluate(model, x, y, losses, trainer.threads, loss_weights=weights, metrics=asked)
    if settings.reduction == "sum":
        scores["loss"] *= min(scores["samples"], settings.batch_size)
    if metrics is None:
        del scores["samples"]
    return scores
