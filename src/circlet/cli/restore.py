"""circlet restore"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.groups import names_of, with_groups
from circlet.cli.head_flags import HeadFlags
from circlet.cli.output import show_json
from circlet.data.labels import known_names
from circlet.support.text import show
from circlet.tools.inputs import check_output


@with_groups
def command(
    model_path: options.ModelPath,
    slots: Annotated[
        list[Path], typer.Argument(metavar="SLOT...", help="The slots, or a dump that holds both.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    head: HeadFlags,
    trainable: Annotated[str | None, typer.Option(help="As the export had it.")] = None,
    class_names: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="As the export had them.")
    ] = None,
    weights: options.Weights = None,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Turn a checkpoint of exported C into a model file. Give the export's settings."""
    model = head.applied(circlet.load(model_path, weights, signature=signature))
    check_output(output, model, is_model=True, checkpoint=slots, weights=[weights])
    model = circlet.with_class_names(model, known_names(model, names_of(class_names)))
    circlet.save(circlet.restore(model, slots, trainable), output)
    if as_json:
        show_json({"output": str(output)})
    else:
        show(f"Wrote {output}")
