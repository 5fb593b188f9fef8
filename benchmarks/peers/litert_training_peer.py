"""LiteRT's on-device training: a signature that updates the file's own variables."""

import itertools
import math

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.workload import BETA1, BETA2, LEARNING_RATE, TRAINING_TFLITE_FILE, Step, Workload


def prepare(workload: Workload, threads: int, setting: str) -> Step:
    interpreter = Interpreter(str(workload.folder / TRAINING_TFLITE_FILE), num_threads=threads)
    train, batches = interpreter.get_signature_runner("train"), workload.batches()
    if workload.loss != "mse":
        one_hot = np.eye(workload.output_size, dtype=np.float32)
        batches = [(inputs, one_hot[labels]) for inputs, labels in batches]
    step_numbers, rate = itertools.count(1), np.empty(1, np.float32)

    def step(batch_index: int) -> float:
        (inputs, targets), number = batches[batch_index], next(step_numbers)
        rate[0] = LEARNING_RATE * math.sqrt(1 - BETA2**number) / (1 - BETA1**number)
        return float(train(inputs=inputs, targets=targets, rate=rate)["loss"])

    return step
