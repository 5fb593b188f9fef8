"""Which operators a file has quantized, and whether its layers are as runtimes expect them."""

import numpy as np

from circlet.analysis import quantized_lstm
from circlet.ir import Graph, Node, Tensor, has_grid
from circlet.ir.loop import Loop, is_loop
from circlet.ops import traits_of
from circlet.ops.registry import layer_operands


def is_quantized(node: Node) -> bool:
    """Whether it computes a quantized tensor, or reads one as its data."""
    if any(map(has_grid, node.outputs)):
        return True
    return any(has_grid(t) and not t.is_constant for t in node.operands)


def is_quantized_graph(graph: Graph) -> bool:
    varying = graph.downstream_of(graph.inputs)
    return any(map(has_grid, varying)) or any(map(is_quantized_loop, graph.nodes))


def is_quantized_loop(node: Node) -> bool:
    return is_loop(node) and is_quantized_graph(Loop.of(node).body)


def single_scale(tensor: Tensor) -> tuple[float, int] | None:
    scales = tensor.quantization
    if scales is None or scales.scale.size != 1:
        return None
    return float(scales.scale[0]), int(scales.zero_point[0])


def _declared_operands(node: Node) -> tuple[Tensor, Tensor, Tensor | None] | None:
    found = layer_operands(node)
    return found if found and found[0].quantization and found[1].quantization else None


def layer_fault(node: Node) -> str | None:
    """How a layer with quantized data and weights departs from what runtimes compute."""
    if quantized_lstm.is_integer_lstm(node):
        return quantized_lstm.lstm_fault(node)
    x, weights, bias = _declared_operands(node) or (None, None, None)
    if not (x and weights and weights.quantization):
        return None
    if single_scale(x) is None:
        return "on activations with a scale for each channel"
    if not node.outputs or single_scale(node.outputs[0]) is None:
        return "without one scale for its output"
    if weights.dtype.itemsize > 1:
        return f"on {weights.dtype} weights"
    if bias and bias.dtype not in (np.int32, np.int64):
        return f"with a bias of {bias.dtype}"
    scales, axis = weights.quantization, traits_of(node.op).channel_axis
    fits = scales.axis == axis and (bias is None or bias.size == scales.scale.size)
    return None if fits or scales.scale.size == 1 else "with scales that are not for its outputs"


def quantized_operands(node: Node) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The data, weights and bias of a sound layer that computes in integers."""
    return None if layer_fault(node) else _declared_operands(node)


def biased_products(node: Node) -> dict[int, tuple[Tensor, Tensor]]:
    """By the position of each bias of a sound layer, the data and the weights that it goes with."""
    if quantized_lstm.is_integer_lstm(node) and not layer_fault(node):
        return quantized_lstm.biased_products(node)
    x, weights, bias = quantized_operands(node) or (None, None, None)
    positions = traits_of(node.op).layer_inputs
    return {positions.bias: (x, weights)} if x and weights and bias and positions else {}
