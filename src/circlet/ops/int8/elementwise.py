"""Elementwise primitives that give int8."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.errors import UnsupportedError
from circlet.ir import FLOAT32, Array, Node, Quantization, Shape, Tensor
from circlet.kernels import Axis, KernelCall, coalesce, constants, pieces, strides_of
from circlet.ops.builder import Builder, broadcast_shape
from circlet.ops.int8.fixed_point import INT8, UNSIGNED_OFFSET, Grid, Int8Primitive, factor, rescale
from circlet.ops.registry import PRIMITIVES, Context, Epilogue, Primitive, primitive

HEADROOM_BITS = 20
"""As in int8_map.c: sums are formed this much finer than the coarser input."""
BYTES = np.arange(256, dtype=np.uint8)


class Flat(Primitive):
    """Each value of the output comes from the one at the same place in the first input."""

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return not any(varies[1:])


@primitive("quantize")
class Quantize(Int8Primitive, Flat):
    def evaluate(self, node: Node, *arrays: Array) -> Array:
        grid: Grid = node.attrs["grid"]
        return grid.quantize(arrays[0])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, grid = node.operands[0], node.attrs["grid"]
        params = {"count": x.size, "scale": grid.scale, "output": grid.params()}
        operands = [x, epilogue.output]
        return [
            KernelCall(node.op, "circlet_quantize", params, operands, pieces(x.size), 8 * x.size)
        ]


@primitive("int8_table")
class Table(Flat):
    """(bytes, a result for each of the 256). The output has the table's type and scale."""

    in_place = True

    def dtype(self, node: Node) -> np.dtype[Any]:
        return node.operands[1].dtype

    def quantization(self, node: Node) -> Quantization | None:
        return node.operands[1].quantization

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.asarray(arrays[1][arrays[0].view(np.uint8)])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        count, operands = node.output.size, [*node.operands, epilogue.output]
        params = {"count": count}
        return [
            KernelCall(node.op, "circlet_quantize", params, operands, pieces(count), 32 * count)
        ]


def look_up(
    g: Builder, x: Tensor, results: Array, quantization: Quantization, **attrs: str
) -> Tensor:
    """`results` is in the order of BYTES. A table that changes the reals names its `function`."""
    table = Tensor(g.scope, results.shape, results.dtype, results, quantization=quantization)
    return g.emit("int8_table", x, table, **attrs)


def as_signed(g: Builder, x: Tensor) -> Tensor:
    if x.dtype == INT8:
        return x
    return look_up(g, x, (BYTES ^ UNSIGNED_OFFSET).view(INT8), Grid.of(x).quantization)


def as_declared(g: Builder, x: Tensor, declared: Tensor) -> Tensor:
    if x.dtype != INT8 or declared.dtype != np.uint8 or declared.quantization is None:
        return x
    return look_up(g, x, BYTES ^ UNSIGNED_OFFSET, declared.quantization)


def regrid(g: Builder, x: Tensor, grid: Grid, ratio: float) -> Tensor:
    """The same reals on another grid. `ratio` is the old scale over the new."""
    if Grid.of(x) == grid:
        return x
    steps = BYTES.view(INT8).astype(np.int64) - Grid.of(x).zero_point
    return look_up(g, x, grid.limit(rescale(steps, *factor(ratio))), grid.quantization)


def _factors(node: Node) -> list[tuple[Array, Array]]:
    """For the first input, the second, and the result."""
    a, b, out = (Grid.of(tensor).scale for tensor in (*node.operands, node.output))
    if node.attrs["function"] == "mul":
        single = FLOAT32.type
        return [factor(0), factor(0), factor(single(a) * single(b) / single(out))]
    common = 2 * max(a, b)
    return [factor(a / common), factor(b / common), factor(common / (2**HEADROOM_BITS * out))]


@primitive("int8_map")
class Arithmetic(Int8Primitive):
    """The `function` add, sub or mul, with broadcasting."""

    in_place = True

    def shape(self, node: Node) -> Shape:
        return broadcast_shape(*(tensor.shape for tensor in node.operands))

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        pairs = zip(arrays, node.operands, strict=True)
        a, b = (array.astype(np.int64) - Grid.of(tensor).zero_point for array, tensor in pairs)
        (first, second, last), function = _factors(node), node.attrs["function"]
        if function != "mul":
            a, b = rescale(a << HEADROOM_BITS, *first), rescale(b << HEADROOM_BITS, *second)
        grid: Grid = node.attrs["grid"]
        return grid.limit(rescale(PRIMITIVES[function].evaluate(Node("", (), ()), a, b), *last))

    def widen(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        return PRIMITIVES["add"].widen(g, node, inputs, stacked)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return PRIMITIVES["add"].keeps_samples_apart(node, samples, varies)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        out, operands = node.output, [*node.operands, epilogue.output]
        strides = (strides_of(tensor.shape, out.shape) for tensor in (*node.operands, out))
        axes = coalesce(map(Axis, out.shape, *strides), at_least=1)
        if len(axes) > constants.CIRCLET_MAX_AXES:
            raise UnsupportedError(f"{node.describe()} broadcasts over too many separate axes")
        params = {
            "function": getattr(constants, f"CIRCLET_{node.attrs['function'].upper()}"),
            "rank": len(axes),
            "axis": axes,
            "zero_points": [Grid.of(tensor).zero_point for tensor in node.operands],
            "factors": [tuple(map(int, pair)) for pair in _factors(node)],
            "output": node.attrs["grid"].params(),
        }
        units = math.prod(axis.size for axis in axes[:-1]) * pieces(axes[-1].size)
        return [KernelCall(node.op, "circlet_int8_map", params, operands, units, 40 * out.size)]
