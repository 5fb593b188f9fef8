"""Scoring another model, such as the saved one, on a trainer's terms."""

from typing import Any

from circlet.data.samples import as_samples
from circlet.ir import FLOAT32, Model
from circlet.ir.blocks import release
from circlet.runtime.interface import Interface
from circlet.training.metrics import evaluate_within
from circlet.training.trainer import Trainer

SPARE_BYTES = 4 << 20


def score_like(
    trainer: Trainer, model: Model, x: Any, y: Any = None, metrics: str | None = None
) -> dict[str, Any]:
    """With the trainer's losses, their weights and their scale, and in the trainer's memory."""
    settings, asked = trainer.settings, [metrics or "samples"]
    losses, weights = trainer.losses, settings.loss_weights
    plan = trainer.plan
    # What the trainer frees also has to hold the model's own copy of the trained weights, and
    # any one weight while it is prepared.
    largest = max((tensor.size for tensor in model.parameters.values()), default=0)
    taken = plan.state_bytes + plan.weight_bytes + largest * FLOAT32.itemsize
    memory = max(plan.ram_bytes - taken, SPARE_BYTES)
    interface = Interface(model)
    samples = as_samples(interface, x, y)
    trainer.release_memory()
    scores = evaluate_within(memory, interface, samples, losses, trainer.threads, weights, asked)
    for tensor in model.graph.tensors:
        release(tensor.data)
    if settings.reduction == "sum":
        scores["loss"] *= min(scores["samples"], settings.batch_size)
    if metrics is None:
        del scores["samples"]
    return scores
