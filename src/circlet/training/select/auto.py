"""`trainable="auto"`: spending a memory budget on the weights that promise the most.

A weight's promise is the fall in the loss of one half of a sample when the weight moves as the
other half's gradient asks. Noise cancels in that, which it would not in a gradient's size.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.analysis.layers import find_layers
from circlet.ir import Array, Model
from circlet.passes.variables import find_use
from circlet.training.optimizers import SGD
from circlet.training.step.learner import Learner
from circlet.training.step.objective import Batch
from circlet.training.streaming import Data

SAMPLES = 256
SAMPLE_BYTES = 16 << 20
PARTS = 4
"""Into how many runs of output channels a layer is cut."""
WARM_UP_STEPS = 24
"""A new head is zero, and passes no gradient back until it has trained a little."""
BIAS = -1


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
    group = data.tasks.train.group_size
    first, _ = data.pick(np.arange(1))
    sample_bytes = sum(array[0].nbytes for array in first.arrays)
    count = max(min(SAMPLES, SAMPLE_BYTES // sample_bytes) // group, 2) * group
    order = np.random.default_rng(seed).permutation(data.samples)
    batch, rows = data.pick(np.resize(order, min(count, max(data.samples, 2 * group))))
    return Batch([array[rows] for array in batch.arrays], batch.tasks)


class _Chooser:
    def __init__(self, learner: Learner, sample: Batch) -> None:
        self._learner, self._sample = learner, sample
        self._model: Model = learner.model
        self._layers = find_layers(self._model.graph)
        self.units = [unit for index in range(len(self._layers)) for unit in self._units_of(index)]
        self.head = [unit for unit in self.units if unit.layer == len(self._layers)]

    def _units_of(self, index: int) -> Iterator[Unit]:
        roles = self._layers[index].roles
        if "bias" in roles.values():
            yield Unit(index + 1, BIAS, 0)
        weights = [tensor for tensor, role in roles.items() if role == "weight"]
        found = find_use(self._model.graph, weights[0]) if weights else None
        parts = PARTS if found and found[0].channels >= PARTS else len(weights[:1])
        yield from (Unit(index + 1, part, parts) for part in range(parts))

    def _learner_for(
        self, units: Sequence[Unit], measures: bool = False, runs: bool = False
    ) -> Learner:
        settings = replace(self._learner.settings, trainable=_terms(units))
        if measures:
            settings = replace(settings, optimizer=SGD(0), fused_update=False)
        return self._learner.rebuilt(self._model, settings, is_trial=True, runs=runs or measures)

    def _readily(self, learner: Learner) -> bool:
        return learner.fits_readily(self._sample.tasks)

    def fits(self, units: Sequence[Unit]) -> bool:
        return self._readily(self._learner_for(units))

    def extended(self, chosen: list[Unit], ranked: list[Unit]) -> list[Unit]:
        """With as many of the first of `ranked` as fit."""
        counts = range(1, len(ranked) + 1)
        count = bisect.bisect_left(counts, True, key=lambda n: not self.fits(chosen + ranked[:n]))
        return chosen + ranked[:count]

    def warm_up_head(self) -> None:
        learner = self._learner_for(self.head, runs=True)
        learner.make_ready()
        sample, size = learner.objective.adopt(self._sample), learner.settings.batch_size
        for step in range(WARM_UP_STEPS):
            rows = np.arange(step * size, (step + 1) * size, dtype=np.int64) % sample.samples
            learner.update(sample, size, rows)
        self._model = learner.current_model()

    def within_reach(self, units: list[Unit]) -> list[Unit]:
        """Without the first layers, if even their smallest units do not fit."""
        firsts = [min(group) for _, group in itertools.groupby(units, lambda unit: unit.layer)]
        start = bisect.bisect_left(firsts, True, key=lambda unit: self.fits([unit]))
        return [unit for unit in units if firsts[start:] and unit.layer >= firsts[start].layer]

    def measure(self, units: Sequence[Unit]) -> dict[Unit, float]:
        """The promise per weight of those that fit by themselves, as many at once as fit."""
        learner = self._learner_for(units, measures=True)
        if self._readily(learner):
            return self._promises(learner, units)
        del learner
        if len(units) == 1:
            return {}
        half = len(units) // 2
        promises = self.measure(units[half:])
        # Layers before one that the backward pass cannot reach are out of reach too.
        if all(unit in promises for unit in units[half:] if unit.part == BIAS):
            promises |= self.measure(units[:half])
        return promises

    def _promises(self, learner: Learner, units: Sequence[Unit]) -> dict[Unit, float]:
        learner.make_ready()
        sample = learner.objective.adopt(self._sample)
        half = sample.samples // (2 * sample.tasks.train.group_size) * sample.tasks.train.group_size
        first, second = (learner.gradients(sample.rows(at, at + half)) for at in (0, half))
        # Adam moves every weight about equally far, whatever the size of its gradient.
        move = np.positive if isinstance(self._learner.settings.optimizer, SGD) else np.sign
        falls = {n: first[n] * move(second[n]) + second[n] * move(first[n]) for n in first}
        return {unit: float(self._share(falls, unit, units).mean()) for unit in units}

    def _share(self, falls: dict[str, Array], unit: Unit, measured: Sequence[Unit]) -> Array:
        roles = self._layers[unit.layer - 1].roles
        wanted = "bias" if unit.part == BIAS else "weight"
        weight = next(tensor for tensor, role in roles.items() if role == wanted)
        values = next(
            v for name, v in falls.items() if weight.name in (name, name.rpartition("[")[0])
        )
        found = find_use(self._model.graph, self._model.parameters[weight.name])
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


def least_trainable(model: Model) -> str:
    """What a Trainer holds until it has data to choose from."""
    has_bias = any("bias" in layer.roles.values() for layer in find_layers(model.graph)[-1:])
    return "last:1@bias" if has_bias else "last:1"


def choose_trainable(learner: Learner, data: Data) -> tuple[str, ...]:
    """Terms for `trainable` that fit the learner's budget. Its own selection plays no part."""
    chooser = _Chooser(learner, _draw_sample(data, learner.settings.seed))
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
    return _terms(chooser.extended(chosen, biases)) or (least_trainable(learner.model),)
