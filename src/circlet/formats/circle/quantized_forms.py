"""Fitting an imported quantized graph to LiteRT's int8 kernels, which take fewer forms."""

from dataclasses import replace

import numpy as np

from circlet.formats.names import Names
from circlet.ir import FLOAT32, INT32, Graph, Node, Quantization, Tensor, constant
from circlet.ir.blocks import Store, holds_everywhere
from circlet.ir.requantizing import LAYER_INPUTS, bias_scale, quantized_operands
from circlet.ir.storage import real_pieces
from circlet.ir.weight_layouts import rearranged_weights
from circlet.ops.int8.fixed_point import INT8, LOWEST, UNSIGNED_OFFSET, Grid
from circlet.ops.int8.operators import PRESCRIBED, TABULATED
from circlet.ops.words import is_byte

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


def _signed(tensor: Tensor, store: Store) -> Tensor:
    old = tensor.quantization
    assert old is not None
    data = tensor.data
    if data is not None:
        data = store.computed(lambda steps: steps ^ UNSIGNED_OFFSET, np.uint8, data).view(INT8)
    quantization = Quantization(old.scale, old.zero_point - UNSIGNED_OFFSET, old.axis)
    return replace(tensor, dtype=INT8, data=data, quantization=quantization, origin=None)


def _with_int8_inside(graph: Graph, names: Names) -> Graph:
    """LiteRT cannot mix uint8 with int8, nor give uint8 a scale for each channel."""
    unsigned = [t for t in graph.tensors if is_byte(t) and t.dtype != INT8 and not t.is_offline]
    store = Store(tensor.nbytes for tensor in unsigned if tensor.is_constant)
    signed = {tensor: _signed(tensor, store) for tensor in unsigned}
    for tensor in signed.keys() & {*graph.inputs, *graph.outputs}:
        signed[tensor].name = names.claim(f"{tensor.name}/int8")
    first = [Node("QUANTIZE", (t,), (signed[t],)) for t in graph.inputs if t in signed]
    last = [Node("QUANTIZE", (signed[t],), (t,)) for t in graph.outputs if t in signed]
    return replace(graph, nodes=(*first, *graph.with_tensors(signed).nodes, *last))


def _has_int8_kernel(node: Node) -> bool:
    if found := quantized_operands(node):
        scales, steps = found[1].quantization, found[1].data
        is_narrow = steps is None or holds_everywhere(lambda part: part > LOWEST, steps)
        return bool(scales and not scales.zero_point.any() and is_narrow)
    if node.op in PRESCRIBED:
        return Grid.of(node.output) == PRESCRIBED[node.op]
    return node.op not in TABULATED or node.op in ANY_SCALE


def _in_float(node: Node, names: Names) -> list[Node]:
    nodes, inputs = [], list(node.inputs)
    for index, tensor in enumerate(node.inputs):
        if tensor and tensor.quantization:
            inputs[index] = real = Tensor(names.claim(f"{tensor.name}/float"), tensor.shape)
            nodes.append(Node("DEQUANTIZE", (tensor,), (real,)))
    result = Tensor(names.claim(f"{node.output.name}/float"), node.output.shape)
    nodes.append(replace(node, inputs=tuple(inputs), outputs=(result,)))
    return [*nodes, Node("QUANTIZE", (result,), node.outputs)]


def _with_bias(node: Node, names: Names) -> Node:
    x, weights, bias = quantized_operands(node) or (None, None, None)
    if not (x and weights) or bias or node.op == "FULLY_CONNECTED":
        return node
    zeros = constant(np.zeros(node.output.shape[-1]), INT32, names.claim(f"{weights.name}/bias"))
    bias = replace(zeros, quantization=bias_scale(x, weights))
    return replace(node, inputs=(*node.inputs[: LAYER_INPUTS[node.op][2]], bias))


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
    """What LiteRT has no int8 kernel for runs in float32, between DEQUANTIZE and QUANTIZE."""
    if not any(tensor.quantization for tensor in graph.tensors):
        return graph
    graph = with_litert_rounding(graph)
    names, nodes = Names(graph.tensors), []
    for node in _with_int8_inside(_with_weights_in_place(graph), names).nodes:
        if is_byte(node.output) and not _has_int8_kernel(node):
            nodes += _in_float(node, names)
        else:
            nodes.append(_with_bias(node, names))
    return _with_float_constants(replace(graph, nodes=tuple(nodes)))
