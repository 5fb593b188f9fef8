"""The flags --report and --log."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli.overwriting import check_output
from circlet.support.files import check_writable, is_same_file
from circlet.training.fit.run_folder import NAME, make_folder

ReportPath = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write an HTML page with the curves, mistakes and costs."),
]
LogPath = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a line of JSON after each epoch.")
]


def check_paths(
    report: Path | None,
    log: Path | None,
    others: Mapping[str, Path],
    checkpoint: Path | None,
    model: circlet.Model,
) -> None:
    """Both must be writable, and must not replace the run's `others`, which are by role."""
    taken = dict(others) | ({"checkpoint folder": checkpoint} if checkpoint else {})
    for role, path in (("report", report), ("log", log)):
        if path is None:
            continue
        for other_role, other in taken.items():
            if is_same_file(path, other):
                raise circlet.OutputError(f"--{role} {path} would replace the {other_role}")
        if checkpoint and is_same_file(path.parent, checkpoint):
            if NAME.fullmatch(path.name):
                raise circlet.OutputError(f"--{role} {path} would replace a checkpoint")
            make_folder(checkpoint)
        saved = checkpoint.glob("checkpoint-*.safetensors") if checkpoint else ()
        check_output(path, model, others["data"], checkpoint=saved)
        check_writable(path)
        taken[role] = path


def callbacks(report: circlet.Report | None, log: Path | None) -> list[circlet.Callback]:
    wanted = [report, circlet.JsonLog(log) if log else None]
    return [callback for callback in wanted if callback]
