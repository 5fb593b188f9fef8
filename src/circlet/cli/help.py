"""What Circlet adds to Typer's --help."""

from typing import Any

from typer.core import TyperCommand

PROGRAM = "circlet"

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
        "Learn ten new classes, and write a report": (
            "train model.tflite data.npz -o tuned.tflite \\\n--classes 10 --report run.html"
        ),
        "Learn one more class from a table, and never write a worse model": (
            "train model.tflite signs.csv -o tuned.tflite \\\n--add-classes 1"
        ),
        "From a folder of images with a subfolder for each class": (
            "train model.tflite photos -o tuned.tflite \\\n--classes 3 --flip horizontal --shift 4"
        ),
        "A language model, from chats or from prompts and completions": (
            "train llm/model.onnx chats.jsonl -o tuned/model.onnx"
        ),
        "Train the last two layers within a memory budget": (
            "train model.tflite data.npz -o tuned.tflite \\\n--trainable last:2 --memory 256KiB"
        ),
        "A long run, which the same command resumes": (
            "train model.tflite data.npz -o tuned.tflite \\\n"
            "--epochs 50 --checkpoint run --log run.jsonl"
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


def epilog(command: str) -> str:
    lines = ["Examples:"]
    for purpose, arguments in EXAMPLES[command].items():
        lines += ["", f"# {purpose}", *f"{PROGRAM} {arguments}".splitlines()]
    return "\n\n".join(lines)  # Typer joins the lines of a paragraph


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Click 8.5 discards an argument's help under the older Typer that Flower requires."""
        parameter: Any
        for parameter in self.params:
            if parameter.param_type_name == "argument":
                parameter.help = self.callback.__annotations__[parameter.name].__metadata__[0].help
        super().format_help(ctx, formatter)
