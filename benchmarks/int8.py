"""int8 beside LiteRT in inference, and beside float in training, on one instruction set.

The candidates take short turns in one process, so a busy machine slows them alike. Each figure is
the least time. Without files, it runs and trains the MLPerf Tiny ones in CIRCLET_CORPUS.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import circlet
from benchmarks import deployed, quantized
from benchmarks.workload import LEARNING_RATE, TFLITE_FILE, Array
from circlet.kernels import host_target

HIDDEN_LEVELS = {"avx512": 1, "avx2": 2, "sse2": 3}
TURN_SECONDS = 0.02
Run = Callable[[], object]


def least_seconds(runs: Sequence[Run], turns: int) -> list[float]:
    least = [float("inf")] * len(runs)
    for _ in range(turns):
        for index, run in enumerate(runs):
            run()
            deadline = (now := time.perf_counter()) + TURN_SECONDS
            while now < deadline:
                run()
                started, now = now, time.perf_counter()
                least[index] = min(least[index], now - started)
    return least


def noise_for(model: circlet.Model, samples: int) -> Array:
    (tensor,), random = model.inputs, np.random.default_rng(0)
    shape = (samples, *tensor.shape[1:])
    noise = (
        random.normal(size=shape) if tensor.dtype.kind == "f" else random.integers(256, size=shape)
    )
    return noise.astype(tensor.dtype)


def litert_run(path: Path, x: Array, threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    given, result = (
        ends[0]["index"]
        for ends in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def run() -> object:
        interpreter.set_tensor(given, x)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return run


def inference_row(path: Path, threads: int, turns: int) -> str:
    model = circlet.load(path)
    session, x = circlet.Session(model, threads), noise_for(model, 1)
    ours, theirs = least_seconds([lambda: session.run(x), litert_run(path, x, threads)], turns)
    return f"| {path.stem} | {1e6 * ours:.0f} | {1e6 * theirs:.0f} | {theirs / ours:.2f}x |"


def training_run(path: Path, trainable: str, threads: int) -> Run:
    model, size = circlet.load(path), deployed.BATCH_SIZE
    trainer = circlet.Trainer(
        model,
        loss="cross_entropy",
        optimizer=circlet.Adam(LEARNING_RATE),
        batch_size=size,
        trainable=trainable,
        threads=threads,
    )
    x, y = noise_for(model, size), np.arange(size) % model.outputs[0].size
    return lambda: trainer.step(x, y)


def training_rows(models: Path, name: str, threads: int, turns: int) -> list[str]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        deployed.write_workload(models / deployed.MODEL_FILES[name], Path(folder))
        paths = models / quantized.MODEL_FILES[name], Path(folder) / TFLITE_FILE
        for trainable in ("last:1", "all"):
            runs = [training_run(path, trainable, threads) for path in paths]
            ours, twin = least_seconds(runs, turns)
            times = f"{1e3 * ours:.2f} | {1e3 * twin:.2f} | {twin / ours:.2f}x"
            rows.append(f"| {name} | {trainable} | {times} |")
    return rows


def run_on_lesser_cpu(isa: str) -> int:
    """This command again, in a process from which the CPU's later features are hidden."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hide_features.c"), f"{folder}/hide.so"
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
        hiding = {
            "LD_PRELOAD": library,
            "HIDDEN_LEVEL": str(HIDDEN_LEVELS[isa]),
            "CIRCLET_ISA": isa,
        }
        command = [sys.executable, "-m", "benchmarks.int8", *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | hiding).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="quantized .tflite files to run")
    parser.add_argument("--isa", choices=HIDDEN_LEVELS, help="hold Circlet and LiteRT to this set")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=10)
    args = parser.parse_args()
    if not (args.files or "CIRCLET_CORPUS" in os.environ):
        parser.error("name some files, or set CIRCLET_CORPUS")
    if args.isa and "HIDDEN_LEVEL" not in os.environ:
        sys.exit(run_on_lesser_cpu(args.isa))
    models = Path(os.environ.get("CIRCLET_CORPUS", "")) / "models"
    print(f"Kernels: {host_target().isa.name}; threads: {args.threads}.\n")
    print("| File | Circlet, µs | LiteRT, µs | Speed-up |\n|---|--:|--:|--:|")
    for path in args.files or [models / name for name in quantized.MODEL_FILES.values()]:
        print(inference_row(path, args.threads, args.turns))
    if not args.files:
        print("\n| Model | Trains | int8, ms | Float, ms | Speed-up |\n|---|---|--:|--:|--:|")
        for name in quantized.MODEL_FILES:
            print(*training_rows(models, name, args.threads, args.turns), sep="\n")


if __name__ == "__main__":
    main()
