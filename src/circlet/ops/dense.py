"""Matrix products and the fully connected layer."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Shape, Tensor
from circlet.kernels import Axis, strides_of
from circlet.ops.activation import activate
from circlet.ops.builder import Builder, broadcast_shape
from circlet.ops.product import emit_product
from circlet.ops.product_loops import Loops
from circlet.ops.quantized import layer_weights
from circlet.ops.registry import (
    Context,
    Primitive,
    composite,
    keeps_batch_apart,
    primitive,
    require,
)
from circlet.ops.rows import Rows, RowsRead
from circlet.ops.traits import Traits
from circlet.support.errors import UnsupportedError


def matmul(
    g: Builder, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    return g.emit("matmul", a, b, transpose_a=transpose_a, transpose_b=transpose_b)


def _matrix_axes(x: Tensor, transposed: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """(size, stride) of the rows and of the columns."""
    down, across = (x.shape[-2], x.shape[-1]), (x.shape[-1], 1)
    return (across, down) if transposed else (down, across)


def transposed_from(g: Builder, x: Tensor) -> Tensor | None:
    """The float32 matrix of a file, if x is its transpose."""
    node = g.producer(x)
    if node is None or node.op != "transpose" or x.rank != 2:
        return None
    source = node.operands[0]
    return source if source.is_constant and source.dtype == FLOAT32 else None


def _as_matrix(g: Builder, x: Tensor) -> Tensor:
    return g.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


@primitive("matmul")
class Matmul(Primitive):
    """a @ b on the last two axes, each optionally transposed; the others broadcast."""

    traits = Traits(linear="product")

    def shape(self, node: Node) -> Shape:
        a, b = node.operands
        (rows, _), (depth, _) = _matrix_axes(a, node.attrs["transpose_a"])
        (b_depth, _), (columns, _) = _matrix_axes(b, node.attrs["transpose_b"])
        require(depth == b_depth, f"matrices {a.shape} and {b.shape} cannot be multiplied")
        return (*broadcast_shape(a.shape[:-2], b.shape[:-2]), rows, columns)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        a = arrays[0].swapaxes(-1, -2) if node.attrs["transpose_a"] else arrays[0]
        b = arrays[1].swapaxes(-1, -2) if node.attrs["transpose_b"] else arrays[1]
        return np.asarray(a @ b)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        a, b = node.operands
        flips_a, flips_b = node.attrs["transpose_a"], node.attrs["transpose_b"]
        if index == 0 and flips_a:
            return g.unbroadcast(matmul(g, b, dy, flips_b, True), a.shape)
        if index == 0:
            return g.unbroadcast(matmul(g, dy, b, False, not flips_b), a.shape)
        if math.prod(b.shape[:-2]) == 1 and not flips_a:
            # All matrices of a share b, so one long product also sums over them.
            a, dy = _as_matrix(g, a), _as_matrix(g, dy)
        result = matmul(g, dy, a, True, flips_a) if flips_b else matmul(g, a, dy, not flips_a)
        return g.unbroadcast(result, b.shape)

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor:
        return g.emit(node.op, *g.align_stacked(inputs, stacked), **node.attrs)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        a, b = node.operands
        if b.rank == 2 and not varies[1] and not node.attrs["transpose_a"]:
            return math.prod(a.shape[:-1]) % samples == 0
        return keeps_batch_apart(node, samples, varies, own_axes=2)

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        shares_b = node.operands[1].rank == 2 and not node.attrs["transpose_a"]
        return [Rows(axis), None] if shares_b and axis < -1 else None

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor:
        (a, b), shape = node.operands, node.output.shape
        flips_b = node.attrs["transpose_b"]
        if context.spares_weights and b in context.steady:
            if stored := transposed_from(g, b):
                b, flips_b = stored, not flips_b
            context = replace(context, frozen=frozenset())
        (rows, a_row), (depth, a_depth) = _matrix_axes(a, node.attrs["transpose_a"])
        (_, b_depth), (columns, b_column) = _matrix_axes(b, flips_b)
        strides = (strides_of(x.shape, shape) for x in (a, b, node.output))
        outer = list(map(Axis, shape[:-2], *strides))
        loops = Loops(
            batch=[axis for axis in outer if axis.b],
            row=[*(axis for axis in outer if not axis.b), Axis(rows, a=a_row, c=columns)],
            depth=[Axis(depth, a=a_depth, b=b_depth)],
            columns=columns,
            b_column_stride=b_column,
        )
        return emit_product(g, context, a, b, [loops], shape, takes_bias=True)


def finish_layer(g: Builder, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Add a layer's optional bias and apply its fused activation."""
    if bias is not None and bias.size:
        require(bias.size == x.shape[-1], f"bias {bias.shape} does not fit output {x.shape}")
        x = g.add(x, g.reshape(layer_weights(g, bias), (bias.size,)))
    return activate(g, x, activation)


@composite(
    "FULLY_CONNECTED",
    roles={1: "weight", 2: "bias"},
    linear="product",
    channel_axis=0,
    applies_activation=True,
    integer_form="layer",
)
def fully_connected(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    fused_activation_function: str = "NONE",
    keep_num_dims: bool = False,
    weights_format: int = 0,
) -> Tensor:
    if weights_format:
        raise UnsupportedError("its weights are stored shuffled for one runtime's kernels")
    require(weights.rank == 2 and weights.size, f"weights {weights.shape} are not a matrix")
    units, features = weights.shape
    fits = x.shape[-1:] == (features,) if keep_num_dims else x.size % features == 0
    require(fits, f"input {x.shape} does not fit weights {weights.shape}")
    rows = g.reshape(x, (x.size // features, features))
    y = matmul(g, rows, layer_weights(g, weights), transpose_b=True)
    y = finish_layer(g, y, bias, fused_activation_function)
    return g.reshape(y, (*x.shape[:-1], units)) if keep_num_dims else y


@composite("BATCH_MATMUL", roles={1: "weight"}, linear="product", scaling="own")
def batch_matmul(
    g: Builder, a: Tensor, b: Tensor, *, adjoint_lhs: bool = False, adjoint_rhs: bool = False
) -> Tensor:
    require(min(a.rank, b.rank) >= 2, f"{a.shape} and {b.shape} are not both matrices")
    b = layer_weights(g, b) if b.quantization or b.blocks else b
    return matmul(g, a, b, bool(adjoint_lhs), bool(adjoint_rhs))
