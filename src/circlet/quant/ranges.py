"""The ranges of the activations that training changes, and their way back into the model.

A range is part of the model: it may be a ReLU that the converter dropped, and it holds values that
today's data lacks. So ranges stay as they are, except after the last layers. There no weight could
make up for a range that is too narrow, and it widens where that lowers the loss.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from circlet.analysis.axes import producer_before_layout
from circlet.analysis.quantized import quantized_operands
from circlet.analysis.state import state_of
from circlet.ir import (
    FLOAT32,
    INT16,
    Array,
    Graph,
    Model,
    Quantization,
    Tensor,
    constant,
    has_grid,
    is_wide,
)
from circlet.ir.loop import is_loop
from circlet.ir.storage import holds_reals, real_pieces
from circlet.ops import traits_of
from circlet.ops.activation import CLAMPS
from circlet.quant.fixed_point import UNSIGNED_OFFSET, Grid
from circlet.quant.lowering import Simulation
from circlet.quant.rounding import bias_scale, real_bias
from circlet.quant.simulation import STEPS, grid_for, range_of

NAME = "activation ranges"
IMPLIED = "implied_activation"
"""The attribute for what a node's range stands for. Fingerprints count it as fused."""
WIDENING = {"speed": 20.0, "largest_share": 0.1, "first_share": 1 / 60}
"""See `widen_ranges`. Doubling must never lead back to the inherited range, hence no 1 / 64."""
SPAN_TOLERANCE = 1e-4
"""Google's MobileNets end their ReLU6 at 5.99976."""


class ScaleGroups:
    """Unless an operator `rescales`, it ties together its tensors that the file gives one scale."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._parent: dict[Tensor, Tensor] = {}
        self.followers: set[Tensor] = set()
        """The outputs that take their scale from an input."""
        for node in (node for node in graph.nodes if not traits_of(node.op).rescales):
            for output in filter(has_grid, node.outputs):
                for tensor in filter(has_grid, node.operands):
                    if Grid.of(tensor) == Grid.of(output):
                        self._parent[self.of(output)] = self.of(tensor)
                        self.followers.add(output)

    def of(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for its group."""
        while self._parent.get(tensor, tensor) is not tensor:
            tensor = self._parent[tensor]
        return tensor

    def is_prescribed(self, tensor: Tensor) -> bool:
        producer = self._graph.producers.get(tensor)
        if producer and producer.op == "QUANTIZE" and not has_grid(producer.operands[0]):
            # The function ran in float32, and its range is as fixed as ever.
            producer = producer_before_layout(self._graph, producer.operands[0])
        return producer is not None and bool(traits_of(producer.op).output_grid)


def quantization_for(bounds: Array, dtype: np.dtype[np.generic]) -> Quantization:
    grid = grid_for(bounds, dtype == INT16)
    offset = UNSIGNED_OFFSET if dtype == np.uint8 else 0
    return grid._replace(zero_point=grid.zero_point + offset).quantization


def _is_an_activation(tensor: Tensor) -> bool:
    """Whether its range is that of a ReLU6 or the like. Zero points shift it by up to a step."""
    below, above = range_of(tensor)
    span = below + above
    return any(
        math.isclose(span, high - low, rel_tol=SPAN_TOLERANCE) and abs(below + low) < span / STEPS
        for low, high in CLAMPS.values()
    )


def before_layers(graph: Graph) -> set[Tensor]:
    """The tensors whose values reach a layer."""
    varying = graph.downstream_of(graph.inputs)
    reaching = {each.after for each in state_of(graph)}  # in the next call
    for node in reversed(graph.nodes):
        roles = traits_of(node.op).roles
        is_layer = any(x and x not in varying for i, x in enumerate(node.inputs) if i in roles)
        # A loop's body states the scales of its sequences again, so those cannot move.
        if is_layer or is_loop(node) or not reaching.isdisjoint(node.outputs):
            reaching.update(node.operands)
    return reaching


def _is_all_zeros(graph: Graph, tensor: Tensor) -> bool:
    """Whatever the input, as after a new head."""
    node = graph.producers.get(tensor)
    if node is None:
        return tensor.data is not None and not any(part.any() for part in real_pieces(tensor))
    traits = traits_of(node.op)
    if traits.roles:
        terms = [x for index, x in enumerate(node.inputs) if x and index in traits.roles]
        return bool(traits.linear) and all(_is_all_zeros(graph, x) for x in terms)
    only_mixes = traits.keeps_values or traits.pools or traits.reduces or traits.widens
    keeps_zeros = only_mixes or traits.arithmetic == "shift" or node.op == "QUANTIZE"
    return keeps_zeros and all(_is_all_zeros(graph, x) for x in filter(holds_reals, node.operands))


class Ranges:
    """A row for each quantized tensor that depends on a weight in training and has a scale of its
    own. Inputs, frozen tensors, softmax outputs and whatever shares a scale with one stay fixed."""

    def __init__(self, graph: Graph, trained: Collection[Tensor]) -> None:
        self._groups = groups = ScaleGroups(graph)
        changing = graph.downstream_of(trained) & graph.downstream_of(graph.inputs)
        self._members: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in filter(has_grid, graph.pruned().tensors):
            self._members[groups.of(tensor)].append(tensor)
        for group, members in list(self._members.items()):
            if any(t not in changing or groups.is_prescribed(t) for t in members):
                del self._members[group]
        tensors = [tensor for members in self._members.values() for tensor in members]
        self._owners = [tensor for tensor in tensors if tensor not in groups.followers]
        self._rows = {tensor: row for row, tensor in enumerate(self._owners)}

        self.tensor = Tensor(NAME, (len(self._owners), 2)) if self._owners else None
        first_rows = {groups.of(t): row for t, row in reversed(self._rows.items())}
        rows = {t.name: self._rows.get(t, first_rows[groups.of(t)]) for t in tensors}
        owners = frozenset(tensor.name for tensor in self._owners)
        self.simulation = Simulation(self.tensor, rows, owners, self._widening(graph))

        inherited = self.first_values().reshape(-1, 2)
        for row in range(len(inherited)):
            sharing = [self._owners[other] for other in self.simulation.widening.get(row, ())]
            if not (sharing and all(_is_all_zeros(graph, each) for each in sharing)):
                inherited[row] = 0
        self.update_attrs = {**WIDENING, "inherited": constant(inherited, name=NAME)}

    def _rows_of(self, members: list[Tensor]) -> list[int]:
        return [self._rows[tensor] for tensor in members if tensor in self._rows]

    def _converts_prescribed(self, graph: Graph, tensor: Tensor) -> bool:
        """As the uint8 form of an int8 sigmoid does. Programs compare its bytes with thresholds."""
        node = graph.producers.get(tensor)
        if node is None or node.op != "QUANTIZE":
            return False
        source = producer_before_layout(graph, node.operands[0])
        return source is not None and self._groups.is_prescribed(source.output)

    def _widening(self, graph: Graph) -> dict[int, tuple[int, ...]]:
        inner = before_layers(graph.pruned())
        widening: dict[int, tuple[int, ...]] = {}
        for members in self._members.values():
            is_fixed = _is_an_activation(members[0]) or self._converts_prescribed(graph, members[0])
            if inner.isdisjoint(members) and not is_fixed:
                rows = tuple(self._rows_of(members))
                widening |= dict.fromkeys(rows, rows)
        return widening

    def first_values(self) -> Array:
        return np.array([range_of(tensor) for tensor in self._owners], FLOAT32)

    def has_moved_fixed_rows(self, values: Array) -> bool:
        """As in checkpoints of version 1, when training moved every range."""
        fixed = [row for row in self._rows.values() if row not in self.simulation.widening]
        return not np.array_equal(values[fixed], self.first_values()[fixed])

    def quantizations(self, values: Array) -> dict[str, Quantization]:
        """By name, for the tensors whose range has moved."""
        first = self.first_values()
        moved: dict[str, Quantization] = {}
        for members in self._members.values():
            rows = self._rows_of(members)
            bounds, wide = values[rows].max(0), is_wide(members[0])
            if grid_for(bounds, wide) != grid_for(first[rows].max(0), wide):
                moved |= {t.name: quantization_for(bounds, t.dtype) for t in members}
        return moved


def with_quantizations(model: Model, by_name: dict[str, Quantization]) -> Model:
    """Biases keep their real values, and saving puts them on their new scales."""
    graph = model.graph
    changes = {
        tensor: replace(tensor, quantization=replace(new, rounds_as_onnx=old.rounds_as_onnx))
        for tensor in graph.tensors
        if (new := by_name.get(tensor.name)) and (old := tensor.quantization)
        if not tensor.is_constant
    }
    for node in graph.nodes:
        x, weights, bias = quantized_operands(node) or (None, None, None)
        if x in changes and x and weights and bias and bias.is_constant:
            scale = bias_scale(changes[x], weights)
            changes[bias] = replace(bias, master=real_bias(x, weights, bias), quantization=scale)
    parameters = {name: changes.get(tensor, tensor) for name, tensor in model.parameters.items()}
    return replace(model, graph=graph.with_tensors(changes), parameters=parameters)
