"""GELU and SiLU as one primitive, alone or times a factor. Only a host runs them.

Alone it saves its slope, and not its input. With a factor it saves only its inputs.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from circlet.ir import Array, Node, Shape, Tensor
from circlet.kernels import KernelCall, Operands, pieces
from circlet.ops.builder import Builder
from circlet.ops.elementwise import ELEMENTWISE
from circlet.ops.registry import Context, Epilogue, Primitive, primitive
from circlet.ops.unary import erf

FLOPS_PER_VALUE = 24


def _value_and_slope(node: Node, x: Array) -> tuple[Array, Array]:
    cubic, linear = node.attrs["cubic"], node.attrs["linear"]
    if node.attrs["is_normal"]:
        gate = (1 + erf(x / math.sqrt(2))) / 2
        rise = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    else:
        gate = np.exp(-np.logaddexp(0, -x * (cubic * x * x + linear)))
        rise = gate * (1 - gate) * (3 * cubic * x * x + linear)
    return x * gate, gate + x * rise


def _call(node: Node, operands: Operands) -> KernelCall:
    count = node.output.size
    params = {name: node.attrs[name] for name in ("is_normal", "cubic", "linear")}
    units, flops = pieces(count), FLOPS_PER_VALUE * count
    params["count"] = count
    return KernelCall(node.op, "circlet_smooth_relu", params, operands, units, flops)


@primitive("smooth_relu")
class SmoothRelu(Primitive):
    """x times a gate: if it `is_normal` the normal distribution function of x, and else the
    logistic function of `cubic` x^3 + `linear` x. Only one that `gives_slope` has a gradient."""

    in_place = True
    traits = ELEMENTWISE

    def further_shapes(self, node: Node) -> Sequence[Shape]:
        return [node.operands[0].shape] if node.attrs["gives_slope"] else []

    def evaluate_all(self, node: Node, *arrays: Array) -> Sequence[Array]:
        return _value_and_slope(node, arrays[0])[: len(node.outputs)]

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.mul(dy, node.outputs[1])

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        slope = node.outputs[1] if node.attrs["gives_slope"] else None
        return [_call(node, {**epilogue.plain_operands(node, "x"), "slope": slope})]


@primitive("gated_unit")
class GatedUnit(Primitive):
    """(x, factor) of one shape to such a function of x times the factor, as in SwiGLU."""

    in_place = True
    is_cheap = True
    traits = ELEMENTWISE

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.asarray(_value_and_slope(node, arrays[0])[0] * arrays[1])

    def gradients(
        self, g: Builder, node: Node, indices: Sequence[int], dy: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        shares = g.emit_all("gated_unit_gradient", [*node.operands, dy], node.attrs)
        return ((index, shares[index]) for index in indices)

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        return g.emit(node.op, *inputs, **node.attrs) if all(stacked) else None

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return all(varies)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        return [_call(node, epilogue.plain_operands(node, "x", "factor"))]


@primitive("gated_unit_gradient")
class GatedUnitGradient(Primitive):
    """(x, factor, dy) to the gradients of the first two."""

    in_place = True

    def further_shapes(self, node: Node) -> Sequence[Shape]:
        return [node.operands[1].shape]

    def evaluate_all(self, node: Node, *arrays: Array) -> Sequence[Array]:
        x, factor, dy = arrays
        value, slope = _value_and_slope(node, x)
        return [dy * factor * slope, dy * value]

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        operands = epilogue.plain_operands(node, "x", "factor", "dy")
        return [_call(node, {**operands, "d_factor": node.outputs[1]})]
