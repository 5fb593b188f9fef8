"""The whole story on built-in data: train, deploy, fail in the field, fine-tune, recover."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlet.analysis.layers import model_of
from circlet.data import Split
from circlet.formats import load, save
from circlet.ir import INT32, Model, Tensor, constant
from circlet.ops.tracing import Tracer
from circlet.support.files import atomic_write
from circlet.training.metrics import evaluate
from circlet.training.optimizers import Adam
from circlet.training.trainer import Trainer

CREDIT = "UCI handwritten digits, by E. Alpaydin and C. Kaynak"
TRAINING_SAMPLES = 1300
FIELD_SAMPLES = 400
EPOCHS = 12


class Scene(NamedTuple):
    story: str
    file: Path
    accuracy: float
    """Of that file, on images that it never trained on."""


def _digits() -> tuple[Split, Split]:
    with np.load(Path(__file__).with_name("digits.npz")) as data:
        order = np.random.default_rng(0).permutation(len(data["labels"]))
        x, y = data["images"][order, ..., None] / np.float32(16), data["labels"][order]
    cut = TRAINING_SAMPLES
    return Split(x[:cut], y[:cut]), Split(x[cut:], y[cut:])


def _rotated(split: Split, count: int | None = None) -> Split:
    return Split(np.rot90(np.asarray(split.x), axes=(1, 2))[:count], np.asarray(split.y)[:count])


def _untrained_cnn() -> Model:
    rng = np.random.default_rng(0)
    image = Tensor("image", (1, 8, 8, 1), unknown_axes=(0,))
    t = Tracer()

    def add(op: str, name: str, *constants: Tensor, **attrs: Any) -> None:
        t.op(op, t.nodes[-1].output if t.nodes else image, *constants, name=name, **attrs)

    def add_layer(op: str, name: str, shape: tuple[int, ...], **attrs: Any) -> None:
        weights = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        bias = constant(np.zeros(shape[0]), np.float32, f"{name}/bias")
        add(op, name, constant(weights, np.float32, f"{name}/weights"), bias, **attrs)

    relu = {"fused_activation_function": "RELU"}
    add_layer("CONV_2D", "conv1", (16, 3, 3, 1), **relu)
    add_layer("CONV_2D", "conv2", (32, 3, 3, 16), **relu)
    add("MAX_POOL_2D", "pool", filter_height=2, filter_width=2, stride_h=2, stride_w=2)
    add("RESHAPE", "flat", constant([-1, 512], INT32, "flat/shape"))
    add_layer("FULLY_CONNECTED", "logits", (10, 512))
    add("SOFTMAX", "digit")
    return model_of(t.graph([image], t.nodes[-1].outputs))


def _train(model: Model, data: Split, path: Path) -> str:
    """Train and save; returns what it took."""
    started = time.perf_counter()
    trainer = Trainer(model, optimizer=Adam(lr=3e-3))
    trainer.fit(*data, epochs=EPOCHS)
    seconds = time.perf_counter() - started
    save(trainer.model, path)
    return f"{len(data.x):,} images, {seconds:.2f} s, {trainer.plan.arena_bytes / 1024:.0f} KiB"


def play(folder: Path) -> Iterator[Scene]:
    """Runs each scene as it is asked for, leaving the model files and the data in `folder`."""
    train, test = _digits()
    deployed, adapted = folder / "deployed.tflite", folder / "adapted.tflite"

    def scene(story: str, file: Path, data: Split) -> Scene:
        return Scene(story, file, evaluate(load(file), *data)["accuracy"])

    cost = _train(_untrained_cnn(), train, deployed)
    yield scene(f"Train a small CNN ({cost})", deployed, test)
    yield scene("In the field, the sensor is turned by 90 degrees", deployed, _rotated(test))
    field = _rotated(train, FIELD_SAMPLES)
    with atomic_write(folder / "turned.npz") as file:
        x_test, y_test = map(np.asarray, _rotated(test))
        np.savez(file, x_train=field.x, y_train=np.asarray(field.y), x_test=x_test, y_test=y_test)
    cost = _train(load(deployed), field, adapted)
    yield scene(f"Fine-tune that file ({cost})", adapted, _rotated(test))
