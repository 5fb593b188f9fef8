"""The losses, and their weighting in training: label smoothing, and by class and output."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from circlet.analysis.logits import Prediction
from circlet.compiler.graph.vmap import samples_are_independent
from circlet.ir import FLOAT32, Array, Shape, Tensor
from circlet.ops import Builder
from circlet.ops.custom import call_users
from circlet.support.arguments import finite_number
from circlet.support.errors import CircletError, SettingsError, UnsupportedError, setting
from circlet.training.step.boxes import detection
from circlet.training.step.targets import CROSS_ENTROPIES
from circlet.training.step.tokens import NEXT_TOKEN, next_token

Loss = Callable[[Builder, Tensor, Tensor], Tensor]

GROUPS = 5

HUBER_DELTA = 1.0
PROBABILITY_FLOOR = 1e-7
TINY_PROBABILITY = 1e-20
PROBABILITIES = ("softmax", "averaged softmax", "normalized logistic", "paired logistic")
"""Those that add up to 1."""
WITHOUT_LOGITS = ("averaged softmax", "averaged logistic", "rounded logistic")

ClassWeights = str | Sequence[float] | Mapping[int, float]
BALANCED = "balanced"
MOST_CLASSES = 1 << 24


def _trials(shape: Shape) -> Iterator[tuple[Array, Array]]:
    """Outputs and targets. Some targets repeat, since such losses look for equal labels."""
    rng = np.random.default_rng(0)
    repeats = np.arange(GROUPS) % 2
    marks = np.eye(2, shape[-1])[repeats].reshape(GROUPS, *[1] * (len(shape) - 1), -1)
    size = (GROUPS, *shape)
    for outputs in (rng.uniform(0.1, 0.9, size), rng.normal(0, 2, size)):
        yield outputs, rng.uniform(0.1, 0.9, size)[repeats]
        yield outputs, np.broadcast_to(marks, size)


def _mean(loss: Loss, outputs: Array, targets: Array) -> tuple[float, int]:
    """The mean of the loss's values, and how many there are."""
    g = Builder()
    given = (g.constant(np.asarray(array, FLOAT32)) for array in (outputs, targets))
    with np.errstate(all="ignore"):
        values = g.known(loss(g, *given), "loss")
        return float(values.mean(dtype=np.float64)), values.size


def _ignores_the_output(loss: Loss, shape: Shape) -> bool:
    for outputs, targets in _trials(shape):
        means = [_mean(loss, each, targets[0])[0] for each in outputs]
        if not np.allclose(means, means[0], atol=1e-6, equal_nan=True):
            return False
    return True


def compares_samples(loss: Loss, shape: Shape) -> bool:
    """Whether a batch's loss differs from that of its parts, each an output of `shape`."""
    joined = (GROUPS * shape[0], *shape[1:])
    g, inputs = Builder(), [Tensor("output", joined), Tensor("target", joined)]
    try:
        values = loss(g, *inputs)
    except CircletError:
        # It was written for one batch size. If that is not the model's, one sample tells nothing.
        return _ignores_the_output(loss, shape)
    if values.size % GROUPS == 0 and samples_are_independent(g.graph(inputs, [values]), GROUPS):
        return False
    for outputs, targets in _trials(shape):
        together, count = _mean(loss, outputs.reshape(joined), targets.reshape(joined))
        apart = np.mean([_mean(loss, *pair)[0] for pair in zip(outputs, targets, strict=True)])
        # A loss that ends in a sum over all axes also adds up the samples.
        expected = [apart, apart * GROUPS] if count % GROUPS else [apart]
        if not np.isclose(together, expected, 1e-3, 1e-5, equal_nan=True).any():
            return True
    return False


def class_count(prediction: Prediction) -> int:
    if prediction.squashing == "softmax":
        return prediction.logits.shape[-1]
    return prediction.output.shape[prediction.class_axis or -1]


def _ordered_logits(g: Builder, prediction: Prediction) -> Tensor:
    """The logits, with their values in the order of the output's."""
    logits = prediction.logits
    for step in prediction.rearrangements:
        logits = g.emit(step.op, logits, **step.attrs)
    return logits


def _classes_last(g: Builder, x: Tensor, axis: int) -> Tensor:
    order = list(range(x.rank))
    order.append(order.pop(axis))
    return g.transpose(x, order)


def _paired_logits(g: Builder, prediction: Prediction, share: float) -> Tensor:
    """The one logit as one for no and one for yes."""
    column = g.reshape(prediction.logits, (*prediction.output.shape[:-1], 1))
    return g.mul(column, g.constant([-share, share]))


def cross_entropy(g: Builder, prediction: Prediction, target: Tensor) -> Tensor:
    logits = prediction.output
    if prediction.squashing == "softmax":
        if prediction.class_axis is None:
            raise UnsupportedError(
                "the output mixes the classes of its softmax with another axis, so cross-entropy "
                "cannot find them; end the model at the softmax"
            )
        logits = _ordered_logits(g, prediction)
    elif prediction.squashing == "paired logistic":
        logits = _paired_logits(g, prediction, 0.5)
    elif prediction.squashing == "normalized logistic":
        scores = g.reshape(prediction.logits, logits.shape)
        logits = g.affine(g.emit("softplus", g.affine(scores, -1)), -1)
    elif prediction.squashing in WITHOUT_LOGITS:
        logits = g.emit("log", g.clamp(logits, TINY_PROBABILITY))
    if (axis := prediction.class_axis or -1) != -1:
        if target.dtype == FLOAT32:
            target = _classes_last(g, g.reshape(target, logits.shape), axis)
        logits = _classes_last(g, logits, axis)
    return g.emit(
        "cross_entropy", logits, g.reshape(target, (*logits.shape[:-1], target.shape[-1]))
    )


def binary_cross_entropy(g: Builder, prediction: Prediction, target: Tensor) -> Tensor:
    if prediction.squashing == "paired logistic":
        logits = _paired_logits(g, prediction, 1.0)
    elif prediction.squashing in ("softmax", *WITHOUT_LOGITS):
        p = g.clamp(prediction.output, PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
        logits = g.sub(g.emit("log", p), g.emit("log", g.affine(p, -1, 1)))
    else:
        logits = g.reshape(_ordered_logits(g, prediction), target.shape)
    # Two softplus terms, since softplus(z) - z * target would cancel for confident answers.
    if_false = g.mul(g.emit("softplus", logits), g.affine(target, -1, 1))
    return g.add(if_false, g.mul(g.emit("softplus", g.affine(logits, -1)), target))


def mse(g: Builder, prediction: Prediction, target: Tensor) -> Tensor:
    return g.emit("square", g.sub(prediction.output, target))


def mae(g: Builder, prediction: Prediction, target: Tensor) -> Tensor:
    return g.emit("abs", g.sub(prediction.output, target))


def huber(g: Builder, prediction: Prediction, target: Tensor) -> Tensor:
    error = g.sub(prediction.output, target)
    limited = g.clamp(error, -HUBER_DELTA, HUBER_DELTA)
    return g.mul(limited, g.sub(error, g.affine(limited, 0.5)))


LOSSES: dict[str, Callable[[Builder, Prediction, Tensor], Tensor]] = {
    loss.__name__: loss
    for loss in (cross_entropy, binary_cross_entropy, mse, mae, huber, detection, next_token)
}
MAY_IGNORE = (*CROSS_ENTROPIES, NEXT_TOKEN)
BUILT_IN = tuple(LOSSES)
IMPLIED_BY = dict.fromkeys(PROBABILITIES, "cross_entropy") | dict.fromkeys(
    ("logistic", "normalized logistic", "rounded logistic"), "binary_cross_entropy"
)


def named_losses(setting: str | Sequence[str] | None, outputs: int) -> list[str | None]:
    """The setting as one name per output, with None where it is left open."""
    if setting is None:
        return [None] * outputs
    names = list(setting) if isinstance(setting, list | tuple) else [setting] * outputs
    for name in names:
        if not isinstance(name, str) or name not in LOSSES:
            raise SettingsError(f"unknown loss {name!r}; choose from {', '.join(LOSSES)}")
    if len(names) != outputs:
        raise SettingsError(f"got {len(names)} losses for a model with {outputs} output(s)")
    return [str(name) for name in names]


def check_is_per_sample(name: str, prediction: Prediction) -> None:
    """For an output whose first axis holds the samples."""

    def loss(g: Builder, output: Tensor, target: Tensor) -> Tensor:
        return LOSSES[name](g, prediction._replace(output=output), target)

    if name not in BUILT_IN and compares_samples(loss, prediction.output.shape):
        raise SettingsError(
            f"the loss {name!r} compares or mixes the samples of a batch, but a step computes each "
            "sample's loss by itself; put what a sample is compared with into its own target"
        )


def register_loss(name: str, function: Callable[..., Any]) -> None:
    """Define a loss for `Trainer(loss=name)`.

    `function(ops, output, target)` gets two tensors of one shape, and returns losses for their
    elements, rows or samples. A sample's loss is their mean, and may not depend on other samples.
    """
    if not isinstance(name, str) or name in BUILT_IN or not callable(function):
        raise SettingsError(f"register_loss takes a function, and a name other than {BUILT_IN}")

    def loss(g: Builder, prediction: Prediction, target: Tensor) -> Tensor:
        values, *more = call_users(function, g, prediction.output, target)
        if more or values.dtype != FLOAT32 or values.size == 0:
            raise SettingsError(f"the loss {name!r} must return one float32 tensor")
        return values

    LOSSES[name] = loss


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
    ignore_label: int | None = None

    def check(self, outputs: int) -> None:
        if self.loss_weights and len(self.loss_weights) != outputs:
            count = len(self.loss_weights)
            raise SettingsError(
                f"got {count} {setting('loss_weights')} for a model with {outputs} output(s)"
            )
        if self.class_weights is not None and outputs > 1:
            raise SettingsError(f"{setting('class_weights')} need a model with one output")

    def check_losses(self, names: list[str]) -> None:
        if self.ignore_label is not None and set(names).isdisjoint(MAY_IGNORE):
            raise SettingsError(
                f"{setting('ignore_label')} needs a cross-entropy, not {', '.join(names)}"
            )
        is_wanted = self.label_smoothing or self.class_weights is not None
        if is_wanted and not set(names).intersection(CROSS_ENTROPIES):
            raise SettingsError(
                f"{setting('label_smoothing')} and {setting('class_weights')} need a "
                f"cross-entropy, not {', '.join(names)}"
            )

    def class_table(self, classes: int) -> Array:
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
            no, yes = self.class_table(2).tolist()
            return g.affine(target, yes - no, no)
        table, output = self.class_table(classes), prediction.output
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
            undecided = LOSSES[loss](g, prediction, even)
            values = g.add(g.affine(values, 1 - share), g.affine(undecided, share))
        if self.class_weights is not None:
            factors = self._class_factors(g, loss, prediction, target, classes)
            values = g.mul(values, g.reshape(factors, values.shape))
        return values
