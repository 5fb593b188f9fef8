"""From what a device has learned to a model."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from circlet.formats.checkpoints import device
from circlet.ir import Model
from circlet.ir.model import check_is_model, require_weights
from circlet.support.arguments import check_switches
from circlet.support.errors import CheckpointError, SettingsError, setting
from circlet.support.files import PathLike
from circlet.training.fit.resumption import read_fitting
from circlet.training.optimizers import SGD
from circlet.training.resolution import resolve
from circlet.training.settings import AUTO, Trainable, resolve_settings


def restore(
    model: Model,
    slots: PathLike | Sequence[PathLike],
    trainable: Trainable | None = None,
    *,
    trial: bool = False,
) -> Model:
    """The model with the weights of the checkpoint that exported C would load.

    `slots` are files with one slot each, or with a dump of both. `trainable` is the export's, or
    more than that. With `trial`, it takes the state on trial in place of the confirmed one.
    """
    check_is_model(model)
    paths = [slots] if isinstance(slots, str | os.PathLike) else list(slots)
    check_switches(trial=trial)
    contents = []
    for path in paths:
        try:
            contents.append(Path(path).read_bytes())
        except OSError as error:
            raise CheckpointError(f"cannot read the checkpoint {path}: {error.strerror}") from error
    if len(contents) > 1:  # an image from before the slots moved may lie in both
        contents.insert(0, b"".join(contents))
    if trainable == AUTO:
        raise SettingsError(
            f"{setting('trainable')} must be what the export chose, which its README.md names, or "
            "be left out"
        )
    settings = resolve_settings(model, trainable=trainable, optimizer=SGD())
    spec = resolve(model, settings)
    require_weights(model)
    try:
        spec, snapshot = read_fitting(spec, partial(device.decode, contents, trial=trial))
        snapshot.check_values()
    except CheckpointError as error:
        raise type(error)(f"cannot load {' and '.join(map(str, paths))}: {error}") from None
    return spec.trained.model_with(snapshot.weights, snapshot.ranges)
