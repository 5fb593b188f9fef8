"""Accuracy against bytes for each way of training less. `benchmarks.tables` prints it."""

import statistics
from collections.abc import Iterator

import circlet
from benchmarks.outcome_common import corpus_file
from benchmarks.page import Row
from circlet.data import Dataset

EPOCHS = 5
SEEDS = (0, 1, 2)
RATES = (1e-3, 3e-3, 1e-2)
CHOICES = (
    ("last:1", None),
    ("bias,last:1", None),
    ("lora:4", None),
    ("lora:8", None),
    ("all@0.25,last:1", None),
    ("auto", "128KiB"),
    ("auto", "192KiB"),
    ("auto", "256KiB"),
    ("all", None),
)


def _trained(
    model: circlet.Model, data: Dataset, trainable: str, memory: str | None, rate: float, seed: int
) -> circlet.Trainer:
    optimizer = circlet.Adam(rate)
    trainer = circlet.Trainer(
        model, trainable=trainable, memory=memory, optimizer=optimizer, seed=seed, threads=1
    )
    trainer.fit(*data.for_training(), EPOCHS)
    return trainer


def _row(model: circlet.Model, data: Dataset, trainable: str, memory: str | None) -> list[str]:
    def training_loss(rate: float) -> float:
        trainer = _trained(model, data, trainable, memory, rate, SEEDS[0])
        return trainer.evaluate(*data.for_training())["loss"]

    rate = min(RATES, key=training_loss)
    trainers = [_trained(model, data, trainable, memory, rate, seed) for seed in SEEDS]
    scores = [100 * trainer.evaluate(*data.for_evaluation())["accuracy"] for trainer in trainers]
    plan = trainers[0].plan
    return [
        f"`{trainable}`" + (f" in {memory}" if memory else ""),
        f"{plan.weight_bytes // 4:,}",
        f"{plan.smallest_bytes / 1024:.0f}",
        f"{rate:g}",
        f"{statistics.mean(scores):.1f}% ({min(scores):.1f} to {max(scores):.1f})",
    ]


def training_less() -> Iterator[Row]:
    """The keyword model learns the spoken digits."""
    data = circlet.load_data(corpus_file("datasets/fsdd_mfcc.npz"))
    model = circlet.replace_head(circlet.load(corpus_file("models/kws_dscnn_hybrid.tflite")), 10)
    yield "`trainable`", "Weights", "Smallest budget, KiB", "Rate", "Test accuracy"
    for trainable, memory in CHOICES:
        yield _row(model, data, trainable, memory)
