"""RAM, flash and instructions on QEMU's boards. `benchmarks.tables` prints them."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import circlet
from benchmarks.outcome_common import corpus_file
from benchmarks.page import Row
from circlet.kernels.boards import BOARDS


class Case(NamedTuple):
    label: str
    file: str
    training: str
    settings: dict[str, Any]


SPARSE = "last:22@bias,layer:25@all,layer:28@all,layer:31@0.25,layer:34@0.25,last:1"
"""For MCUNet: the last 22 biases, and all or part of five layers."""
FUSED = {"optimizer": circlet.SGD(1e-7), "fused_update": True}  # the data is noise
HEAD = {"trainable": "last:1"}
CASES = (
    Case("Boston", "onert-micro/boston.circle", "All, Adam", {"loss": "mse"}),
    Case("Numbers", "onert-micro/numbers.circle", "All, SGD", {"optimizer": "sgd"}),
    Case("Keywords", "models/kws_dscnn_hybrid.tflite", "All, fused", FUSED | {"memory": "232KiB"}),
    Case("Keywords, int8", "models/kws_dscnn_int8.tflite", "Head, Adam", HEAD),
    Case("ResNet-8", "models/resnet8_f32.tflite", "All, fused", FUSED | {"memory": "1MiB"}),
    Case("ResNet-8, int8", "models/resnet8_int8.tflite", "Head, Adam", HEAD),
    Case("Person", "models/vww_mobilenet_f32.tflite", "All, fused", FUSED | {"memory": "2MiB"}),
    Case("Person, int8", "models/vww_mobilenet_int8.tflite", "Head, Adam", HEAD),
    Case(
        "Anomalies", "models/toycar_autoencoder_f32.tflite", "All, fused", FUSED | {"loss": "mse"}
    ),
)
PREDICTING = {
    "Keywords": "models/kws_dscnn_int8.tflite",
    "Person": "models/vww_mobilenet_int8.tflite",
}
SELECTIONS = {"Head": "last:1", "Biases": "bias", "All layers": "all"}
ROOMY = {"memory": "3MiB", "flash": "4MiB"}
"""So that no board's own budget slows it down."""

BANDED = {
    "MCUNet visual wake words, int8": "models/mcunet_vww_int8.tflite",
    "Person detector of TFLite Micro, int8": "models/person_detect_int8.tflite",
    "MLPerf Tiny MobileNet, int8": "models/vww_mobilenet_int8.tflite",
    "MLPerf Tiny ResNet-8, float": "models/resnet8_f32.tflite",
}
ON_HELIUM = (
    Case(
        "MCUNet, int8",
        "models/mcunet_vww_int8.tflite",
        "The last 22 biases, and all or part of five layers",
        FUSED | {"trainable": SPARSE, "loss": "cross_entropy"},
    ),
    *(case for case in CASES if case.label in ("Keywords", "ResNet-8", "ResNet-8, int8")),
)


class Measured(NamedTuple):
    arena: int
    stack: int
    weights: int
    code: int
    instructions: int


def make(folder: Path, *arguments: str) -> str:
    command = ["make", "-s", *arguments]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _step(file: str, target: str, settings: dict[str, Any]) -> Measured:
    settings = {"batch_size": 1} | ROOMY | settings
    model = circlet.load(corpus_file(file))
    with tempfile.TemporaryDirectory() as folder:
        plan = circlet.export_c(model, folder, target=target, name="net", **settings)
        printed = make(Path(folder), "run", "EPOCHS=1")
        return Measured(
            plan.arena_bytes,
            _number(r"stack: (\d+)", printed),
            plan.flash_weight_bytes,
            _number(r"\d+", make(Path(folder), "size")),
            _number(r"instructions per sample: (\d+)", printed),
        )


def _prediction(file: str, target: str, trainable: str) -> str:
    """In millions of instructions."""
    model, settings = circlet.load(corpus_file(file)), FUSED | ROOMY | {"trainable": trainable}
    with tempfile.TemporaryDirectory() as folder:
        circlet.export_c(model, folder, target=target, name="net", **settings)
        printed = make(Path(folder), "run", "EPOCHS=0")
    instructions = _number(r"instructions per prediction: (\d+)", printed)
    return f"{instructions / 1e6:.2f}"


def steps() -> Iterator[Row]:
    """A step on the Cortex-M4."""
    yield "Model", "Trains", "Arena", "Stack", "Weights in flash", "Code", "Instructions"
    for case in CASES:
        yield case.label, case.training, *_step(case.file, "cortex-m4", case.settings)


def helium_steps() -> Iterator[Row]:
    """A step on the Cortex-M55."""
    yield "Model", "Trains", "Instructions"
    for case in ON_HELIUM:
        yield case.label, case.training, _step(case.file, "cortex-m55", case.settings).instructions


def predictions() -> Iterator[Row]:
    """Million instructions for an int8 prediction, while the head trains."""
    yield "Core", *PREDICTING
    for name, board in BOARDS.items():
        yield board.core, *(_prediction(file, name, "last:1") for file in PREDICTING.values())


def selections() -> Iterator[Row]:
    """Million instructions for an int8 prediction without an FPU, by what trains."""
    yield "Core", "Model", *SELECTIONS
    for name, board in BOARDS.items():
        for label, file in PREDICTING.items() if not board.has_fpu else ():
            figures = [_prediction(file, name, each) for each in SELECTIONS.values()]
            yield board.core, label, *figures


def bands() -> Iterator[Row]:
    """A step of the head on the Cortex-M4: with room to spare, and in the smallest budget."""
    yield "Model", "Arena", "In bands", "More instructions", "More flash"
    step = {"optimizer": circlet.SGD(1e-7), "batch_size": 1, "loss": "cross_entropy"}
    settings: dict[str, Any] = HEAD | step
    for label, file in BANDED.items():
        plan = circlet.plan(circlet.load(corpus_file(file)), target="cortex-m4", **settings)
        whole = _step(file, "cortex-m4", settings)
        banded = _step(file, "cortex-m4", settings | {"memory": plan.smallest_bytes})
        more = f"{banded.instructions / whole.instructions - 1:.0%}"
        yield label, whole.arena, banded.arena, more, banded.code - whole.code
