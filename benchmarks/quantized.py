"""Turns an int8 MLPerf Tiny file into a Workload, and says what its outputs must be."""

import shutil
from pathlib import Path

import numpy as np

import circlet
from benchmarks.deployed import BATCH_SIZE
from benchmarks.workload import (
    BATCH_COUNT,
    BATCHES_FILE,
    CHECKED_STEPS,
    TFLITE_FILE,
    Workload,
)

MODEL_FILES = {
    "dscnn": "kws_dscnn_int8.tflite",
    "resnet8": "resnet8_int8.tflite",
    "mobilenet": "vww_mobilenet_int8.tflite",
}
INPUT_STEPS = 8
"""The inputs' standard deviation. On louder noise, a softmax saturates and hides wrong logits."""


def write_workload(model_file: Path, folder: Path) -> Workload:
    """It has no layer list: only Circlet and LiteRT read it."""
    model = circlet.load(model_file)
    (tensor,), classes = model.inputs, model.outputs[0].size
    *image_size, channels = tensor.shape[1:]
    workload = Workload(
        folder=folder,
        model_file=str(model_file.absolute()),
        loss="cross_entropy",
        batch_size=BATCH_SIZE,
        sample_shape=[channels, *image_size],
        output_size=classes,
    )
    shutil.copyfile(model_file, folder / TFLITE_FILE)
    workload.write([], {})

    assert tensor.quantization is not None
    zero_point = int(tensor.quantization.zero_point[0])
    # Images have their zero point at the end of the range, and get a mid-grey instead.
    centre = 0 if zero_point == np.iinfo(np.int8).min else zero_point
    random, samples = np.random.default_rng(1), (BATCH_COUNT, BATCH_SIZE)
    steps = random.normal(centre, INPUT_STEPS, (*samples, *tensor.shape[1:]))
    inputs = np.rint(steps).clip(-128, 127).astype(np.int8)
    targets = random.integers(classes, size=samples)
    np.savez(folder / BATCHES_FILE, circle_inputs=inputs, targets=targets)
    return workload


def reference_outputs(workload: Workload) -> list[float]:
    """What a worker's checked steps give on LiteRT's reference kernels, which define int8."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        workload.model_file, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    batches, outputs = workload.batches(for_circle=True), []
    for number in range(CHECKED_STEPS):
        inputs, _ = batches[number % BATCH_COUNT]
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], inputs[:1])
        interpreter.invoke()
        result = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        outputs += result.ravel().tolist()
    return outputs
