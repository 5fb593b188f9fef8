"""Fitting a quantized graph to the forms that LiteRT's or onert's kernels take."""

from dataclasses import replace
from typing import Any

import numpy as np

from circlet.analysis.quantized import is_quantized_graph, quantized_operands
from circlet.ir import FLOAT32, INT8, INT32, UINT8, Graph, Node, Tensor, constant, is_byte
from circlet.ir.blocks import Store, holds_everywhere
from circlet.ir.graph import Names
from circlet.ir.storage import real_pieces
from circlet.ops import traits_of
from circlet.ops.tracing import make_node
from circlet.quant.fixed_point import LOWEST, UNSIGNED_OFFSET, Grid
from circlet.quant.rounding import bias_scale, rearranged_weights

ANY_SCALE = ("HARD_SWISH", "LEAKY_RELU")
"""The tabulated functions that LiteRT has for all scales."""


def _with_weights_in_place(graph: Graph) -> Graph:
    folded: dict[Tensor, Tensor] = {}
    rearranged = rearranged_weights(graph)
    store = Store(tensor.nbytes for tensor in rearranged)
    for tensor, stored in rearranged.items():
        node = graph.producers[tensor]
        values = folded.get(node.operands[0], node.operands[0]).data
        if values is None:
            continue
        if node.op == "TRANSPOSE":
            values = values.transpose(np.asarray(node.operands[1].data).tolist())
        data = store.copy(values).reshape(tensor.shape)
        name = stored.name if graph.sole_consumer(stored) else tensor.name
        folded[tensor] = replace(tensor, name=name, data=data)
    nodes = tuple(node for node in graph.nodes if node.output not in folded)
    return replace(graph, nodes=nodes).with_tensors(folded)


def _in_other_byte_type(tensor: Tensor, store: Store) -> Tensor:
    old = tensor.quantization
    assert old is not None
    dtype, shift = (UINT8, UNSIGNED_OFFSET) if tensor.dtype == INT8 else (INT8, -UNSIGNED_OFFSET)
    data = tensor.data
    if data is not None:
        unsigned = data.view(UINT8)
        data = store.computed(lambda steps: steps ^ UNSIGNED_OFFSET, UINT8, unsigned).view(dtype)
    quantization = replace(old, zero_point=old.zero_point + shift)
    return replace(tensor, dtype=dtype, data=data, quantization=quantization, origin=None)


def _with_one_byte_type(graph: Graph, dtype: np.dtype[Any], names: Names) -> Graph:
    """Inputs and outputs keep their types."""
    others = [t for t in graph.tensors if is_byte(t) and t.dtype != dtype and not t.is_offline]
    store = Store(tensor.nbytes for tensor in others if tensor.is_constant)
    inner = {tensor: _in_other_byte_type(tensor, store) for tensor in others}
    inputs = [tensor for tensor in graph.inputs if tensor in inner]
    outputs = [t for t in dict.fromkeys(graph.outputs) if t in inner and t not in inputs]
    for tensor in (*inputs, *outputs):
        inner[tensor].name = names.claim(f"{tensor.name}/{dtype}")
    first = [make_node("QUANTIZE", (tensor,), (inner[tensor],)) for tensor in inputs]
    last = [make_node("QUANTIZE", (inner[tensor],), (tensor,)) for tensor in outputs]
    return replace(graph, nodes=(*first, *graph.with_tensors(inner).nodes, *last))


def _has_int8_kernel(node: Node) -> bool:
    if found := quantized_operands(node):
        scales, steps = found[1].quantization, found[1].data
        is_narrow = steps is None or holds_everywhere(lambda part: part > LOWEST, steps)
        return bool(scales and not scales.zero_point.any() and is_narrow)
    if prescribed := Grid.prescribed(node.op):
        return Grid.of(node.output) == prescribed
    return traits_of(node.op).integer_form != "table" or node.op in ANY_SCALE


def _in_float(node: Node, names: Names) -> list[Node]:
    nodes, inputs = [], list(node.inputs)
    for index, tensor in enumerate(node.inputs):
        if tensor and tensor.quantization:
            inputs[index] = real = Tensor(names.claim(f"{tensor.name}/float"), tensor.shape)
            nodes.append(make_node("DEQUANTIZE", (tensor,), (real,)))
    result = Tensor(names.claim(f"{node.output.name}/float"), node.output.shape)
    nodes.append(replace(node, inputs=tuple(inputs), outputs=(result,)))
    return [*nodes, make_node("QUANTIZE", (result,), node.outputs)]


def _with_bias(node: Node, names: Names) -> Node:
    x, weights, bias = quantized_operands(node) or (None, None, None)
    positions = traits_of(node.op).layer_inputs
    if not (x and weights and positions) or bias or node.op == "FULLY_CONNECTED":
        return node
    zeros = constant(np.zeros(node.output.shape[-1]), INT32, names.claim(f"{weights.name}/bias"))
    bias = replace(zeros, quantization=bias_scale(x, weights))
    return replace(node, inputs=(*node.inputs[: positions.bias], bias))


def _with_float_constants(graph: Graph) -> Graph:
    """What float operators read is stored as float, since LiteRT cannot dequantize int32."""
    widenings = (node for node in graph.nodes if node.op == "DEQUANTIZE")
    pairs = ((node.operands[0], node.output) for node in widenings)
    stored = {y: x for x, y in pairs if x.quantization and x.data is not None}
    store = Store(y.size * FLOAT32.itemsize for y in stored)
    reals = {
        y: replace(y, data=store.add(real_pieces(x), x.shape, FLOAT32)) for y, x in stored.items()
    }
    nodes = tuple(node for node in graph.nodes if node.output not in reals)
    return replace(graph, nodes=nodes).with_tensors(reals)


def with_litert_rounding(graph: Graph) -> Graph:
    changed = {
        tensor: replace(tensor, quantization=replace(tensor.quantization, rounds_as_onnx=False))
        for tensor in graph.tensors
        if tensor.quantization and tensor.quantization.rounds_as_onnx
    }
    return graph.with_tensors(changed) if changed else graph


def with_litert_forms(graph: Graph) -> Graph:
    """What LiteRT has no int8 kernel for runs in float32, between DEQUANTIZE and QUANTIZE.

    LiteRT cannot mix uint8 with int8, nor give uint8 a scale for each channel."""
    names, nodes = Names(graph.tensors), []
    for node in _with_one_byte_type(graph, INT8, names).nodes:
        if node.outputs and is_byte(node.output) and not _has_int8_kernel(node):
            nodes += _in_float(node, names)
        else:
            nodes.append(_with_bias(node, names))
    return _with_float_constants(replace(graph, nodes=tuple(nodes)))


def with_imported_forms(graph: Graph) -> Graph:
    """What was quantized after its import has its final form already."""
    if not any(tensor.quantization for tensor in graph.tensors):
        return graph
    rounded = with_litert_rounding(graph)
    if rounded is graph and is_quantized_graph(graph):
        return graph
    return with_litert_forms(_with_weights_in_place(rounded))


def with_onert_forms(graph: Graph) -> Graph:
    """onert has few int8 kernels, and rescales only from one type of byte to the other.

    int8 ends stay, since its Python API takes no quantized uint8."""
    names, nodes = Names(graph.tensors), []
    for node in _with_one_byte_type(graph, UINT8, names).nodes:
        if node.op == "QUANTIZE" and node.operands[0].dtype == node.output.dtype == UINT8:
            between = _in_other_byte_type(node.output, Store(()))
            between.name = names.claim(f"{between.name}/int8")
            nodes.append(replace(node, outputs=(between,)))
            nodes.append(replace(node, inputs=(between,)))
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def has_onert_forms(graph: Graph, is_from_circle: bool) -> bool:
    """Whether it has uint8 layers that LiteRT misreads, or that stand for int8 ones."""
    weights = [found[1] for found in map(quantized_operands, graph.nodes) if found]
    scales = [t.quantization for t in weights if t.quantization and t.dtype == UINT8]
    are_symmetric = all((each.zero_point == UNSIGNED_OFFSET).all() for each in scales)
    has_channels = any(each.scale.size > 1 for each in scales)
    return has_channels or (bool(scales) and is_from_circle and are_symmetric)
