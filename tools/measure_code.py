"""Writes export/code_sizes.json: the flash that each kernel takes on each board.

Usage: python tools/measure_code.py [PATTERN]

Run it after a change to the kernels or the boards. With a regular expression, it measures only the
kernels that match it and those that are new, and the code around them.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import circlet
from circlet.export.code_size import RUNTIMES, SIZES_FILE, function_key, measured_sizes
from circlet.export.firmware import DEFINITION
from circlet.kernels import INSTRUCTION_SETS, constants
from circlet.kernels.boards import BOARDS, Board
from circlet.kernels.library import C_SOURCES

MODEL = Path(__file__).resolve().parent.parent / "tests/stored/v1.circle"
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


def main(pattern: str = "") -> None:
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in BOARDS:
            export_samples(name, Path(root))
        found = list(pool.map(lambda name: measure(name, Path(root), pattern), BOARDS))
    lines = (
        f" {json.dumps(name)}: {json.dumps(sizes)}"
        for name, sizes in zip(BOARDS, found, strict=True)
    )
    SIZES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
