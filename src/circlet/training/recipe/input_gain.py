"""Turning up the first layer for data that is much fainter than what a model was made for.

Such data barely moves the features, and a solved head makes up for that by magnifying them. That
works in float32, but in int8 the head would magnify nothing but rounding.
"""

import numpy as np

from circlet.data.preprocessing import some_rows
from circlet.ir import FLOAT32, Array, Graph, Node
from circlet.ir.storage import real_values
from circlet.ops import traits_of
from circlet.ops.registry import layer_operands
from circlet.quant.simulation import STEPS
from circlet.training.recipe.head_start import Values
from circlet.training.step.spec import StepSpec

FEWEST_STEPS, WANTED_STEPS, MOST_GAIN = 4, 24, 256
"""Of int8, by which the features vary from sample to sample."""
CLEAR_FACTOR = 2
MOST_LOST = 0.1
"""Of the targets' variance. The run wins that much back."""


def steps_of(features: Array) -> float:
    span = float(features.max(initial=0) - features.min(initial=0))
    return STEPS * float(np.sqrt(features.var(0).mean())) / span if span else 0.0


def has_helped(more_steps: float, added_loss: float, variance: float) -> bool:
    """Features that are merely sparse gain no steps, and saturated ones lose what they told."""
    return more_steps > CLEAR_FACTOR and added_loss < MOST_LOST * variance


def _first_layer(graph: Graph) -> Node | None:
    """If it is dense, and all of the input goes through it."""
    tensor = graph.inputs[0]
    while len(readers := graph.consumers.get(tensor, [])) == 1:
        (node,) = readers
        if traits_of(node.op).linear == "product":
            return node
        if traits_of(node.op).movement != "reshape":
            break
        tensor = node.output
    return None


def amplified(spec: StepSpec, inputs: list[Array], steps: float) -> Values | None:
    """The first layer's values, for features that vary by so many `steps`. It answers the mean
    sample as before. None if they vary enough, or if that layer does not train in float32."""
    node = _first_layer(spec.network.graph) if len(inputs) == 1 else None
    layer = node and layer_operands(node)
    if not layer or not 0 < steps < FEWEST_STEPS:
        return None
    _, weights, bias = layer
    if not bias or any(
        t.dtype != FLOAT32 or t not in spec.trained.tensors for t in (weights, bias)
    ):
        return None
    gain, matrix = min(WANTED_STEPS / steps, MOST_GAIN), real_values(weights)
    mean = some_rows(inputs[0]).reshape(-1, matrix.shape[-1]).mean(0, np.float64)
    shifted = real_values(bias) - (gain - 1) * (matrix @ mean)
    return {weights.name: (gain * matrix).astype(FLOAT32), bias.name: shifted.astype(FLOAT32)}
