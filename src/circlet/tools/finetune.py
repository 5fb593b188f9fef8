"""Fine-tuning from end to end: read, choose a recipe, train, and give back only a better model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from circlet.data import Dataset
from circlet.data.anomalies import is_for_anomalies
from circlet.data.loader import Numbers
from circlet.data.samples import with_provenance
from circlet.formats import load, path_to_reload, save
from circlet.formats.circle import signatures_of
from circlet.ir import Model
from circlet.ir.model import check_is_model
from circlet.quant.rounding import rounded_model
from circlet.report import JsonLog, Report
from circlet.runtime.executable import KernelTime as KernelTime
from circlet.support.arguments import check_switches, finite_number, proper_fraction, whole_number
from circlet.support.errors import SettingsError, named_errors, setting
from circlet.support.files import PathLike, write_or_rescue
from circlet.support.text import format_metric, format_metrics
from circlet.tools.biases import with_head_and_biases
from circlet.tools.copied_labels import check_not_copied
from circlet.tools.inputs import (
    Head,
    Reading,
    labelled_data,
    network_for_data,
    outputs_for_data,
    path_of,
    with_cache_for,
    without_missing_targets,
)
from circlet.tools.run_files import RunFiles, path_to_write
from circlet.tools.thresholds import Calibration, has_fallen
from circlet.training.fit.callbacks import DEFAULT_SECONDS, Callback, check_callbacks, check_seconds
from circlet.training.fit.loop import History
from circlet.training.fit.resumption import as_run_began, run_settings
from circlet.training.fit.run_folder import explaining_divergence, folder_path, saved_setup
from circlet.training.optimizers import Optimizer
from circlet.training.overlaps import iou_sentence
from circlet.training.recipe.absence import Absence
from circlet.training.recipe.augmenting import AskedChanges, chosen_augment
from circlet.training.recipe.chance import is_plainly_worse
from circlet.training.recipe.choosing import Choosing
from circlet.training.recipe.guard import Objection, objection
from circlet.training.recipe.guard import class_names as class_names_of
from circlet.training.recipe.preparation import Preparation
from circlet.training.recipe.summary import Entries as Entries
from circlet.training.recipe.summary import entries_of
from circlet.training.recipe.summary import sentences as sentences
from circlet.training.recipe.summary import settings_among as settings_among
from circlet.training.recipe.tuner import Tuner, Wishes
from circlet.training.recipe.unlabelled import without_unlabelled
from circlet.training.settings import Settings, Trainable, resolve_settings
from circlet.training.step.losses import ClassWeights
from circlet.training.step.outputs import for_kept_outputs, say_where_it_ends, training_interface
from circlet.training.step.plan import Plan as Plan
from circlet.training.trainer import score_like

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
    recipe: Entries
    refusal: str | None = None
    """Why the trained model was discarded."""
    profile: Sequence[KernelTime] = ()
    has_learned_held_out: bool = False
    """The samples that the recipe set aside were learned at the end. Scores on them are from just
    before that."""
    threshold_remark: str | None = None
    """How an anomaly detector got the threshold on its card."""
    iou: Sequence[tuple[str, float]] = ()
    """For a segmenter, each class's name and its intersection over union, as `after` is scored."""

    @property
    def improved(self) -> bool:
        return self.refusal is None

    @property
    def remarks(self) -> list[str]:
        """What the scores do not say."""
        if self.refusal:
            return [f"{self.refusal}."]
        said = [self.threshold_remark] if self.threshold_remark else []
        if self.iou:
            said.append(iou_sentence(self.iou))
        if self.history.best_epoch == 0:
            said.append("No epoch clearly beat the fitted last layer, so only that has changed.")
        if self.has_learned_held_out and self.scored_on == "validation":
            said.append("The model was scored first, and then learned from those samples too.")
        return said


class Observer(Callback):
    """A callback that `finetune` also tells what it is about to do."""

    def on_search(self, stage: str) -> None:
        """A stage of choosing the recipe is next."""

    def on_start(
        self, recipe: Entries, plan: Plan, before: Mapping[str, float], scored_on: str
    ) -> None:
        """The data has been checked and scored, and the first step is next."""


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
    window: int | None = None,
    hop: int | None = None,
    frontend: str | None = None,
    channels: str | None = None,
    sample_rate: float | None = None,
    normal: str | Sequence[str] | None = None,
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
    ignore_label: int | None = None,
    outputs: Sequence[str] | None = None,
    trainable: Trainable | None = None,
    memory: int | str | None = None,
    fused_update: bool | None = None,
    seed: int | None = None,
    threads: int | None = None,
    # The run
    epochs: int | None = None,
    validation_split: float | None = None,
    false_alarms: float | None = None,
    patience: int | None = None,
    keep_best: bool | None = None,
    schedule: str | None = None,
    warmup: float | None = None,
    flip: str | None = None,
    shift: int | None = None,
    noise: float = 0.0,
    gain: float | None = None,
    background: PathLike | None = None,
    snr: float | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = DEFAULT_SECONDS,
    report: PathLike | None = None,
    log: PathLike | None = None,
    profile: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """All that `circlet train` does; each keyword is its flag of the same name.

    What is not given is chosen on held-out data. Unless the trained model beats the original
    there, the result holds the original and nothing is written; `keep_best=False` skips that test.
    """
    check_callbacks(callbacks)
    check_switches(keep_best=keep_best, profile=profile)
    check_seconds(checkpoint_seconds)
    if patience is not None:
        whole_number("patience", patience, 1)
    if warmup is not None:
        finite_number("warmup", warmup)
    if epochs is not None:
        whole_number("epochs", epochs, 1)
    if validation_split is not None:
        proper_fraction("validation_split", validation_split)
    if false_alarms is not None:
        proper_fraction("false_alarms", false_alarms)
    head = Head(classes, add_classes, add_head)
    reading = Reading(
        label,
        skip,
        class_names,
        decimal,
        encoding,
        scale,
        mean,
        std,
        pixels,
        window=window,
        hop=hop,
        frontend=frontend,
        channels=channels,
        sample_rate=sample_rate,
        normal=normal,
    )
    asked = AskedChanges(flip, shift, noise, gain, background, snr)
    original = _loaded(model, signature)
    files = RunFiles(
        path_of(model),
        path_of(data.path if isinstance(data, Dataset) else data),
        path_to_write("output", output),
        None if checkpoint is None else folder_path(checkpoint),
        path_to_write("report", report),
        path_to_write("log", log),
    )
    if files.checkpoint:
        original = as_run_began(original, files.checkpoint)
    original = with_cache_for(original, outputs, data)
    named_outputs, outputs = outputs, outputs_for_data(original, outputs, data, reading)
    start = with_head_and_biases(original, head.applied, trainable, files.checkpoint)
    kept, data = without_missing_targets(start, outputs, data, reading)
    if kept is not outputs:
        offered = training_interface(start, outputs).offered_outputs
        left_out = frozenset(each.name for each in offered).difference(kept or ())
        interface = training_interface(start, outputs, left_out=left_out)
        loss, loss_weights = (for_kept_outputs(interface, each) for each in (loss, loss_weights))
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
        ignore_label=ignore_label,
        outputs=kept,
        trainable=trainable,
        memory=memory,
        fused_update=fused_update,
        seed=seed,
        epochs=epochs,
    )
    files.prepare_checkpoint()
    if files.checkpoint:
        settings = run_settings(start, settings, files.checkpoint)
    files.check(original, start)

    say_where_it_ends(start, settings.outputs)
    dataset = labelled_data(
        data, start, reading, ignore_label=settings.ignore_label, outputs=settings.outputs
    )
    start = head.named(start, dataset)
    network = network_for_data(start, settings.outputs)
    check_not_copied(dataset, network, settings.ignore_label, is_guarded=keep_best is not False)
    dataset = without_unlabelled(dataset, start, settings)
    calibration = None
    if settings.outputs is None and is_for_anomalies(dataset, network):
        calibration, dataset = Calibration.of(dataset, false_alarms, threads)
    elif false_alarms is not None:
        raise SettingsError(f"{setting('false_alarms')} is for an autoencoder, without targets")
    interface = training_interface(start, settings.outputs)
    augment = chosen_augment(asked, interface, dataset, settings, files.checkpoint)
    wishes = Wishes(schedule, warmup, patience, keep_best, augment, validation_split)
    test = dataset.for_testing()
    if dataset.test and not dataset.scorable(dataset.test):
        logger.warning("The test data has no labels, so it is not scored")
    tuner, absence = Preparation(
        original, start, settings, dataset, wishes, files.checkpoint, threads, files.data
    ).tuner()
    scored: tuple[Any, Any] = test or (tuner.unseen or tuner.samples, None)
    scored_on = "test" if test else "validation" if tuner.unseen else "training"
    with named_errors(f"{files.data}, {scored_on} data" if files.data else f"{scored_on} data"):
        before = tuner.evaluate(*scored)
    if calibration:
        calibration = calibration.holding(tuner)
        first_detection = calibration.detection(rounded_model(tuner.first_model))
        before |= first_detection.metrics()
    observers = [each for each in callbacks if isinstance(each, Observer)]
    if not tuner.is_resumed:
        Choosing(tuner, files.checkpoint, partial(_announce, observers), bool(calibration)).run()

    entries = entries_of(tuner, _with_saved_seed(settings, files.checkpoint), asked)
    if named_outputs is None and entries["outputs"]["from"] == "argument":  # the data picked them
        entries["outputs"]["from"] = "chosen"
    page = None
    if files.report:
        named = test and with_provenance(interface, test, dataset.test_provenance)
        page = Report(files.report, tuner, *(named or scored), scored_on=f"{scored_on} data")
    for observer in observers:
        observer.on_start(entries, tuner.plan, before, scored_on)
    recorders = [each for each in (page, files.log and JsonLog(files.log)) if each]
    history = tuner.follow([*callbacks, *recorders], test, files.checkpoint, checkpoint_seconds)

    with explaining_divergence(files.checkpoint):
        # A last step that diverged must not reach the file either.
        tuner.evaluate(*scored)
        judged, reason = _judged(tuner, original, absence)
        if calibration and not reason:
            reason = calibration.objection(original, judged) if keep_best is not False else None
            judged = calibration.with_threshold(judged)
        has_gone_on = reason is None and calibration is None and tuner.finish()
        tuned = original if reason else _delivered(tuner.model if has_gone_on else judged, files)
    shown = rounded_model(judged) if reason or (has_gone_on and not test) else tuned
    del judged  # its weights need not be in memory beside the file's
    after = score_like(tuner, shown, *scored, metrics="iou" if "mean_iou" in before else "samples")
    overlaps = after.pop("iou", ())
    samples, refusal = after.pop("samples"), _refusal(reason, files) if reason else None
    if calibration:
        detection = calibration.detection(shown)
        after |= detection.metrics()
        if page:
            page._add_detections(first_detection, detection)
    if refusal:
        logger.warning("%s", refusal)
    elif calibration and calibration.tested and has_fallen(first_detection, detection):
        logger.warning(
            "On the test data, which has no say, the AUC fell from %s to %s",
            *(format_metric("auc", scores["auc"]) for scores in (before, after)),
        )
    elif test and is_plainly_worse(after, before, samples):
        logger.warning(
            "On the test data, which has no say, the model went from %s to %s",
            *map(format_metrics, (before, after)),
        )
    times = tuner.profile(tuner.samples) if profile and not refusal else []
    result = Result(tuned, before, after, scored_on, history, entries, refusal, times, has_gone_on)
    names = class_names_of(network_for_data(start, settings.outputs), range(len(overlaps)))
    result = replace(result, iou=tuple(zip(names, map(float, overlaps), strict=True)))
    if calibration and not refusal and tuned.card.threshold is not None:
        result = replace(result, threshold_remark=calibration.remark(tuned.card.threshold))
    # A run that had finished before has no curves to replace its report with.
    had_finished = tuner.recipe.epochs and not history["loss"]
    if page and files.report and not (had_finished and files.report.exists()):
        _write_report(page, result, shown, files, tuner.recipe.keeps_best)
    return result


def _loaded(model: Any, signature: str | None) -> Model:
    if path_of(model):
        return load(model, signature=signature)
    check_is_model(model)
    if signature is not None:
        raise SettingsError(f"{setting('signature')} is for a path; give it to circlet.load")
    assert isinstance(model, Model)
    return model


def _with_saved_seed(settings: Settings, folder: Path | None) -> Settings:
    saved = saved_setup(folder) if folder else None
    seed = saved.settings["seed"] if saved else settings.seed
    if seed == settings.seed:
        return settings
    return replace(settings, seed=seed, sources={**settings.sources, "seed": "checkpoint"})


def _judged(
    tuner: Tuner, original: Model, absence: Absence | None
) -> tuple[Model, Objection | None]:
    """The model that training has led to, and what speaks against it."""
    model = tuner.model
    if tuner.wishes.keep_best is False:
        return model, None
    if absence:
        return absence.judged(tuner, model, original)
    return model, objection(tuner, rounded_model(model), original)


def _announce(observers: Sequence[Observer], stage: str) -> None:
    for observer in observers:
        observer.on_search(stage)


def _refusal(reason: Objection, files: RunFiles) -> str:
    outcome = "nothing was written" if files.output else "the result is the original"
    return (
        f"{reason.cause}, so {outcome}. {reason.advice}; or take the last epoch all the same, "
        f"with {setting('keep_best', False)}"
    )


def _write_report(
    page: Report, result: Result, model: Model, files: RunFiles, keeps_best: bool
) -> None:
    values = {name: entry["value"] for name, entry in settings_among(result.recipe).items()}
    is_best_shown = keeps_best and not result.has_learned_held_out
    page.write(
        result.history,
        model=model,
        best_epoch=(result.history.best_epoch or None) if is_best_shown else None,
        settings=files.by_role() | values,
        remarks=[*sentences(result.recipe), *result.remarks],
    )


def _delivered(model: Model, files: RunFiles) -> Model:
    """A file may round the weights, so it is the file that gets scored and returned."""
    if files.output is None:
        return rounded_model(model)
    write_or_rescue(partial(save, model), files.output)
    return load(path_to_reload(model, files.output), signature=signatures_of(model)[1])
