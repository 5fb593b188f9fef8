"""`trainable="auto"`: spending a memory budget on the weights that promise the most.

A weight's promise is the fall in the loss of one half of a sample when the weight moves as the
other half's gradient asks. Noise cancels in that, which it would not in a gradient's size.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from circlet.analysis.branches import find_branches
from circlet.analysis.tail import layers_before
from circlet.ir import Array
from circlet.kernels import Target, host_target
from circlet.passes.variables import find_use
from circlet.training.optimizers import SGD
from circlet.training.select.selection import Trained, least_trainable
from circlet.training.step.objective import Batch, StepTasks
from circlet.training.step.plan import fits_readily
from circlet.training.step.runner import Runner
from circlet.training.step.spec import StepSpec, specify
from circlet.training.streaming import Data

SAMPLES = 256
SAMPLE_BYTES = 16 << 20
PARTS = 4
"""Into how many runs of output channels a layer is cut."""
WARM_UP_STEPS = 24
"""A new head is zero, and passes no gradient back until it has trained a little."""
BIAS = -1

MayTrain = Callable[[StepSpec, StepTasks], bool]
"""Whether a spec keeps to its budgets, for the shapes and losses of those tasks."""


class Unit(NamedTuple):
    layer: int
    """Counted from 1."""
    part: int
    """BIAS, or which run of channels."""
    parts: int


def _terms(units: Sequence[Unit]) -> tuple[str, ...]:
    terms = []
    for layer, group in itertools.groupby(sorted(units), lambda unit: unit.layer):
        runs = [unit for unit in group if unit.part != BIAS]
        if not runs:
            terms.append(f"layer:{layer}@bias")
        elif len(runs) == runs[0].parts:
            terms.append(f"layer:{layer}")
        else:
            terms.append(f"layer:{layer}@{runs[0].part / PARTS:g}-{(runs[-1].part + 1) / PARTS:g}")
    return tuple(terms)


def _draw_sample(data: Data, seed: int) -> Batch:
    group = data.tasks.train.file_batch_size
    first, _ = data.pick(np.arange(1))
    sample_bytes = sum(array[0].nbytes for array in first.arrays)
    count = max(min(SAMPLES, SAMPLE_BYTES // sample_bytes) // group, 2) * group
    order = np.random.default_rng(seed).permutation(data.samples)
    batch, rows = data.pick(np.resize(order, min(count, max(data.samples, 2 * group))))
    return Batch([array[rows] for array in batch.arrays], batch.tasks)


class _Chooser:
    def __init__(
        self, spec: StepSpec, target: Target, sample: Batch, may_train: MayTrain | None
    ) -> None:
        self._may_train = may_train or (lambda trial, like: fits_readily(trial, target, like))
        self._spec, self._target, self._sample = spec, target, sample
        self._model = spec.model
        self._layers = layers_before(self._model.graph, spec.settings.outputs)
        self._branches = find_branches(self._model.graph)
        self.units = [unit for index in range(len(self._layers)) for unit in self._units_of(index)]
        self.head = [unit for unit in self.units if unit.layer == len(self._layers)]

    def _units_of(self, index: int) -> Iterator[Unit]:
        roles = self._layers[index].roles
        if "bias" in roles.values():
            yield Unit(index + 1, BIAS, 0)
        weights = [tensor for tensor, role in roles.items() if role == "weight"]
        found = find_use(self._model.graph, weights[0]) if weights else None
        parts = PARTS if found and found[0].channels >= PARTS else len(weights[:1])
        if weights and weights[0].blocks:  # a new branch trains whole, and an old one has layers
            parts = int(bool(found) and weights[0] not in self._branches)
        yield from (Unit(index + 1, part, parts) for part in range(parts))

    def _spec_for(self, units: Sequence[Unit], **changes: Any) -> StepSpec:
        settings = replace(self._spec.settings, trainable=_terms(units), **changes)
        return specify(self._model, settings, self._spec, is_trial=True)

    def _to_run(self, units: Sequence[Unit], **changes: Any) -> tuple[StepSpec, Target]:
        """For this machine, even if the choice is for a board."""
        if self._target.runs_here:
            return self._spec_for(units, **changes), self._target
        return self._spec_for(units, memory=None, **changes), host_target()

    def _sample_for(self, spec: StepSpec) -> Batch:
        like = self._sample.tasks
        return Batch(self._sample.arrays, spec.objective.builder.tasks(like.samples, like.terms))

    def fits(self, units: Sequence[Unit]) -> bool:
        """With the model that will train: a head that has warmed up may be held otherwise."""
        settings = replace(self._spec.settings, trainable=_terms(units))
        return self._may_train(
            self._spec.with_settings(settings, is_trial=True), self._sample.tasks
        )

    def extended(self, chosen: list[Unit], ranked: list[Unit]) -> list[Unit]:
        """With as many of the first of `ranked` as fit."""
        counts = range(1, len(ranked) + 1)
        count = bisect.bisect_left(counts, True, key=lambda n: not self.fits(chosen + ranked[:n]))
        return chosen + ranked[:count]

    def warm_up_head(self) -> None:
        runner = Runner.start(*self._to_run(self.head), is_trial=True)
        sample, size = self._sample_for(runner.spec), runner.spec.settings.batch_size
        for step in range(WARM_UP_STEPS):
            rows = np.arange(step * size, (step + 1) * size, dtype=np.int64) % sample.samples
            runner.update(sample, size, rows)
        self._model = runner.state.model()

    def within_reach(self, units: list[Unit]) -> list[Unit]:
        """Without the first layers, if even their smallest units do not fit."""
        firsts = [min(group) for _, group in itertools.groupby(units, lambda unit: unit.layer)]
        start = bisect.bisect_left(firsts, True, key=lambda unit: self.fits([unit]))
        return [unit for unit in units if firsts[start:] and unit.layer >= firsts[start].layer]

    def measure(self, units: Sequence[Unit]) -> dict[Unit, float]:
        """The promise per weight of those that fit by themselves, as many at once as fit."""
        spec, target = self._to_run(units, optimizer=SGD(0), fused_update=False, masters="float32")
        if fits_readily(spec, target, self._sample.tasks):
            return self._promises(Runner.start(spec, target, is_trial=True), units)
        del spec
        if len(units) == 1:
            return {}
        half = len(units) // 2
        promises = self.measure(units[half:])
        # Layers before one that the backward pass cannot reach are out of reach too.
        if all(unit in promises for unit in units[half:] if unit.part == BIAS):
            promises |= self.measure(units[:half])
        return promises

    def _promises(self, runner: Runner, units: Sequence[Unit]) -> dict[Unit, float]:
        sample, trained = self._sample_for(runner.spec), runner.spec.trained
        group = sample.tasks.train.file_batch_size
        half = sample.samples // (2 * group) * group
        first, second = (runner.gradients(sample.rows(at, at + half)) for at in (0, half))
        # Adam moves every weight about equally far, whatever the size of its gradient.
        move = np.positive if isinstance(self._spec.settings.optimizer, SGD) else np.sign
        falls = {n: first[n] * move(second[n]) + second[n] * move(first[n]) for n in first}
        return {unit: float(self._share(trained, falls, unit, units).mean()) for unit in units}

    def _share(
        self, trained: Trained, falls: dict[str, Array], unit: Unit, measured: Sequence[Unit]
    ) -> Array:
        roles = self._layers[unit.layer - 1].roles
        wanted = "bias" if unit.part == BIAS else "weight"
        name = next(tensor.name for tensor, role in roles.items() if role == wanted)
        weight = self._model.parameters[name]
        values = falls[trained.parts_of(weight)[-1].name]
        found = find_use(self._model.graph, weight)
        if unit.parts <= 1 or found is None:
            return values
        runs = [other for other in measured if other.layer == unit.layer and other.part != BIAS]
        axis = found[0].axes[found[0].channel_axis] or 0
        return np.array_split(values, len(runs), axis)[runs.index(unit)]


def _ranked(promises: dict[Unit, float]) -> list[Unit]:
    """The best first, except that a layer starts with its bias and grows in one piece."""
    ranks: dict[Unit, float] = {}
    for _, group in itertools.groupby(sorted(promises), lambda unit: unit.layer):
        units = list(group)
        ranks |= {u: max(promises[each] for each in units) for u in units if u.part == BIAS}
        left = [unit for unit in units if unit.part != BIAS]
        taken: list[Unit] = []
        while beside := [
            unit for unit in left if not taken or any(abs(unit.part - t.part) == 1 for t in taken)
        ]:
            best = max(beside, key=promises.__getitem__)
            taken.append(best)
            left.remove(best)
            ranks[best] = min(promises[unit] for unit in taken)
    return sorted(ranks, key=lambda unit: -ranks[unit])


def choose_trainable(
    spec: StepSpec, target: Target, data: Data, may_train: MayTrain | None = None
) -> tuple[str, ...]:
    """Terms for `trainable` that fit the spec's budget, or that pass `may_train` if that is given.
    The spec's own selection plays no part."""
    chooser = _Chooser(spec, target, _draw_sample(data, spec.settings.seed), may_train)
    if chooser.fits(chooser.units):
        return ("all",)
    head = chooser.head if chooser.fits(chooser.head) else []
    if head:
        chooser.warm_up_head()
    others = chooser.within_reach([unit for unit in chooser.units if unit not in head])
    ranked = _ranked(chooser.measure(others)) if others else []
    chosen = chooser.extended(head, ranked)
    # Room that is too small for the next run of channels may still hold many biases.
    biases = [unit for unit in ranked if unit.part == BIAS and unit not in chosen]
    least = least_trainable(spec.model, spec.settings.outputs)
    return _terms(chooser.extended(chosen, biases)) or (least,)
