"""Circle's operators on int8, in integer primitives.

Each function gets the node and its int8 inputs. It returns None for a form that it does not take,
which then runs in float32. The float operator checks the shapes first, and shows the window.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from circlet.ir import FLOAT32, INT8, INT32, Node, Tensor
from circlet.ops import traits_of
from circlet.ops.activation import activation_of
from circlet.ops.builder import Builder, axis_from_end
from circlet.ops.reference import evaluate
from circlet.ops.registry import COMPOSITES
from circlet.ops.traits import IntegerForm
from circlet.ops.window import Slide, Window
from circlet.quant.fixed_point import UNSIGNED_OFFSET, Grid
from circlet.quant.integer import pooling  # noqa: F401
from circlet.quant.integer.elementwise import BYTES, look_up, regrid
from circlet.quant.integer.layers import factor_table
from circlet.quant.integer.lstm import integer_lstm

Inputs = Sequence[Tensor | None]
Exact = Callable[[Builder, Node, Inputs], Tensor | Sequence[Tensor] | None]


def _option(node: Node, name: str) -> int:
    return int(node.attrs.get(name, COMPOSITES[node.op].defaults.get(name, 1)))


def _grid(node: Node) -> Grid:
    return Grid.of(node.output).activated(activation_of(node))


def _window(node: Node, x: Tensor, taps: Sequence[int]) -> Window:
    strides = [_option(node, f"stride_{axis}") for axis in "hw"]
    dilations = [_option(node, f"dilation_{axis}_factor") for axis in "hw"]
    return Window.over(x.shape, taps, strides, node.attrs.get("padding", "SAME"), dilations)


def rescales_exactly(node: Node) -> bool:
    """LiteRT's dense layers alone scale in double precision."""
    return traits_of(node.op).linear == "product" and not Grid.of(node.output).rounds_as_onnx


def has_integer_terms(node: Node) -> bool:
    """Whether the kernels take the layer's bias and its weights' zero points."""
    _, stored, bias = (*node.inputs, None)[:3]
    scales = stored.quantization if stored else None
    if scales is None or (bias and bias.size and bias.dtype != INT32):
        return False
    fits = scales.scale.size == 1 or scales.axis == traits_of(node.op).channel_axis
    return fits and not np.ptp(scales.zero_point)


def integer_layer(g: Builder, node: Node, x: Tensor, filters: Tensor, *terms: Tensor) -> Tensor:
    """The layer, or some of its channels. The `terms` are the factors and the bias."""
    traits = traits_of(node.op)
    columns = filters.shape[traits.channel_axis or 0]
    attrs = {"columns": columns, "grid": _grid(node), "groups": 1}
    attrs["filter_zero_point"] = Grid.of(node.operands[1]).zero_point
    attrs["exact"] = bool(terms) and rescales_exactly(node)
    if traits.linear == "product":
        features, rows = filters.shape[1], x.size // filters.shape[1]
        kept = x.shape[:-1] if node.attrs.get("keep_num_dims") else (rows,)
        x = g.reshape(x, (rows, 1, 1, features))
        filters = g.reshape(filters, (columns, 1, 1, features))
        window = Window(Slide(1, 1), Slide(1, 1))
        y = g.emit("int8_layer", x, filters, *terms, window=window, **attrs)
        return g.reshape(y, (*kept, columns))
    x, attrs["window"] = _window(node, x, filters.shape[1:3]).absorbing_pad(
        g, x, Grid.of(x).zero_point
    )
    if traits.linear == "depthwise" and x.shape[-1] > 1:
        return g.emit("int8_depthwise", x, g.reshape(filters, filters.shape[1:]), *terms, **attrs)
    if traits.linear == "depthwise":  # on one channel it is a convolution, which vectorizes better
        filters = g.transpose(filters, (3, 1, 2, 0))
    attrs["groups"] = x.shape[-1] // filters.shape[-1]
    return g.emit("int8_layer", x, filters, *terms, **attrs)


def _layer(g: Builder, node: Node, inputs: Inputs) -> Tensor | None:
    x, filters, bias = (*inputs, None)[:3]
    stored = node.operands[1].quantization
    if not (x and filters and stored and has_integer_terms(node)):
        return None
    scales = np.broadcast_to(stored.scale, filters.shape[traits_of(node.op).channel_axis or 0])
    table = factor_table(g, x, scales, _grid(node), rescales_exactly(node))
    return integer_layer(g, node, x, filters, table, *([bias] if bias and bias.size else []))


def _arithmetic(g: Builder, node: Node, inputs: Inputs) -> Tensor | None:
    if any(t.quantization is None or t.quantization.scale.size > 1 for t in node.operands):
        return None
    if node.op == "ADD" and node.operands[0].size < node.operands[1].size:
        inputs = inputs[::-1]  # onnxruntime adds a repeated value first
    return g.emit("int8_map", *inputs, function=node.op.lower(), grid=_grid(node))


def _pool(g: Builder, node: Node, inputs: Inputs) -> Tensor | None:
    x = inputs[0]
    if x is None or Grid.of(x) != Grid.of(node.output):
        return None
    window = _window(node, x, [_option(node, f"filter_{side}") for side in ("height", "width")])
    bias = UNSIGNED_OFFSET if node.output.dtype == np.uint8 else 0
    averages = node.op == "AVERAGE_POOL_2D"
    is_global = all(s.taps == s.size and s.outputs == 1 for s in window)
    if averages and is_global and Grid.of(x).rounds_as_onnx:  # onnxruntime sums integers then
        *images, height, width, channels = x.shape
        rows = g.reshape(x, (*images, height * width, channels))
        return g.reshape(g.emit("int8_mean", rows, grid=_grid(node)), (*images, 1, 1, channels))
    return g.emit(
        "int8_pool", x, window=window, averages=averages, file_bias=bias, grid=_grid(node)
    )


def _mean(g: Builder, node: Node, inputs: Inputs) -> Tensor | None:
    x, listed = inputs
    assert x and listed
    axes = sorted(
        {axis_from_end(axis, x.rank) + x.rank for axis in g.integers(listed, "list of axes")}
    )
    if not axes or not x.size:
        return None
    before = [axis for axis in range(axes[-1]) if axis not in axes]
    moved = g.transpose(x, [*before, *axes, *range(axes[-1] + 1, x.rank)])
    sizes = [math.prod(x.shape[axis] for axis in group) for group in (before, axes)]
    rows = g.reshape(moved, (*sizes, x.size // math.prod(sizes)))
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    dropped = [size for axis, size in enumerate(x.shape) if axis not in axes]
    means = g.emit("int8_mean", rows, grid=_grid(node))
    return g.reshape(means, kept if node.attrs.get("keep_dims") else dropped)


def _rescaled(g: Builder, node: Node, inputs: Inputs) -> Tensor:
    x, grid = inputs[0], Grid.of(node.output)
    assert x is not None
    if node.op == "QUANTIZE":
        return regrid(g, x, grid, Grid.of(x).scale / grid.scale)
    ratio = FLOAT32.type(Grid.of(x).scale) / FLOAT32.type(grid.scale)
    return regrid(g, x, grid.activated(node.op), float(ratio))


def _tabulated(g: Builder, node: Node, inputs: Inputs) -> Tensor:
    x, grid, apart = inputs[0], Grid.of(node.output), Builder()
    assert x is not None
    reals = apart.constant(
        (BYTES.view(INT8) - np.float64(Grid.of(x).zero_point)) * Grid.of(x).scale
    )
    (results,) = evaluate(apart.graph([], apart.emit_all(node.op, [reals], node.attrs)), {})
    return look_up(g, x, grid.quantize(results), grid.quantization, function=node.op)


def share_one_grid(node: Node) -> bool:
    quantized = [tensor for tensor in (*node.operands, *node.outputs) if tensor.quantization]
    is_plain = all(t.quantization and t.quantization.scale.size == 1 for t in quantized)
    return is_plain and len(set(map(Grid.of, quantized))) == 1


def _moved(g: Builder, node: Node, inputs: Inputs) -> Sequence[Tensor] | None:
    if not share_one_grid(node) or activation_of(node) != "NONE":
        return None
    return g.emit_all(node.op, inputs, node.attrs)


def _padded(g: Builder, node: Node, inputs: Inputs) -> Tensor | None:
    x, amounts, fill = (*inputs, None)[:3]
    assert x is not None
    if not share_one_grid(node):
        return None
    return g.emit("PADV2", x, amounts, fill or g.constant(Grid.of(x).zero_point, INT8))


FORMS: dict[IntegerForm, Exact] = {
    "layer": _layer,
    "arithmetic": _arithmetic,
    "pool": _pool,
    "mean": _mean,
    "rescale": _rescaled,
    "table": _tabulated,
    "pad": _padded,
    "lstm": integer_lstm,
}


def integer_form(op: str) -> Exact | None:
    traits = traits_of(op)
    if traits.integer_form:
        return FORMS[traits.integer_form]
    return _moved if traits.copies else None
