"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from circlet.training.step.losses import LOSSES

ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite, .circle or .onnx file, or an nnpackage.")
]
DataPath = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="An .npz, .npy, HDF5, CSV or raw file, or a folder of images."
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
