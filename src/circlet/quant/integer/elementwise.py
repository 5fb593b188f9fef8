"""Elementwise primitives that give int8."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from circlet.ir import FLOAT32, INT8, Array, Node, Quantization, Shape, Tensor
from circlet.kernels import Axis, KernelCall, coalesce, constants, pieces, strides_of
from circlet.ops.builder import Builder, broadcast_shape
from circlet.ops.registry import PRIMITIVES, Context, Epilogue, Primitive, primitive
from circlet.ops.rows import Rows, RowsRead, rows_of_first, same_rows
from circlet.quant.fixed_point import (
    UNSIGNED_OFFSET,
    Grid,
    Int8Primitive,
    factor,
    float_factor,
    nearest_even,
    rescale,
)
from circlet.quant.integer.blocks import sum_call
from circlet.quant.integer.one_lane import in_runs
from circlet.support.errors import UnsupportedError

HEADROOM_BITS = 20
"""As in requantize.h: sums are formed this much finer than the coarser input."""
BYTES = np.arange(256, dtype=np.uint8)


class Flat(Primitive):
    """Each value of the output comes from the one at the same place in the first input."""

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return not any(varies[1:])

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return rows_of_first(node, Rows(axis))


@primitive("quantize")
class Quantize(Int8Primitive, Flat):
    def evaluate(self, node: Node, *arrays: Array) -> Array:
        grid: Grid = node.attrs["grid"]
        return grid.quantize(arrays[0])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        x, grid = node.operands[0], node.attrs["grid"]
        params = {"count": x.size, "scale": grid.scale, "output": grid.params()}
        operands = {"x": x, "out": epilogue.output}
        return [
            KernelCall(node.op, "circlet_quantize", params, operands, pieces(x.size), 8 * x.size)
        ]

    def only_rounds(self, node: Node) -> bool:
        return True


@primitive("int8_table")
class Int8Table(Flat):
    """(bytes, a result for each of the 256). The output has the table's type and scale."""

    in_place = True

    def dtype(self, node: Node) -> np.dtype[Any]:
        return node.operands[1].dtype

    def quantization(self, node: Node) -> Quantization | None:
        return node.operands[1].quantization

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.asarray(arrays[1][arrays[0].view(np.uint8)])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        count, operands = node.output.size, epilogue.plain_operands(node, "x", "table")
        params = {"count": count}
        return [
            KernelCall(node.op, "circlet_quantize", params, operands, pieces(count), 32 * count)
        ]

    def only_rounds(self, node: Node) -> bool:
        return "function" not in node.attrs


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
    if grid.rounds_as_onnx:
        return look_up(g, x, grid.quantize(Grid.of(x).reals(BYTES.view(INT8))), grid.quantization)
    steps = BYTES.view(INT8).astype(np.int64) - Grid.of(x).zero_point
    return look_up(g, x, grid.limit(rescale(steps, *factor(ratio))), grid.quantization)


def _multiply_add(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """In float32, rounded once."""
    return np.asarray(np.multiply(a, b, dtype=np.float64) + np.asarray(c), FLOAT32)


@np.errstate(over="ignore", invalid="ignore")  # a file's scales may be anything
def _onnx_terms(node: Node) -> Array:
    """The three factors and the offset, as onnxruntime forms them for uint8."""
    grids = [Grid.of(tensor) for tensor in (*node.operands, node.output)]
    a, b, out = (FLOAT32.type(grid.scale) for grid in grids)
    a_zero, b_zero, out_zero = (grid.zero_point + UNSIGNED_OFFSET for grid in grids)
    if node.attrs["function"] == "sub":
        return np.array([a, b, out, 0], FLOAT32)
    if node.attrs["function"] == "mul":
        return np.array([0, 0, a * b / out, out_zero], FLOAT32)
    offset = out_zero - _multiply_add(a / out, a_zero, b / out * b_zero)
    return np.array([a / out, b / out, 0, offset], FLOAT32)


def _as_in_onnxruntime(node: Node, a: Array, b: Array) -> Array:
    """In steps from the zero point."""
    first, second, last, offset = _onnx_terms(node)
    a, b = a.astype(FLOAT32), b.astype(FLOAT32)
    left, right = (x - Grid.of(t).zero_point for x, t in zip((a, b), node.operands, strict=True))
    if node.attrs["function"] == "sub":
        return nearest_even((left * first - right * second) / last)
    if node.attrs["function"] == "mul":
        result = left * right * last + offset
    else:
        result = _multiply_add(b + UNSIGNED_OFFSET, second, offset)
        result = _multiply_add(a + UNSIGNED_OFFSET, first, result)
    return nearest_even(result) - (Grid.of(node.output).zero_point + UNSIGNED_OFFSET)


def _factors(node: Node) -> list[tuple[Array, Array]]:
    """For the first input, the second, and the result."""
    if node.attrs["grid"].rounds_as_onnx:
        return [float_factor(real) for real in _onnx_terms(node)[:3]]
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
        grid: Grid = node.attrs["grid"]
        if grid.rounds_as_onnx:
            return grid.limit(_as_in_onnxruntime(node, *arrays))
        pairs = zip(arrays, node.operands, strict=True)
        a, b = (array.astype(np.int64) - Grid.of(tensor).zero_point for array, tensor in pairs)
        (first, second, last), function = _factors(node), node.attrs["function"]
        if function != "mul":
            a, b = rescale(a << HEADROOM_BITS, *first), rescale(b << HEADROOM_BITS, *second)
        return grid.limit(rescale(PRIMITIVES[function].evaluate(Node("", (), ()), a, b), *last))

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        return PRIMITIVES["add"].vmap(g, node, inputs, stacked)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return PRIMITIVES["add"].keeps_samples_apart(node, samples, varies)

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        return same_rows(node, axis)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        out, operands = node.output, epilogue.plain_operands(node, "a", "b")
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
            "offset": float(_onnx_terms(node)[3]) if node.attrs["grid"].rounds_as_onnx else 0.0,
            "output": node.attrs["grid"].params(),
        }
        units = math.prod(axis.size for axis in axes[:-1]) * pieces(axes[-1].size)
        call = KernelCall(node.op, "circlet_int8_map", params, operands, units, 40 * out.size)
        if context.target.isa.is_application_core:
            return [sum_call(call)]
        return [in_runs(call) if context.target.isa.lanes == 1 else call]
