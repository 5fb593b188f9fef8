"""What training does to a loss: label smoothing, class weights, and weights for the outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from circlet.analysis.logits import Prediction
from circlet.ir import FLOAT32, Array, Tensor
from circlet.ops import Builder
from circlet.support.arguments import finite_number
from circlet.support.errors import SettingsError, setting
from circlet.training.step import losses
from circlet.training.step.targets import CROSS_ENTROPIES

ClassWeights = str | Sequence[float] | Mapping[int, float]
BALANCED = "balanced"
MOST_CLASSES = 1 << 24


def weight_list(name: str, values: Any) -> tuple[float, ...]:
    if isinstance(values, str | Mapping) or np.ndim(values) != 1:
        raise SettingsError(f"{name} must be a list of numbers, not {values!r}")
    weights = tuple(finite_number(f"each of {name}", value) for value in values)
    if not any(weights):
        raise SettingsError(f"{name} are all 0, so nothing would train")
    return weights


def normal_class_weights(given: Any) -> Any:
    if isinstance(given, str) and given == BALANCED:
        return given
    if not isinstance(given, Mapping):
        return weight_list("class_weights", given)
    if not all(isinstance(key, Integral) and 0 <= int(key) < MOST_CLASSES for key in given):
        raise SettingsError(
            f"the keys of {setting('class_weights')} must be class indices, not {list(given)}"
        )
    return {str(key): finite_number("a class weight", value) for key, value in given.items()}


def balanced_weights(counts: Array) -> tuple[float, ...]:
    """Every class that occurs then weighs the same in all, and the mean over the samples is 1."""
    weights = counts.sum() / np.count_nonzero(counts) / np.where(counts, counts, math.inf)
    return tuple(np.where(counts, weights, 1.0).tolist())


@dataclass(frozen=True)
class Weighting:
    label_smoothing: float = 0.0
    class_weights: Any = None
    loss_weights: tuple[float, ...] | None = None

    def check(self, outputs: int) -> None:
        if self.loss_weights and len(self.loss_weights) != outputs:
            count = len(self.loss_weights)
            raise SettingsError(
                f"got {count} {setting('loss_weights')} for a model with {outputs} output(s)"
            )
        if self.class_weights is not None and outputs > 1:
            raise SettingsError(f"{setting('class_weights')} need a model with one output")

    def check_losses(self, names: list[str]) -> None:
        is_wanted = self.label_smoothing or self.class_weights is not None
        if is_wanted and not set(names).intersection(CROSS_ENTROPIES):
            raise SettingsError(
                f"{setting('label_smoothing')} and {setting('class_weights')} need a "
                f"cross-entropy, not {', '.join(names)}"
            )

    def _table(self, classes: int) -> Array:
        given, table = self.class_weights, np.ones(classes, FLOAT32)
        if isinstance(given, Mapping) and all(int(key) < classes for key in given):
            table[list(map(int, given))] = list(given.values())
        elif isinstance(given, tuple) and len(given) == classes:
            table[:] = given
        elif given != BALANCED:  # until the data has settled it, the plan is all that counts
            raise SettingsError(
                f"{setting('class_weights')} {given} do not fit the model's {classes} classes"
            )
        return table

    def _class_factors(
        self, g: Builder, loss: str, prediction: Prediction, target: Tensor, classes: int
    ) -> Tensor:
        """One for each value of the loss."""
        if classes == 1:
            no, yes = self._table(2).tolist()
            return g.affine(target, yes - no, no)
        table, output = self._table(classes), prediction.output
        if target.dtype != FLOAT32:
            return g.take(g.constant(table), target, 0)
        axis = prediction.class_axis or -1
        along_axis = g.constant(table.reshape(-1, *[1] * (-axis - 1)))
        marked = g.mul(g.reshape(target, output.shape), along_axis)
        if loss == "cross_entropy":
            return g.sum(marked, [axis])
        return g.affine(g.sub(marked, target), 1, 1)

    def in_training(
        self,
        g: Builder,
        loss: str,
        prediction: Prediction,
        target: Tensor,
        values: Tensor,
        classes: int,
    ) -> Tensor:
        """The plain loss's `values`, as training sees them."""
        if loss not in CROSS_ENTROPIES:
            return values
        if share := self.label_smoothing:
            # Both losses are linear in the target, so class indices can stay as they are.
            is_binary = loss == "binary_cross_entropy"
            shape = target.shape if is_binary else (target.shape[0], classes)
            even = g.full(shape, 0.5 if is_binary else 1 / classes)
            undecided = losses.LOSSES[loss](g, prediction, even)
            values = g.add(g.affine(values, 1 - share), g.affine(undecided, share))
        if self.class_weights is not None:
            factors = self._class_factors(g, loss, prediction, target, classes)
            values = g.mul(values, g.reshape(factors, values.shape))
        return values
