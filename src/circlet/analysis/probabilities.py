"""Outputs that hold probabilities although they do not end in a softmax or a sigmoid.

Exporters spell these in many ways: a softmax that is then resized, [1 - p, p], or sigmoids divided
by their sum. So what follows the last layers is tried on random scores, once, before compiling.
"""

import weakref
from typing import Literal

import numpy as np

from circlet.analysis.layers import find_layers
from circlet.ir import FLOAT32, Array, Graph, Node, Tensor, constant
from circlet.ir.storage import holds_reals, real_values
from circlet.ops import Builder, traits_of
from circlet.support.errors import CircletError

Kind = Literal[
    "averaged softmax",  # they add up to 1 over the classes
    "normalized logistic",  # as sigmoids do that are divided by their sum
    "paired logistic",  # as [1 - p, p] does for one sigmoid
    "averaged logistic",  # each lies between 0 and 1 by itself
    "rounded logistic",  # a quantized sigmoid, which runs as a table
]
MOST_VALUES, FEWEST_VALUES = 1 << 24, 64
SPREAD = 4.0
OVERSHOOT = 0.75
"""Of a cubic resize."""


def _last_part(graph: Graph, output: Tensor) -> tuple[list[Node], list[Tensor]]:
    """The nodes after the last layers, and the varying tensors that they start from."""
    in_layers = {node for layer in find_layers(graph) for node, _ in layer.uses}
    varying, wanted, nodes = graph.downstream_of(graph.inputs), {output}, []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs) and node not in in_layers:
            nodes.append(node)
            wanted.difference_update(node.outputs)
            wanted.update(node.operands)
    return nodes[::-1], [tensor for tensor in graph.tensors if tensor in wanted & varying]


def _may_squash(node: Node) -> bool:
    traits = traits_of(node.op)
    is_bounded = traits.arithmetic == "bound" or traits.bounds[1] < np.inf
    return traits.squashes or is_bounded or node.op == "DIV"


def _evaluated(nodes: list[Node], scores: dict[Tensor, Array], output: Tensor) -> Array:
    """In float32, whatever the file's types."""
    g = Builder()
    values = {tensor: constant(array, FLOAT32) for tensor, array in scores.items()}
    for node in nodes:
        for tensor in node.operands:
            if tensor not in values and tensor.data is not None and holds_reals(tensor):
                values[tensor] = constant(real_values(tensor), FLOAT32)
        inputs = [tensor and values.get(tensor, tensor) for tensor in node.inputs]
        if traits_of(node.op).changes_precision:
            values[node.output] = values[node.operands[0]]
        else:
            values.update(zip(node.outputs, g.emit_all(node.op, inputs, node.attrs), strict=True))
    return g.known(values[output], "value")


def _of_sigmoids(scores: Array, result: Array) -> Kind | None:
    shares = 1 / (1 + np.exp(-scores))
    candidates: dict[Kind, Array] = {
        "normalized logistic": shares / shares.sum(-1, keepdims=True),
        "paired logistic": np.concatenate([1 - shares, shares], -1),
    }
    for kind, expected in candidates.items():
        if expected.shape == result.shape and np.allclose(expected, result, atol=1e-5):
            return kind
    return None


def _tried(graph: Graph, output: Tensor, axis: int) -> Kind | None:
    nodes, sources = _last_part(graph, output)
    are_real = all(tensor.dtype == FLOAT32 or tensor.quantization for tensor in sources)
    if not (are_real and any(map(_may_squash, nodes)) and 0 < output.size <= MOST_VALUES):
        return None
    acting = [node.op for node in nodes if not _keeps_values(node)]
    if acting == ["LOGISTIC"] and all(tensor.quantization for tensor in sources):
        return "rounded logistic"
    rng, kinds = np.random.default_rng(0), set[Kind | None]()
    has_squashing = any(traits_of(node.op).squashes for node in nodes)
    slack = OVERSHOOT if has_squashing else 1e-5
    for _ in range(-(-FEWEST_VALUES // output.size)):
        scores = {each: SPREAD * rng.standard_normal(each.shape, FLOAT32) for each in sources}
        result = _evaluated(nodes, scores, output)
        if not (result.ndim and result.min() >= -slack and result.max() <= 1 + slack):
            return None
        if result.shape[axis] > 1 and np.allclose(result.sum(axis), 1, atol=1e-3):
            known = _of_sigmoids(scores[sources[0]], result) if len(sources) == 1 else None
            kinds.add(known or "averaged softmax")
        else:
            kinds.add(None)
    if None in kinds:
        # A sigmoid that is multiplied or shifted, as for a box, gives quantities.
        only_mixes = all(map(_mixes, nodes))
        return "averaged logistic" if has_squashing and only_mixes else None
    return kinds.pop() if len(kinds) == 1 else "averaged softmax"


def _keeps_values(node: Node) -> bool:
    traits = traits_of(node.op)
    return traits.changes_layout or traits.changes_precision


def _mixes(node: Node) -> bool:
    traits = traits_of(node.op)
    is_made = all(tensor.role == "fixed" for tensor in node.operands if tensor.is_constant)
    return traits.arithmetic is None or is_made  # as in a resize that an importer spelled out


_KINDS: weakref.WeakKeyDictionary[Graph, dict[Tensor, Kind | None]] = weakref.WeakKeyDictionary()


def kind_of_probabilities(graph: Graph, output: Tensor, class_axis: int | None) -> Kind | None:
    known = _KINDS.setdefault(graph, {})
    if output not in known:
        try:
            with np.errstate(all="ignore"):
                known[output] = _tried(graph, output, class_axis or -1)
        except CircletError:  # it needs weights that are offline
            known[output] = None
    return known[output]
