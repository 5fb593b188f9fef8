"""Saving less for the backward pass: a mask or a position in place of a whole activation."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace

from circlet.compiler.graph.step import StepGraph
from circlet.ir import Graph, Node, Tensor
from circlet.ops import PRIMITIVES, Builder
from circlet.ops.activation import Mask
from circlet.ops.pooling import MAX_CHOICES
from circlet.ops.registry import find_roots

SMALLEST_WORTHWHILE = 64
"""In values."""


def _is_mask(node: Node) -> bool:
    return isinstance(PRIMITIVES[node.op], Mask)


def _replaceable_operand(node: Node) -> int | None:
    """The operand of a gradient node for which a mask or the winners' positions would do."""
    if node.op == "pass_between" and node.operands[0].size == node.operands[1].size:
        return 1 if node.operands[0].shape == node.output.shape else None
    if node.op == "max_pool_gradient":
        down, across = node.attrs["window"]
        return 0 if down.taps * across.taps <= MAX_CHOICES else None
    return None


def _replaceable_tensors(graph: Graph, forward: Collection[Node]) -> dict[Tensor, list[Node]]:
    """The forward tensors that are saved only where a compact form would do, with their readers."""
    roots, varying = find_roots(graph.nodes), graph.downstream_of(graph.inputs)
    wanting: dict[Tensor, list[Node]] = defaultdict(list)
    needed = {roots.get(tensor, tensor) for tensor in graph.outputs}
    for node in graph.nodes:
        if node in forward or PRIMITIVES[node.op].is_view:
            continue
        replaceable = _replaceable_operand(node)
        for index, tensor in enumerate(node.operands):
            if index == replaceable:
                wanting[roots.get(tensor, tensor)].append(node)
            else:
                needed.add(roots.get(tensor, tensor))
    return {
        tensor: nodes
        for tensor, nodes in wanting.items()
        if tensor in varying
        and tensor not in needed
        and tensor.size >= SMALLEST_WORTHWHILE
        and graph.producers.get(tensor) in forward
    }


def _emit_compact(g: Builder, tensor: Tensor, reader: Node) -> Tensor:
    if reader.op == "pass_between":
        return g.emit("mask", tensor, low=reader.attrs["alpha"], high=reader.attrs["beta"])
    images = g.reshape(tensor, reader.operands[0].shape)
    return g.emit("max_pool_choice", images, **reader.attrs)


def _with_early_masks(graph: Graph) -> Graph:
    """A mask that a gradient rule asks for is computed as soon as its tensor is."""
    masks: dict[Tensor, list[Node]] = defaultdict(list)
    nodes = []
    for node in graph.nodes:
        if _is_mask(node) and node.operands[0] in graph.producers:
            masks[node.operands[0]].append(node)
        else:
            nodes.append(node)
    ordered = []
    for node in nodes:
        ordered += [node, *(mask for tensor in node.outputs for mask in masks[tensor])]
    return replace(graph, nodes=tuple(ordered))


def _with_compact_forms(graph: Graph, forward: Collection[Node]) -> Graph:
    """One-bit masks for activations and one-byte positions for max pooling, where they free a
    tensor. Each is computed as soon as its tensor is."""
    wanting = _replaceable_tensors(graph, forward)
    g = Builder()
    rewritten: dict[Node, Node] = {}
    for node in graph.nodes:
        g.nodes.append(rewritten.get(node, node))
        g.scope = node.output.name
        forms: dict[Hashable, Tensor] = {}
        for reader in wanting.get(node.output, ()):
            kind = (reader.op, reader.output.shape, *reader.attrs.values())
            compact = forms[kind] = forms.get(kind) or _emit_compact(g, node.output, reader)
            if reader.op == "pass_between":
                inputs = (reader.operands[0], compact)
                rewritten[reader] = replace(reader, op="pass_masked", inputs=inputs, attrs={})
            else:
                inputs = (reader.operands[1], compact)
                rewritten[reader] = replace(reader, op="max_pool_route", inputs=inputs)
    return g.graph(graph.inputs, graph.outputs) if wanting else graph


def compact_saved_activations(step: StepGraph) -> StepGraph:
    if step.losses is None:
        return step
    masks = (node for node in step.graph.nodes if _is_mask(node))
    graph = _with_compact_forms(_with_early_masks(step.graph), step.forward.union(masks))
    return replace(step, graph=graph)
