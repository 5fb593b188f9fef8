"""Deciding whether a folder's run is this trainer's, and taking it up."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from circlet.formats.checkpoints import Best, Run, Setup, Snapshot
from circlet.ir import Array, Model, Tensor
from circlet.ir.blocks import byte_blocks, holds_everywhere
from circlet.ir.storage import real_values, with_values
from circlet.quant.ranges import NAME as RANGES
from circlet.quant.weight_grids import rounded
from circlet.support.errors import CheckpointError, OutputError, SettingsError
from circlet.training.fit.run_folder import CheckpointFolder, saved_setup
from circlet.training.select.selection import as_in_version_1, select, trained_tensors
from circlet.training.settings import Settings, Trainable, with_saved_settings
from circlet.training.step.learner import Learner
from circlet.training.streaming import Data

log = logging.getLogger("circlet")


def run_settings(model: Model, settings: Settings, source: Path) -> Settings:
    """Those with which a saved run goes on, whatever the defaults have become since it began."""
    saved = saved_setup(source)
    if saved is None:
        return settings
    try:
        settings = with_saved_settings(model, settings, saved.settings)
        for trainable in (settings.trainable, as_in_version_1(model, settings.trainable)):
            if _fits(model, trainable, saved):
                return replace(settings, trainable=trainable)
    except SettingsError:
        pass  # it is some other model's run, and loading it will say so
    return settings


def _fits(model: Model, trainable: Trainable, saved: Setup) -> bool:
    def names(terms: Trainable) -> list[str]:
        try:
            return [tensor.name for tensor in trained_tensors(select(model, terms, checks=False))]
        except SettingsError:
            return []

    ours, theirs = names(trainable), [name for name in saved.trained if name != RANGES]
    if saved.version > 1:
        return ours == theirs
    # Version 1 kept no order, though the digests of its run depend on it.
    return sorted(ours) == sorted(theirs) and ours == names(as_in_version_1(model, trainable))


def enter_run(
    learner: Learner, folder: CheckpointFolder, data: Data | None, epochs: int, shuffle: bool
) -> tuple[Run, Best | None]:
    """Restore the folder's run, or begin one. A refusal leaves the learner as it was."""
    state, data_digest = _state_digest(learner), _data_digest(data) if data else "batches"
    snapshot = folder.newest(learner.subject)
    if snapshot is None:
        return Run(data_digest, state, state, learner.progress.epoch), None

    # A file from `save_checkpoint` belongs to no run, so only its weights can vouch for it.
    run = snapshot.run or Run(data_digest, "", "", snapshot.epoch)
    if run.data != data_digest:
        raise CheckpointError(f"{folder.path} belongs to a run on other data; use another folder")
    left_in, is_rewound = learner.left_runs.get(run.start, ("", False))
    is_own = left_in == state
    if not is_own and state not in (run.start, run.joined):
        saved = [snapshot.weights, *([snapshot.best.weights] if snapshot.best else [])]
        if not any(_holds_weights(learner, weights) for weights in saved):
            raise CheckpointError(
                f"{folder.path} belongs to a run from other weights or another optimizer state; "
                "use another folder"
            )
        # The same command must still be accepted once the run has moved on from these weights.
        run = replace(run, start=run.start or state, joined=state)

    if _has_work_left(snapshot, run, epochs, folder.path):
        _warn_of_changes(snapshot, learner.settings_in_effect() | {"shuffle": shuffle})
    # Restoring a trainer that is there already would undo what its last callbacks changed.
    if not is_own or is_rewound or _counters(learner.snapshot()) != _counters(snapshot):
        learner.restore(snapshot)
    return run, snapshot.best


def leave_run(learner: Learner, run: Run, is_rewound: bool) -> None:
    """Lets the learner come back, though it may be ahead of the newest checkpoint, or rewound to
    its best weights."""
    learner.left_runs[run.start] = (_state_digest(learner), is_rewound)


def _digest(arrays: Iterable[Array]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for block in byte_blocks(*arrays):
        digest.update(block)
    return digest.hexdigest()


def _data_digest(data: Data) -> str:
    """The same whether the data is streamed or held whole."""
    import hashlib

    digests = [hashlib.sha256() for _ in data.tasks.train.graph.inputs]
    for chunk in data.chunks():
        for digest, array in zip(digests, chunk.arrays, strict=True):
            digest.update(array.data)
    return hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()


def _counters(snapshot: Snapshot) -> tuple[int, int, int]:
    return snapshot.step, snapshot.epoch, snapshot.position


def _state_digest(learner: Learner) -> str:
    now = learner.snapshot()
    groups = [now.weights, *now.moments.values()]
    arrays = [group[tensor.name] for group in groups for tensor in learner.subject.trained]
    return _digest([*arrays, np.array(_counters(now), np.uint64)])


def _holds_weights(learner: Learner, weights: Mapping[str, Array]) -> bool:
    """Exactly, or as a saved model file rounds them."""
    for tensor in learner.subject.trained:
        held, saved = learner.state.weights[tensor.name], weights[tensor.name]
        if not holds_everywhere(np.equal, held, saved) and not _is_as_stored(held, saved, tensor):
            return False
    return True


def _is_as_stored(held: Array, saved: Array, tensor: Tensor) -> bool:
    try:
        stored = rounded(with_values(tensor, saved))
    except OutputError:
        return False  # too large for the tensor's type, so no file holds them
    return holds_everywhere(np.equal, held, real_values(stored))


def _has_work_left(snapshot: Snapshot, run: Run, epochs: int, folder: Path) -> bool:
    finished = snapshot.epoch - run.first_epoch
    begun = finished + (snapshot.position > 0)
    if begun > epochs:
        raise CheckpointError(
            f"the run in {folder} has reached epoch {begun}, past the {epochs} asked for; ask for "
            f"at least {begun}, or use another folder"
        )
    if finished == epochs:
        log.warning("The run in %s is already finished, at epoch %d", folder, epochs)
        return False
    log.info("Resuming from %s at step %d, after %d epochs", folder, snapshot.step, finished)
    return True


def _warn_of_changes(snapshot: Snapshot, settings: Mapping[str, Any]) -> None:
    if settings["seed"] != snapshot.seed:
        log.warning("The run keeps its seed, %s", snapshot.seed)
    for name, before in snapshot.settings.items():
        if (
            name not in ("seed", "epochs", "trainable", "memory")
            and settings.get(name, before) != before
        ):
            log.warning("The run had %s %s, and goes on with %s", name, before, settings[name])
