"""A float graph as an int8 one: each tensor's scale, and conversions around what stays float."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from circlet.ir import FLOAT32, INT8, INT32, Array, Graph, Node, Quantization, Tensor
from circlet.ir.graph import Names
from circlet.ir.storage import real_values
from circlet.ops import traits_of
from circlet.ops.registry import layer_operands
from circlet.ops.tracing import make_node
from circlet.quant.fixed_point import HIGHEST, Grid
from circlet.quant.rounding import bias_scale, rounded_graph
from circlet.quant.simulation import STEPS, grid_for
from circlet.tools.quantize.calibration import Bounds
from circlet.tools.quantize.coverage import real_operands, real_outputs

UNSEEN_BOUNDS = np.ones(2, FLOAT32)
"""For a tensor that was 0 throughout."""
LARGEST_GAIN = 128
"""Output steps for one step of the input. XNNPACK refuses 256, and finer steps tell no more."""

NEGLIGIBLE_CHANNEL = 2**-40
"""As a share of a layer's largest weight. The scale of such a channel's bias could underflow."""

Form = Grid | None
"""How a tensor is held. None stands for float32."""


class SharedScales:
    """Tensors that must share a scale form a group, whose range covers them all."""

    def __init__(self, graph: Graph, bounds: Bounds, floats: Collection[Node]) -> None:
        self._graph, self._bounds = graph, dict(bounds)
        self._parent: dict[Tensor, Tensor] = {}
        self._prescribed: dict[Tensor, Grid] = {}
        nodes = [node for node in graph.nodes if node not in floats and real_outputs(node)]
        for node in nodes:
            if prescribed := Grid.prescribed(node.op):
                self._prescribed[node.output] = prescribed
            elif traits_of(node.op).shares_scale:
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
        if layer := layer_operands(node):
            x, weights, _ = layer
            return self.grid(x).scale * float(self._bounds[weights].max()) / HIGHEST
        traits = traits_of(node.op)
        if node.op == "MUL" or traits.linear == "product":
            return self.grid(node.operands[0]).scale * self.grid(node.operands[1]).scale
        if traits.integer_form in ("arithmetic", "mean"):
            return max(self.grid(tensor).scale for tensor in real_operands(node))
        return 0

    def _limit_gain(self, node: Node) -> None:
        finest, grid = self._input_step(node) / LARGEST_GAIN, self.grid(node.output)
        if grid.scale < finest:
            below = grid.zero_point + HIGHEST + 1
            steps = np.array([below, STEPS - below])
            self._bounds[self._group(node.output)] = (steps * finest).astype(FLOAT32)


def _largest_by_channel(values: Array, axis: int | None) -> Array:
    across = tuple(other for other in range(values.ndim) if other != axis)
    return np.asarray(np.abs(values).max(across, keepdims=True))


def _to_be_rounded(name: str, values: Array, stored: Tensor) -> Tensor:
    """A master, to which `rounded_graph` fits scales of the kind that `stored` has."""
    return replace(stored, name=name, data=np.zeros(stored.shape, stored.dtype), master=values)


class _Rewriter:
    def __init__(self, graph: Graph, scales: SharedScales, ends: dict[Tensor, Form]) -> None:
        self._scales, self._ends = scales, ends
        self._names = Names(graph.tensors)
        self._unnamed = set(graph.tensors)
        self._first_forms: dict[Tensor, Form] = {}
        self._versions: dict[tuple[Tensor, Form], Tensor] = {}
        self._weights: dict[tuple[Tensor, int | None], Tensor] = {}
        self.nodes: list[Node] = []

    def _name(self, tensor: Tensor, suffix: str, may_inherit: bool = True) -> str:
        """The first version of a tensor takes over its name."""
        if may_inherit and tensor in self._unnamed:
            self._unnamed.remove(tensor)
            return tensor.name
        return self._names.claim(f"{tensor.name}/{suffix}")

    def _new_version(self, tensor: Tensor, form: Form) -> Tensor:
        # Callers know the model's inputs and outputs by name.
        may_inherit = self._ends.get(tensor, form) == form
        name = self._name(tensor, "int8" if form else "float", may_inherit)
        version = tensor if name == tensor.name else replace(tensor, name=name, origin=None)
        if form:
            version = replace(version, dtype=INT8, quantization=form.quantization)
        if form and tensor.is_constant:
            steps = np.asarray(form.quantize(real_values(tensor)), INT8)
            version = replace(version, data=steps, master=None, origin=None)
        self._versions[tensor, form] = version
        return version

    def written(self, tensor: Tensor, form: Form) -> Tensor:
        if tensor.dtype != FLOAT32:
            return tensor
        self._first_forms[tensor] = form
        return self._new_version(tensor, form)

    def read(self, tensor: Tensor, form: Form) -> Tensor:
        if tensor.dtype != FLOAT32 or tensor.is_state:
            return tensor
        if (tensor, form) not in self._versions:
            version = self._new_version(tensor, form)
            if not tensor.is_constant:
                source = self._versions[tensor, self._first_forms[tensor]]
                self.nodes.append(
                    make_node("QUANTIZE" if form else "DEQUANTIZE", (source,), (version,))
                )
        return self._versions[tensor, form]

    def add_float(self, node: Node) -> None:
        inputs = tuple(tensor and self.read(tensor, None) for tensor in node.inputs)
        outputs = tuple(self.written(tensor, None) for tensor in node.outputs)
        self.nodes.append(replace(node, inputs=inputs, outputs=outputs))

    def add_int8(self, node: Node) -> None:
        if layer_operands(node):
            inputs = self._layer_inputs(node)
        else:
            inputs = [t and self.read(t, self._input_form(node, t)) for t in node.inputs]
        outputs = tuple(self.written(t, self._own_form(t)) for t in node.outputs)
        # Without its origin, it gets the version that its new types call for.
        self.nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs, origin=None))

    def _own_form(self, tensor: Tensor) -> Form:
        return self._scales.grid(tensor) if tensor.dtype == FLOAT32 else None

    def _input_form(self, node: Node, tensor: Tensor) -> Form:
        if node.op == "BATCH_MATMUL" and tensor.is_constant and tensor is node.inputs[1]:
            largest = np.abs(real_values(tensor)).max(initial=0) or FLOAT32.type(1)
            return Grid(float(largest / FLOAT32.type(HIGHEST)), 0)
        return self._own_form(node.output if traits_of(node.op).shares_scale else tensor)

    def _layer_weights(self, weights: Tensor, axis: int | None) -> Tensor:
        """With a scale for each index of `axis`, or else with one."""
        if (weights, axis) not in self._weights:
            values = real_values(weights)
            largest = _largest_by_channel(values, axis)
            values = np.where(largest < NEGLIGIBLE_CHANNEL * largest.max(), FLOAT32.type(0), values)
            ones, zeros = np.ones(largest.size, FLOAT32), np.zeros(largest.size, np.int64)
            symmetric = Quantization(ones, zeros, axis or 0)
            stored = Tensor("", weights.shape, INT8, quantization=symmetric, role=weights.role)
            self._weights[weights, axis] = _to_be_rounded(
                self._name(weights, "int8"), values, stored
            )
        return self._weights[weights, axis]

    def _layer_inputs(self, node: Node) -> list[Tensor | None]:
        traits, layer = traits_of(node.op), layer_operands(node)
        assert layer and traits.layer_inputs and traits.channel_axis is not None
        (x, weights, bias), channel_axis = layer, traits.channel_axis
        # onert, and TFLite Micro before September 2024, read only a dense layer's first scale.
        axis = None if traits.linear == "product" else channel_axis
        x, weights = self.read(x, self._own_form(x)), self._layer_weights(weights, axis)
        shape = (weights.shape[channel_axis],)
        stored = Tensor("", shape, INT32, quantization=bias_scale(x, weights))
        if bias:
            values = np.broadcast_to(real_values(bias).ravel(), shape).copy()
            bias = _to_be_rounded(
                self._name(bias, "int32"), values, replace(stored, role=bias.role)
            )
        elif not _largest_by_channel(real_values(weights), axis).all():
            # A channel of zeros gets a usable scale only together with a bias.
            name = self._names.claim(f"{node.output.name}/bias")
            bias = _to_be_rounded(name, np.zeros(shape, FLOAT32), stored)
        inputs = dict(enumerate(node.inputs))
        for index, tensor in zip(traits.layer_inputs, (x, weights, bias), strict=True):
            if tensor or index in inputs:
                inputs[index] = tensor
        return list(inputs.values())


def in_int8(
    graph: Graph, scales: SharedScales, floats: Collection[Node], float_ends: Collection[Tensor]
) -> Graph:
    """`floats` are the nodes, and `float_ends` the inputs and outputs, that stay float32."""
    ends = {
        tensor: scales.grid(tensor)
        if tensor.dtype == FLOAT32 and tensor not in float_ends
        else None
        for tensor in (*graph.inputs, *graph.outputs)
    }
    rewriter = _Rewriter(graph, scales, ends)
    inputs = tuple(rewriter.written(tensor, ends[tensor]) for tensor in graph.inputs)
    for node in graph.nodes:
        has_reals = any(tensor.dtype == FLOAT32 for tensor in node.operands)
        if has_reals and node not in floats:
            rewriter.add_int8(node)
        else:
            rewriter.add_float(node)
    outputs = tuple(rewriter.read(tensor, ends[tensor]) for tensor in graph.outputs)
    return rounded_graph(Graph(inputs, outputs, tuple(rewriter.nodes)))
