"""The flags --report and --log."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.files import check_writable
from circlet.training.checkpoint_folder import make_folder

ReportPath = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write an HTML page with the curves, mistakes and costs."),
]
LogPath = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a line of JSON after each epoch.")
]


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:  # one of them is still to be written
        return os.path.realpath(one) == os.path.realpath(other)


def check_paths(
    report: Path | None, log: Path | None, others: Mapping[str, Path], checkpoint: Path | None
) -> None:
    """Both must be writable, and must not replace the run's `others`, which are by role."""
    taken = dict(others) | ({"checkpoint folder": checkpoint} if checkpoint else {})
    for role, path in (("report", report), ("log", log)):
        if path is None:
            continue
        for other_role, other in taken.items():
            if _is_same(path, other):
                raise circlet.OutputError(f"--{role} {path} would replace the {other_role}")
        if checkpoint and _is_same(path.parent, checkpoint):
            make_folder(checkpoint)
        check_writable(path)
        taken[role] = path


def callbacks(report: circlet.Report | None, log: Path | None) -> list[circlet.Callback]:
    wanted = [report, circlet.JsonLog(log) if log else None]
    return [callback for callback in wanted if callback]
