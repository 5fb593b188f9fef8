"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.training.losses import LOSSES
from circlet.training.optimizers import OPTIMIZERS, Optimizer
from circlet.training.settings import Settings

ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite or .circle file, or an nnpackage.")
]
DataPath = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="An .npz with x and y, or with x_train, y_train, x_test and y_test."
    ),
]
Loss = Annotated[
    str | None,
    typer.Option(
        help=f"One of {', '.join(LOSSES)}; or one per output, with commas. "
        "By default the model's last operator and the labels decide."
    ),
]
Signature = Annotated[
    str | None, typer.Option(metavar="KEY", help="Which of the model's signatures to use.")
]
Threads = Annotated[int | None, typer.Option(help="By default, every core available.")]
NhwcInputs = Annotated[
    bool, typer.Option("--nhwc-inputs", help="Change inputs of four axes from NCHW to NHWC.")
]
NhwcOutputs = Annotated[
    bool, typer.Option("--nhwc-outputs", help="Change outputs of four axes from NCHW to NHWC.")
]
NoCompare = Annotated[
    bool, typer.Option("--no-compare", help="Do not check the result on random input.")
]
BatchSize = Annotated[
    int | None, typer.Option(help="Samples per update.", show_default=str(Settings.batch_size))
]
LearningRate = Annotated[
    float | None, typer.Option(help="The learning rate.", show_default=str(Optimizer.lr))
]
OptimizerName = Annotated[
    str | None,
    typer.Option(help=f"One of {', '.join(OPTIMIZERS)}.", show_default=Settings().optimizer.name),
]
Momentum = Annotated[float | None, typer.Option(help="For sgd.")]
Trainable = Annotated[
    str | None,
    typer.Option(
        help="all, bias, last:N, layer:N, lora:RANK, auto, or weight names with * and ?; several "
        "with commas. Add @bias, @frozen or a share of the channels, as in last:4@0.25.",
        show_default=str(Settings.trainable),
    ),
]
Classes = Annotated[
    int | None, typer.Option(help="Replace the last layer by a new one with this many classes.")
]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The most RAM that a step may use, as in 256KiB.")
]
FusedUpdate = Annotated[
    bool,
    typer.Option(
        "--fused-update",
        help="At batch size 1, update each layer as soon as its gradient is known.",
    ),
]
Seed = Annotated[
    int | None, typer.Option(help="For shuffling and LoRA.", show_default=str(Settings.seed))
]
SampleData = Annotated[
    Path | None,
    typer.Option(
        "--data", metavar="DATA", help="Decides the loss, and what --trainable auto picks."
    ),
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=1,128", help="Fix an input's unknown sizes. Can be repeated."),
]
Weights = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The weights of a skeleton: safetensors or .wof."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def load_with_head(
    path: Path, weights: Path | None, signature: str | None, classes: int | None
) -> circlet.Model:
    model = circlet.load(path, weights, signature=signature)
    return model if classes is None else circlet.replace_head(model, classes)


def loss_setting(text: str | None) -> str | list[str] | None:
    return [name.strip() for name in text.split(",")] if text and "," in text else text


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = [part.strip() for part in sizes.split(",")]
    if not name or not all(part.isdecimal() for part in parts):
        raise typer.BadParameter(f"{text!r} is not like NAME=1,128", param_hint="--input-shape")
    return name, tuple(map(int, parts))


def input_shapes_setting(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    return dict(map(_named_shape, texts or ()))
