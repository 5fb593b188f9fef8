"""Gradient accumulation and the optimizers' updates, over all weights as one flat vector.

`gradients` is [copies, stride]: each worker's gradients, `count` of them, then padding.
`state` is [slots, count]: the weights, then each of the optimizer's moments.
`scalars` is (learning rate, step).
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from circlet.ir import Array, Node, Shape, Tensor
from circlet.kernels import KernelCall, Operand, constants, pieces
from circlet.ops.registry import PRIMITIVES, Context, Epilogue, Primitive, primitive

WIDENING_SPEED = 20.0
LARGEST_WIDENING = 0.1
"""A step may widen a range by the speed times the learning rate, up to this share of its span."""


@primitive("accumulate")
class Accumulate(Primitive):
    """Adds a micro-batch's gradient to those of the worker's earlier micro-batches."""

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0]

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        count = node.output.size
        operands = {"a": node.operands[0], **epilogue.operands()}
        return [KernelCall(node.op, "circlet_gradients", {"count": count}, operands, pieces(count))]


@primitive("gather_gradients")
class GatherGradients(Primitive):
    """Gives the total gradient's sums of squares, by piece, and leaves the total in copy 0."""

    def shape(self, node: Node) -> Shape:
        return (pieces(node.attrs["count"]),)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        total = arrays[0][:, : node.attrs["count"]].sum(0)
        return np.add.reduceat(total**2, range(0, total.size, constants.CIRCLET_PIECE))

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        copies, stride = node.operands[0].shape
        count = node.attrs["count"]
        params = {"count": count, "copies": copies, "copy_stride": stride}
        operands = {"gradients": node.operands[0], "squares": epilogue.output}
        flops = count * (copies + 1)
        return [KernelCall(node.op, "circlet_gradients", params, operands, pieces(count), flops)]


class Update(Primitive):
    """(state, gradients, scalars) to the next state, in place, after `gather_gradients`.

    The optimizer updates the first `count` values. Any others are ranges, with a rule of their own.
    """

    flops_per_weight: int

    def advance(self, node: Node, state: Array, gradient: Array, rate: float, step: float) -> Array:
        raise NotImplementedError

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        state, gradients, (rate, step) = arrays
        return self.advance(node, state, gradients[:, : state.shape[1]].sum(0), rate, step)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        state, gradients, scalars = node.operands
        (copies, stride), count = gradients.shape, node.attrs["count"]
        calls = [_call(node.op, node.attrs, Operand(state), count, gradients, scalars)]
        if ranges := state.shape[1] - count:
            gradient, kept = Operand(gradients, count), Operand(state, count)
            calls.append(widening_call(scalars, gradient, kept, ranges, copies, stride))
        return calls


def _call(
    op: str,
    attrs: Mapping[str, Any],
    first: Operand,
    count: int,
    gradient: Tensor,
    scalars: Tensor,
) -> KernelCall:
    record, (slots, stride) = PRIMITIVES[op], first.tensor.shape
    assert isinstance(record, Update)
    state = [Operand(first.tensor, first.offset + slot * stride) for slot in range(slots)]
    params, flops = {"count": count, **attrs}, record.flops_per_weight * count
    operands = dict(zip(("weights", "first_moments", "second_moments"), state, strict=False))
    operands |= {"scalars": Operand(scalars), "gradients": Operand(gradient)}
    return KernelCall(op, f"circlet_{op}", params, operands, pieces(count), flops)


def single_update_calls(
    op: str,
    attrs: Mapping[str, Any],
    first: Operand,
    gradient: Tensor,
    scalars: Tensor,
    fault: Tensor,
) -> list[KernelCall]:
    """Check one weight's gradient, then update the part of the state that starts at `first`."""
    count, operands = gradient.size, {"scalars": scalars, "gradients": gradient, "fault": fault}
    check = KernelCall(
        "check_gradient", "circlet_gradients", {"count": count}, operands, pieces(count), 2 * count
    )
    return [check, _call(op, attrs, first, count, gradient, scalars)]


@primitive("sgd")
class Sgd(Update):
    flops_per_weight = 4

    def advance(self, node: Node, state: Array, gradient: Array, rate: float, step: float) -> Array:
        weights = state[0] * (1 - rate * node.attrs["weight_decay"])
        if len(state) == 1:
            return np.stack([weights - rate * gradient])
        velocity = node.attrs["momentum"] * state[1] + gradient
        return np.stack([weights - rate * velocity, velocity])


@primitive("adam")
class Adam(Update):
    flops_per_weight = 14

    def advance(self, node: Node, state: Array, gradient: Array, rate: float, step: float) -> Array:
        weights, first, second = state
        beta1, beta2 = 1 - node.attrs["rate1"], 1 - node.attrs["rate2"]
        first = beta1 * first + (1 - beta1) * gradient
        second = beta2 * second + (1 - beta2) * gradient**2
        correction = math.sqrt(1 - beta2**step) / (1 - beta1**step)
        root = np.sqrt(second + node.attrs["root_epsilon"] * (1 - beta2**step))
        direction = correction * first / (root + node.attrs["epsilon"])
        weights = weights - rate * (direction + node.attrs["weight_decay"] * weights)
        return np.stack([weights, first, second])


def widening_call(
    scalars: Tensor, gradient: Operand, ranges: Operand, count: int, copies: int, stride: int
) -> KernelCall:
    """The update of the ranges. Their gradient is the sum of `copies`, which lie `stride` apart."""
    layout = {"count": count, "copies": copies, "copy_stride": stride}
    params = layout | {"speed": WIDENING_SPEED, "largest_share": LARGEST_WIDENING}
    operands = {"scalars": Operand(scalars), "gradients": gradient, "weights": ranges}
    return KernelCall("widen_ranges", "circlet_ranges", params, operands, 1)
