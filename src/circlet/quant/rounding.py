"""Rounding trained weights into their storage types, so that quantized layers stay consistent.

Runtimes take a quantized layer's bias to have the scale of its input times that of its weights.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from circlet.analysis.axes import axis_after
from circlet.analysis.quantized import quantized_operands, single_scale
from circlet.ir import FLOAT32, Array, Quantization, Tensor
from circlet.ir.blocks import Store, extremes
from circlet.ir.graph import Graph, Node
from circlet.ir.model import Model
from circlet.ir.storage import has_moved, stored_values, widen
from circlet.ops import traits_of
from circlet.quant.weight_grids import rounded
from circlet.support.errors import OutputError

LARGEST_BIAS = 2**30
"""Leaves half of the accumulator to the products."""
BLANK_FACTOR = 2**-10
"""All-zero weights get the scale at which a step of the bias is this much of the output's."""


def carried_scales(node: Node, scales: Quantization | None) -> Quantization | None:
    """Those of the node's output, given its input's. None if the channels lose their own axis."""
    if scales is None or scales.scale.size == 1:
        return scales
    axis = axis_after(node, scales.axis - node.operands[0].rank)
    return None if axis is None else replace(scales, axis=axis + node.output.rank)


def rearranged_weights(graph: Graph) -> dict[Tensor, Tensor]:
    """In the graph's order, each rearrangement of a quantized constant, with that constant."""
    found: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        is_layout = traits_of(node.op).changes_layout and node.operands and node.outputs
        if is_layout and node.output.quantization:
            stored = found.get(node.operands[0], node.operands[0])
            if stored.is_constant and stored.quantization:
                found[node.output] = stored
    return found


def with_carried_scales(graph: Graph) -> Graph:
    """After weights got new scales, the graph in which their rearrangements have them too."""
    changes: dict[Tensor, Tensor] = {}
    for tensor in rearranged_weights(graph):
        node, old = graph.producers[tensor], tensor.quantization
        new = carried_scales(node, changes.get(node.operands[0], node.operands[0]).quantization)
        if new and old and new.scale is not old.scale:
            changes[tensor] = replace(tensor, quantization=new)
    return graph.with_tensors(changes) if changes else graph


def product_scale(x: Quantization, weights: Quantization) -> Quantization:
    with np.errstate(over="ignore", invalid="ignore"):  # a file's scales may be anything
        scale = (x.scale.astype(np.float64) * weights.scale).astype(FLOAT32)
    return Quantization(scale, np.zeros(scale.size, np.int64))


def bias_scale(x: Tensor, weights: Tensor) -> Quantization:
    assert x.quantization and weights.quantization
    return product_scale(x.quantization, weights.quantization)


def real_bias(x: Tensor, weights: Tensor, bias: Tensor) -> Array:
    if bias.master is not None:
        return bias.master
    return widen(stored_values(bias), bias_scale(x, weights))


def pinned_weights(graph: Graph) -> set[Tensor]:
    """Those that must keep their scale: like an embedding, they reach an activation unrescaled."""
    behind, pinned = rearranged_weights(graph), set()
    for node in graph.nodes:
        if traits_of(node.op).layer_inputs or behind.keys() & node.outputs:
            continue
        for tensor in node.operands:
            stored, scale = behind.get(tensor, tensor), single_scale(tensor)
            if stored.is_constant and scale and scale in map(single_scale, node.outputs):
                pinned.add(stored)
    return pinned


def _with_room_for(bias: Array, weights: Tensor, x: Tensor, output: Tensor) -> Tensor:
    """Weights on a scale that lets their bias be stored, and precisely."""
    old, steps = weights.quantization, stored_values(weights)
    assert old and x.quantization and output.quantization
    per_channel = old.scale.size > 1
    across = tuple(axis for axis in range(weights.rank) if not (per_channel and axis == old.axis))
    along = [1 if axis in across else -1 for axis in range(weights.rank)]
    ends = (widen(end.astype(steps.dtype), old) for end in extremes(steps, across))
    has_values, input_scale = np.any(list(ends), 0).ravel(), float(x.quantization.scale[0])
    blank_scale = BLANK_FACTOR * float(output.quantization.scale[0]) / input_scale
    scale = np.where(has_values, old.scale, blank_scale)
    largest = np.abs(bias).ravel() if per_channel else np.abs(bias).max(initial=0)
    scale = np.maximum(scale, largest.astype(np.float64) / (input_scale * LARGEST_BIAS))
    new = replace(old, scale=scale.astype(FLOAT32))
    if np.array_equal(new.scale, old.scale):
        return weights

    def codes(before: Array, old_scale: Array, new_scale: Array, zero_point: Array) -> Array:
        values = (before - zero_point).astype(FLOAT32) * old_scale
        return np.asarray(np.rint(values / new_scale) + zero_point)

    grids = (each.reshape(along) for each in (old.scale, new.scale, old.zero_point))
    moved = Store([weights.nbytes]).computed(codes, steps.dtype, steps, *grids)
    return replace(weights, data=moved, quantization=new)


def _stored_bias(bias: Tensor, values: Array, quantization: Quantization) -> Tensor:
    steps = np.rint(values.astype(np.float64) / quantization.scale)
    if np.abs(steps).max() > np.iinfo(bias.dtype).max:
        raise OutputError(f"the bias {bias.name!r} is too large for the scales of its layer")
    return replace(bias, data=steps.astype(bias.dtype), master=None, quantization=quantization)


def rounded_graph(graph: Graph, except_for: Collection[Tensor] = ()) -> Graph:
    """The graph as a file holds it. Layers that share a bias may get one each."""
    masters = [t for t in graph.tensors if t.master is not None and t not in except_for]
    if not masters:
        return with_carried_scales(graph)
    pinned = pinned_weights(graph)
    store = Store(tensor.nbytes for tensor in masters)
    changes = {tensor: rounded(tensor, tensor in pinned, store) for tensor in masters}
    behind, layers = rearranged_weights(graph), {}
    for node in graph.nodes:
        if found := quantized_operands(node):
            layers[node] = (found[0], behind.get(found[1], found[1]), found[2])
    biases = {}
    for node, (x, weights, bias) in layers.items():
        if bias is None or not bias.is_constant:
            continue
        if weights in except_for or bias in except_for:
            changes.pop(bias, None)  # it is used as real numbers
            continue
        if weights.is_constant and (has_moved(weights) or has_moved(bias)):
            biases[node] = real_bias(x, weights, bias)
            fitted = changes.get(weights, weights)
            if weights not in pinned:
                fitted = _with_room_for(biases[node], fitted, x, node.output)
            changes[weights] = fitted

    nodes, taken = [], set()
    for node in graph.nodes:
        if node in biases:
            x, weights, bias = layers[node]
            assert bias is not None
            stored = _stored_bias(bias, biases[node], bias_scale(x, changes[weights]))
            if bias in taken or any(reader not in biases for reader in graph.consumers[bias]):
                stored = replace(stored, name=f"{node.output.name}/bias", origin=None)
            taken.add(bias)
            node = replace(node, inputs=tuple(stored if t is bias else t for t in node.inputs))
        nodes.append(node)
    return with_carried_scales(replace(graph, nodes=tuple(nodes)).with_tensors(changes))


def rounded_model(model: Model) -> Model:
    graph = rounded_graph(model.graph)
    if graph is model.graph:
        return model
    by_name = {tensor.name: tensor for tensor in graph.tensors if tensor.is_constant}
    parameters = {name: by_name[name] for name in model.parameters if name in by_name}
    is_restructured = model.restructured or len(graph.tensors) != len(model.graph.tensors)
    return replace(model, graph=graph, parameters=parameters, restructured=is_restructured)
