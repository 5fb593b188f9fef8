"""circlet restore"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.output import show_json
from circlet.text import show


def command(
    model_path: options.ModelPath,
    slots: Annotated[
        list[Path], typer.Argument(metavar="SLOT...", help="The slots, or a dump that holds both.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    trainable: options.Trainable = None,
    classes: options.Classes = None,
    weights: options.Weights = None,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Turn a checkpoint of exported C into a model file. Give the export's settings."""
    model = options.load_with_head(model_path, weights, signature, classes)
    circlet.save(circlet.restore(model, slots, trainable), output)
    if as_json:
        show_json({"output": str(output)})
    else:
        show(f"Wrote {output}")
