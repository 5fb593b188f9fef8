"""The flags --report and --log."""

from pathlib import Path
from typing import Annotated

import typer

ReportPath = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write an HTML page with the curves, mistakes and costs."),
]
LogPath = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a line of JSON after each epoch.")
]
