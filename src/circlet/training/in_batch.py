"""Noticing that a user's loss compares samples. A step gives it only one sample at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from circlet.compiler.widening import samples_are_independent
from circlet.errors import CircletError
from circlet.ir import FLOAT32, Array, Shape, Tensor
from circlet.ops import Builder

Loss = Callable[[Builder, Tensor, Tensor], Tensor]

GROUPS = 5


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
