"""Replacing primitives by those that kernels run, and sorting nodes by when they run."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from circlet.compiler.graph.fusion import ACCUMULATING
from circlet.compiler.program import lies_in_file
from circlet.ir import FLOAT32, Graph, Node, Tensor
from circlet.ops import PRIMITIVES, Builder, Context

# What turns a frozen weight into the form that its layer reads.
DEFERRABLE = {
    *("reshape", "transpose", "slice", "concatenate", "pad", "broadcast", "product"),
    *("add", "sub", "mul", "div", "affine"),
}
SMALLEST_DEFERRED = 64
"""In values."""


def legalize(graph: Graph, weights: tuple[Tensor, ...], context: Context, rounds: int) -> Graph:
    """Tensors keep their identity. Nodes on constants stay as they are, for the folder."""
    varying = graph.downstream_of(graph.inputs)
    trained = graph.downstream_of(weights) - varying
    frozen = frozenset(graph.tensors) - varying - trained
    if context.policy.keeps_copies:
        reused = frozenset(trained if rounds > 1 else ())
        context = replace(context, frozen=frozen, reused=reused, rounds=rounds)
    elif context.target.has_flash:
        context = replace(context, frozen=frozen)
    g = Builder()
    for node in graph.nodes:
        g.scope = node.output.name
        runs = node.output not in frozen and node.output.size > 0
        result = PRIMITIVES[node.op].legalize(g, node, context) if runs else None
        if result is None:
            g.nodes.append(node)
        else:
            assert result is g.nodes[-1].output and result.shape == node.output.shape
            g.nodes[-1] = replace(g.nodes[-1], outputs=node.outputs)
    return g.graph(graph.inputs, graph.outputs)


class Stages(NamedTuple):
    on_constants: list[Node]
    on_weights: list[Node]
    on_data: list[Node]


def can_fault(node: Node) -> bool:
    return PRIMITIVES[node.op].can_fault(node)


def _can_defer(graph: Graph, node: Node) -> bool:
    if node.op == "dequantize":
        has_kernel = node.operands[0].storage.is_narrow and node.operands[0].dtype.kind != "u"
    elif node.op == "int8_table":
        has_kernel = True
    else:
        has_kernel = node.op in DEFERRABLE and all(t.dtype == FLOAT32 for t in node.operands)
    is_copy = node.output.size >= SMALLEST_DEFERRED and not lies_in_file(graph, node.output)
    return has_kernel and is_copy


def _deferred(graph: Graph, on_constants: list[Node]) -> set[Node]:
    """The nodes on frozen weights that kernels can run whenever their result is wanted."""
    folded_reads: set[Tensor] = set()
    deferred = set()
    for node in reversed(on_constants):
        if node.output not in folded_reads and _can_defer(graph, node):
            deferred.add(node)
        else:
            folded_reads.update(node.operands)
    return deferred


def split_stages(graph: Graph, weights: Collection[Tensor], keeps_copies: bool) -> Stages:
    """Without `keeps_copies`, work on frozen weights joins that on the others."""
    accumulated = [node.output for node in graph.nodes if node.op in ACCUMULATING]
    changing = graph.downstream_of([*graph.inputs, *accumulated, *weights])
    if not keeps_copies:
        deferred = _deferred(graph, [node for node in graph.nodes if node.output not in changing])
        changing.update(node.output for node in deferred)
    # Only a worker can report a fault.
    checked = [node.output for node in graph.nodes if node.output in changing and can_fault(node)]
    varying = graph.downstream_of([*graph.inputs, *accumulated, *checked])
    return Stages(
        [node for node in graph.nodes if node.output not in changing],
        [node for node in graph.nodes if node.output in changing and node.output not in varying],
        [node for node in graph.nodes if node.output in varying],
    )
