"""The arguments and flags that several commands share, and reading their text."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import circlet
from circlet.support.text import parse_numbers
from circlet.tools.choices import BALANCED, HELP, LOSSES
from circlet.tools.inputs import Head, Reading

ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        help="A .tflite, .circle or .onnx file, an nnpackage, a .task or a folder of "
        "onnxruntime-genai.",
    ),
]
DataPath = Annotated[
    Path,
    typer.Argument(
        metavar="DATA",
        help="A folder of pictures, recordings, logs or texts; or an .npz, .npy, HDF5, CSV, "
        "JSON Lines, text or raw file.",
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
Threads = Annotated[
    int | None, typer.Option(metavar="N", help="How many threads to use. By default, one a core.")
]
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
ReportPath = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write an HTML page with the curves, mistakes and costs."),
]
LogPath = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a line of JSON after each epoch.")
]
ModelOutput = Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")]
CircleOutput = Annotated[
    Path, typer.Option("--output", "-o", help="The .tflite, .circle, .nnpackage or .zip.")
]


def numbers_of(flag: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else parse_numbers(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def names_of(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def loss_setting(text: str | None) -> str | list[str] | None:
    return names_of(text) if text and "," in text else text


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = [part.strip() for part in sizes.split(",")]
    if not name or not all(part.isdecimal() for part in parts):
        raise typer.BadParameter(f"{text!r} is not like NAME=1,128", param_hint="--input-shape")
    return name, tuple(map(int, parts))


def input_shapes_setting(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    return dict(map(_named_shape, texts or ()))


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets several commands share flags: a parameter that is a dataclass stands for its fields."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flat += inspect.signature(parameter.annotation).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def flattened(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])
    vars(flattened)["__signature__"] = signature
    flattened.__annotations__ = {each.name: each.annotation for each in flat}
    return flattened


def _flags_under(heading: str) -> Callable[..., Any]:
    """Makes flags that --help lists together."""

    def flag(text: str, *names: str, metavar: str | None = None) -> Any:
        return typer.Option(
            *names, help=text, show_default=False, metavar=metavar, rich_help_panel=heading
        )

    return flag


_scaling = _flags_under("Turning raw values into the model's input")
_tables = _flags_under("Labels and tables")
_signals = _flags_under("Sound and sensor logs")
_text = _flags_under("Text")
_head = _flags_under("New classes")
_step = _flags_under("The training step")
_run = _flags_under("Judging and scheduling the run")
_augment = _flags_under("Varying the training samples at random")

Masters = Annotated[str | None, _step(HELP["masters"], metavar="TYPE")]


@dataclass(frozen=True)
class ScalingFlags:
    """How raw values become the first input."""

    scale: Annotated[
        str | None, _scaling("Multiply the raw values by this, as in 1/255.", metavar="X")
    ] = None
    mean: Annotated[
        str | None,
        _scaling("Then subtract this: one number, or one for each channel.", metavar="X,..."),
    ] = None
    std: Annotated[
        str | None,
        _scaling("Then divide by this: one number, or one for each channel.", metavar="X,..."),
    ] = None
    pixels: Annotated[
        str | None,
        _scaling(
            "For pictures, the range that the model expects: 0..1, -1..1, 0..255 or imagenet.",
            metavar="RANGE",
        ),
    ] = None
    frontend: Annotated[
        str | None,
        _scaling(
            "For recordings, the features that the model expects: mlperf-kws, micro-speech, "
            "log-mel:... or waveform:...",
            metavar="NAME",
        ),
    ] = None

    def parsed(self) -> Reading:
        scale, mean, std = (
            numbers_of(f"--{name}", getattr(self, name)) for name in ("scale", "mean", "std")
        )
        return Reading(scale=scale, mean=mean, std=std, pixels=self.pixels, frontend=self.frontend)


@dataclass(frozen=True)
class DataFlags(ScalingFlags):
    """How to read DATA."""

    label: Annotated[
        str | None,
        _tables(
            "Which column or array holds the labels: a name, a column's number, first, last "
            "or none.",
            metavar="NAME",
        ),
    ] = None
    skip: Annotated[
        str | None,
        _tables("Columns, arrays, sheets, folders or files to leave out.", metavar="NAME,..."),
    ] = None
    decimal: Annotated[
        str | None, _tables("A table's decimal mark, a point or a comma.", metavar="MARK")
    ] = None
    encoding: Annotated[
        str | None, _tables("A table's or a text's encoding, such as cp1250.", metavar="NAME")
    ] = None
    class_names: Annotated[
        str | None, _tables("The classes, in the order of the model's outputs.", metavar="A,B,C")
    ] = None
    window: Annotated[
        int | None,
        _signals(
            "How many rows of a log, or samples of sound, make one input. By default, as many "
            "as the model takes.",
            metavar="N",
        ),
    ] = None
    hop: Annotated[
        int | None,
        _signals("How many rows or samples lie between the starts of two windows.", metavar="N"),
    ] = None
    channels: Annotated[
        str | None,
        _signals("Whether a flat input has a log's channels first or last.", metavar="first|last"),
    ] = None
    sample_rate: Annotated[
        float | None, _signals("A log's rows in a second, if its times do not say.", metavar="HZ")
    ] = None
    normal: Annotated[
        str | None, _tables("For an autoencoder, the labels that are no anomaly.", metavar="A,B")
    ] = None
    tokenizer: Annotated[
        str | None,
        _text("A tokenizer.json or its folder. By default, the model's.", metavar="FILE"),
    ] = None
    max_tokens: Annotated[
        int | None,
        _text("The most tokens in a sample. Plain text is cut into such pieces.", metavar="N"),
    ] = None
    truncate: Annotated[bool | None, _text("Cut a sample that is too long, not refuse it.")] = None

    def parsed(self) -> Reading:
        return replace(
            super().parsed(),
            label=self.label,
            skip=self.skip,
            class_names=names_of(self.class_names),
            decimal=self.decimal,
            encoding=self.encoding,
            window=self.window,
            hop=self.hop,
            channels=self.channels,
            sample_rate=self.sample_rate,
            normal=names_of(self.normal),
            tokenizer=self.tokenizer,
            max_tokens=self.max_tokens,
            truncate=self.truncate,
        )


@dataclass(frozen=True)
class HeadFlags:
    """Other classes for the model."""

    classes: Annotated[
        int | None, _head("Learn N classes in place of the model's own.", metavar="N")
    ] = None
    add_classes: Annotated[
        int | None, _head("Learn N more classes, and keep the old ones.", metavar="N")
    ] = None
    add_head: Annotated[
        int | None,
        _head("Learn N classes with a model that only gives embeddings.", metavar="N"),
    ] = None

    def parsed(self) -> Head:
        try:
            return Head(**vars(self))
        except circlet.SettingsError as error:
            raise typer.BadParameter(str(error)) from None


@dataclass(frozen=True)
class StepFlags:
    """What decides a training step."""

    batch_size: Annotated[int | None, _step(HELP["batch_size"], metavar="N")] = None
    lr: Annotated[float | None, _step(HELP["lr"])] = None
    optimizer: Annotated[str | None, _step(HELP["optimizer"])] = None
    momentum: Annotated[float | None, _step("The momentum of sgd.")] = None
    weight_decay: Annotated[float | None, _step("Shrinks the weights; adam becomes adamw.")] = None
    clip_norm: Annotated[float | None, _step(HELP["clip_norm"])] = None
    loss: Loss = None
    label_smoothing: Annotated[float | None, _step(HELP["label_smoothing"])] = None
    class_weights: Annotated[str | None, _step(HELP["class_weights"], metavar="1,2.5")] = None
    loss_weights: Annotated[str | None, _step(HELP["loss_weights"], metavar="1,0.1")] = None
    ignore_label: Annotated[int | None, _step(HELP["ignore_label"], metavar="N")] = None
    outputs: Annotated[str | None, _step(HELP["outputs"], metavar="NAME,...")] = None
    trainable: Annotated[str | None, _step(HELP["trainable"])] = None
    memory: Annotated[str | None, _step(HELP["memory"], metavar="SIZE")] = None
    fused_update: Annotated[bool, _step(HELP["fused_update"], "--fused-update")] = False
    seed: Annotated[int | None, _step(HELP["seed"], metavar="N")] = None

    def parsed(self) -> dict[str, Any]:
        """As keywords of `circlet.finetune`."""
        keywords = vars(self) | {
            "loss": loss_setting(self.loss),
            "outputs": names_of(self.outputs),
            "fused_update": self.fused_update or None,
            "loss_weights": numbers_of("--loss-weights", self.loss_weights),
        }
        if self.class_weights != BALANCED:
            keywords["class_weights"] = numbers_of("--class-weights", self.class_weights)
        return keywords


@dataclass(frozen=True)
class RunFlags:
    """What shapes the run, as opposed to one step."""

    validation_split: Annotated[
        float | None, _run("Hold out this share of each class, to judge by.", metavar="0.2")
    ] = None
    false_alarms: Annotated[
        float | None,
        _run(
            "The share of normal samples that an autoencoder may flag. By default, 0.01.",
            metavar="X",
        ),
    ] = None
    patience: Annotated[
        int | None, _run("Stop after N epochs without a better score.", metavar="N")
    ] = None
    keep_best: Annotated[
        bool | None,
        _run(
            "By default the best weights are written; or nothing, with status 3, if none beat "
            "MODEL. With --no-keep-best, the last epoch is written whatever it scores.",
            "--keep-best/--no-keep-best",
        ),
    ] = None
    schedule: Annotated[
        str | None, _run("How the rate falls: cosine, step, or step:EPOCHS:FACTOR.")
    ] = None
    warmup: Annotated[
        float | None, _run("For how long the rate first rises from 0.", metavar="EPOCHS")
    ] = None
    flip: Annotated[str | None, _augment("Mirror pictures: horizontal, vertical or both.")] = None
    shift: Annotated[
        int | None,
        _augment("Move by up to N pixels, time steps, or milliseconds of sound.", metavar="N"),
    ] = None
    noise: Annotated[float, _augment("Add noise of this standard deviation.")] = 0.0
    gain: Annotated[
        float | None, _augment("Make recordings up to this much louder or softer.", metavar="DB")
    ] = None
    background: Annotated[
        str | None,
        _augment("Mix recordings with those in PATH; or synthetic, or none.", metavar="PATH"),
    ] = None
    snr: Annotated[
        float | None, _augment("Keep that background at least this much softer.", metavar="DB")
    ] = None
