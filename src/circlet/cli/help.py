"""What Circlet adds to Typer's --help."""

from copy import copy
from textwrap import indent
from typing import Any

from typer import echo
from typer.core import TyperCommand, TyperGroup

from circlet.support.text import first_few

PROGRAM = "circlet"

FIRST_FLAGS = {
    "train": (
        "--output --classes --add-classes --pixels --frontend --label --memory --checkpoint "
        "--report"
    ),
    "plan": "--target --trainable --memory --classes --batch-size",
    "export-c": (
        "--output --target --data --classes --trainable --memory --flash --frontend --pixels "
        "--library"
    ),
}
"""For commands with many flags, the few that most jobs need, in the order of --help."""
OTHER_FLAGS = "More options"

EXAMPLES: dict[str, dict[str, str]] = {
    PROGRAM: {
        "See it work, on built-in data": "demo",
        "Find out whether your model can train": "inspect model.tflite",
        "Fine-tune it": "train model.tflite data.npz -o tuned.tflite",
        "Read about a command": "train --help",
    },
    "demo": {
        "Watch it": "demo",
        "Keep the model files": "demo -o demo-models",
    },
    "inspect": {
        "List the layers, and anything that cannot run or train": "inspect model.tflite",
        "The same, for a script": "inspect model.tflite --json",
    },
    "run": {"Save the model's answers": "run model.tflite data.npz -o answers.npz"},
    "train": {
        "Fine-tune, with no tuning by hand": "train model.tflite data.npz -o tuned.tflite",
        "Three new classes, from a folder of pictures for each, with a report": (
            "train model.tflite photos -o tuned.tflite \\\n--classes 3 --report run.html"
        ),
        "Ten new keywords, from a folder of recordings for each": (
            "train model.tflite recordings -o tuned.tflite \\\n--classes 10 --frontend mlperf-kws"
        ),
        "One more class, from a table": (
            "train model.tflite signs.csv -o tuned.tflite --add-classes 1"
        ),
        "A language model, from chats or from prompts and completions": (
            "train llm/model.onnx chats.jsonl -o tuned/model.onnx"
        ),
        "Within a memory budget, as a run that the same command resumes": (
            "train model.tflite data.npz -o tuned.tflite \\\n--memory 256KiB --checkpoint run"
        ),
    },
    "eval": {
        "Accuracy, and each class's precision and recall": "eval model.tflite data.npz",
        "Top-3 accuracy too, for a script": "eval model.tflite data.npz --top-k 3 --json",
    },
    "plan": {
        "What training all weights takes": "plan model.tflite",
        "The last layer only, on a microcontroller": (
            "plan model.tflite --trainable last:1 --target cortex-m4"
        ),
    },
    "export-c": {
        "A project for this machine, with data to try it on": (
            "export-c model.tflite -o project --data data.npz"
        ),
        "For a microcontroller": (
            "export-c model.tflite -o firmware --target cortex-m4 \\\n"
            "--trainable last:1 --memory 64KiB"
        ),
        "A library for your own firmware": (
            "export-c model.tflite -o my_model --library --trainable last:1"
        ),
    },
    "restore": {
        "From the two slots of an export that trained the last layer": (
            "restore model.tflite slot0.bin slot1.bin -o tuned.tflite \\\n--trainable last:1"
        ),
    },
    "config": {
        "Store settings": "config model.circle settings.json -o plus.circle",
        "Show them": "config plus.circle",
    },
    "optimize": {
        "Run every pass, and check the result": "optimize model.tflite -o faster.tflite",
        "List the passes": "optimize --list",
    },
    "convert": {
        "From TFLite to Circle": "convert model.tflite -o model.circle",
        "From ONNX, fixing an input's unknown sizes": (
            "convert encoder.onnx -o encoder.tflite --input-shape ids=1,128"
        ),
    },
    "quantize": {
        "All in int8": "quantize model.tflite data.npz -o int8.tflite",
        "With float inputs and outputs": "quantize model.tflite data.npz -o int8.tflite --float-io",
    },
    "strip": {
        "Move the weights to a file of their own": (
            "strip model.tflite -o skeleton.tflite --weights w.safetensors"
        ),
    },
    "bind": {
        "Put them back in": "bind skeleton.tflite --weights w.safetensors -o whole.tflite",
    },
    "compat": {
        "A tool's own flags": "compat onert_train --help",
        "Run a model as onert_run does": (
            "compat onert_run model.circle --load in.h5 --dump out.h5"
        ),
    },
}


def _show_examples(command: str) -> None:
    """Not as an epilog, whose lines one release of Typer joins and another spreads out."""
    lines = ["Examples:"]
    for purpose, arguments in EXAMPLES[command].items():
        lines += ["", f"# {purpose}", *f"{PROGRAM} {arguments}".splitlines()]
    echo(indent("\n".join(["", *lines]), " "))


def _hide_types_of_switches(parameters: list[Any]) -> None:
    """Newer releases of Typer write <bool> beside them, as if they took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""


def _with_first_flags(parameters: list[Any], first: list[str]) -> list[Any]:
    """Typer lists the flags without a heading first, and then each heading as it turns up."""
    shown = list(map(copy, parameters))
    by_flag = {flag: parameter for parameter in shown for flag in parameter.opts}
    leading = [by_flag[flag] for flag in first]
    others = [parameter for parameter in shown if parameter not in leading]
    for parameter in leading:
        parameter.rich_help_panel = None
    for parameter in others:
        if parameter.param_type_name == "option":
            parameter.rich_help_panel = parameter.rich_help_panel or OTHER_FLAGS
    others.sort(key=lambda parameter: parameter.rich_help_panel == OTHER_FLAGS)
    return leading + others


class Command(TyperCommand):
    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Click would print spare arguments as they are, and a shell may take them from files."""
        if (spare := super().parse_args(ctx, args)) and not ctx.resilient_parsing:
            ctx.fail(f"Got unexpected extra argument(s): {first_few(spare)}")
        return spare

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_types_of_switches(self.get_params(ctx))
        shown = copy(self)
        parameter: Any
        for parameter in shown.params:
            # Click 8.5 discards an argument's help under the older Typer that Flower requires.
            if parameter.param_type_name == "argument":
                parameter.help = self.callback.__annotations__[parameter.name].__metadata__[0].help
        if self.name in FIRST_FLAGS:
            shown.params = _with_first_flags(self.params, FIRST_FLAGS[self.name].split())
        TyperCommand.format_help(shown, ctx, formatter)
        _show_examples(str(self.name))


class Program(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_types_of_switches(self.get_params(ctx))
        super().format_help(ctx, formatter)
        _show_examples(PROGRAM)
