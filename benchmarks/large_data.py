"""What a sample costs a small model, when its data is held and when it is streamed from a file."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import circlet
from benchmarks.onnx_file import onnx_model
from benchmarks.sketch import Sketch
from benchmarks.workload import Array, Workload

WIDTH, CLASSES, SIDE = 42, 3, 32
NAMES = [f"class{number}" for number in range(CLASSES)]
KINDS = ("npz", "compressed", "npy", "csv", "images")


def _model(folder: Path, takes_images: bool) -> circlet.Model:
    if takes_images:
        net = Sketch(1, 3, SIDE, SIDE)
        net.classify_image(net.conv(net.input, 8, 4, stride=4), CLASSES)
    else:
        net = Sketch(1, WIDTH)
        net.dense(net.dense(net.input, 20, "relu"), CLASSES)
    workload = Workload(folder, "", net.loss, 1, list(net.sample_shape), CLASSES)
    workload.write(net.layers, net.weights)
    (folder / "model.onnx").write_bytes(onnx_model(workload, 1).SerializeToString())
    return circlet.load(folder / "model.onnx")


def _write_images(path: Path, count: int) -> None:
    from PIL import Image

    random = np.random.default_rng(0)
    for number in range(count):
        folder = path / NAMES[number % CLASSES]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png", compress_level=0)


def _write(kind: str, path: Path, mebibytes: int) -> None:
    if kind == "images":
        _write_images(path, (mebibytes << 20) // (4 * 3 * SIDE**2))
        return
    rows = (mebibytes << 20) // (4 * WIDTH)
    digits = np.random.default_rng(0).integers(10, size=(rows, WIDTH), dtype=np.uint8)
    x, y = digits.astype(np.float32), np.arange(rows) % CLASSES
    if kind == "npy":
        path.mkdir()
        np.save(path / "x.npy", x)
        np.save(path / "y.npy", y)
    elif kind == "csv":
        header = ",".join([*(f"x{column}" for column in range(WIDTH)), "label"])
        np.savetxt(path, np.column_stack([digits, y]), "%d", ",", header=header, comments="")
    else:
        (np.savez if kind == "npz" else np.savez_compressed)(path, x=x, y=y)


def _costs(model: circlet.Model, x: Array, y: Array) -> list[float]:
    trainer = circlet.Trainer(model, loss="cross_entropy", threads=1)
    trainer.fit(x[:64], y[:64], 1, (x[:64], y[:64]))  # compiles
    runs: list[Callable[[], Any]] = [
        lambda: trainer.fit(x, y, 1),
        lambda: trainer.fit(x, y, 1, shuffle=False),
        lambda: trainer.evaluate(x, y),
    ]
    costs = []
    for run in runs:
        started = time.process_time()
        run()
        costs.append(1e6 * (time.process_time() - started) / len(x))
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_data", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[30, 34], help="MiB as float32")
    options = parser.parse_args()
    print("CPU microseconds for each sample, on one thread:\n")
    print("| Data | MiB | `fit` | Not shuffled | `evaluate` |\n|---|--:|--:|--:|--:|")
    for kind in options.kinds:
        for size in options.sizes:
            with tempfile.TemporaryDirectory(prefix="circlet-bench-") as folder:
                suffix = {"npz": ".npz", "compressed": ".npz", "csv": ".csv"}.get(kind, "")
                path, model = Path(folder, f"data{suffix}"), _model(Path(folder), kind == "images")
                _write(kind, path, size)
                reading = {"pixels": "0..1", "class_names": NAMES} if kind == "images" else {}
                costs = _costs(model, *circlet.load_data(path, model, **reading).train)
            print(
                f"| {kind} | {size} | {' | '.join(f'{cost:.2f}' for cost in costs)} |", flush=True
            )


if __name__ == "__main__":
    main()
