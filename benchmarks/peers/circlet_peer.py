"""Circlet, through its public interface and straight from the deployed file."""

import circlet
from benchmarks.workload import BETA1, BETA2, EPSILON, LEARNING_RATE, Step, Workload


def prepare(workload: Workload, threads: int, setting: str, memory: str | None = None) -> Step:
    trainer = circlet.Trainer(
        circlet.load(workload.model_file),
        loss=workload.loss,
        optimizer=circlet.Adam(lr=LEARNING_RATE, beta1=BETA1, beta2=BETA2, eps=EPSILON),
        batch_size=workload.batch_size,
        trainable="all",
        threads=threads,
        memory=memory,
    )
    batches = workload.batches(for_circle=not workload.model_file.endswith(".onnx"))

    def step(batch_index: int) -> float:
        return trainer.step(*batches[batch_index])

    return step
