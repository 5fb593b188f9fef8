"""Circlet training only the last layer. `step` keeps no features, so the frozen part runs too."""

import circlet
from benchmarks.workload import BETA1, BETA2, EPSILON, LEARNING_RATE, TFLITE_FILE, Step, Workload


def make_trainer(workload: Workload, threads: int) -> circlet.Trainer:
    return circlet.Trainer(
        circlet.load(workload.folder / TFLITE_FILE),
        loss=workload.loss,
        optimizer=circlet.Adam(lr=LEARNING_RATE, beta1=BETA1, beta2=BETA2, eps=EPSILON),
        batch_size=workload.batch_size,
        trainable="last:1",
        threads=threads,
    )


def prepare(workload: Workload, threads: int, setting: str) -> Step:
    trainer, batches = make_trainer(workload, threads), workload.batches(for_circle=True)

    def step(batch_index: int) -> float:
        return trainer.step(*batches[batch_index])

    return step
