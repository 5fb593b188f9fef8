"""circlet train"""

import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import circlet
from circlet.cli import options, recording
from circlet.cli.data_flags import DataFlags
from circlet.cli.groups import with_groups
from circlet.cli.head_flags import HeadFlags
from circlet.cli.output import format_metrics, show_json, show_table
from circlet.cli.overwriting import check_output
from circlet.cli.profile_table import show_profile
from circlet.cli.progress import EpochTable, ProgressBar
from circlet.cli.run_flags import Parts, RunFlags
from circlet.cli.step_flags import StepFlags
from circlet.formats import check_savable
from circlet.formats.circle import signatures_of
from circlet.quant.rounding import rounded_model
from circlet.support.errors import SettingsError, named_errors
from circlet.support.files import write_or_rescue
from circlet.support.text import format_bytes, note, show
from circlet.training.fit.loop import is_better, is_plainly_worse
from circlet.training.fit.resumption import run_settings
from circlet.training.fit.run_folder import (
    DEFAULT_SECONDS,
    explaining_divergence,
    folder_path,
    make_folder,
    saved_setup,
)
from circlet.training.rescoring import score_like
from circlet.training.settings import AUTO, Settings, arguments_of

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
    original = circlet.load(model_path, signature=signature)
    model = head.applied(original)
    settings, arguments = step.settings(model, epochs), step.arguments(model)
    folder = None if checkpoint is None else folder_path(checkpoint)
    if folder is not None:
        _prepare_folder(folder, output)
        settings = run_settings(model, settings, folder)
        arguments = arguments_of(settings)
        settings = _with_saved_seed(settings, folder)
    check_savable(model, output)
    check_output(output, original, data_path, is_model=True)
    files = {"model": model_path, "data": data_path, "output": output}
    recording.check_paths(report, log, files, folder, original)
    data = reading.load(data_path, model)
    model = head.named(model, data)
    trainer = circlet.Trainer(model, threads=threads, **arguments)
    parts = run.parts(data, settings.seed)

    with named_errors(f"{data_path}, training data"):
        trainer.fit(*parts.training, epochs=0)  # checks the data, which may settle settings
    with named_errors(f"{data_path}, {parts.scored_name} data"):
        before = trainer.evaluate(*parts.scored)
    scored_on = f"{parts.scored_name} data"
    page = circlet.Report(report, trainer, *parts.scored, scored_on=scored_on) if report else None
    if not as_json:
        _show_setup(trainer, settings)
        show(f"Before, on the {parts.scored_name} data: {format_metrics(before)}")
    with ProgressBar() as bar:
        shown_by = [bar] if as_json else [bar, EpochTable()]
        history = trainer.fit(
            *parts.training,
            settings.epochs,
            parts.validation,
            callbacks=[*shown_by, *recording.callbacks(page, log)],
            checkpoint=folder,
            checkpoint_seconds=checkpoint_seconds,
            **run.arguments(),
        )
    results: dict[str, Any] = {
        "output": None,
        "settings": _settings_report(trainer, settings),
        "scored_on": parts.scored_name,
        "before": before,
        "history": history,
        "best_epoch": history.best_epoch,
    }
    with explaining_divergence(folder):
        # A last step that diverged must not reach the file either.
        reached = trainer.evaluate(*parts.scored, metrics=["samples"])
        refusal = None
        if run.keep_best and not all(_beats(m, trainer, parts) for m in _rivals(original, model)):
            refusal = f"No epoch beat {model_path} on the validation data, so nothing was written"
        elif run.keep_best is None and is_plainly_worse(reached, before, reached.pop("samples")):
            refusal = (
                f"Training made the model worse on the {scored_on}, from {format_metrics(before)} "
                f"to {format_metrics(reached)}, so nothing was written; try another --lr or more "
                "--epochs, or write it all the same with --no-keep-best"
            )
        if refusal:
            note(refusal)
            if as_json:
                show_json(results)
            raise typer.Exit(NOT_BETTER)
        write_or_rescue(partial(circlet.save, trainer.model), output)

    # The file may round the weights, so it is the file that gets scored.
    saved = circlet.load(output, signature=signatures_of(model)[1])
    after = score_like(trainer, saved, *parts.scored)
    # A run that had finished before has no curves to replace its report with.
    if page and report and (history["loss"] or not report.exists()):
        shown = {name: entry["value"] for name, entry in results["settings"].items()}
        best_epoch = history.best_epoch if run.keep_best else None
        page.write(history, model=saved, best_epoch=best_epoch, settings=files | shown)
    times = trainer.profile(*parts.training) if profile else []
    if as_json:
        results |= {"output": str(output), "after": after}
        show_json(results | ({"profile": list(map(asdict, times))} if profile else {}))
        return
    show(f"After, on the {parts.scored_name} data: {format_metrics(after)}")
    show(f"Wrote {output}" + (f", from epoch {history.best_epoch}" if run.keep_best else ""))
    if report:
        show(f"Wrote {report}")
    if profile:
        show_profile(times)


def _rivals(original: circlet.Model, start: circlet.Model) -> list[circlet.Model]:
    """A new head of the same size must also beat the one that it replaces."""
    shapes = [[tensor.shape for tensor in model.outputs] for model in (original, start)]
    return (
        [start, original]
        if original.graph is not start.graph and shapes[0] == shapes[1]
        else [start]
    )


def _beats(first: circlet.Model, trainer: circlet.Trainer, parts: Parts) -> bool:
    """As the files would: rounding to their types can undo a small gain."""
    assert parts.validation is not None
    models = map(rounded_model, (trainer.model, first))
    return is_better(*(score_like(trainer, model, *parts.validation) for model in models))


def _prepare_folder(folder: Path, output: Path) -> None:
    """Refuse a clash with the output, and make the folder early if the output depends on it."""
    real_folder, real_output = Path(os.path.realpath(folder)), Path(os.path.realpath(output))
    if real_folder.is_relative_to(real_output):
        raise SettingsError(f"--checkpoint {folder} must lie outside the output, {output}")
    if real_folder.is_relative_to(real_output.parent) and not real_output.parent.exists():
        make_folder(folder)


def _with_saved_seed(settings: Settings, folder: Path) -> Settings:
    saved = saved_setup(folder)
    seed = saved.settings["seed"] if saved else settings.seed
    if seed == settings.seed:
        return settings
    return replace(settings, seed=seed, sources={**settings.sources, "seed": "checkpoint"})


def _settings_report(trainer: circlet.Trainer, settings: Settings) -> dict[str, dict[str, Any]]:
    values = settings.as_dict() | {"loss": ", ".join(trainer.losses)}
    if settings.trainable == AUTO:
        chosen = trainer.settings.as_dict()["trainable"]
        values["trainable"] = chosen if isinstance(chosen, str) else ",".join(map(str, chosen))
    return {
        name: {"value": values[name], "from": origin} for name, origin in settings.sources.items()
    }


def _show_setup(trainer: circlet.Trainer, settings: Settings) -> None:
    count, arena = trainer.plan.weight_bytes // 4, format_bytes(trainer.plan.arena_bytes)
    show(f"Training {count:,} weights, in an arena of {arena}")
    show_table(
        ("", name, f"({ORIGINS[entry['from']]})", str(entry["value"]))
        for name, entry in _settings_report(trainer, settings).items()
        if entry["from"] != "default" or entry["value"]
    )
