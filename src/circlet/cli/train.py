"""circlet train"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import circlet
from circlet.cli import options, recording
from circlet.cli.data_flags import DataFlags
from circlet.cli.groups import with_groups
from circlet.cli.head_flags import HeadFlags
from circlet.cli.output import show_json, show_table
from circlet.cli.profile_table import show_profile
from circlet.cli.progress import EpochTable, ProgressBar
from circlet.cli.run_flags import RunFlags
from circlet.cli.step_flags import StepFlags
from circlet.support.text import format_bytes, show
from circlet.tools.finetune import Observer, Recipe, Result
from circlet.training.fit.run_folder import (
    DEFAULT_SECONDS,
)
from circlet.training.metrics import format_metrics
from circlet.training.settings import Settings
from circlet.training.step.plan import Plan

NOT_BETTER = 3
ORIGINS = {
    "argument": "command line",
    "model": "model's Circle+",
    "default": "default",
    "checkpoint": "checkpoint",
}


@with_groups
def command(
    model_path: options.ModelPath,
    data_path: options.DataPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    reading: DataFlags,
    head: HeadFlags,
    step: StepFlags,
    run: RunFlags,
    epochs: Annotated[
        int | None,
        typer.Option(min=1, help="Passes over the data.", show_default=str(Settings.epochs)),
    ] = None,
    threads: options.Threads = None,
    checkpoint: Annotated[
        str | None,  # as a Path, an empty DIR would mean the current folder
        typer.Option(metavar="DIR", help="Save the run here as it goes, and resume it from here."),
    ] = None,
    checkpoint_seconds: Annotated[
        float, typer.Option(min=0, help="Between checkpoints within an epoch.")
    ] = DEFAULT_SECONDS,
    report: recording.ReportPath = None,
    log: recording.LogPath = None,
    signature: options.Signature = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Afterwards, show where a step's time goes.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Fine-tune a model, and write a file that its stock runtime runs."""
    with ProgressBar() as bar:
        result = circlet.finetune(
            model_path,
            data_path,
            output=output,
            signature=signature,
            **vars(reading.reading()),
            **vars(head),
            **step.keywords(),
            **vars(run),
            epochs=epochs,
            threads=threads,
            checkpoint=checkpoint,
            checkpoint_seconds=checkpoint_seconds,
            report=report,
            log=log,
            profile=profile,
            callbacks=[bar] if as_json else [bar, _Setup(), EpochTable()],
        )
    if as_json:
        show_json(_as_json(result, output))
    if not result.improved:
        raise typer.Exit(NOT_BETTER)
    if as_json:
        return
    show(f"After, on the {result.scored_on} data: {format_metrics(result.after)}")
    show(f"Wrote {output}" + (f", from epoch {result.history.best_epoch}" if run.keep_best else ""))
    if report:
        show(f"Wrote {report}")
    if profile:
        show_profile(result.profile)


def _as_json(result: Result, output: Path) -> dict[str, Any]:
    plain: dict[str, Any] = {
        "output": None,
        "settings": result.recipe,
        "scored_on": result.scored_on,
        "before": result.before,
        "history": result.history,
        "best_epoch": result.history.best_epoch,
    }
    if result.improved:
        plain |= {"output": str(output), "after": result.after}
    if result.profile:
        plain["profile"] = list(map(asdict, result.profile))
    return plain


class _Setup(Observer):
    def on_start(
        self, recipe: Recipe, plan: Plan, before: Mapping[str, float], scored_on: str
    ) -> None:
        count, arena = plan.weight_bytes // 4, format_bytes(plan.arena_bytes)
        show(f"Training {count:,} weights, in an arena of {arena}")
        show_table(
            ("", name, f"({ORIGINS[entry['from']]})", str(entry["value"]))
            for name, entry in recipe.items()
            if entry["from"] != "default" or entry["value"]
        )
        show(f"Before, on the {scored_on} data: {format_metrics(before)}")
