"""Preparing a graph with narrow types for the compiler: its layout, variables and ranges."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from circlet.ir import Graph, Quantization, Tensor
from circlet.ir.requantizing import pinned_weights, rounded_graph
from circlet.ops import Builder
from circlet.ops.expand import expand, stand_in
from circlet.ops.int8 import Simulation
from circlet.ops.int8.simulation import as_if_stored
from circlet.ops.quantized import dequantize
from circlet.ops.words import is_byte
from circlet.passes.adapters import Adapter
from circlet.passes.variables import Variables, with_variables

Rewrite = Callable[[Graph, frozenset[Tensor]], Graph]
"""Takes the graph and the weights whose values it must not read."""


def _as_saved(g: Builder, weight: Tensor, variable: Tensor | Adapter, is_pinned: bool) -> Tensor:
    """A weight in training as saving would round it; in the variable's layout, if it has one."""
    g.scope, unchanged = weight.name, tuple(range(weight.rank))
    if isinstance(variable, Adapter):
        master = variable.composed(g, dequantize(g, stand_in(weight)))
        return as_if_stored(g, master, weight, unchanged, is_pinned)
    return as_if_stored(g, variable, weight, variable.origin or unchanged, is_pinned)


def with_rounded_variables(
    graph: Graph, variables: Variables
) -> tuple[Graph, Callable[[Graph], Graph]]:
    """For a float graph: `with_variables`, and the function that expands it or a rewrite of it.

    Weights that the file stores in a narrower type are rounded on their way into the graph."""
    g, weights, rounded = Builder(), dict(variables.weights), {}
    pinned = pinned_weights(graph)
    for weight, variable in variables.weights.items():
        if is_byte(weight) or weight.dtype == np.float16:
            values = _as_saved(g, weight, variable, weight in pinned)
            order = variable.origin if isinstance(variable, Tensor) else None
            weights[weight] = holder = Tensor(weight.name, values.shape, origin=order)
            rounded[holder] = values
    expanding = partial(expand, replacements=rounded, start=tuple(g.nodes))
    graph = rounded_graph(graph, except_for=weights)
    return with_variables(graph, replace(variables, weights=weights)), expanding


def _masters(g: Builder, graph: Graph, variables: Variables) -> dict[Tensor, Tensor]:
    """What stands in for each weight in training, or for its transpose."""
    replacements, pinned = {}, pinned_weights(graph)
    for weight, variable in variables.weights.items():
        values = _as_saved(g, weight, variable, weight in pinned)
        reader = graph.sole_consumer(weight)
        order = variable.origin if isinstance(variable, Tensor) else None
        if order and reader and _transposes_to(reader.operands[-1], order):
            replacements[reader.output] = values
        else:
            back = np.argsort(order or range(weight.rank))
            replacements[weight] = g.transpose(values, back.tolist())
    return replacements


def _transposes_to(listed: Tensor, order: tuple[int, ...]) -> bool:
    return listed.data is not None and tuple(listed.data.ravel().tolist()) == order


def _with_unique_names(graph: Graph) -> Graph:
    taken, renamed = set(), {}
    for number, tensor in enumerate(graph.producers):
        if tensor.name in taken:
            renamed[tensor] = replace(tensor, name=f"{tensor.name}#{number}")
        taken.add(tensor.name)
    return graph.with_tensors(renamed)


def _rewritten(
    graph: Graph, trained: Collection[Tensor], simulation: Simulation, rewrite: Rewrite
) -> tuple[Graph, Simulation]:
    """Passes rename tensors but hand their `quantization` on, so that object marks each range."""
    marked = {
        tensor: replace(tensor, quantization=replace(tensor.quantization))
        for tensor in graph.producers
        if tensor.quantization and tensor.name in simulation.rows
    }
    names: dict[Quantization | None, str] = {t.quantization: t.name for t in marked.values()}
    graph = rewrite(graph.with_tensors(marked), frozenset(trained))
    graph = _with_unique_names(graph)
    rows, owners = {}, set()
    for tensor, node in graph.producers.items():
        if name := names.get(tensor.quantization):
            rows[tensor.name] = simulation.rows[name]
            is_first = all(x.quantization is not tensor.quantization for x in node.operands)
            if is_first and name in simulation.owners:
                owners.add(tensor.name)
    return graph, replace(simulation, rows=rows, owners=frozenset(owners))


def expand_quantized(graph: Graph, variables: Variables, rewrite: Rewrite) -> Graph:
    g, simulation = Builder(), variables.simulation
    replacements = _masters(g, graph, variables)
    kept = (node for node in graph.nodes if replacements.keys().isdisjoint(node.outputs))
    graph = replace(graph, nodes=tuple(kept))

    def primitives(graph: Graph, simulation: Simulation) -> Graph:
        changing = frozenset(tensor.name for tensor in graph.downstream_of(replacements))
        return expand(graph, replacements, replace(simulation, changing=changing), g.nodes)

    plain = primitives(graph, simulation)  # an invalid model is reported in its own terms
    if not any(node.op == "TRANSPOSE" for node in graph.nodes):
        return plain
    graph = rounded_graph(graph, except_for=replacements)
    return primitives(*_rewritten(graph, replacements, simulation, rewrite))
