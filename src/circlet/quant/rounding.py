"""Rounding trained weights into their storage types, so that quantized layers stay consistent.

A weight stays on its file's grid, so what has not moved keeps its code. A scale rises only as far
as the trained values need. All-zero weights, such as a new head's, have no grid to keep.

Runtimes take a quantized layer's bias to have the scale of its input times that of its weights.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circlet.analysis.axes import axis_after
from circlet.analysis.quantized import biased_products, single_scale
from circlet.ir import FLOAT32, INT64, Array, Quantization, Tensor, is_wide
from circlet.ir.blocks import Store, extremes
from circlet.ir.graph import Graph, Node
from circlet.ir.loop import OpenLoops, is_loop
from circlet.ir.model import Model
from circlet.ir.storage import has_moved, stored_values, widen
from circlet.ops import traits_of
from circlet.quant.fixed_point import WIDE_LOWEST
from circlet.support.errors import OutputError

SLACK, SHARED_SLACK = 0.49, 0.005
"""How many steps a value may lie beyond the last code, which must still be nearest to it. Where the
zero point may move, the two ends share half a step."""
LEAST_ROOM = 32
"""A zero point with fewer steps on one side moves, or values there would coarsen all the rest."""
SMALLEST_REACH = 63
"""Some quantizers use only 7 bits, since their runtime's products would overflow with 8."""

LARGEST_BIAS, LARGEST_LONG_BIAS = 2**30, 2**46
"""Leaves half of the accumulator to the products. LiteRT rescales only 48 bits of an int64."""
BLANK_FACTOR = 2**-10
"""All-zero weights get the scale at which a step of the bias is this much of the output's."""


def step_limits(tensor: Tensor) -> tuple[int, int]:
    """Symmetric weights leave out the lowest value of their type."""
    assert tensor.quantization is not None
    limits = np.iinfo(tensor.dtype)
    is_symmetric = limits.min < 0 and not tensor.quantization.zero_point.any()
    highest = min(limits.max, LARGEST_LONG_BIAS)
    return -highest if is_symmetric else limits.min, highest


@dataclass(frozen=True, eq=False)
class WeightGrid:
    """The arrays have a value for each scale, and broadcast against the weight."""

    across: tuple[int, ...]
    """The axes that share a scale."""
    keeps_zero_point: bool
    least_scale: Array
    below: Array
    above: Array
    """How far the values may reach, in steps. If the zero point moves, only their span counts."""

    @classmethod
    def of(cls, tensor: Tensor) -> "WeightGrid":
        old, (lowest, highest) = tensor.quantization, step_limits(tensor)
        assert old is not None
        per_channel, is_symmetric = old.scale.size > 1, lowest == -highest
        across = tuple(i for i in range(tensor.rank) if not (per_channel and i == old.axis))
        shape = [1 if axis in across else -1 for axis in range(tensor.rank)]
        scale, zero_point = old.scale.reshape(shape), old.zero_point.reshape(shape)
        is_blank = np.ones(scale.shape, bool)
        if tensor.data is not None:
            low, high = extremes(tensor.data, across)
            is_blank = (low == zero_point) & (high == zero_point)
            reach = max(-int(low.min()), int(high.max())) or old.blank_reach or 0
            if is_symmetric and tensor.dtype.itemsize == 1 and reach >= SMALLEST_REACH:
                lowest, highest = -reach, min(reach, highest)
        below, above = lowest - zero_point, highest - zero_point
        keeps = is_symmetric or bool(np.minimum(-below, above).min() >= LEAST_ROOM)
        slack = np.where(is_blank, 0, SLACK if keeps else SHARED_SLACK)
        least_scale = np.where(is_blank, FLOAT32.type(0), scale)
        return cls(across, keeps, least_scale, below - slack, above + slack)

    def transposed(self, order: Sequence[int]) -> "WeightGrid":
        across = tuple(new for new, old in enumerate(order) if old in self.across)
        arrays = (np.transpose(each, order) for each in (self.least_scale, self.below, self.above))
        return WeightGrid(across, self.keeps_zero_point, *arrays)

    def part(self, axis: int, channels: range) -> "WeightGrid":
        """For a stretch of one axis."""
        if axis in self.across:
            return self
        arrays = (each.take(channels, axis) for each in (self.least_scale, self.below, self.above))
        return WeightGrid(self.across, self.keeps_zero_point, *arrays)

    def fitted(self, low: Array, high: Array) -> Array:
        """The scales for values between these bounds, which include 0."""
        if self.keeps_zero_point:
            needed = np.maximum(low / self.below, high / self.above)
        else:
            needed = (high - low) / (self.above - self.below)
        return np.asarray(np.maximum(needed.astype(FLOAT32), self.least_scale))


def quantized(tensor: Tensor, master: Array, store: Store) -> Tensor:
    """The tensor with these values, in its own granularity and symmetry."""
    old, grid = tensor.quantization, WeightGrid.of(tensor)
    assert old is not None
    lowest, highest = extremes(master, grid.across)
    low, high = np.minimum(lowest, 0), np.maximum(highest, 0)
    scale, smallest = grid.fitted(low, high), np.finfo(FLOAT32).tiny
    # Zeros keep their scale, unless it is 0 or denormal, which runtimes refuse.
    for fallback in (old.scale.reshape(scale.shape), FLOAT32.type(1)):
        scale = np.where(scale >= smallest, scale, fallback)

    limits, zero_point = np.iinfo(tensor.dtype), old.zero_point.reshape(scale.shape)
    if not grid.keeps_zero_point:
        zero_point = np.minimum(zero_point, limits.max - np.rint(high / scale))
        zero_point = np.maximum(zero_point, limits.min - np.rint(low / scale))

    def codes(values: Array, step: Array, offset: Array) -> Array:
        steps = np.rint(values.astype(np.float64) / step) + offset
        return np.asarray(np.clip(steps, limits.min, limits.max))

    data = store.computed(codes, tensor.dtype, master, scale, zero_point)
    scales = replace(old, scale=scale.ravel(), zero_point=zero_point.ravel().astype(np.int64))
    return replace(tensor, data=data, quantization=scales, master=None)


def rounded(tensor: Tensor, keeps_scale: bool = False, store: Store | None = None) -> Tensor:
    """The constant with its master rounded into its storage type."""
    master, store = tensor.master, store or Store([tensor.nbytes])
    if master is None or tensor.data is None:
        return tensor
    if not has_moved(tensor):
        return replace(tensor, master=None)
    if keeps_scale and (old := tensor.quantization):

        def codes(values: Array) -> Array:
            steps = np.rint(values / old.scale[0]) + old.zero_point[0]
            return np.asarray(np.clip(steps, *step_limits(tensor)))

        return replace(tensor, data=store.computed(codes, tensor.dtype, master), master=None)
    if tensor.dtype.kind != "f":
        return quantized(tensor, master, store)
    largest = float(np.abs(extremes(master)).max())
    if largest > float(np.finfo(tensor.dtype).max):
        raise OutputError(
            f"weight {tensor.name!r} reaches {largest:.3g}, more than the file's {tensor.dtype} "
            "holds; train with a lower learning rate"
        )
    return replace(tensor, data=store.computed(np.asarray, tensor.dtype, master), master=None)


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
    for node in OpenLoops(graph).flat.nodes:
        if traits_of(node.op).layer_inputs or behind.keys() & node.outputs:
            continue
        for tensor in node.operands:
            stored, scale = behind.get(tensor, tensor), single_scale(tensor)
            if stored.is_constant and scale and scale in map(single_scale, node.outputs):
                pinned.add(stored)
    return pinned


def _scale_without_overflow(
    weights: Tensor, across: tuple[int, ...], x: Tensor, output: Tensor
) -> Array:
    """Products with int16 can overflow a sum of 32 bits. From this scale on they do not, either
    for any input, or for any result within twice the output's range."""
    assert x.quantization and output.quantization
    magnitudes = np.abs(widen(stored_values(weights), weights.quantization))
    sums = magnitudes.sum(across, np.float64).ravel()
    ratio = float(output.quantization.scale[0]) / float(x.quantization.scale[0])
    return np.asarray(np.minimum(sums, ratio) * -WIDE_LOWEST / LARGEST_BIAS)


def _with_room_for(
    bias: Array, sum_type: np.dtype[Any], weights: Tensor, x: Tensor, output: Tensor
) -> Tensor:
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
    room = LARGEST_LONG_BIAS if sum_type == INT64 else LARGEST_BIAS
    scale = np.maximum(scale, largest.astype(np.float64) / (input_scale * room))
    if is_wide(x) and sum_type != INT64:
        scale = np.maximum(scale, _scale_without_overflow(weights, across, x, output))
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
    behind, biases, loops = rearranged_weights(graph), {}, OpenLoops(graph)
    products = {
        (node, index): (x, behind.get(weights, weights), bias)
        for node in loops.flat.nodes
        for index, (x, weights) in biased_products(node).items()
        if (bias := node.inputs[index]) and bias.is_constant
    }
    for (node, index), (x, weights, bias) in products.items():
        if weights in except_for or bias in except_for:
            changes.pop(bias, None)  # it is used as real numbers
        elif weights.is_constant and (has_moved(weights) or has_moved(bias)):
            biases[node, index] = values = real_bias(x, weights, bias)
            fitted = changes.get(weights, weights)
            if weights not in pinned:
                fitted = _with_room_for(values, bias.dtype, fitted, x, node.output)
            changes[weights] = fitted

    inputs: dict[Node, list[Tensor | None]] = {node: list(node.inputs) for node, _ in biases}
    taken = set()
    for (node, index), values in biases.items():
        x, weights, bias = products[node, index]
        stored = _stored_bias(bias, values, bias_scale(x, changes[weights]))
        readers = (each for each in loops.flat.consumers[bias] if not is_loop(each))
        if bias in taken or any(reader not in inputs for reader in readers):
            suffix = index if len(biased_products(node)) > 1 else ""
            stored = replace(stored, name=f"{node.output.name}/bias{suffix}", origin=None)
        taken.add(bias)
        inputs[node][index] = stored
    nodes = loops.nodes_with({n: replace(n, inputs=tuple(new)) for n, new in inputs.items()})
    return with_carried_scales(replace(graph, nodes=nodes).with_tensors(changes))


def rounded_model(model: Model) -> Model:
    graph = rounded_graph(model.graph)
    if graph is model.graph:
        return model
    by_name = {tensor.name: tensor for tensor in graph.tensors if tensor.is_constant}
    parameters = {name: by_name[name] for name in model.parameters if name in by_name}
    is_restructured = model.restructured or len(graph.tensors) != len(model.graph.tensors)
    return replace(model, graph=graph, parameters=parameters, restructured=is_restructured)
