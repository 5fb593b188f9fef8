"""Gradient accumulation and the rules that update the state's slots.

`gradients` is [copies, stride]: each worker's gradients, `count` of them, then padding.
`state` is [vectors, words]: the values, then each of the optimizer's moments.
`scalars` is (learning rate, step, the bits of the step's noise).
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from circlet.ir import Array, Node, Shape, Tensor
from circlet.kernels import KernelCall, Operand, Operands, constants, pieces
from circlet.ops.registry import Context, Epilogue, Primitive, primitive
from circlet.ops.stored import form_of, scales_of

SCALARS = 3
"""The words of a `circlet_scalars`."""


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

    It updates one slot: the `count` values from the word `place` on, whose gradients begin at
    `start`.
    """

    def advance(self, node: Node, state: Array, gradient: Array, rate: float, step: float) -> Array:
        """The slot's next values and moments."""
        raise NotImplementedError

    def call(
        self, op: str, attrs: Mapping[str, Any], first: Operand, gradient: Operand, scalars: Tensor
    ) -> KernelCall:
        """Update the `count` values of the state that begin at `first`."""
        raise NotImplementedError

    def fused_calls(
        self,
        op: str,
        attrs: Mapping[str, Any],
        first: Operand,
        gradient: Tensor,
        scalars: Tensor,
        fault: Tensor,
    ) -> list[KernelCall]:
        """Update one tensor, from its gradient for a single sample."""
        attrs = {**attrs, "count": gradient.size, "copies": 1, "copy_stride": 0}
        return [self.call(op, attrs, first, Operand(gradient), scalars)]

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        state, gradients, (rate, step, _) = arrays
        start, place, count = (node.attrs[name] for name in ("start", "place", "count"))
        slot, total = slice(place, place + count), gradients[:, start : start + count].sum(0)
        result = state.copy()
        result[:, slot] = self.advance(node, state[:, slot], total, rate, step)
        return result

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        state, gradients, scalars = node.operands
        attrs = dict(node.attrs, copies=gradients.shape[0], copy_stride=gradients.shape[1])
        start, place = attrs.pop("start"), attrs.pop("place")
        return [
            self.call(node.op, attrs, Operand(state, place), Operand(gradients, start), scalars)
        ]


class OptimizerUpdate(Update):
    """It reads only copy 0 of the gradients, where `gather_gradients` has left their total."""

    flops_per_weight: int

    def call(
        self, op: str, attrs: Mapping[str, Any], first: Operand, gradient: Operand, scalars: Tensor
    ) -> KernelCall:
        (vectors, stride), count = first.tensor.shape, attrs["count"]
        state = [Operand(first.tensor, first.offset + index * stride) for index in range(vectors)]
        operands = dict(zip(("weights", "first_moments", "second_moments"), state, strict=False))
        operands |= {"scalars": Operand(scalars), "gradients": gradient}
        params = {name: attrs[name] for name in attrs if name not in ("copies", "copy_stride")}
        flops = self.flops_per_weight * count
        return KernelCall(op, f"circlet_{op}", params, operands, self.units(attrs), flops)

    def units(self, attrs: Mapping[str, Any]) -> int:
        return pieces(attrs["count"])

    def fused_calls(
        self,
        op: str,
        attrs: Mapping[str, Any],
        first: Operand,
        gradient: Tensor,
        scalars: Tensor,
        fault: Tensor,
    ) -> list[KernelCall]:
        """Nothing else has checked that the gradient is finite."""
        count, operands = gradient.size, {"scalars": scalars, "gradients": gradient, "fault": fault}
        params = {"count": count}
        check = KernelCall(
            "check_gradient", "circlet_gradients", params, operands, pieces(count), 2 * count
        )
        return [check, *super().fused_calls(op, attrs, first, gradient, scalars, fault)]


@primitive("sgd")
class Sgd(OptimizerUpdate):
    flops_per_weight = 4

    def advance(self, node: Node, state: Array, gradient: Array, rate: float, step: float) -> Array:
        weights = state[0] * (1 - rate * node.attrs["weight_decay"])
        if len(state) == 1:
            return np.stack([weights - rate * gradient])
        velocity = node.attrs["momentum"] * state[1] + gradient
        return np.stack([weights - rate * velocity, velocity])


@primitive("sgd_codes")
class SgdCodes(OptimizerUpdate):
    """Its slot is one int8 `variable`, whose codes stay within `limits`. Each step is rounded to
    whole codes at random. `first` is the first weight's index in the noise."""

    flops_per_weight = 20

    def call(
        self, op: str, attrs: Mapping[str, Any], first: Operand, gradient: Operand, scalars: Tensor
    ) -> KernelCall:
        variable, count = attrs["variable"], attrs["count"]
        params = {name: attrs[name] for name in ("count", "first", "weight_decay")}
        params["form"] = form_of(variable)
        operands: Operands = {
            "scalars": scalars,
            "gradients": gradient,
            "weights": first,
            "scales": scales_of(variable),
            "limits": attrs["limits"],
        }
        flops = self.flops_per_weight * count
        return KernelCall(op, f"circlet_{op}", params, operands, pieces(count), flops)


@primitive("adam")
class Adam(OptimizerUpdate):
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


@primitive("relative_adam")
class RelativeAdam(OptimizerUpdate):
    """Its slot is one tensor: [channels, width], or [width, channels] if `side_by_side`."""

    flops_per_weight = 18

    def units(self, attrs: Mapping[str, Any]) -> int:
        channels: int = attrs["channels"]
        return math.ceil(channels / int(constants.CIRCLET_CHANNEL_GROUP))

    def advance(self, node: Node, state: Array, gradient: Array, rate: float, step: float) -> Array:
        attrs, (weights, first, second) = node.attrs, state
        first = first + attrs["rate1"] * (gradient - first)
        second = second + attrs["rate2"] * (gradient**2 - second)
        beta1, beta2 = 1 - attrs["rate1"], 1 - attrs["rate2"]
        correction = math.sqrt(1 - beta2**step) / (1 - beta1**step)
        across = 0 if attrs["side_by_side"] else 1
        shape = (-1, attrs["channels"]) if attrs["side_by_side"] else (attrs["channels"], -1)
        sizes = np.sqrt(np.square(weights).reshape(shape).mean(across, keepdims=True))
        direction = (correction * first / (np.sqrt(second) + attrs["epsilon"])).reshape(shape)
        direction = direction - attrs["centring"] * direction.mean(across, keepdims=True)
        move = rate * (sizes + attrs["least_size"]) * direction
        return np.stack([weights - move.ravel(), first, second])


@primitive("widen_ranges")
class WidenRanges(Update):
    """The slot holds pairs: how far each range reaches below and above 0. An end moves out where
    that lowers the loss, by `speed` times the learning rate, up to `largest_share` of its span.

    A range that `inherited` lists is a new head's. It first shrinks to `first_share`, and then its
    ends move by its whole span.
    """

    def advance(self, node: Node, state: Array, gradient: Array, rate: float, step: float) -> Array:
        ranges, inherited = state[0].reshape(-1, 2), node.attrs["inherited"].data
        is_new = inherited.any(1, keepdims=True) & (rate > 0)
        share = np.where(is_new, 1, min(node.attrs["speed"] * rate, node.attrs["largest_share"]))
        widened = ranges + share * ranges.sum(1, keepdims=True) * (gradient.reshape(-1, 2) < 0)
        is_first = is_new & (ranges == inherited).all(1, keepdims=True)
        moved = np.where(is_first, ranges * node.attrs["first_share"], widened)
        return np.stack([moved.ravel(), *state[1:]])

    def call(
        self, op: str, attrs: Mapping[str, Any], first: Operand, gradient: Operand, scalars: Tensor
    ) -> KernelCall:
        params = dict(attrs)
        operands = {"scalars": Operand(scalars), "gradients": gradient, "ranges": first}
        operands["inherited"] = Operand(params.pop("inherited"))
        return KernelCall(op, "circlet_ranges", params, operands, 1)
