"""Int8 backbones that learn within a Cortex-M4's RAM. `benchmarks.tables` prints the results.

The host makes the long runs, and LiteRT scores the saved files. The first steps also run on QEMU's
Cortex-M4, beside the host's.
"""

import re
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import circlet
from benchmarks.microcontroller import SPARSE, make
from benchmarks.outcome_checks import clothes_pictures
from benchmarks.outcome_common import Array, corpus_file
from benchmarks.page import Row
from circlet.training.recipe.board_rate import board_rate
from circlet.training.resolution import resolve
from circlet.training.settings import resolve_settings

EPOCHS = 5
SEEDS = (0, 1, 2)
CLASSES = 10
BOARD_STEPS = 50
HEAD_RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
RATES = (0.001, 0.003, 0.01)

Pair = tuple[Array, Array]


class Task(NamedTuple):
    model: circlet.Model
    trainable: str
    memory: str
    """The budget on the board with int8 masters."""
    schedules: tuple[str, ...]
    training: Pair
    validation: Pair
    test: Pair

    def choices(self) -> Iterator[dict[str, Any]]:
        for trainable, masters in [
            ("last:1", "float32"),
            (self.trainable, "float32"),
            (self.trainable, "int8"),
        ]:
            common = {"loss": "cross_entropy", "fused_update": True}
            yield {"trainable": trainable, "masters": masters, **common}


def _with_new_head(name: str) -> circlet.Model:
    return circlet.replace_head(circlet.load(corpus_file(f"models/{name}")), CLASSES)


def clothes() -> Task:
    """MCUNet's person detector learns Fashion-MNIST."""

    def part(name: str, rows: slice) -> Pair:
        pictures, labels = (array[rows] for array in clothes_pictures(name))
        large = (
            Image.fromarray(each).resize((80, 80), Image.Resampling.BILINEAR) for each in pictures
        )
        grey = np.array(list(large), np.float32) / 127.5 - 1
        return grey[..., None].repeat(3, -1), labels.astype(np.int64)

    parts = part("train", slice(2000)), part("train", slice(2000, 2500)), part("t10k", slice(2000))
    return Task(
        _with_new_head("mcunet_vww_int8.tflite"), SPARSE, "140KiB", ("constant", "cosine"), *parts
    )


def digits() -> Task:
    """The keyword model learns the spoken digits."""
    data = circlet.load_data(corpus_file("datasets/fsdd_mfcc.npz"))
    (x, y), test = data.for_training(), data.for_evaluation()
    held, kept = np.split(np.random.default_rng(0).permutation(len(y)), [300])
    x = np.asarray(x, np.float32)
    parts = (x[kept], y[kept]), (x[held], y[held]), (np.asarray(test.x, np.float32), test.y)
    return Task(_with_new_head("kws_dscnn_int8.tflite"), "all", "128KiB", ("constant",), *parts)


def _accuracy_in_litert(path: Path, x: Array, y: Array) -> float:
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (given,), (scores,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = given["quantization"]
    if scale:
        x = np.clip(np.rint(x / scale) + zero_point, -128, 127).astype(given["dtype"])
    right = 0
    for sample, label in zip(x, y, strict=True):
        interpreter.set_tensor(given["index"], sample[None])
        interpreter.invoke()
        right += interpreter.get_tensor(scores["index"]).argmax() == label
    return 100 * float(right) / len(y)


def _row(task: Task, settings: dict[str, Any], schedule: str, folder: Path) -> list[str]:
    def saved(rate: float, seed: int) -> Path:
        path = folder / f"{rate}-{seed}.tflite"
        if not path.exists():
            optimizer = circlet.SGD(rate)
            trainer = circlet.Trainer(
                task.model, threads=1, optimizer=optimizer, seed=seed, **settings
            )
            trainer.fit(*task.training, EPOCHS, schedule=schedule)
            circlet.save(trainer.model, path)
        return path

    is_head = settings["trainable"] == "last:1"
    rates = HEAD_RATES if is_head else RATES
    rate = max(rates, key=lambda rate: _accuracy_in_litert(saved(rate, 0), *task.validation))
    scores = [_accuracy_in_litert(saved(rate, seed), *task.test) for seed in SEEDS]
    plan = circlet.plan(task.model, target="cortex-m4", optimizer="sgd", **settings)
    return [
        "The head" if is_head else "All" if task.trainable == "all" else "The selection",
        settings["masters"],
        schedule.capitalize(),
        f"{plan.smallest_bytes:,}",
        f"{rate:g}",
        f"{statistics.mean(scores):.1f}% ({min(scores):.1f} to {max(scores):.1f})",
    ]


def _accuracies(task: Task) -> Iterator[Row]:
    yield "Trains", "Masters", "Schedule", "Smallest arena", "Rate", "Test accuracy"
    for schedule in task.schedules:
        for settings in task.choices():
            with tempfile.TemporaryDirectory() as folder:
                yield _row(task, settings, schedule, Path(folder))


def clothes_accuracy() -> Iterator[Row]:
    """MCUNet's person detector learns Fashion-MNIST."""
    return _accuracies(clothes())


def digits_accuracy() -> Iterator[Row]:
    """The keyword model learns the spoken digits."""
    return _accuracies(digits())


def _beside_the_host(task: Task, settings: dict[str, Any], folder: Path) -> list[str]:
    x, y = (array[:BOARD_STEPS] for array in task.training)
    settings = settings | {"optimizer": circlet.SGD(RATES[1])}
    memory = task.memory if settings["masters"] == "int8" else "232KiB"
    plan = circlet.export_c(
        task.model, folder, target="cortex-m4", name="net", data=(x, y), memory=memory, **settings
    )
    printed = make(folder, "run", "EPOCHS=1", "RAM_BYTES=256K", "FLASH_BYTES=1M")
    host, board = (circlet.Trainer(task.model, threads=1, **settings) for _ in range(2))
    board.load_checkpoint(max(folder.glob("slot?.bin"), key=lambda slot: slot.stat().st_size))
    order = np.random.default_rng(0).permutation(BOARD_STEPS)  # as the export shuffles
    mean_loss = statistics.mean(host.step(x[[row]], y[[row]]) for row in order)
    codes = []
    for trainer in (host, board):
        circlet.save(trainer.model, folder / "trained.tflite")
        weights = circlet.load(folder / "trained.tflite").parameters.values()
        codes.append(np.concatenate([each.data.ravel() for each in weights if each.rank > 1]))
    first = np.concatenate([t.data.ravel() for t in task.model.parameters.values() if t.rank > 1])
    return [
        settings["masters"],
        f"{plan.arena_bytes:,}",
        f"{(folder / 'net_weights.bin').stat().st_size:,}",
        f"{int(re.findall(r'instructions per sample: (.*)', printed)[0]):,}",
        f"{float(re.findall(r'epoch 1: loss (.*)', printed)[0]):.5f}, {mean_loss:.5f}",
        f"{np.count_nonzero(codes[0] != first):,}",
        f"{np.count_nonzero(codes[0] != codes[1]):,}",
    ]


def on_the_board() -> Iterator[Row]:
    """The first steps on the Cortex-M4, beside the host's."""
    yield (
        "Model",
        "Masters",
        "Arena",
        "Weights in flash",
        "Instructions a step",
        "Mean loss: board, host",
        "Codes that moved",
        "Codes that differ",
    )
    for label, task in (("MCUNet", clothes()), ("Keywords", digits())):
        for settings in list(task.choices())[1:]:
            with tempfile.TemporaryDirectory() as folder:
                yield label, *_beside_the_host(task, settings, Path(folder))


def as_exported() -> Iterator[Row]:
    """The example program's run on the digits, at the rate that `export-c` finds."""
    model = _with_new_head("kws_dscnn_int8.tflite")
    data = circlet.load_data(corpus_file("datasets/fsdd_mfcc.npz"))
    training, test = data.for_training(), data.for_evaluation()
    yield "Seed", "Rate", "Test accuracy"
    for seed in SEEDS:
        settings: dict[str, Any] = {"masters": "int8", "fused_update": True, "seed": seed}
        spec = resolve(model, resolve_settings(model, **settings), training)
        found = board_rate(spec, training, None)
        assert found is not None
        trainer = circlet.Trainer(model, threads=1, optimizer=circlet.SGD(found.rate), **settings)
        order = np.random.default_rng(seed).permutation(len(training.y))
        trainer.fit(training.x[order], training.y[order], EPOCHS, shuffle=False)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "digits.tflite")
            circlet.save(trainer.model, path)
            accuracy = _accuracy_in_litert(path, np.asarray(test.x, np.float32), test.y)
        yield seed, f"{found.rate:g}", f"{accuracy:.1f}%"
