"""Elementwise primitives with broadcasting. Each is one function of the map kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Shape, Tensor, is_integer
from circlet.ir.dtypes import integer_bounds
from circlet.kernels import Axis, KernelCall, coalesce, constants, strides_of
from circlet.ops.builder import Builder, broadcast_shape
from circlet.ops.registry import PRIMITIVES, Context, Epilogue, Primitive, require
from circlet.ops.traits import Traits
from circlet.support.errors import UnsupportedError

GradientRule = Callable[[Builder, Node, Tensor], Tensor]
ELEMENTWISE = Traits(is_elementwise=True)


@dataclass(frozen=True)
class Elementwise(Primitive):
    meaning: Callable[..., Any]
    rules: Sequence[GradientRule | None]
    """One for each input; None where the derivative is zero."""
    takes_integers: bool = False
    is_test: bool = False
    """The result is a float 0 or 1, whatever the inputs' type."""
    traits: Traits = ELEMENTWISE

    in_place = True

    def shape(self, node: Node) -> Shape:
        return broadcast_shape(*(tensor.shape for tensor in node.operands))

    def dtype(self, node: Node) -> np.dtype[Any]:
        first, last = node.operands[0], node.operands[-1]
        if not (self.takes_integers and is_integer(first)):
            return super().dtype(node)
        require(first.dtype == last.dtype, f"its inputs are {first.dtype} and {last.dtype}")
        return FLOAT32 if self.is_test else first.dtype

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.asarray(self.meaning(*arrays, **node.attrs))

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        rule = self.rules[index]
        return g.unbroadcast(rule(g, node, dy), node.operands[index].shape) if rule else None

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor:
        return g.emit(node.op, *g.align_stacked(inputs, stacked), **node.attrs)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        out = node.output
        return all(
            x.size == out.size or (x.rank == out.rank and x.shape[0] % samples == 0)
            for x, is_varying in zip(node.operands, varies, strict=True)
            if is_varying
        )

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor | None:
        """The kernel broadcasts by itself, so it reads the small tensor instead of its copies."""
        for index, x in enumerate(node.operands):
            source, inputs = g.producer(x), node.operands
            if source and source.op == "broadcast":
                inputs[index] = source.operands[0]
                if broadcast_shape(*(tensor.shape for tensor in inputs)) == node.output.shape:
                    return g.emit(node.op, *inputs, **node.attrs)
        return None

    def can_fault(self, node: Node) -> bool:
        return is_integer(node.operands[0]) or is_integer(node.output)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        a, b, out = node.operands[0], node.operands[-1], node.output
        strides = (strides_of(tensor.shape, out.shape) for tensor in (a, b, out))
        axes = coalesce(map(Axis, out.shape, *strides), at_least=1)
        if len(axes) > constants.CIRCLET_MAX_AXES:
            raise UnsupportedError(f"{node.describe()} broadcasts over too many separate axes")
        function = getattr(constants, f"CIRCLET_{node.op.upper()}")
        params = {"function": function, "rank": len(axes), "axis": axes}
        operands, rows = {"a": a, "b": b, "out": epilogue.output}, out.size // axes[-1].size
        if not self.can_fault(node):
            units = rows * math.ceil(axes[-1].size / constants.CIRCLET_PIECE)
            flops = out.size * (1 if function < constants.CIRCLET_EXP else 24)
            return [
                KernelCall("map", "circlet_map", {**params, **node.attrs}, operands, units, flops)
            ]
        params["lowest"], params["highest"] = node.attrs.get("bounds") or integer_bounds(out.dtype)
        params |= {
            "reads_floats": int(not is_integer(a)),
            "writes_floats": int(not is_integer(out)),
        }
        name, checked = "integer_map", {**operands, "fault": context.fault}
        return [KernelCall(name, f"circlet_{name}", params, checked, rows, 32 * out.size)]


def define(
    name: str, meaning: Callable[..., Any], *rules: GradientRule | None, **kind: Any
) -> None:
    PRIMITIVES[name] = Elementwise(meaning, rules, **kind)


def unchanged(g: Builder, node: Node, dy: Tensor) -> Tensor:
    return dy


def times(derivative: str) -> GradientRule:
    """The rule for a function whose derivative is another primitive."""
    return lambda g, node, dy: g.mul(dy, g.emit(derivative, node.operands[0]))
