"""What a network does after its last layers, in float32 and without the squashing of scores."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from circlet.analysis.layers import find_layers
from circlet.analysis.logits import squashed
from circlet.ir import Array, Graph, Node, Tensor, constant
from circlet.ir.storage import holds_reals, real_values
from circlet.ops import Builder, traits_of
from circlet.ops.registry import require
from circlet.ops.tracing import float_twin, make_node

MARK = 2.0**-16
"""Each last layer gives another multiple of this, which is as good as nothing to a box."""


def _passes_scores_on(node: Node) -> bool:
    traits = traits_of(node.op)
    return traits.copies or traits.changes_precision


def in_float(tensor: Tensor, nodes: list[Node]) -> Tensor:
    """Adds what that takes to `nodes`."""
    if not tensor.quantization:
        return tensor
    nodes.append(make_node("DEQUANTIZE", [tensor], [Tensor(f"{tensor.name}/real", tensor.shape)]))
    return nodes[-1].output


def unsquashed(graph: Graph, output: Tensor) -> tuple[Tensor, list[Node], Sequence[Node]]:
    """The output with logits in the place of its probabilities; the nodes that compute that; and
    the squashings. It is all float32, since logits do not fit the grid of probabilities."""
    squashings, path = squashed(graph, output, _passes_scores_on)
    nodes: list[Node] = []
    twins = {node.output: in_float(node.operands[0], nodes) for node in squashings}
    for node in path:
        if traits_of(node.op).changes_precision:
            twins[node.output] = twins[node.operands[0]]
            continue
        inputs = tuple(x and (twins.get(x) or in_float(x, nodes)) for x in node.inputs)
        outputs = tuple(Tensor(f"{each.name}/logits", each.shape) for each in node.outputs)
        twins.update(zip(node.outputs, outputs, strict=True))
        nodes.append(replace(node, inputs=inputs, outputs=outputs, origin=None))
    return twins.get(output, output), nodes, squashings


@dataclass(frozen=True)
class Decoding:
    """Some outputs, where the last layers give next to nothing."""

    values: dict[Tensor, Array]
    logits: dict[Tensor, Array]
    squashings: list[Node]
    last_layers: list[Tensor]
    """Their results."""

    def are_scores(self, output: Tensor) -> Array:
        return np.asarray(self.values[output] != self.logits[output])

    def sources(self, output: Tensor) -> Array:
        """For each score, the place of its layer among `last_layers`."""
        return np.asarray(np.rint(self.logits[output].astype(np.float64) / MARK) - 1)

    def size_of(self, source: float) -> int:
        """A sample's values in that layer's result. 0 if arithmetic has hidden which it is."""
        if not 0 <= source < len(self.last_layers):
            return 0
        return self.last_layers[int(source)].size // self.last_layers[int(source)].shape[0]


def after_last_layers(graph: Graph, ends: Iterable[Tensor]) -> tuple[list[Node], list[Tensor]]:
    """The nodes between the last layers and those ends, and the layers' results."""
    weights = [weight for layer in find_layers(graph) for weight in layer.roles]
    forms = graph.downstream_of(weights) - graph.downstream_of(graph.inputs)
    wanted, nodes = set(ends), []
    results: list[Tensor] = []
    for node in reversed(graph.nodes):
        if wanted.isdisjoint(node.outputs):
            continue
        if not forms.isdisjoint(node.operands):
            results += node.outputs
            continue
        nodes.append(node)
        wanted.update([] if traits_of(node.op).reads_shape else node.operands)
    return nodes[::-1], results


def decoding_of(graph: Graph, outputs: Sequence[Tensor]) -> Decoding:
    """Raises a CircletError if they depend on the data in any other way."""
    twins, added, squashings = zip(*(unsquashed(graph, each) for each in outputs), strict=True)
    whole = Graph(graph.inputs, (*outputs, *twins), (*graph.nodes, *itertools.chain(*added)))
    nodes, layers = after_last_layers(whole, whole.outputs) if any(squashings) else ([], [])
    if not layers:
        nothing = {output: np.zeros(output.shape, bool) for output in outputs}
        return Decoding(nothing, nothing, [], [])
    g = Builder()
    known = {each: g.full(each.shape, MARK * place) for place, each in enumerate(layers, 1)}

    def real(tensor: Tensor) -> Tensor:
        if tensor.data is not None and holds_reals(tensor):
            return constant(real_values(tensor))
        return known.get(tensor) or float_twin(tensor)

    for node in nodes:
        results = g.emit_all(node.op, [x and real(x) for x in node.inputs], node.attrs)
        known.update(zip(node.outputs, results, strict=True))
    values, logits = (
        {output: g.known(real(end), "output") for output, end in zip(outputs, ends, strict=True)}
        for ends in (outputs, twins)
    )
    for output, array in values.items():
        fits = math.prod(array.shape[1:]) == math.prod(output.shape[1:])
        require(fits, f"{output} is computed with the shape {list(array.shape)}")
        require(np.isfinite(array).all(), f"{output} holds NaN or infinity")
    return Decoding(values, logits, [node for each in squashings for node in each], layers)
