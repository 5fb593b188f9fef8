"""How devices train where the run config leaves the optimizer open.

A fleet cannot try several rates, since each trial costs whole rounds. So its steps are relative
to each channel's size, at which one rate suits most networks, folded or not.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from circlet.data import Split
from circlet.ir import Model
from circlet.training.optimizers import Adam, RelativeAdam
from circlet.training.settings import DEFAULT, arguments_of, resolve_settings
from circlet.training.trainer import Trainer

RATE, BATCH_SIZE = 1e-2, 8
SAMPLES_PER_ROUND, MOST_EPOCHS = 256, 5

# Later, a head that is fitted to one device's data only pulls the devices apart.
HEAD_ROUNDS, HEAD_RATE = 3, 3e-2
HEAD_SAMPLES_PER_ROUND, MOST_HEAD_EPOCHS = 640, 10

OPTIMIZER_SETTINGS = ("optimizer", "lr", "momentum", "beta1", "beta2", "eps", "weight_decay")


@dataclass(frozen=True)
class Recipe:
    """What a device does beyond its Trainer's settings."""

    has_new_head: bool
    has_open_epochs: bool


def choose_recipe(
    model: Model, given: Mapping[str, Any], has_new_head: bool, has_open_epochs: bool
) -> tuple[Recipe | None, dict[str, Any]]:
    """With the settings that it adds. A user's or a Circle+ entry's optimizer gets neither."""
    settings = resolve_settings(model, **given)
    if any(settings.sources.get(name, DEFAULT) != DEFAULT for name in OPTIMIZER_SETTINGS):
        return None, {}
    is_batch_open = settings.sources["batch_size"] == DEFAULT and not settings.fused_update
    batch_size = BATCH_SIZE if is_batch_open else settings.batch_size
    rate = RATE * math.sqrt(min(batch_size / BATCH_SIZE, 1))  # smaller batches are noisier
    added = {"optimizer": RelativeAdam.name, "lr": rate, "batch_size": batch_size}
    return Recipe(has_new_head, has_open_epochs), added


def _epochs_to_see(samples: int, data: Split, most: int) -> int:
    return min(math.ceil(samples / count_of(data)), most)


def count_of(data: Split) -> int:
    return len(data.x[0] if isinstance(data.x, list) else data.x)


def _fit_head(trainer: Trainer, data: Split) -> None:
    """A new head is all zeros: it passes no gradient down, and has no size to step by."""
    given = arguments_of(trainer.settings)
    given["trainable"], given["optimizer"] = "last:1", Adam(HEAD_RATE)
    head = Trainer(trainer.model, threads=trainer.threads, **given)
    if head.get_weights().keys() <= trainer.get_weights().keys():
        head.fit(*data, _epochs_to_see(HEAD_SAMPLES_PER_ROUND, data, MOST_HEAD_EPOCHS))
        trainer.set_weights(head.get_weights())


def decay(done: float, rounds: int) -> float:
    """The share of the rate that is left after that many rounds."""
    return min(2 * (1 - done / rounds), 1)


def train_round(trainer: Trainer, data: Split, recipe: Recipe, number: int, rounds: int) -> float:
    """Returns the loss of its last epoch."""
    if recipe.has_new_head and number <= HEAD_ROUNDS:
        _fit_head(trainer, data)
    epochs = trainer.settings.epochs
    if recipe.has_open_epochs:
        epochs = _epochs_to_see(SAMPLES_PER_ROUND, data, MOST_EPOCHS)
    # Adam's first steps are all of full length, so one with no history starts slowly.
    is_cold = trainer.get_optimizer_state()["step"] == 0
    batches = math.ceil(count_of(data) / trainer.settings.batch_size)

    def factor(done: float, total: float) -> float:
        warmth = min((done + 1 / batches) / total, 1) if is_cold else 1
        return warmth * decay(number - 1 + done / total, rounds)

    return float(trainer.fit(*data, epochs, schedule=factor)["loss"][-1])
