"""Writes export/code_sizes.json: the flash that each kernel and front end takes on each board.

Usage: python tools/measure_code.py [PATTERN]

Run it after a change to the kernels or the boards. With a regular expression, it measures only the
kernels that match it and those that are new, the front ends, and the code around them.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

import circlet
from circlet.analysis.layers import model_of
from circlet.export.additions import SCORE
from circlet.export.code_size import RUNTIMES, SIZES_FILE, function_key, measured_sizes
from circlet.export.sources import DEFINITION
from circlet.ir import Card, Graph, InputCard, Model, Scaling, Tensor, constant
from circlet.kernels import INSTRUCTION_SETS, constants
from circlet.kernels.boards import BOARDS, Board
from circlet.kernels.library import C_SOURCES
from circlet.ops.tracing import Tracer

MODEL = Path(__file__).resolve().parent.parent / "tests/stored/v1.circle"
FRONT_ENDS = {"mlperf-kws": 490, "micro-speech": 1960}
"""With the size of the input that each feeds."""
OBJECTS = ("net.o", "net_checkpoint.o")
PROBE = """
#include <string.h>
#include "step_end.h"
#define CIRCLET_ISA "isa/{isa.name}.h"
#define CIRCLET_LANES {isa.lanes}
#define CIRCLET_REGISTERS {isa.registers}
#define CIRCLET_LINKAGE static inline
#define CIRCLET_FUNCTIONS_USED {functions}ull
#include "{file}"
const circlet_kernel probed = kernel_{kernel};
"""


def _run(folder: Path, *command: str) -> str:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def _linked_bytes(folder: Path, *more: str) -> int:
    files = " ".join([*OBJECTS, *more])
    printed = _run(folder, "make", "-s", "size", f"MODEL={files}", f"CFLAGS=-O2 -I{C_SOURCES}")
    text, data = re.findall(r"\d+", printed)[:2]
    return int(text) + int(data)


def _runtime_bytes(folder: Path, board: Board) -> int:
    """Of a whole export, all but its kernels and its tables."""
    _run(folder, "make", "-s", *OBJECTS, "CFLAGS=$(REQUIRED) -O2")
    symbols = _run(folder, f"{board.toolchain.prefix}nm", "-S", "-t", "d", "net.o")
    counted_elsewhere = re.findall(r"(\d+) (?:t kernel_\w+|r \w+_(?:calls|\d+))$", symbols, re.M)
    return _linked_bytes(folder) - sum(map(int, counted_elsewhere))


def _kernel_bytes(folder: Path, board: Board, kept: Mapping[str, int]) -> dict[str, int]:
    """What each adds to the export in that folder, with the library routines that it brings."""
    without, isa = _linked_bytes(folder), INSTRUCTION_SETS[board.isa]

    def added(file: str, kernel: str, functions: int = 0) -> int:
        probe = PROBE.format(isa=isa, file=file, kernel=kernel, functions=functions)
        (folder / "probe.c").write_text(probe)
        return _linked_bytes(folder, "probe.c") - without

    sizes: dict[str, int] = {}
    for file in sorted(C_SOURCES.glob("*.c")):
        for kernel in DEFINITION.findall(file.read_text("utf-8")):
            try:
                sizes[kernel] = kept[kernel] if kernel in kept else added(file.name, kernel)
            except subprocess.CalledProcessError:
                print(f"{board.name} has no {kernel}")
    for function in range(constants.CIRCLET_FLOOR_MOD + 1):
        key = function_key(function)
        sizes[key] = (
            kept[key]
            if key in kept
            else max(added("map.c", "map", 1 << function) - sizes["map"], 0)
        )
    return sizes


def measure(name: str, root: Path, pattern: str) -> dict[str, int]:
    known = measured_sizes().get(name, {})
    kept = {kernel: size for kernel, size in known.items() if not re.search(pattern, kernel)}
    folders = sorted((root / name).iterdir())
    sizes = [_runtime_bytes(folder, BOARDS[name]) for folder in folders]
    runtimes = {RUNTIMES[False]: max(sizes[:2]), RUNTIMES[True]: max(sizes)}
    return {**runtimes, **_kernel_bytes(folders[0], BOARDS[name], kept)}


def export_samples(name: str, root: Path) -> None:
    """Between them they use most of the code around the kernels. The first two are float."""
    model = circlet.load(MODEL)
    x = np.random.default_rng(0).uniform(size=(8, *model.inputs[0].shape[1:])).astype(np.float32)
    int8 = circlet.quantize(model, x, format="tflite")
    samples = [
        (model, {"clip_norm": 1.0}),
        (model, {"fused_update": True}),
        (int8, {"trainable": "last:1"}),
        (int8, {"trainable": "last:1", "masters": "int8"}),
    ]
    (root / name).mkdir()
    for index, (sample, settings) in enumerate(samples):
        circlet.export_c(sample, root / name / str(index), target=name, name="net", **settings)


def _autoencoder(size: int, card: Card) -> Model:
    tracer, x = Tracer(), Tensor("x", (1, size))
    y = x
    for units in (4, size):
        values = np.random.default_rng(0).normal(size=(units, y.shape[1]))
        weights = constant(values, np.float32, f"weights_{units}")
        (y,) = tracer.op_all("FULLY_CONNECTED", y, weights, None, name=f"dense_{units}")
    return replace(model_of(Graph((x,), (y,), tuple(tracer.nodes))), card=card)


def measure_additions(name: str, root: Path) -> dict[str, int]:
    """What each adds to a small float export, which has few library routines of its own."""

    def code_bytes(size: int, card: Card) -> int:
        folder = Path(tempfile.mkdtemp(dir=root))
        model = _autoencoder(size, card)
        plan = circlet.export_c(model, folder, target=name, name="net", loss="mse", memory="1MiB")
        _run(folder, "make", "-s", *OBJECTS, "CFLAGS=$(REQUIRED) -O2")
        return _linked_bytes(folder) - plan.table_bytes

    scaling = Scaling(mean=(1.0,), std=(3.0,))
    samples = {
        spec: (size, Card(inputs=(InputCard(frontend=spec, scaling=scaling),)))
        for spec, size in FRONT_ENDS.items()
    }
    samples[SCORE] = (490, Card(threshold=1.0))
    return {
        part: code_bytes(size, card) - code_bytes(size, Card())
        for part, (size, card) in samples.items()
    }


def main(pattern: str = "") -> None:
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in BOARDS:
            export_samples(name, Path(root))
        found = list(pool.map(lambda name: measure(name, Path(root), pattern), BOARDS))
        for name, sizes in zip(BOARDS, found, strict=True):
            sizes.update(measure_additions(name, Path(root)))
    lines = (
        f" {json.dumps(name)}: {json.dumps(sizes)}"
        for name, sizes in zip(BOARDS, found, strict=True)
    )
    SIZES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
