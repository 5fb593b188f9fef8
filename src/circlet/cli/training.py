"""The commands that train, and what they show meanwhile: train and demo."""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Self

import typer

import circlet
from circlet.cli import flags
from circlet.cli.flags import DataFlags, HeadFlags, RunFlags, StepFlags, with_groups
from circlet.cli.output import show_json, show_table
from circlet.demo import CREDIT, play
from circlet.support.files import atomic_folder
from circlet.support.text import format_bytes, format_metric, format_metrics, show
from circlet.tools import choices
from circlet.tools.model_files import base_written_with
from circlet.tools.tuning import (
    Entries,
    KernelTime,
    Observer,
    Plan,
    Result,
    notable_settings,
    sentences,
)

NOT_BETTER = 3
ORIGINS = {
    "argument": "command line",
    "model": "model's Circle+",
    "default": "default",
    "checkpoint": "checkpoint",
    "chosen": "chosen",
}
COLUMN_WIDTH = 9
SECONDS_PER_FRAME = 0.1
COSTLIEST_LAYERS = 12
HEADINGS = ("ms", "share", "GFLOP/s", "bytes", "calls")


@with_groups
def train(
    model: flags.ModelPath,
    data: flags.DataPath,
    output: flags.ModelOutput,
    reading: DataFlags,
    head: HeadFlags,
    step: StepFlags,
    run: RunFlags,
    epochs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=choices.HELP["epochs"])
    ] = None,
    threads: flags.Threads = None,
    checkpoint: Annotated[
        str | None,  # as a Path, an empty DIR would mean the current folder
        typer.Option(metavar="DIR", help="Save the run here as it goes, and resume it from here."),
    ] = None,
    checkpoint_seconds: Annotated[
        float, typer.Option(min=0, metavar="S", help="The seconds between checkpoints.")
    ] = choices.DEFAULT_SECONDS,
    report: flags.ReportPath = None,
    log: flags.LogPath = None,
    signature: flags.Signature = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Afterwards, show where a step's time goes.")
    ] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Fine-tune a model, and write a file that its stock runtime runs.

    Most jobs need only the flags under Options. Circlet chooses the rate, the epochs and the rest.
    """
    with _ProgressBar() as bar:
        result = circlet.finetune(
            model,
            data,
            output=output,
            signature=signature,
            **vars(reading.parsed()),
            **vars(head.parsed()),
            **step.parsed(),
            **vars(run),
            epochs=epochs,
            threads=threads,
            checkpoint=checkpoint,
            checkpoint_seconds=checkpoint_seconds,
            report=report,
            log=log,
            profile=profile,
            callbacks=[bar] if as_json else [bar, _RunTable()],
        )
    if as_json:
        show_json(_as_json(result, output))
    if not result.improved:
        raise typer.Exit(NOT_BETTER)
    if as_json:
        return
    show(f"After, on the {result.scored_on} data: {format_metrics(result.after)}")
    for remark in result.remarks:
        show(remark)
    best = result.history.best_epoch
    is_from_best = best and run.keep_best is not False and not result.has_learned_held_out
    show(f"Wrote {output}" + (f", from epoch {best}" if is_from_best else ""))
    if base := base_written_with(output):
        show(f"Wrote its base {base}")
    if report:
        show(f"Wrote {report}")
    if profile:
        _show_profile(result.profile)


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
        if result.model.card.threshold is not None:
            plain["threshold"] = result.model.card.threshold
        plain["has_learned_held_out"] = result.has_learned_held_out
    else:
        plain["refusal"] = result.refusal
    if result.profile:
        plain["profile"] = list(map(asdict, result.profile))
    return plain


class _RunTable(Observer):
    """Prints the settings, and then a row as each epoch ends."""

    _started = 0.0
    _columns: Sequence[str] = ()

    def on_start(
        self, recipe: Entries, plan: Plan, before: Mapping[str, float], scored_on: str
    ) -> None:
        count, arena = plan.weight_count, format_bytes(plan.arena_bytes)
        show(f"Training {count:,} weights, in an arena of {arena}")
        show_table(
            ("", name, f"({ORIGINS[entry['from']]})", str(entry["value"]))
            for name, entry in notable_settings(recipe).items()
        )
        for sentence in sentences(recipe):
            show(sentence)
        show(f"Before, on the {scored_on} data: {format_metrics(before)}")
        self._started = time.perf_counter()

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        now = time.perf_counter()
        cells = {name: format_metric(name, value) for name, value in metrics.items()}
        cells = {"epoch": str(epoch), **cells, "seconds": f"{now - self._started:.2f}"}
        if not self._columns:
            self._columns = list(cells)
            self._show_row(self._columns)
        self._show_row([cells.get(name, "") for name in self._columns])
        self._started = now

    def _show_row(self, cells: Sequence[str]) -> None:
        widths = [max(len(name), COLUMN_WIDTH) for name in self._columns]
        show("  ".join(map(str.rjust, cells, widths)))


class _ProgressBar(Observer):
    """A bar for the search or the current epoch, if standard error is a terminal."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._is_shown, self._next_frame = sys.stderr.isatty(), 0.0

    def on_search(self, stage: str) -> None:
        if self._is_shown:
            self._draw(stage, 0, None)

    def on_start(
        self, recipe: Entries, plan: Plan, before: Mapping[str, float], scored_on: str
    ) -> None:
        self._clear()

    def on_step(self, done: int, total: int, loss: float) -> None:
        if self._is_shown and time.monotonic() >= self._next_frame:
            self._next_frame = time.monotonic() + SECONDS_PER_FRAME
            self._draw(f"loss {loss:9.4g}", done, total)

    def _draw(self, text: str, done: int, total: int | None) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import Progress

            # No refresh thread: it would take a core from the kernels.
            self._bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
            self._bar.add_task("", total=total)
            self._bar.start()
        task = self._bar.task_ids[0]
        self._bar.update(task, completed=done, description=text, refresh=True)

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        self._clear()

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._clear()


def _cells(rows: Sequence[KernelTime], total: float) -> tuple[str, ...]:
    seconds = max(sum(row.seconds for row in rows), 1e-12)
    return (
        f"{1e3 * seconds:.3f}",
        f"{seconds / total:.1%}",
        f"{sum(row.flops for row in rows) / seconds / 1e9:.1f}",
        format_bytes(round(sum(row.bytes for row in rows))),
        f"{sum(row.calls for row in rows):.0f}",
    )


def _show_profile(rows: Sequence[KernelTime]) -> None:
    total = sum(row.seconds for row in rows)
    by_kernel = defaultdict(list)
    for row in rows:
        by_kernel[row.kernel].append(row)
    kernels = sorted(by_kernel, key=lambda name: -sum(row.seconds for row in by_kernel[name]))
    show(f"A step spends {1e3 * total:.3f} ms in kernels:")
    show_table([(*HEADINGS, "kernel"), *((*_cells(by_kernel[k], total), k) for k in kernels)])
    show("The costliest, by layer:")
    layers = [(*_cells([row], total), row.kernel, row.layer) for row in rows[:COSTLIEST_LAYERS]]
    show_table([(*HEADINGS, "kernel", "layer"), *layers])


def demo(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder to keep the models and the data in."),
    ] = None,
) -> None:
    """Train a model, watch it fail on a turned sensor, and fine-tune the saved file."""
    target = choices.host_target()
    show(f"Data: {CREDIT}. Kernels: {target.isa.name}, threads: {target.threads}.")
    with atomic_folder(output) if output else tempfile.TemporaryDirectory() as folder:
        for number, scene in enumerate(play(Path(folder)), 1):
            show()
            show(f"{number}. {scene.story}.")
            show(f"   {scene.file.name} gets {scene.accuracy:.1%} of unseen images right.")
    show()
    show("Now yours: circlet train MODEL.tflite DATA.npz -o OUT.tflite")
