"""circlet train"""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import circlet
from circlet.cli import options, recording
from circlet.cli.output import format_metrics, show_json, show_table
from circlet.cli.profile_table import show_profile
from circlet.cli.progress import EpochTable, ProgressBar
from circlet.errors import SettingsError, named_errors
from circlet.formats import check_savable
from circlet.formats.circle import signatures_of
from circlet.text import format_bytes, show
from circlet.training.checkpoint_folder import (
    explaining_divergence,
    folder_path,
    make_folder,
    saved_settings,
)
from circlet.training.checkpointing import DEFAULT_SECONDS
from circlet.training.settings import AUTO, Settings, resolve_settings

ORIGINS = {
    "argument": "command line",
    "model": "model's Circle+",
    "default": "default",
    "checkpoint": "checkpoint",
}


def command(
    model_path: options.ModelPath,
    data_path: options.DataPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    epochs: Annotated[
        int | None,
        typer.Option(min=1, help="Passes over the data.", show_default=str(Settings.epochs)),
    ] = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    optimizer: options.OptimizerName = None,
    momentum: options.Momentum = None,
    loss: options.Loss = None,
    trainable: options.Trainable = None,
    classes: options.Classes = None,
    memory: options.Memory = None,
    fused_update: options.FusedUpdate = False,
    threads: options.Threads = None,
    seed: options.Seed = None,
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
    model = options.load_with_head(model_path, None, signature, classes)
    given: dict[str, Any] = {
        "loss": options.loss_setting(loss),
        "batch_size": batch_size,
        "trainable": trainable,
        "memory": memory,
        "fused_update": fused_update or None,
        "seed": seed,
    }
    settings = resolve_settings(
        model, optimizer=optimizer, lr=lr, momentum=momentum, epochs=epochs, **given
    )
    folder = None if checkpoint is None else folder_path(checkpoint)
    if folder is not None and settings.trainable == AUTO:  # a resumed run keeps its choice
        given["trainable"] = saved_settings(folder).get("trainable", AUTO)
    trainer = circlet.Trainer(model, optimizer=settings.optimizer, threads=threads, **given)
    if folder is not None:
        _prepare_folder(folder, output)
        settings = _with_saved_seed(settings, folder)
    check_savable(model, output)
    files = {"model": model_path, "data": data_path, "output": output}
    recording.check_paths(report, log, files, folder)
    data = circlet.load_data(data_path)
    train, scored = data.for_training(), data.for_evaluation()
    part = "test" if data.test else "training"

    with named_errors(f"{data_path}, training data"):
        trainer.fit(*train, epochs=0)  # checks the data, which may settle settings
    with named_errors(f"{data_path}, {part} data"):
        before = trainer.evaluate(*scored)
    page = circlet.Report(report, trainer, *scored, scored_on=f"{part} data") if report else None
    if not as_json:
        _show_setup(trainer, settings)
        show(f"Before, on the {part} data: {format_metrics(before)}")
    with ProgressBar() as bar:
        callbacks = [bar] if as_json else [bar, EpochTable()]
        callbacks += recording.callbacks(page, log)
        history = trainer.fit(
            *train,
            settings.epochs,
            data.test,
            callbacks=callbacks,
            checkpoint=folder,
            checkpoint_seconds=checkpoint_seconds,
        )
    with explaining_divergence(folder):
        if data.test is None:
            trainer.evaluate(*scored)  # a last step that diverged must not reach the file
        circlet.save(trainer.model, output)

    # The file may round the weights, so it is the file that gets scored.
    saved = circlet.load(output, signature=signatures_of(model)[1])
    after = circlet.evaluate(saved, *scored, trainer.losses, threads)
    if page:
        shown = {
            name: entry["value"] for name, entry in _settings_report(trainer, settings).items()
        }
        page.write(history, model=saved, settings=files | shown)
    times = trainer.profile(*train) if profile else []
    if as_json:
        results: dict[str, Any] = {"before": before, "after": after, "history": history}
        if profile:
            results["profile"] = list(map(asdict, times))
        show_json(
            {
                "output": str(output),
                "settings": _settings_report(trainer, settings),
                "scored_on": part,
                **results,
            }
        )
    else:
        show(f"After, on the {part} data: {format_metrics(after)}")
        show(f"Wrote {output} and {report}" if report else f"Wrote {output}")
        if profile:
            show_profile(times)


def _prepare_folder(folder: Path, output: Path) -> None:
    """Refuse a clash with the output, and make the folder early if the output depends on it."""
    real_folder, real_output = Path(os.path.realpath(folder)), Path(os.path.realpath(output))
    if real_folder.is_relative_to(real_output):
        raise SettingsError(f"--checkpoint {folder} must lie outside the output, {output}")
    if real_folder.is_relative_to(real_output.parent) and not real_output.parent.exists():
        make_folder(folder)


def _with_saved_seed(settings: Settings, folder: Path) -> Settings:
    seed = saved_settings(folder).get("seed")
    if seed is None or seed == settings.seed:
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
    )
