"""Time and memory of `circlet train` on folders of images: the table in docs/reference/data.md.

Usage: python -m benchmarks.image_folders MODEL FOLDER_OF_FASHION_MNIST_IDX_FILES
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

COUNTS = (600, 6_000, 60_000)
TEST_IMAGES = 200
NAMES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def _write_images(source: Path, stem: str, count: int, folder: Path) -> None:
    def read(kind: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((source / f"{stem}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 28, 28)[:count]
    for index, (image, label) in enumerate(zip(images, read("labels-idx1", 8), strict=False)):
        path = folder / NAMES[label] / f"{index}.{'png' if index % 2 else 'jpg'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


def _train(model: str, folder: Path) -> list[str]:
    output = folder / f"out{Path(model).suffix}"
    flags = ["--classes=10", "--pixels=0..1", "--json", "-o", str(output)]
    flags += ["--epochs=1", "--lr=0.001", "--no-keep-best"]
    command = [sys.executable, "-m", "circlet", "train", model, str(folder), *flags]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        accuracy = json.load(process.stdout)["after"]["accuracy"]
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - started
    return [f"{seconds:.1f}", f"{usage.ru_maxrss / 1024:.0f}", f"{accuracy:.1%}"]


def main(model: str, source: str) -> None:
    print("| Images | Seconds | Peak RSS, MiB | Test accuracy |\n|---:|---:|---:|---:|")
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as name:
            # In a process of its own, since a child starts from its parent's peak memory.
            if os.fork() == 0:
                _write_images(Path(source), "train", count, Path(name, "train"))
                _write_images(Path(source), "t10k", TEST_IMAGES, Path(name, "test"))
                os._exit(0)
            os.wait()
            print("|", " | ".join([f"{count:,}", *_train(model, Path(name))]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
