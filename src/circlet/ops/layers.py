"""Telling a model's learned weights from its other constants."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from circlet.ir import Graph, Model, Node, Source, Tensor
from circlet.ir.storage import holds_reals, real_values
from circlet.ops.registry import COMPOSITES, Role

PER_CHANNEL_ROLES: dict[str, Role] = {"MUL": "weight", "ADD": "bias", "SUB": "bias"}
STATISTICS = ("MEAN", "SUM")
ROOTS = ("RSQRT", "SQRT", "POW")


@dataclass(eq=False)
class Layer:
    """An operator with weights, or a spelled-out normalization; and any per-channel scale and
    shift that follow."""

    node: Node
    roles: dict[Tensor, Role] = field(default_factory=dict)
    uses: list[tuple[Node, Tensor]] = field(default_factory=list)
    """Each weight with each operator that uses it."""


def _rearranged(node: Node) -> Tensor | None:
    """The input whose values the node passes on, if that is all it does."""
    record = COMPOSITES.get(node.op)
    if record is None or not record.rearranges or len(node.inputs) <= record.data_input:
        return None
    return node.inputs[record.data_input]


def stored_weight(graph: Graph, tensor: Tensor | None) -> Tensor | None:
    """The file's real-valued constant that `tensor` is, or is a rearrangement of."""
    while tensor and tensor in graph.producers:
        tensor = _rearranged(graph.producers[tensor])
    if tensor is None or not tensor.is_constant or tensor.role == "fixed":
        return None
    return tensor if holds_reals(tensor) and tensor.size else None


class _Channels(NamedTuple):
    layer: Layer
    axis: int | None
    """Where the layer's channels run, from the end. A normalization's may be any axis."""


def _after_rearranging(node: Node, old: Tensor, channels: _Channels) -> _Channels | None:
    if channels.axis is None:
        return channels
    if node.op == "TRANSPOSE":
        order = node.operands[-1].data
        if order is None or order.shape != (old.rank,) or order.dtype.kind != "i":
            return None
        moved = np.flatnonzero(order % old.rank == old.rank + channels.axis)
        return channels._replace(axis=int(moved[0]) - old.rank) if moved.size else None
    tail, new = (old.shape[channels.axis], math.prod(old.shape[channels.axis :])), node.output.shape
    for axis in range(-len(new), 0):
        if (new[axis], math.prod(new[axis:])) == tail:
            return channels._replace(axis=axis)
    return None


def _is_per_channel(operand: Tensor, data: Tensor, channels: _Channels, role: Role) -> bool:
    if channels.axis is None:
        has_role = {role, "bias"} & set(channels.layer.roles.values())
        return not has_role and 1 < operand.size == max(operand.shape)
    if operand.rank < -channels.axis:
        return False
    return 1 < operand.size == operand.shape[channels.axis] == data.shape[channels.axis]


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.varying = graph.downstream_of(graph.inputs)
        self.layers: dict[Layer, None] = {}
        self.by_weights: dict[frozenset[Tensor], Layer] = {}
        self.channels: dict[Tensor, _Channels] = {}
        self.statistics: set[Tensor] = set()
        self.declared: dict[Tensor, tuple[Tensor, ...]] = {
            tensor: (tensor,) for tensor in graph.tensors if tensor.role in ("weight", "bias")
        }
        """For values computed from constants, the weights in them whose role the importer knew."""

    def add(self, layer: Layer, weight: Tensor, role: Role, node: Node) -> None:
        layer.roles.setdefault(weight, weight.role if weight.role in ("weight", "bias") else role)
        layer.uses.append((node, weight))
        self.layers[layer] = None

    def visit(self, node: Node) -> None:
        declared = [w for tensor in node.operands for w in self.declared.get(tensor, ())]
        if declared and node.output not in self.varying:
            self.declared.update(dict.fromkeys(node.outputs, tuple(dict.fromkeys(declared))))
            return
        channels = self._own_layer(node) or self._scale_or_shift(node) or self._passed_on(node)
        if declared:
            behind = next(filter(None, map(self.channels.get, node.operands)), None)
            channels = channels or behind or _Channels(Layer(node), None)
            for weight in declared:
                self.add(channels.layer, weight, "weight", node)
        if channels and node.output.rank >= -(channels.axis or 0):
            self.channels[node.output] = channels

    def _own_layer(self, node: Node) -> _Channels | None:
        roles = COMPOSITES[node.op].roles
        found = {
            weight: roles[index]
            for index, tensor in enumerate(node.inputs)
            if index in roles and (weight := stored_weight(self.graph, tensor))
        }
        if not found or (node.op == "GATHER" and not self._is_embedding(node)):
            return None
        # The steps of an unrolled loop are one layer.
        layer = self.by_weights.setdefault(frozenset(found), Layer(node))
        for weight, role in found.items():
            self.add(layer, weight, role, node)
        is_channels_first = node.op == "INSTANCE_NORM" and node.output.rank == 3
        return _Channels(layer, -2 if is_channels_first else -1)

    def _is_embedding(self, node: Node) -> bool:
        """Rows of a matrix, unless they only multiply a layer's output, as rotary tables do."""
        if node.operands[0].rank != 2 or node.attrs.get("axis", 0) not in (0, -2):
            return False
        readers = self.graph.consumers.get(node.output, [])
        while len(readers) == 1 and _rearranged(readers[0]) and readers[0].outputs:
            readers = self.graph.consumers.get(readers[0].output, [])
        is_factor = [r.op == "MUL" and min(t.size for t in r.operands) > 1 for r in readers]
        return not (readers and all(is_factor) and self._meets_layer_output(readers[0]))

    def _meets_layer_output(self, node: Node) -> bool:
        """Whether a layer feeds `node`, looking back through rearrangements."""
        for tensor in node.operands:
            producer = self.graph.producers.get(tensor)
            while producer and (source := _rearranged(producer)):
                producer = self.graph.producers.get(source)
            if producer and producer.op in ("FULLY_CONNECTED", "BATCH_MATMUL", "RMS_NORM"):
                return True
        return False

    def _scale_or_shift(self, node: Node) -> _Channels | None:
        if node.op not in PER_CHANNEL_ROLES or len(node.operands) != 2:
            return None
        role = PER_CHANNEL_ROLES[node.op]
        for data, other in (node.operands, node.operands[::-1]):
            channels, weight = self.channels.get(data), stored_weight(self.graph, other)
            if not channels or not weight or not _is_per_channel(other, data, channels, role):
                continue
            # An infinite shift is a mask, and masks stay in a skeleton.
            if weight.is_offline or np.isfinite(real_values(weight)).all():
                self.add(channels.layer, weight, role, node)
                return channels
        return None

    def _passed_on(self, node: Node) -> _Channels | None:
        """Follows channels through rearrangements, and a normalization from its mean onwards."""
        source, data = _rearranged(node), [t for t in node.operands if t in self.varying]
        if source in self.channels and source:
            return _after_rearranging(node, source, self.channels[source])
        is_from_statistic = len(data) == 1 and data[0] in self.statistics
        if is_from_statistic and node.op in ROOTS:
            return _Channels(Layer(node), None)
        if node.op in STATISTICS or (is_from_statistic and not COMPOSITES[node.op].roles):
            self.statistics.add(node.output)
        behind = [c for tensor in data if (c := self.channels.get(tensor)) and c.axis is None]
        return behind[0] if behind and node.op in ("MUL", "DIV") else None


def find_layers(graph: Graph) -> list[Layer]:
    search = _Search(graph)
    for node in graph.nodes:
        if node.op in COMPOSITES and node.outputs:
            search.visit(node)
    return list(search.layers)


def operator_weights(graph: Graph, layers: list[Layer]) -> list[list[Tensor]]:
    """The parameters of each operator, in the graph's order."""
    owned: dict[Node, list[Tensor]] = {node: [] for node in graph.nodes}
    for layer in layers:
        for node, weight in layer.uses:
            owned[node].append(weight)
    return list(owned.values())


def model_of(graph: Graph, source: Source | None = None, restructured: bool = False) -> Model:
    weights = [tensor for layer in find_layers(graph) for tensor in layer.roles]
    return Model(graph, {tensor.name: tensor for tensor in weights}, source, restructured)


def with_graph(model: Model, graph: Graph) -> Model:
    """The model after a rewrite of its graph."""
    rewritten = model_of(graph, model.source, restructured=True)
    kept = ("settings", "class_names")
    return replace(rewritten, **{name: getattr(model, name) for name in kept})
