"""Fine-tuning from end to end: read, choose a recipe, train, and give back only a better model."""

from collections.abc import Sequence
from typing import Any

from circlet.analysis.tail import NEXT_TOKENS_NAME
from circlet.data import Dataset
from circlet.data.anomalies import is_for_anomalies
from circlet.data.loader import Numbers
from circlet.formats import load
from circlet.ir import Model
from circlet.ir.model import check_is_model
from circlet.support.arguments import check_switches, finite_number, proper_fraction, whole_number
from circlet.support.errors import SettingsError, setting
from circlet.support.files import PathLike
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
from circlet.tools.log_scale import check_log_scale
from circlet.tools.run_files import RunFiles, path_to_write
from circlet.tools.thresholds import Calibration
from circlet.tools.tuning import Result, Tuning
from circlet.training.fit.callbacks import DEFAULT_SECONDS, Callback, check_callbacks, check_seconds
from circlet.training.fit.resumption import as_run_began, run_settings
from circlet.training.fit.rewritten import KeepsUnchanged
from circlet.training.fit.run_folder import folder_path
from circlet.training.optimizers import Optimizer
from circlet.training.recipe.augmenting import AskedChanges, chosen_augment
from circlet.training.recipe.language import usual_trainable
from circlet.training.recipe.preparation import Preparation
from circlet.training.recipe.tuner import Wishes
from circlet.training.recipe.unlabelled import without_unlabelled
from circlet.training.settings import Trainable, resolve_settings
from circlet.training.step.losses import ClassWeights
from circlet.training.step.outputs import (
    for_kept_outputs,
    outputs_for,
    say_where_it_ends,
    training_interface,
)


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
    tokenizer: PathLike | None = None,
    max_tokens: int | None = None,
    truncate: bool | None = None,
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
        tokenizer=tokenizer,
        max_tokens=max_tokens,
        truncate=truncate,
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
    has_named_outputs = outputs is not None
    outputs = outputs_for(loss, outputs)
    if add_head is None:
        outputs = outputs_for_data(original, outputs, data, reading)
    trains = trainable or (usual_trainable(original) if outputs == (NEXT_TOKENS_NAME,) else None)
    start = with_head_and_biases(original, head.applied, trains, files.checkpoint)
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
    if callbacks and not path_of(data):
        callbacks = [*callbacks, KeepsUnchanged(data.parts if isinstance(data, Dataset) else data)]
    check_log_scale(dataset, original, reading)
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
    preparation = Preparation(
        original, start, settings, dataset, wishes, files.checkpoint, threads, files.data
    )
    return Tuning(
        preparation,
        files,
        calibration,
        asked,
        has_named_outputs,
        callbacks,
        checkpoint_seconds,
        profile,
    ).run()


def _loaded(model: Any, signature: str | None) -> Model:
    if path_of(model):
        return load(model, signature=signature)
    check_is_model(model)
    if signature is not None:
        raise SettingsError(f"{setting('signature')} is for a path; give it to circlet.load")
    assert isinstance(model, Model)
    return model
