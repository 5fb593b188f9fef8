"""Choosing each activation's scale and zero point, within what runtimes require."""

from collections.abc import Collection

import numpy as np

from circlet.int8.calibration import Bounds
from circlet.int8.coverage import SAME_SCALE, layer_operands, real_operands, real_outputs
from circlet.ir import FLOAT32, Graph, Node, Tensor
from circlet.ir.requantizing import LAYER_INPUTS
from circlet.ops.int8.fixed_point import HIGHEST, Grid
from circlet.ops.int8.operators import PRESCRIBED
from circlet.ops.int8.simulation import STEPS, grid_for

UNSEEN_BOUNDS = np.ones(2, FLOAT32)
"""For a tensor that was 0 throughout."""
LARGEST_GAIN = 128
"""Output steps for one step of the input. XNNPACK refuses 256, and finer steps tell no more."""


class Scales:
    """Tensors that must share a scale form a group, whose range covers them all."""

    def __init__(self, graph: Graph, bounds: Bounds, floats: Collection[Node]) -> None:
        self._graph, self._bounds = graph, dict(bounds)
        self._parent: dict[Tensor, Tensor] = {}
        self._prescribed: dict[Tensor, Grid] = {}
        nodes = [node for node in graph.nodes if node not in floats and real_outputs(node)]
        for node in nodes:
            if node.op in PRESCRIBED:
                self._prescribed[node.output] = PRESCRIBED[node.op]
            elif node.op in SAME_SCALE:
                self._share(node)
        for node in nodes:
            self._limit_gain(node)

    def grid(self, tensor: Tensor) -> Grid:
        if tensor in self._prescribed:
            return self._prescribed[tensor]
        bounds = self._bounds[self._group(tensor)]
        return grid_for(bounds if bounds.any() else UNSEEN_BOUNDS)

    def _group(self, tensor: Tensor) -> Tensor:
        while tensor in self._parent:
            tensor = self._parent[tensor]
        return tensor

    def _cover(self, tensor: Tensor, other: Tensor) -> None:
        group = self._group(tensor)
        self._bounds[group] = np.maximum(self._bounds[group], self._bounds[self._group(other)])

    def _join(self, tensor: Tensor, other: Tensor) -> None:
        self._cover(tensor, other)
        if self._group(other) is not self._group(tensor):
            self._parent[self._group(other)] = self._group(tensor)

    def _share(self, node: Node) -> None:
        """An input that is left out of the group is rescaled on its way in."""
        inputs = real_operands(node)
        first, *others = {self._prescribed.get(tensor) for tensor in inputs}
        if first and not others:
            self._prescribed |= dict.fromkeys(node.outputs, first)
            return
        for output in node.outputs:
            self._join(node.output, output)
        for tensor in inputs:
            # Its other readers should not lose precision to this operator's other inputs.
            readers = set(self._graph.consumers[tensor])
            is_private = readers == {node} and tensor not in self._graph.outputs
            if tensor.is_constant:
                self._cover(node.output, tensor)  # also the rows of a table that no sample read
            elif tensor not in self._prescribed and (is_private or len(inputs) == 1):
                self._join(node.output, tensor)

    def _input_step(self, node: Node) -> float:
        """The step of the integers that the operator rescales into its output."""
        if node.op in LAYER_INPUTS:
            x, weights, _ = layer_operands(node)
            return self.grid(x).scale * float(self._bounds[weights].max()) / HIGHEST
        if node.op in ("MUL", "BATCH_MATMUL"):
            return self.grid(node.operands[0]).scale * self.grid(node.operands[1]).scale
        if node.op in ("ADD", "SUB", "MEAN"):
            return max(self.grid(tensor).scale for tensor in real_operands(node))
        return 0

    def _limit_gain(self, node: Node) -> None:
        finest, grid = self._input_step(node) / LARGEST_GAIN, self.grid(node.output)
        if grid.scale < finest:
            below = grid.zero_point + HIGHEST + 1
            steps = np.array([below, STEPS - below])
            self._bounds[self._group(node.output)] = (steps * finest).astype(FLOAT32)
