"""Gradients for results that are computed in integers.

Such a result has a *stand-in*: the same operator in float32, on the real values of its inputs.
Gradients go to the stand-in, and nothing reads its value. So the compiler drops it, and keeps only
what the backward pass needs of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.ops import traits_of
from circlet.ops.activation import ACTIVATION, CLAMPS, activation_of
from circlet.ops.builder import Builder
from circlet.ops.quantized import dequantize
from circlet.ops.registry import Primitive, primitive
from circlet.quant.fixed_point import HIGHEST, LOWEST, Grid, real_limits
from circlet.quant.integer.operators import share_one_grid


@primitive("straight_through")
class StraightThrough(Primitive):
    """(rounded, stand-in): the first's values, with the gradient going to the second."""

    is_view = True

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0]

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        return dy if index == 1 else None

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        return g.emit(node.op, *inputs, **node.attrs) if all(stacked) else None

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True


@primitive("unless_clipped")
class UnlessClipped(StraightThrough):
    """(stand-in, bytes): gradients pass where the bytes lie strictly between `low` and `high`."""

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        return g.emit("pass_masked", dy, g.emit("mask", node.operands[1], **node.attrs))


def without_clamp(attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stand-in leaves a fused ReLU to the bytes, which show where it has clipped."""
    return {**attrs, ACTIVATION: "NONE"} if attrs.get(ACTIVATION) in CLAMPS else attrs


def _clipping_codes(node: Node, output: Tensor) -> tuple[int, int]:
    """The codes that values are clipped to. An end that nothing can pass lies beyond the bytes."""
    traits, activation, grid = traits_of(node.op), activation_of(node), Grid.of(output)
    if traits.output_grid:
        return LOWEST - 1, HIGHEST + 1
    if activation in CLAMPS:
        return grid.activated(activation).lowest, grid.activated(activation).highest
    stays_within = traits.keeps_values or traits.integer_form in ("pool", "mean", "rescale")
    given = [real_limits(x) for x in node.operands if x.quantization]
    if not (stays_within and given):
        return LOWEST, HIGHEST
    (lowest,), (highest,) = real_limits(output)
    clips_below = min(low.min() for low, _ in given) < lowest - grid.scale / 2
    clips_above = max(high.max() for _, high in given) > highest + grid.scale / 2
    return LOWEST - (not clips_below), HIGHEST + (not clips_above)


def with_stand_in(
    g: Builder, node: Node, output: Tensor, exact: Tensor, stand_in: Tensor
) -> Tensor:
    """The real values of the bytes `exact`, which are one of the node's outputs."""
    low, high = _clipping_codes(node, output)
    if low >= LOWEST or high <= HIGHEST:
        stand_in = g.emit("unless_clipped", stand_in, exact, low=low, high=high)
    elif traits_of(node.op).movement and share_one_grid(node):
        return stand_in  # it has the same values, and a layer after it can absorb a pad
    return g.emit("straight_through", dequantize(g, exact), stand_in)
