"""RAM, flash and instructions on QEMU's Cortex-M4: the table in docs/microcontrollers.md.

Usage: python -m benchmarks.microcontroller CORPUS
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import circlet


class Case(NamedTuple):
    label: str
    file: str
    training: str
    settings: dict[str, Any]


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
HEADINGS = ("Model", "Trains", "Arena", "Stack", "Weights in flash", "Code", "Instructions")


def _make(folder: Path, *arguments: str) -> str:
    command = ["make", "-s", *arguments]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def measure(corpus: Path, case: Case, folder: Path) -> list[int]:
    settings = {"batch_size": 1} | case.settings
    model = circlet.load(corpus / case.file)
    plan = circlet.export_c(model, folder, target="cortex-m4", name="net", **settings)
    printed = _make(folder, "run", "EPOCHS=1")
    return [
        plan.arena_bytes,
        _number(r"stack: (\d+)", printed),
        (folder / "net_weights.bin").stat().st_size,
        _number(r"\d+", _make(folder, "size")),
        _number(r"instructions per sample: (\d+)", printed),
    ]


def main(corpus: str) -> None:
    print("|", " | ".join(HEADINGS), "|\n|---|---|" + "---:|" * 5)
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            figures = [f"{figure:,}" for figure in measure(Path(corpus), case, Path(folder))]
        print("|", " | ".join([case.label, case.training, *figures]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
