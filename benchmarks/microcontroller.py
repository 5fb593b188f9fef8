"""RAM, flash and instructions on QEMU's boards: the tables in docs/jobs/microcontrollers.md.

Usage: python -m benchmarks.microcontroller CORPUS [training] [boards] [selections]
"""

import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import circlet
from circlet.kernels.boards import BOARDS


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
PREDICTING = {
    "Keywords": "models/kws_dscnn_int8.tflite",
    "Person": "models/vww_mobilenet_int8.tflite",
}
SELECTIONS = {"Head": "last:1", "Biases": "bias", "All layers": "all"}
ROOMY = {"memory": "3MiB", "flash": "4MiB"}
"""So that no board's own budget slows it down."""

Row = Sequence[str | int]


def _make(folder: Path, *arguments: str) -> str:
    command = ["make", "-s", *arguments]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _training_figures(corpus: Path, case: Case, folder: Path) -> list[int]:
    settings = {"batch_size": 1} | ROOMY | case.settings
    model = circlet.load(corpus / case.file)
    plan = circlet.export_c(model, folder, target="cortex-m4", name="net", **settings)
    printed = _make(folder, "run", "EPOCHS=1")
    return [
        plan.arena_bytes,
        _number(r"stack: (\d+)", printed),
        plan.flash_weight_bytes,
        _number(r"\d+", _make(folder, "size")),
        _number(r"instructions per sample: (\d+)", printed),
    ]


def _prediction(file: Path, target: str, trainable: str) -> str:
    """In millions of instructions."""
    with tempfile.TemporaryDirectory() as folder:
        settings = FUSED | ROOMY | {"trainable": trainable}
        circlet.export_c(circlet.load(file), folder, target=target, name="net", **settings)
        printed = _make(Path(folder), "run", "EPOCHS=0")
    instructions = _number(r"instructions per prediction: (\d+)", printed)
    return f"{instructions / 1e6:.2f}"


def training(corpus: Path) -> Iterator[Row]:
    """A step on the Cortex-M4."""
    yield "Model", "Trains", "Arena", "Stack", "Weights in flash", "Code", "Instructions"
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            yield case.label, case.training, *_training_figures(corpus, case, Path(folder))


def boards(corpus: Path) -> Iterator[Row]:
    """Million instructions for an int8 prediction, while the head trains."""
    yield "Core", *PREDICTING
    for name, board in BOARDS.items():
        yield board.core, *(_prediction(corpus / f, name, "last:1") for f in PREDICTING.values())


def selections(corpus: Path) -> Iterator[Row]:
    """The same on the cores without an FPU, by what trains."""
    yield "Core", "Model", *SELECTIONS
    for name, board in BOARDS.items():
        for label, file in PREDICTING.items() if not board.has_fpu else ():
            figures = [_prediction(corpus / file, name, each) for each in SELECTIONS.values()]
            yield board.core, label, *figures


TABLES = {"training": (training, 2), "boards": (boards, 1), "selections": (selections, 2)}
"""Each with the number of its columns of text."""


def _print_table(rows: Iterable[Row], text_columns: int) -> None:
    for index, row in enumerate(rows):
        cells = (cell if isinstance(cell, str) else f"{cell:,}" for cell in row)
        print("|", " | ".join(cells), "|", flush=True)
        if index == 0:
            print("|" + "---|" * text_columns + "---:|" * (len(row) - text_columns))


def main(corpus: str, *names: str) -> None:
    logging.getLogger("circlet").setLevel(logging.ERROR)
    for name in names or TABLES:
        rows, text_columns = TABLES[name]
        print(f"{rows.__doc__}\n")
        _print_table(rows(Path(corpus)), text_columns)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
