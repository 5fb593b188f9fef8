"""circlet config"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.output import show_json
from circlet.support.text import note, show
from circlet.tools.inputs import check_output


def command(
    model_path: options.ModelPath,
    settings: Annotated[
        Path | None, typer.Argument(metavar="SETTINGS", help="JSON, in circle_plus_gen's form.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The Circle+ file to write.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a model's Circle+ training settings, or store new ones."""
    if (settings is None) != (output is None):
        raise typer.BadParameter("to store settings, give both SETTINGS.json and -o")
    model = circlet.load(model_path)
    if settings and output:
        check_output(output, model, is_model=True, settings=[settings])
        model = circlet.configure(model, settings)
        circlet.save(model, output)
        note(f"Wrote {output}")
    stored = circlet.configuration(model)
    if stored or as_json:
        show_json(stored)
    else:
        show(f"{model_path} has no training settings.")
