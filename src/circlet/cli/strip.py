"""circlet strip"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.output import show_json
from circlet.formats import save_stripped
from circlet.support.text import format_bytes, show


def command(
    model_path: options.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The skeleton to write.")],
    weights: Annotated[
        Path, typer.Option(metavar="FILE", help="The .safetensors or .wof file to write.")
    ],
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Split a model into a small skeleton and a weights file."""
    names = save_stripped(circlet.load(model_path, signature=signature), output, weights)
    size = weights.stat().st_size
    if as_json:
        written = {"output": str(output), "weights": str(weights), "weights_bytes": size}
        show_json({**written, "offline": names})
    else:
        show(f"Wrote {output}, and its {len(names)} weights to {weights} ({format_bytes(size)})")
