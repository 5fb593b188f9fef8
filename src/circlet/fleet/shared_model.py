"""The server's model: float weights, the rounds behind them, and their checkpoints."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from circlet.fleet.protocol import HeldOut, log
from circlet.fleet.strategies import BLANK, Aggregator, Memory
from circlet.formats.checkpoints import CheckpointSpec, Snapshot, write_checkpoint
from circlet.formats.checkpoints.snapshot import Best
from circlet.ir import Array, Model
from circlet.runtime.arrays import as_float32
from circlet.support.errors import CheckpointError, NumericalError
from circlet.training.fit.loop import is_better
from circlet.training.fit.run_folder import CheckpointFolder, saved_setup
from circlet.training.optimizers import SGD
from circlet.training.resolution import resolve
from circlet.training.settings import Settings
from circlet.training.state import State, copies

# Among a checkpoint's settings.
START, PLAN, ROUNDS, STRIDE = "fleet_start", "fleet_plan", "fleet_rounds", "fleet_stride"
HELD_OUT, BEST_GAIN, MAY_USE_RECIPE = "fleet_held_out", "fleet_best_gain", "fleet_may_use_recipe"


class Resumed(NamedTuple):
    has_plan: bool
    """Circlet 0.1.0 kept no record of the run config."""
    changed: list[str]
    """The keys of the run config that had other values."""


class _AnyStrategy(CheckpointSpec):
    def check_optimizer(self, name: str, moments: Collection[str], must_match: bool) -> None:
        """The moments are the strategy's, and a run may go on with another."""


class SharedModel:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        folder: CheckpointFolder,
        aggregator: Aggregator,
        plan: Mapping[str, Any],
    ) -> None:
        """The `plan` is the part of the run config that decides what a round computes."""
        # The optimizer's moments are the devices' affair, and plain SGD has none.
        self._spec = resolve(model, replace(settings, optimizer=SGD()))
        self._state, self._folder = State(self._spec), folder
        self._aggregator, self._plan = aggregator, json.loads(json.dumps(plan))
        ours = self._spec.checkpoint_spec
        self._strategy_spec = _AnyStrategy(
            model, ours.trained, aggregator.name, (), ours.averaged_over, ours.ranges
        )
        # A checkpoint's own fingerprint leaves out the weights in training, which may be all.
        # The first of these is the source file's, which a new run records.
        self._starts = [each.frozen for each in replace(ours, trained=()).all_fingerprints]
        self._names = list(self.weights)
        aggregator.restore(BLANK, self._names)
        self.rounds = 0
        self.held_out: HeldOut | None = None
        self.may_use_recipe = True
        """A run from before there was one goes on as it began."""
        self.best: Best | None = None
        self._best_gain: dict[str, float] = {}

    @property
    def weights(self) -> dict[str, Array]:
        return copies(self._state.weights)

    @property
    def ranges(self) -> Array | None:
        return self._state.range_table

    @property
    def model(self) -> Model:
        return self._state.model()

    def offer_as_best(self, gain: dict[str, float]) -> None:
        """The current weights, which score that much better than the start."""
        to_beat = dict.fromkeys(gain, 0.0) | self._best_gain
        if self.best is None or is_better(gain, to_beat):
            self.best, self._best_gain = Best(self.rounds, copies(self._state.model_values)), gain

    def best_arrays(self) -> tuple[dict[str, Array], Array | None]:
        """Its weights and its ranges."""
        assert self.best is not None
        values = self.best.model_values
        ranges = next((values[name] for name in self._state.ranges), None)
        return {name: values[name] for name in self._names}, ranges

    def go_back_to_best(self) -> None:
        """For the output alone: a longer run goes on from the last checkpoint."""
        assert self.best is not None
        self._state.hold(self.best.model_values)
        self.rounds = self.best.epoch

    def extends_saved(self, rounds: int) -> bool:
        """Whether this is the folder's run over again, but for more rounds."""
        setup = saved_setup(self._folder.path)
        saved = setup.settings if setup else {}
        is_same = saved.get(START) in self._starts and saved.get(PLAN) == self._plan
        return is_same and rounds > saved[ROUNDS]

    def _began_here(self, snapshot: Snapshot) -> bool:
        saved = snapshot.settings
        if saved.get(START) in self._starts:
            return True
        # Circlet 0.1.0 knew an ONNX model only by its translation.
        is_first_version = START in saved and PLAN not in saved
        return is_first_version and self._strategy_spec.is_retranslated_from(snapshot.weights)

    def resume(self) -> Resumed | None:
        snapshot = self._folder.newest(self._strategy_spec)
        if snapshot is None:
            return None
        saved, plan = snapshot.settings, snapshot.settings.get(PLAN, self._plan)
        if not self._began_here(snapshot):
            raise CheckpointError(
                f"the run in {self._folder.path} is not a fleet's, or began from another model; "
                "use a new checkpoint folder"
            )
        self._state.hold(snapshot.model_values)
        self.rounds = snapshot.epoch
        self.held_out = HeldOut(*saved[HELD_OUT]) if saved.get(HELD_OUT) else None
        self.may_use_recipe = saved.get(MAY_USE_RECIPE, False)
        self.best, self._best_gain = snapshot.best, saved.get(BEST_GAIN, {})
        changed = sorted(key for key in plan | self._plan if plan.get(key) != self._plan.get(key))
        if not changed:
            self._aggregator.restore(Memory(snapshot.moments, saved.get(STRIDE)), self._names)
        elif snapshot.moments:
            log.info("With another %s, the strategy's momentum starts afresh", changed[0])
        return Resumed(PLAN in saved, changed)

    def finish_round(self, weights: Mapping[str, Array], ranges: Array | None) -> None:
        """Take a round's result, and save it."""
        weights = {name: as_float32(array) for name, array in weights.items()}
        memory = self._aggregator.memory(self._names)
        for group in (weights, *memory.moments.values()):
            if broken := [name for name, array in group.items() if not np.isfinite(array).all()]:
                raise NumericalError(
                    f"the strategy's result for {broken[0]!r} is not finite, so round "
                    f"{self.rounds + 1} is not saved; try a lower learning rate"
                )
        self._state.set_weights(weights, "the strategy's result")
        if ranges is not None:
            self._state.set_ranges(ranges)
        self.rounds += 1
        self._save(memory)

    def _save(self, memory: Memory) -> None:
        run = {START: self._starts[0], PLAN: self._plan, ROUNDS: self.rounds, STRIDE: memory.stride}
        run |= {HELD_OUT: self.held_out, MAY_USE_RECIPE: self.may_use_recipe}
        run[BEST_GAIN] = self._best_gain
        settings = self._spec.settings
        snapshot = Snapshot(
            self._state.weights,
            memory.moments,
            step=0,
            epoch=self.rounds,
            seed=settings.seed,
            settings=settings.as_dict() | run,
            best=self.best,
            ranges=self._state.ranges,
        )
        # Under the strategy's name, no Trainer takes its moments for an optimizer's.
        checkpoint_spec = self._strategy_spec if memory.moments else self._spec.checkpoint_spec
        self._folder.add(
            partial(
                write_checkpoint, snapshot=snapshot, spec=checkpoint_spec, format_name="circlet"
            )
        )
