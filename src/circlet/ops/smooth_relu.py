"""GELU and SiLU as one primitive that saves its slope, and not its input. Only a host runs it."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.ir import Array, Node, Shape, Tensor
from circlet.kernels import KernelCall, pieces
from circlet.ops.builder import Builder
from circlet.ops.elementwise import ELEMENTWISE
from circlet.ops.registry import Context, Epilogue, Primitive, primitive
from circlet.ops.unary import erf

FLOPS_PER_VALUE = 24


@primitive("smooth_relu")
class SmoothRelu(Primitive):
    """x times a gate: if it `is_normal` the normal distribution function of x, and else the
    logistic function of `cubic` x^3 + `linear` x. Only one that `gives_slope` has a gradient."""

    in_place = True
    traits = ELEMENTWISE

    def further_shapes(self, node: Node) -> Sequence[Shape]:
        return [node.operands[0].shape] if node.attrs["gives_slope"] else []

    def evaluate_all(self, node: Node, *arrays: Array) -> Sequence[Array]:
        x, cubic, linear = arrays[0], node.attrs["cubic"], node.attrs["linear"]
        if node.attrs["is_normal"]:
            gate = (1 + erf(x / math.sqrt(2))) / 2
            rise = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        else:
            gate = np.exp(-np.logaddexp(0, -x * (cubic * x * x + linear)))
            rise = gate * (1 - gate) * (3 * cubic * x * x + linear)
        return [x * gate, gate + x * rise][: len(node.outputs)]

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        return g.mul(dy, node.outputs[1])

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return True

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        count, slope = node.output.size, node.outputs[1] if node.attrs["gives_slope"] else None
        params = {name: node.attrs[name] for name in ("is_normal", "cubic", "linear")}
        operands = {**epilogue.plain_operands(node, "x"), "slope": slope}
        units, flops = pieces(count), FLOPS_PER_VALUE * count
        params["count"] = count
        return [KernelCall(node.op, "circlet_smooth_relu", params, operands, units, flops)]
