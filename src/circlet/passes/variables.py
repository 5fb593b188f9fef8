"""The tensors that stand for weights in training, and their way into a graph of primitives.

A weight that the graph only ever transposes, as it does ONNX's filters, is kept transposed, so that
no step pays for that. The variable's `axis_order` then says how.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from circlet.ir import INT32, Array, Graph, Node, Tensor, constant
from circlet.ir.storage import stand_in
from circlet.ops import Builder
from circlet.ops.quantized import dequantize
from circlet.passes.adapters import Adapter, find_use
from circlet.passes.expansion import expand
from circlet.quant.lowering import Simulation, rewritten_with_ranges
from circlet.quant.rounding import pinned_weights, rounded_graph
from circlet.quant.simulation import as_if_stored
from circlet.support.errors import UnsupportedError

Rewrite = Callable[[Graph, frozenset[Tensor]], Graph]
"""Takes the graph and the weights whose values it must not read."""


@dataclass(frozen=True, eq=False)
class Variables:
    weights: Mapping[Tensor, Tensor | Adapter] = field(default_factory=dict)
    simulation: Simulation = field(default_factory=Simulation)


def _storage_order(graph: Graph, weight: Tensor) -> tuple[int, ...] | None:
    reader = graph.sole_consumer(weight)
    if reader is None or reader.op != "TRANSPOSE" or len(reader.operands) != 2:
        return None
    listed = reader.operands[1].data
    order = (
        tuple(listed.ravel().tolist()) if listed is not None and listed.dtype.kind == "i" else ()
    )
    return order if weight.rank and sorted(order) == list(range(weight.rank)) else None


def make_variable(graph: Graph, weight: Tensor) -> Tensor:
    order = _storage_order(graph, weight)
    shape = tuple(weight.shape[axis] for axis in order or range(weight.rank))
    return Tensor(weight.name, shape, axis_order=order)


def in_file_layout(variable: Tensor, values: Array) -> Array:
    """A view of a variable's flat values in the shape of its weight."""
    shaped = values.reshape(variable.shape)
    return shaped.transpose(np.argsort(variable.axis_order)) if variable.axis_order else shaped


def _with_adapters(graph: Graph, variables: Variables) -> Graph:
    split: dict[Node, list[Node]] = {}
    for adapter in (each for each in variables.weights.values() if isinstance(each, Adapter)):
        found = find_use(graph, adapter.weight)
        if found is None or found[0] != adapter.use:
            raise UnsupportedError(f"at these shapes {adapter.weight.name!r} can only train whole")
        split |= {layer: adapter.split(layer) for layer in found[1]}
    nodes = tuple(new for node in graph.nodes for new in split.get(node, [node]))
    return Graph(graph.inputs, graph.outputs, nodes)


def with_variables(graph: Graph, variables: Variables) -> Graph:
    """A transposed variable is turned back first, which cancels the graph's own transpose."""
    whole = {weight: each for weight, each in variables.weights.items() if isinstance(each, Tensor)}
    replacements, turns = dict(whole), []
    for weight, variable in whole.items():
        if variable.axis_order:
            replacements[weight] = Tensor(weight.name, weight.shape)
            back = constant(np.argsort(variable.axis_order), INT32)
            turns.append(Node("TRANSPOSE", (variable, back), (replacements[weight],)))
    replaced = _with_adapters(graph, variables).with_tensors(replacements)
    return Graph(replaced.inputs, replaced.outputs, (*turns, *replaced.nodes)).pruned()


def _as_saved(g: Builder, weight: Tensor, variable: Tensor | Adapter, is_pinned: bool) -> Tensor:
    """A weight in training as saving would round it; in the variable's layout, if it has one."""
    g.scope, unchanged = weight.name, tuple(range(weight.rank))
    if isinstance(variable, Adapter):
        master = variable.composed(g, dequantize(g, stand_in(weight)))
        return as_if_stored(g, master, weight, unchanged, is_pinned)
    return as_if_stored(g, variable, weight, variable.axis_order or unchanged, is_pinned)


def with_rounded_variables(
    graph: Graph, variables: Variables
) -> tuple[Graph, Callable[[Graph], Graph]]:
    """For a float graph: `with_variables`, and the function that expands it or a rewrite of it.

    Weights that the file stores in a narrower type are rounded on their way into the graph."""
    g, weights, rounded = Builder(), dict(variables.weights), {}
    pinned = pinned_weights(graph)
    for weight, variable in variables.weights.items():
        if weight.storage.is_narrow:
            values = _as_saved(g, weight, variable, weight in pinned)
            order = variable.axis_order if isinstance(variable, Tensor) else None
            weights[weight] = holder = Tensor(weight.name, values.shape, axis_order=order)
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
        order = variable.axis_order if isinstance(variable, Tensor) else None
        if order and reader and _transposes_to(reader.operands[-1], order):
            replacements[reader.output] = values
        else:
            back = np.argsort(order or range(weight.rank))
            replacements[weight] = g.transpose(values, back.tolist())
    return replacements


def _transposes_to(listed: Tensor, order: tuple[int, ...]) -> bool:
    return listed.data is not None and tuple(listed.data.ravel().tolist()) == order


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
    trained = frozenset(replacements)
    return primitives(*rewritten_with_ranges(graph, simulation, lambda old: rewrite(old, trained)))
