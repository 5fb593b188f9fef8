"""The tensors that stand for weights in training.

A weight that the graph only ever transposes, as it does ONNX's filters, is kept transposed, so that
no step pays for that. The variable's `origin` is then the order of its axes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from circlet.errors import UnsupportedError
from circlet.ir import INT32, Array, Graph, Node, Tensor, constant
from circlet.ops.int8 import Simulation
from circlet.passes.adapters import Adapter, find_use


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
    return Tensor(weight.name, shape, origin=order)


def in_file_layout(variable: Tensor, values: Array) -> Array:
    """A view of a variable's flat values in the shape of its weight."""
    shaped = values.reshape(variable.shape)
    return shaped.transpose(np.argsort(variable.origin)) if variable.origin else shaped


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
        if variable.origin:
            replacements[weight] = Tensor(weight.name, weight.shape)
            back = constant(np.argsort(variable.origin), INT32)
            turns.append(Node("TRANSPOSE", (variable, back), (replacements[weight],)))
    replaced = _with_adapters(graph, variables).with_tensors(replacements)
    return Graph(replaced.inputs, replaced.outputs, (*turns, *replaced.nodes)).pruned()
