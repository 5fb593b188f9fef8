"""Storing training settings in a model, as Circle+."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from circlet.analysis.layers import find_layers, operator_weights
from circlet.formats.one.circle_plus import (
    from_json,
    read_json,
    shortest_decimal,
    stored_settings,
    to_json,
    with_stored_settings,
)
from circlet.ir import Model, StoredSettings
from circlet.ir.model import check_is_model
from circlet.support.errors import SettingsError, setting
from circlet.support.files import PathLike
from circlet.training.optimizers import SGD, Adam, Optimizer
from circlet.training.select.selection import select
from circlet.training.settings import DEFAULT, STORED_NAMES, Settings, Trainable, resolve_settings


def configuration(model: Model) -> dict[str, Any] | None:
    """The model's Circle+ settings in the JSON form of ONE's circle_plus_gen, if it has any."""
    check_is_model(model)
    stored = stored_settings(model)
    return to_json(stored, len(model.graph.nodes)) if stored else None


def configure(
    model: Model,
    settings: Mapping[str, Any] | PathLike | None = None,
    *,
    loss: str | None = None,
    optimizer: Optimizer | str | None = None,
    batch_size: int | None = None,
    reduction: str | None = None,
    trainable: Trainable | None = None,
    epochs: int | None = None,
) -> Model:
    """A model that is saved as Circle+.

    `settings` is circle_plus_gen's JSON, as a dict or a file, and replaces what the model had.
    Keywords, which are the Trainer's, then replace single settings.
    """
    check_is_model(model)
    if isinstance(settings, str | os.PathLike):
        model = with_stored_settings(model, read_json(settings, len(model.graph.nodes)))
    elif settings is not None:
        model = with_stored_settings(model, from_json(settings, len(model.graph.nodes)))
    resolved = resolve_settings(
        model,
        loss=loss,
        optimizer=optimizer,
        batch_size=batch_size,
        reduction=reduction,
        trainable=trainable,
        epochs=epochs,
    )
    stored = _as_stored(resolved, model)
    if model.settings and loss is None:
        stored = replace(stored, loss=model.settings.loss, from_logits=model.settings.from_logits)
    return with_stored_settings(model, stored)


def _as_stored(settings: Settings, model: Model) -> StoredSettings:
    graph, optimizer = model.graph, settings.optimizer
    if type(optimizer) not in (SGD, Adam) or (
        type(optimizer) is SGD and optimizer != SGD(optimizer.lr)
    ):
        raise SettingsError(
            f"Circle+ holds only Adam, or SGD without momentum or decay, not {optimizer}"
        )
    optimizer = _in_float32(optimizer)
    values = {STORED_NAMES[k]: v for k, v in asdict(optimizer).items() if k in STORED_NAMES}
    if zeros := [name for name, value in values.items() if value == 0]:
        raise SettingsError(f"Circle+ cannot tell a {zeros[0]} of 0 from one that is left out")
    if max(settings.batch_size, settings.epochs) >= 2**31:
        raise SettingsError("Circle+ holds the batch size and the epochs as 32-bit numbers")

    last = graph.producers.get(graph.outputs[0])
    ends_in_softmax = last is not None and last.op == "SOFTMAX"
    loss = settings.loss or ("cross_entropy" if ends_in_softmax else None)
    if loss not in ("cross_entropy", "mse"):
        raise SettingsError(f"Circle+ needs the loss 'cross_entropy' or 'mse', not {loss!r}")
    return StoredSettings(
        optimizer.name,
        loss,
        from_logits=loss != "mse" and not ends_in_softmax,
        reduction=settings.reduction,
        batch_size=settings.batch_size,
        epochs=None if settings.sources["epochs"] == DEFAULT else settings.epochs,
        trainable_ops=_operators_for(settings.trainable, model),
        **values,
    )


def _in_float32(optimizer: Optimizer) -> Optimizer:
    """As a file gives it back. Rounding can push a setting out of its range."""
    rounded = {name: shortest_decimal(value) for name, value in asdict(optimizer).items()}
    try:
        return replace(optimizer, **rounded)
    except SettingsError as error:
        raise SettingsError(f"Circle+ rounds its numbers to float32, and then {error}") from None


def _operators_for(trainable: Trainable, model: Model) -> tuple[int, ...]:
    """An unbroken tail where that says the same, because ONE's tools take nothing else."""
    count = len(model.graph.nodes)
    if trainable == "all":
        return tuple(range(count))
    if isinstance(trainable, Sequence) and not trainable:
        return ()
    selection = select(model, trainable)
    chosen = {weight for weight, adapter in selection.items() if adapter is None}
    if isinstance(trainable, tuple) and all(isinstance(term, int) for term in trainable):
        return tuple(sorted({int(index) for index in trainable}))
    weights = operator_weights(model.graph, find_layers(model.graph))
    listed = [index for index, owned in enumerate(weights) if chosen.intersection(owned)]
    for candidate in (range(min(listed, default=count), count), listed):
        if {tensor for index in candidate for tensor in weights[index]} == chosen == set(selection):
            return tuple(candidate)
    raise SettingsError(
        f"Circle+ lists whole operators, so it cannot hold {setting('trainable', trainable)}"
    )
