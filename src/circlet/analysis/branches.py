"""Side branches: LoRA's factors A and B as layers of their own, Y = base(X) + (X·A)·B."""

import math
from collections.abc import Collection
from typing import NamedTuple

from circlet.analysis.layers import stored_weight
from circlet.ir import Array, Graph, Node, Tensor
from circlet.ops import traits_of
from circlet.ops.dynamic_range import DYNAMIC_QUANTIZE

SUFFIXES = ("/lora_a", "/lora_b")


class Factors(NamedTuple):
    """The change to a layer's matrix of outputs by inputs is b @ a."""

    a: Array
    b: Array


class Branch(NamedTuple):
    """Its factors as a file stores them, which in ONNX is transposed."""

    a: Tensor
    b: Tensor


def rank_of(branch: Branch, weight: Tensor) -> int:
    """A holds rank * inputs values and B rank * outputs, in any layout."""
    return math.isqrt(branch.a.size * branch.b.size // weight.size)


def factor_names(weight: str) -> tuple[str, str]:
    return weight + SUFFIXES[0], weight + SUFFIXES[1]


def find_branches(graph: Graph) -> dict[Tensor, Branch]:
    """Those that a model has already, by the weight that each lies beside."""
    matrices = {t.name: t for t in graph.tensors if t.is_constant and t.rank == 2}
    found = {}
    for name, weight in matrices.items():
        a, b = map(matrices.get, factor_names(name))
        if a and b:
            found[weight] = Branch(a, b)
    return found


def branch_input(graph: Graph, layer: Node) -> Tensor:
    """A layer of dynamic int8 rounds its input, which its branch takes as it was."""
    x = layer.operands[0]
    source = graph.producers.get(x)
    return source.operands[0] if source and source.op == DYNAMIC_QUANTIZE else x


def output_weight(graph: Graph, factors: Collection[Tensor] = ()) -> Tensor | None:
    """That of the last product before the first output, other than those of `factors`."""
    for node in reversed(Graph(graph.inputs, graph.outputs[:1], graph.nodes).pruned().nodes):
        if traits_of(node.op).linear == "product" and len(node.inputs) > 1:
            weight = stored_weight(graph, node.inputs[1])
            if weight not in factors:
                return weight
    return None
