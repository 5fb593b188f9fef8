"""The ranges of the activations that training changes, and their way back into the model."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from circlet.int8.sharing import ScaleGroups
from circlet.ir import FLOAT32, Array, Graph, Model, Quantization, Tensor
from circlet.ir.requantizing import bias_scale, quantized_operands, real_bias
from circlet.ops.int8 import Simulation
from circlet.ops.int8.fixed_point import UNSIGNED_OFFSET
from circlet.ops.int8.simulation import grid_for, range_of
from circlet.ops.words import is_byte

NAME = "activation ranges"


def quantization_for(bounds: Array, dtype: np.dtype[np.generic]) -> Quantization:
    grid = grid_for(bounds)
    offset = UNSIGNED_OFFSET if dtype == np.uint8 else 0
    return grid._replace(zero_point=grid.zero_point + offset).quantization


class Ranges:
    """A row for each quantized tensor that depends on a weight in training and has a scale of its
    own. Inputs, frozen tensors, softmax outputs and whatever shares a scale with one stay fixed."""

    def __init__(self, graph: Graph, trained: Collection[Tensor]) -> None:
        self._groups = groups = ScaleGroups(graph)
        changing = graph.downstream_of(trained) & graph.downstream_of(graph.inputs)
        self._members: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in filter(is_byte, graph.pruned().tensors):
            self._members[groups.of(tensor)].append(tensor)
        for group, members in list(self._members.items()):
            if any(t not in changing or groups.is_prescribed(t) for t in members):
                del self._members[group]
        tensors = [tensor for members in self._members.values() for tensor in members]
        self._observed = [tensor for tensor in tensors if tensor not in groups.followers]
        self._rows = {tensor: row for row, tensor in enumerate(self._observed)}

        self.tensor = Tensor(NAME, (len(self._observed), 2)) if self._observed else None
        first_rows = {groups.of(t): row for t, row in reversed(self._rows.items())}
        rows = {t.name: self._rows.get(t, first_rows[groups.of(t)]) for t in tensors}
        self.simulation = Simulation(self.tensor, rows, frozenset(t.name for t in self._observed))

    def first_values(self) -> Array:
        return np.array([range_of(tensor) for tensor in self._observed], FLOAT32)

    def quantizations(self, values: Array) -> dict[str, Quantization]:
        """By name, for the tensors whose range has moved."""
        first = self.first_values()
        moved: dict[str, Quantization] = {}
        for members in self._members.values():
            rows = [self._rows[tensor] for tensor in members if tensor in self._rows]
            if not np.array_equal(values[rows], first[rows]):
                bounds = values[rows].max(0)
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
