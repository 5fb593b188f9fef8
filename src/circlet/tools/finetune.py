"""Fine-tuning from end to end: read, train, and give back the result only if it is no worse."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from circlet.data import Dataset, Split
from circlet.data.augmentation import Augment
from circlet.data.loader import Numbers
from circlet.data.splits import split
from circlet.formats import check_savable, load, save
from circlet.formats.circle import signatures_of
from circlet.ir import Model
from circlet.ir.model import check_is_model
from circlet.quant.rounding import rounded_model
from circlet.report import JsonLog, Report
from circlet.runtime.executable import KernelTime as KernelTime
from circlet.support.arguments import check_switches, proper_fraction, whole_number
from circlet.support.errors import OutputError, SettingsError, named_errors, setting
from circlet.support.files import PathLike, check_writable, is_same_file, write_or_rescue
from circlet.support.text import format_metrics
from circlet.tools.biases import with_head_and_biases
from circlet.tools.inputs import Head, Reading, check_output, labelled_data, path_of
from circlet.training.fit.callbacks import DEFAULT_SECONDS, Callback, check_callbacks
from circlet.training.fit.loop import History, is_better, is_plainly_worse
from circlet.training.fit.resumption import run_settings
from circlet.training.fit.run_folder import (
    NAME,
    explaining_divergence,
    folder_path,
    make_folder,
    saved_setup,
)
from circlet.training.optimizers import Optimizer
from circlet.training.settings import AUTO, Settings, Trainable, arguments_of, resolve_settings
from circlet.training.step.losses import ClassWeights
from circlet.training.step.plan import Plan as Plan
from circlet.training.trainer import Trainer, score_like

DEFAULT_SHARE = 0.2

Recipe = dict[str, dict[str, Any]]
"""For each setting its "value", and "from": "argument", "model", "checkpoint" or "default"."""

logger = logging.getLogger("circlet")


@dataclass(frozen=True)
class Result:
    """What `finetune` gives."""

    model: Model
    """The original, unless it was `improved`."""
    before: dict[str, Any]
    after: dict[str, Any]
    """Of the weights as a file rounds them. After a refusal, what training had reached."""
    scored_on: str
    """Which part of the data: "test", "validation" or "training"."""
    history: History
    recipe: Recipe
    refusal: str | None = None
    """Why the trained model was discarded."""
    profile: Sequence[KernelTime] = ()

    @property
    def improved(self) -> bool:
        return self.refusal is None


class Observer(Callback):
    """A callback that `finetune` also tells what it is about to do."""

    def on_start(
        self, recipe: Recipe, plan: Plan, before: Mapping[str, float], scored_on: str
    ) -> None:
        """The data has been checked and scored, and the first step is next."""


@dataclass(frozen=True)
class _Parts:
    training: Split
    validation: Split | None
    scored: Split
    """What the scores before and after are from."""
    scored_on: str


@dataclass(frozen=True)
class _Files:
    """Those of a run. A model or data that was given as an object has none."""

    model: Path | None
    data: Path | None
    output: Path | None
    checkpoint: Path | None
    report: Path | None
    log: Path | None

    def by_role(self) -> dict[str, Path]:
        files = {"model": self.model, "data": self.data, "output": self.output}
        return {role: path for role, path in files.items() if path}

    def prepare_checkpoint(self) -> None:
        """Refuse a clash with the output, and make the folder early if the output needs it."""
        if not (self.checkpoint and self.output):
            return
        folder, output = (Path(os.path.realpath(path)) for path in (self.checkpoint, self.output))
        if folder.is_relative_to(output):
            given = setting("checkpoint", str(self.checkpoint))
            raise SettingsError(f"{given} must lie outside the output, {self.output}")
        if folder.is_relative_to(output.parent) and not output.parent.exists():
            make_folder(self.checkpoint)

    def check(self, original: Model, model: Model) -> None:
        """Each file to write must be writable, and must replace no other file of the run."""
        if self.output:
            check_savable(model, self.output)
            check_output(self.output, original, self.data, is_model=True)
        folder = self.checkpoint
        taken = self.by_role() | ({"checkpoint folder": folder} if folder else {})
        for role, path in (("report", self.report), ("log", self.log)):
            if path is None:
                continue
            given = setting(role, str(path))
            for other_role, other in taken.items():
                if is_same_file(path, other):
                    raise OutputError(f"{given} would replace the {other_role}")
            if folder and is_same_file(path.parent, folder):
                if NAME.fullmatch(path.name):
                    raise OutputError(f"{given} would replace a checkpoint")
                make_folder(folder)
            saved = folder.glob("checkpoint-*.safetensors") if folder else ()
            check_output(path, original, self.data, checkpoint=saved)
            check_writable(path)
            taken[role] = path


def finetune(
    model: Model | PathLike,
    data: Dataset | tuple[Any, Any] | PathLike,
    *,
    output: PathLike | None = None,
    signature: str | None = None,
    # Reading the data
    label: str | None = None,
    skip: str | Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    class_names: Sequence[str] | None = None,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
    pixels: str | None = None,
    # The head
    classes: int | None = None,
    add_classes: int | None = None,
    add_head: int | None = None,
    # The step
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: Optimizer | str | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    loss: str | Sequence[str] | None = None,
    label_smoothing: float | None = None,
    class_weights: ClassWeights | None = None,
    loss_weights: Sequence[float] | None = None,
    trainable: Trainable | None = None,
    memory: int | str | None = None,
    fused_update: bool | None = None,
    seed: int | None = None,
    threads: int | None = None,
    # The run
    epochs: int | None = None,
    validation_split: float | None = None,
    patience: int | None = None,
    keep_best: bool | None = None,
    schedule: str | None = None,
    warmup: float = 0.0,
    flip: str | None = None,
    shift: int = 0,
    noise: float = 0.0,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = DEFAULT_SECONDS,
    report: PathLike | None = None,
    log: PathLike | None = None,
    profile: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """All that `circlet train` does; each keyword is its flag of the same name.

    A model that training has plainly made worse is refused: the result then holds the original,
    and nothing is written. `keep_best=True` also refuses one that is no better, and
    `keep_best=False` refuses none.
    """
    check_callbacks(callbacks)
    check_switches(keep_best=keep_best, profile=profile)
    if epochs is not None:
        whole_number("epochs", epochs, 1)
    if validation_split is not None:
        proper_fraction("validation_split", validation_split)
    head = Head(classes, add_classes, add_head)
    reading = Reading(label, skip, class_names, decimal, encoding, scale, mean, std, pixels)
    original = _loaded(model, signature)
    files = _Files(
        path_of(model),
        path_of(data.path if isinstance(data, Dataset) else data),
        _path_to_write("output", output),
        None if checkpoint is None else folder_path(checkpoint),
        _path_to_write("report", report),
        _path_to_write("log", log),
    )
    start = with_head_and_biases(original, head.applied, trainable, files.checkpoint)
    settings = resolve_settings(
        start,
        batch_size=batch_size,
        lr=lr,
        optimizer=optimizer,
        momentum=momentum,
        weight_decay=weight_decay,
        clip_norm=clip_norm,
        loss=loss,
        label_smoothing=label_smoothing,
        class_weights=class_weights,
        loss_weights=loss_weights,
        trainable=trainable,
        memory=memory,
        fused_update=fused_update,
        seed=seed,
        epochs=epochs,
    )
    files.prepare_checkpoint()
    if files.checkpoint:
        settings = run_settings(start, settings, files.checkpoint)
    arguments = arguments_of(settings)
    settings = _with_saved_seed(settings, files.checkpoint)
    files.check(original, start)

    dataset = labelled_data(data, start, reading)
    start = head.named(start, dataset)
    trainer = Trainer(start, threads=threads, **arguments)
    parts = _parts(dataset, validation_split, bool(keep_best or patience), settings.seed)
    before = _first_scores(trainer, parts, files.data)
    scored_on = parts.scored_on
    recipe = _recipe(trainer, settings)
    page = None
    if files.report:
        page = Report(files.report, trainer, *parts.scored, scored_on=f"{scored_on} data")
    for callback in callbacks:
        if isinstance(callback, Observer):
            callback.on_start(recipe, trainer.plan, before, scored_on)
    recorders = [page, JsonLog(files.log) if files.log else None]
    history = trainer.fit(
        *parts.training,
        settings.epochs,
        parts.validation,
        schedule=schedule,
        warmup=warmup,
        augment=Augment(flip, shift, noise) if flip is not None or shift or noise else None,
        patience=patience,
        keep_best=bool(keep_best),
        callbacks=[*callbacks, *(each for each in recorders if each)],
        checkpoint=files.checkpoint,
        checkpoint_seconds=checkpoint_seconds,
    )
    recipe = _recipe(trainer, settings)

    with explaining_divergence(files.checkpoint):
        # A last step that diverged must not reach the file either.
        reached = trainer.evaluate(*parts.scored, metrics=["samples"])
        samples, refusal = reached.pop("samples"), None
        if keep_best and not all(_beats(m, trainer, parts) for m in _rivals(original, start)):
            refusal = _no_gain(original, files)
        elif keep_best is None and is_plainly_worse(reached, before, samples):
            refusal = _plain_loss(before, reached, scored_on, files)
        if refusal:
            logger.warning("%s", refusal)
            return Result(original, before, reached, scored_on, history, recipe, refusal)
        tuned = _delivered(trainer, files.output)

    after = score_like(trainer, tuned, *parts.scored)
    # A run that had finished before has no curves to replace its report with.
    if page and files.report and (history["loss"] or not files.report.exists()):
        shown = files.by_role() | {name: entry["value"] for name, entry in recipe.items()}
        best_epoch = history.best_epoch if keep_best else None
        page.write(history, model=tuned, best_epoch=best_epoch, settings=shown)
    times = trainer.profile(*parts.training) if profile else []
    return Result(tuned, before, after, scored_on, history, recipe, profile=times)


def _loaded(model: Any, signature: str | None) -> Model:
    if path_of(model):
        return load(model, signature=signature)
    check_is_model(model)
    if signature is not None:
        raise SettingsError(f"{setting('signature')} is for a path; give it to circlet.load")
    assert isinstance(model, Model)
    return model


def _path_to_write(name: str, given: object) -> Path | None:
    if given is not None and path_of(given) is None:
        raise OutputError(f"{setting(name)} must be a path, not a {type(given).__name__}")
    return path_of(given)


def _with_saved_seed(settings: Settings, folder: Path | None) -> Settings:
    saved = saved_setup(folder) if folder else None
    seed = saved.settings["seed"] if saved else settings.seed
    if seed == settings.seed:
        return settings
    return replace(settings, seed=seed, sources={**settings.sources, "seed": "checkpoint"})


def _parts(data: Dataset, share: float | None, needs_validation: bool, seed: int) -> _Parts:
    training = data.for_training()
    test, validation = data.scorable(data.test), data.scorable(data.validation)
    if data.test and not test:
        logger.warning("The test data has no labels, so it is not scored")
    if share is None and needs_validation and not (test or validation):
        share = DEFAULT_SHARE
        logger.info("Setting %.0f%% of the data aside for validation", 100 * share)
    if share is not None:
        training, validation = split(*training, share, seed)
    name = "test" if test else "validation" if validation else "training"
    return _Parts(training, validation or test, test or validation or training, name)


def _first_scores(trainer: Trainer, parts: _Parts, path: Path | None) -> dict[str, Any]:
    source = f"{path}, " if path else ""
    with named_errors(f"{source}training data"):
        trainer.prepare(*parts.training)
    with named_errors(f"{source}{parts.scored_on} data"):
        return trainer.evaluate(*parts.scored)


def _recipe(trainer: Trainer, settings: Settings) -> Recipe:
    values = settings.as_dict() | {"loss": ", ".join(trainer.losses)}
    if settings.trainable == AUTO:
        chosen = trainer.settings.as_dict()["trainable"]
        values["trainable"] = chosen if isinstance(chosen, str) else ",".join(map(str, chosen))
    return {
        name: {"value": values[name], "from": origin} for name, origin in settings.sources.items()
    }


def _rivals(original: Model, start: Model) -> list[Model]:
    """A new head of the same size must also beat the one that it replaces."""
    shapes = [[tensor.shape for tensor in model.outputs] for model in (original, start)]
    is_replaced = original.graph is not start.graph and shapes[0] == shapes[1]
    return [start, original] if is_replaced else [start]


def _beats(rival: Model, trainer: Trainer, parts: _Parts) -> bool:
    """As the files would: rounding to their types can undo a small gain."""
    assert parts.validation is not None
    models = map(rounded_model, (trainer.model, rival))
    return is_better(*(score_like(trainer, model, *parts.validation) for model in models))


def _outcome(files: _Files) -> str:
    return "nothing was written" if files.output else "the result is the original"


def _no_gain(original: Model, files: _Files) -> str:
    name = files.model or original.label
    return f"No epoch beat {name} on the validation data, so {_outcome(files)}"


def _plain_loss(
    before: Mapping[str, float], reached: Mapping[str, float], scored_on: str, files: _Files
) -> str:
    return (
        f"Training made the model worse on the {scored_on} data, from {format_metrics(before)} "
        f"to {format_metrics(reached)}, so {_outcome(files)}; try another {setting('lr')} or more "
        f"{setting('epochs')}, or {'write' if files.output else 'keep'} it all the same with "
        f"{setting('keep_best', False)}"
    )


def _delivered(trainer: Trainer, output: Path | None) -> Model:
    """A file may round the weights, so it is the file that gets scored and returned."""
    model = trainer.model
    if output is None:
        return rounded_model(model)
    write_or_rescue(partial(save, model), output)
    signature = signatures_of(model)[1]
    del model  # its weights need not be in memory beside the file's
    return load(output, signature=signature)
