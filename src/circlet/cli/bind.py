"""circlet bind"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.output import show_json
from circlet.formats.weights.inventory import Inventory
from circlet.ir.model import first_few
from circlet.support.text import note, show
from circlet.tools.inputs import check_output


def command(
    model_path: options.ModelPath,
    weights: Annotated[Path, typer.Option(metavar="FILE", help="A safetensors or .wof file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model to write.")],
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Join a skeleton and its weights."""
    model = circlet.bind(circlet.load(model_path, signature=signature), weights)
    check_output(output, model, is_model=True, weights=[weights])
    circlet.save(model, output)
    missing = Inventory(model).missing()
    if missing:
        note(f"{output} is still a skeleton: it lacks {first_few(missing)}")
    if as_json:
        show_json({"output": str(output), "offline": missing})
    else:
        show(f"Wrote {output}")
