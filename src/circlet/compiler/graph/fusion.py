"""Merging nodes into the epilogue of the kernel that feeds them, and ordering the result.

A kernel can add a bias, add one tensor of its result's size, and then clamp or gate, or else
accumulate. A follower stays a node of its own if anything else reads the value between them, or if
it runs in another phase, or if a board hands that value out as a feature.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from circlet.compiler.graph.cut import handed_out
from circlet.compiler.graph.phases import FusedNode, Phases
from circlet.ir import Graph, Node, Tensor
from circlet.ops import PRIMITIVES, Epilogue


def _extend(
    fused: FusedNode, value: Tensor, follower: Node, flag: Tensor | None
) -> Epilogue | None:
    """The epilogue that also does `follower`, which reads the kernel's result as `value`."""
    e, can = fused.epilogue, PRIMITIVES[fused.node.op].fusions(fused.node)
    if e.bounds or e.accumulate or follower.output.size != value.size:
        return None
    e = replace(e, output=follower.output)
    other = next((tensor for tensor in follower.operands if tensor is not value), None)
    if follower.op == "accumulate" and "accumulate" in can and not e.addend:
        return replace(e, accumulate=flag)
    if follower.op == "add" and other:
        width = fused.node.output.shape[-1:]
        is_bias = (other.size,) == other.shape[-1:] == value.shape[-1:] == width
        if is_bias and "bias" in can and not e.bias:
            return replace(e, bias=other)
        if other.size == value.size and "addend" in can and not e.addend:
            return replace(e, addend=other)
    if follower.op == "clamp" and "clamp" in can:
        return replace(e, bounds=(follower.attrs["alpha"], follower.attrs["beta"]))
    is_gate = follower.op == "pass_between" and follower.operands[0] is value
    if is_gate and "gate" in can and other and other.size == value.size:
        return replace(e, gate=other, bounds=(follower.attrs["alpha"], follower.attrs["beta"]))
    return None


def _grow(
    graph: Graph,
    fused: FusedNode,
    free: set[Node],
    flag: Tensor | None,
    written_at: Mapping[Tensor, int],
) -> FusedNode:
    """With as many followers as its kernel can do; they leave `free`."""
    node = fused.node
    if not PRIMITIVES[node.op].fusions(node):
        return fused
    value, passed = node.output, []
    while (follower := graph.sole_consumer(value)) and follower in free:
        passed.append(follower)
        if not PRIMITIVES[follower.op].is_view:
            epilogue = _extend(fused, value, follower, flag)
            if epilogue is None:
                break
            # It cannot wait for an addend while its further outputs are being read.
            waits = (
                epilogue.addend and written_at.get(epilogue.addend, -1) > written_at[node.output]
            )
            if waits and len(node.outputs) > 1:
                break
            fused = FusedNode(node, epilogue)
            free.difference_update(passed)
        value = follower.output
    return fused


def _fuse_phase(graph: Graph, phase: Sequence[FusedNode], flag: Tensor | None) -> list[FusedNode]:
    free = {node for node, _ in phase}
    written_at = {t: position for position, (node, _) in enumerate(phase) for t in node.outputs}
    # Backwards, so that of two kernels that feed an addition the later one does it.
    grown = [_grow(graph, alone, free, flag, written_at) for alone in reversed(phase)]

    def position(fused: FusedNode) -> float:
        """Its node's place, unless the epilogue must wait for something."""
        ready = [written_at.get(tensor, -1) + 0.5 for tensor in fused.extra_reads]
        return max([written_at[fused.node.output], *ready])

    return sorted((fused for fused in reversed(grown) if fused.node in free), key=position)


def fuse_nodes(body: Graph) -> list[FusedNode]:
    """For a loop's body, which has one phase and accumulates no gradient of the state."""
    return _fuse_phase(body, [FusedNode(node, Epilogue(node.output)) for node in body.nodes], None)


def fuse(phases: Phases) -> Phases:
    step, flag = phases.step, phases.accumulate
    graph = replace(step.graph, outputs=(*step.graph.outputs, *handed_out(step.task, step.options)))
    return replace(
        phases,
        on_weights=_fuse_phase(graph, phases.on_weights, flag),
        on_data=_fuse_phase(graph, phases.on_data, flag),
    )
