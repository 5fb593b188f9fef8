"""Taking up a saved run: with which settings, and who may.

The rule is that the trainer holds weights that the run has had. Only then can the run's state
replace the trainer's without losing anything.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlet.analysis.tail import Names, is_real
from circlet.formats.checkpoints import Best, CheckpointSpec, Run, Setup, Snapshot
from circlet.ir import Array, Model, Tensor
from circlet.ir.blocks import byte_blocks, holds_everywhere
from circlet.ir.storage import real_values, with_values
from circlet.quant.ranges import NAME as RANGES
from circlet.quant.rounding import rounded
from circlet.runtime.caches import with_whole_cache
from circlet.support.errors import CheckpointError, OutputError, SettingsError
from circlet.support.files import PathLike
from circlet.training.fit.run_folder import (
    CheckpointFolder,
    read_file_or_folder,
    read_newest,
    saved_setup,
)
from circlet.training.optimizers import Adam, RelativeAdam
from circlet.training.select.selection import (
    GAINS_BY_VALUES,
    VERSION_1,
    select,
    terms_of,
    trained_tensors,
)
from circlet.training.settings import CHECKPOINT, Settings, Trainable, with_saved_settings
from circlet.training.state import State
from circlet.training.step.outputs import normal_outputs
from circlet.training.step.runner import Runner
from circlet.training.step.spec import StepSpec
from circlet.training.streaming import Data

log = logging.getLogger("circlet")


def as_in_version_1(model: Model, trainable: Trainable) -> tuple[str | int, ...]:
    """The same terms, meaning what they did to the release that wrote version 1 checkpoints."""
    terms = terms_of(model, trainable)
    return tuple(terms) if terms[:1] == [VERSION_1] else (VERSION_1, *terms)


def earlier_readings(model: Model, trainable: Trainable) -> list[Trainable]:
    """What the same terms meant to earlier writers of checkpoints."""
    terms = terms_of(model, trainable)
    if terms[:1] in ([VERSION_1], [GAINS_BY_VALUES]):
        return [tuple(terms)]
    return [(VERSION_1, *terms), (GAINS_BY_VALUES, *terms)]


def as_run_began(model: Model, folder: Path) -> Model:
    """Release 0.1.0 gave a decoder its past as an input, and its keys and values a loss."""
    saved = saved_setup(folder) if model.source and model.source.cache else None
    return with_whole_cache(model) if saved and _began_in_version_1(saved) else model


def _began_in_version_1(saved: Setup) -> bool:
    terms = saved.settings.get("trainable")
    return saved.version == 1 or (isinstance(terms, list) and terms[:1] == [VERSION_1])


def _has_same_outputs(snapshot: Snapshot, spec: StepSpec) -> bool:
    """Version 1 named none, and meant all."""
    if "outputs" not in snapshot.settings:
        reals = tuple(tensor.name for tensor in spec.model.outputs if is_real(tensor))
        return spec.settings.outputs in (None, reals)
    return bool(snapshot.settings["outputs"] == spec.settings.as_dict()["outputs"])


def run_settings(model: Model, settings: Settings, source: Path) -> Settings:
    """Those with which a saved run goes on, whatever the defaults have become since it began."""
    saved = saved_setup(source)
    if saved is None:
        return settings
    try:
        settings = with_saved_settings(model, settings, saved.settings)
        readings = [settings.trainable, *earlier_readings(model, settings.trainable)]
        if saved.version > 1 and not _began_in_version_1(saved):
            readings[1:] = reversed(readings[1:])  # both may fit, and the release's means more
        # A decoder's run must go on saying that it began with that release.
        is_marked = model.source and model.source.cache and _began_in_version_1(saved)
        for trainable in readings[1:] if is_marked else readings:
            if _fits(model, trainable, settings.outputs, saved):
                return replace(settings, trainable=trainable)
    except SettingsError:
        pass  # it is some other model's run, and loading it will say so
    return settings


def with_saved_outputs(spec: StepSpec, source: Path) -> StepSpec:
    """A checkpoint brings back the outputs that it trained against, unless others are named."""
    saved = saved_setup(source) if spec.settings.outputs is None else None
    if saved is None or saved.settings.get("outputs") is None:
        return spec
    try:
        outputs = normal_outputs(saved.settings["outputs"])
        sources = {**spec.settings.sources, "outputs": CHECKPOINT}
        return spec.with_settings(replace(spec.settings, outputs=outputs, sources=sources))
    except SettingsError:
        return spec  # it is some other model's, and loading it will say so


def _fits(model: Model, trainable: Trainable, outputs: Names, saved: Setup) -> bool:
    def names(terms: Trainable) -> list[str]:
        try:
            selection = select(model, terms, checks=False, outputs=outputs)
            return [tensor.name for tensor in trained_tensors(selection)]
        except SettingsError:
            return []

    ours, theirs = names(trainable), [name for name in saved.trained if name != RANGES]
    if saved.version > 1:
        return ours == theirs
    # Version 1 kept no order, though the digests of its run depend on it.
    return sorted(ours) == sorted(theirs) and ours == names(as_in_version_1(model, trainable))


def read_fitting(
    spec: StepSpec, read: Callable[[CheckpointSpec], Snapshot]
) -> tuple[StepSpec, Snapshot]:
    """A checkpoint, and the spec that it fits: this one, or that which its writer meant by it."""
    try:
        return spec, read(spec.checkpoint_spec)
    except CheckpointError:
        ours = [tensor.name for tensor in spec.checkpoint_spec.stored]
        for trainable in earlier_readings(spec.model, spec.settings.trainable):
            with contextlib.suppress(CheckpointError, SettingsError):
                settings = replace(spec.settings, trainable=trainable)
                older = spec.with_settings(settings, is_trial=True)
                if [tensor.name for tensor in older.checkpoint_spec.stored] != ours:
                    return older, read(older.checkpoint_spec)
        raise


def read_into_trainer(path: PathLike, spec: CheckpointSpec) -> Snapshot:
    """The optimizer that a recipe chooses has the moments of a Trainer's default one."""
    try:
        return read_file_or_folder(path, spec)
    except CheckpointError:
        saved = saved_setup(Path(path))
        is_relative = saved and saved.settings.get("optimizer") == RelativeAdam.name
        if not (is_relative and spec.optimizer == Adam.name):
            raise
    return read_file_or_folder(path, replace(spec, optimizer=RelativeAdam.name))


def _other_weights(folder: Path) -> CheckpointError:
    return CheckpointError(f"{folder} belongs to a run from other weights; use another folder")


def with_run_settings(runner: Runner, folder: Path) -> Runner:
    """One with the settings that the folder's run began with, where the caller left them open."""
    spec = runner.spec
    settings = run_settings(spec.model, spec.settings, folder)
    if settings == spec.settings:
        return runner
    following = runner.continued(spec.with_settings(settings))
    # What the run keeps frozen, it has only ever had as the model has it.
    if dropped := runner.state.weights.keys() - following.state.weights.keys():
        for name, first in spec.trained.first_values(spec.settings.seed):
            if name in dropped and not _is_same(runner.state.weights[name], first):
                raise _other_weights(folder)
    return following


def with_run_ranges(runner: Runner, folder: Path) -> Runner:
    """One that computes with the ranges which the folder's run holds."""
    spec = runner.spec
    with contextlib.suppress(CheckpointError, OSError):  # entering the run will name the cause
        if spec.trained.ranges and (newest := read_newest(folder, spec.checkpoint_spec)):
            spec = spec.for_ranges(newest.snapshot.ranges)
    return runner if spec is runner.spec else runner.continued(spec)


class _Departure(NamedTuple):
    weights: str
    moments: str
    """Both are digests."""
    is_rewound: bool
    """To the best weights, so that they are not the ones to go on from."""


class Resumption:
    """A trainer's way into runs. It remembers how the trainer left each, since that may have been
    ahead of the newest checkpoint."""

    def __init__(self) -> None:
        self._departures: dict[str, _Departure] = {}

    def enter(
        self,
        runner: Runner,
        folder: CheckpointFolder,
        data: Data | None,
        epochs: int,
        shuffle: bool,
    ) -> tuple[Run, Best | None]:
        """Restore the folder's run, or begin one. A refusal leaves the state as it was."""
        spec, state = runner.spec, runner.state
        held, digest = weights_digest(state), data_digest(data) if data else "batches"
        snapshot = folder.newest(spec.checkpoint_spec)
        if snapshot is None:
            return Run(digest, held, held, state.progress.epoch), None

        # A file from `save_checkpoint` belongs to no run, so only its weights can vouch for it.
        run = snapshot.run or Run(digest, "", "", snapshot.epoch)
        if run.data != digest:
            raise CheckpointError(
                f"{folder.path} belongs to a run on other data; use another folder"
            )
        departure = self._departures.get(run.start, _Departure("", "", False))
        if held not in (run.start, run.joined, departure.weights):
            if not _has_had(run, snapshot, spec.checkpoint_spec, state):
                raise _other_weights(folder.path)
            # The same command must still be accepted once the run has moved on from these weights.
            run = replace(run, start=run.start or held, joined=held)

        if not _has_same_outputs(snapshot, spec):
            raise CheckpointError(
                f"{folder.path} belongs to a run against other outputs; use another folder"
            )
        if _has_work_left(snapshot, run, epochs, folder.path):
            own = {"shuffle": shuffle, "seed": spec.settings.seed}
            _warn_of_changes(snapshot, runner.settings_in_effect() | own)
        # Restoring a trainer that is there already would undo what its last callbacks changed.
        is_there = _counters(state.snapshot({})) == _counters(snapshot)
        if not is_there or departure != _Departure(held, _moments_digest(state), is_rewound=False):
            state.restore(snapshot, spec.settings.seed)
        return run, snapshot.best

    def leave(self, state: State, run: Run, is_rewound: bool) -> None:
        self._departures[run.start] = _Departure(
            weights_digest(state), _moments_digest(state), is_rewound
        )


def _has_had(run: Run, newest: Snapshot, checkpoint_spec: CheckpointSpec, state: State) -> bool:
    """Whether the newest checkpoint vouches for the state's weights."""
    for saved in [newest.model_values, *([newest.best.model_values] if newest.best else [])]:
        if all(
            _is_as_saved(state.model_values[t.name], saved[t.name], t)
            for t in checkpoint_spec.stored
        ):
            return True
    # Stored runs know a trainer that had trained before by its whole state.
    now = state.snapshot({})
    arrays = [array for row in now.rows().values() for array in row.values()]
    return _digest([*arrays, np.array(_counters(now), np.uint64)]) in (run.start, run.joined)


def _is_same(held: Array, other: Array) -> bool:
    return holds_everywhere(np.equal, held, np.asarray(other, held.dtype))


def _is_as_saved(held: Array, saved: Array, tensor: Tensor) -> bool:
    """Exactly, or as a model file rounds them."""
    try:
        return _is_same(held, saved) or _is_same(
            held, real_values(rounded(with_values(tensor, saved)))
        )
    except OutputError:
        return False  # too large for the tensor's type, so no file holds them


def _digest(arrays: Iterable[Array]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for array in arrays:
        for block in byte_blocks(array):
            digest.update(block)
    return digest.hexdigest()


def weights_digest(state: State) -> str:
    """It is that of a whole state which has these weights and has not begun to train."""
    values = list(state.model_values.values())
    zeros = [np.broadcast_to(np.float32(0), array.size) for array in values]
    return _digest([*values, *zeros * len(state.moments), np.zeros(3, np.uint64)])


def _moments_digest(state: State) -> str:
    return _digest(array for slot in state.moments.values() for array in slot.values())


def data_digest(data: Data) -> str:
    """The same whether the data is streamed or held whole."""
    import hashlib

    digests = [hashlib.sha256() for _ in (*data.tasks.samples, *data.tasks.terms)]
    for chunk in data.chunks():
        for digest, array in zip(digests, chunk.arrays, strict=True):
            digest.update(array.data)
    return hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()


def _counters(snapshot: Snapshot) -> tuple[int, int, int]:
    return snapshot.step, snapshot.epoch, snapshot.position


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
        is_exempt = name in ("seed", "epochs", "trainable", "memory")
        if not is_exempt and settings.get(name, before) != before:
            log.warning("The run had %s %s, and goes on with %s", name, before, settings[name])
