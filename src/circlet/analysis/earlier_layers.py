"""A model's layers as earlier releases found them, by which their checkpoints list weights."""

from dataclasses import replace

import numpy as np

from circlet.analysis import fixed_transforms as fixed
from circlet.analysis.layers import (
    Layer,
    LayerSearch,
    outside_loops,
    readers_of,
    searched,
)
from circlet.ir import Graph, Node, Tensor
from circlet.ir.loop import with_bodies_inlined
from circlet.ir.storage import real_values
from circlet.ops import traits_of
from circlet.ops.traits import Role


class _GainsByValuesSearch(LayerSearch):
    """It took a level gain for a window, and checkpoints that were written then lack those."""

    def _is_of_norm(self, node: Node, operand: Tensor, norm: Layer) -> bool:
        return False

    def _is_level(self, weight: Tensor) -> bool:
        return False


class _Version1Search(_GainsByValuesSearch):
    """It knew neither fixed transforms, nor computed weights, nor learned tables."""

    def _freeze_if_transform(self, node: Node, roles: dict[Tensor, Role]) -> None:
        return

    def _unmasked(self, computed: Tensor) -> list[Tensor]:
        return []

    def _add_tables(self) -> None:
        return

    def _fixed_kind(self, weight: Tensor, role: Role) -> str | None:
        return None if weight.is_offline or np.isfinite(real_values(weight)).all() else fixed.MASK


def version_1_layers(graph: Graph) -> list[Layer]:
    """The layers by which checkpoints of format version 1 chose and ordered their weights."""
    varying = graph.downstream_of(graph.inputs)

    def role_of(neutral: Tensor) -> Role | None:
        """The importer gave it one, unless it meets the data in an operator of its own."""
        readers = readers_of(graph, neutral)
        if any(traits_of(node.op).role_per_channel and node.output in varying for node in readers):
            return None
        return "weight" if fixed.uniform_value(neutral) else "bias"

    declared = {t: replace(t, role=role_of(t)) for t in graph.tensors if t.role == "neutral"}
    marked = graph.with_tensors(declared)
    nodes = dict(zip(marked.nodes, graph.nodes, strict=True))
    tensors = {new: old for old, new in declared.items()}
    inlined, loops = with_bodies_inlined(marked)
    layers = [outside_loops(layer, loops) for layer in _Version1Search(inlined).layers]
    return [
        Layer(
            nodes[layer.node],
            {tensors.get(weight, weight): role for weight, role in layer.roles.items()},
            [(nodes[node], tensors.get(weight, weight)) for node, weight in layer.uses],
        )
        for layer in layers
    ]


def layers_with_gains_by_values(graph: Graph) -> list[Layer]:
    return searched(graph, _GainsByValuesSearch).layers
