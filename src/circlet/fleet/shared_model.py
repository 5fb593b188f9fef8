"""The server's model: float weights, the rounds behind them, and their checkpoints."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from circlet.errors import CheckpointError, NumericalError
from circlet.formats.checkpoints import Snapshot, write_checkpoint
from circlet.formats.checkpoints.fingerprint import of_graph
from circlet.ir import Array, Model
from circlet.kernels import host_target
from circlet.runtime.arrays import as_float32
from circlet.training.checkpoint_folder import CheckpointFolder
from circlet.training.learner import Learner
from circlet.training.optimizers import SGD
from circlet.training.settings import Settings
from circlet.training.state import assign

START = "fleet_start"


class SharedModel:
    def __init__(self, model: Model, settings: Settings, folder: CheckpointFolder) -> None:
        # The moments are the devices' affair, and plain SGD has none.
        self._learner = Learner(model, replace(settings, optimizer=SGD()), host_target(1))
        self._state, self._folder = self._learner.make_ready(), folder
        # A checkpoint's own fingerprint leaves out the weights in training, which may be all.
        self._start = of_graph(model, trained=()).frozen
        self.rounds = 0

    @property
    def weights(self) -> dict[str, Array]:
        return self._state.learned(self._state.weights)

    @property
    def ranges(self) -> Array | None:
        return self._state.ranges

    @property
    def model(self) -> Model:
        return self._learner.current_model()

    def resume(self) -> None:
        snapshot = self._folder.newest(self._learner.subject)
        if snapshot is None:
            return
        if snapshot.settings.get(START) != self._start:
            raise CheckpointError(
                f"the run in {self._folder.path} is not a fleet's, or began from another model; "
                "use a new checkpoint folder"
            )
        self._learner.restore(snapshot)
        self.rounds = snapshot.epoch

    def finish_round(self, weights: Mapping[str, Array], ranges: Array | None) -> None:
        """Take a round's result, and save it."""
        weights = {name: as_float32(array) for name, array in weights.items()}
        for name, array in weights.items():
            if not np.isfinite(array).all():
                raise NumericalError(
                    f"the strategy's result for {name!r} is not finite, so round {self.rounds + 1} "
                    "is not saved; try a lower learning rate"
                )
        assign(self._state.weights, self._state.checked(weights, "the strategy's result"))
        if self._state.ranges is not None:
            self._state.ranges[...] = ranges
        self.rounds += 1
        snapshot = Snapshot(
            self._state.weights,
            moments={},
            step=0,
            epoch=self.rounds,
            seed=self._learner.settings.seed,
            settings=self._learner.settings.as_dict() | {START: self._start},
        )
        subject = self._learner.subject
        self._folder.add(
            partial(write_checkpoint, snapshot=snapshot, subject=subject, format_name="circlet")
        )
