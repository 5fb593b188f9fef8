"""Merging nodes into the epilogue of the kernel that feeds them, and ordering the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from circlet.ir import Graph, Node, Tensor
from circlet.ops import PRIMITIVES, Epilogue

ACCUMULATING = ("accumulate", "accumulate_largest")


@dataclass(frozen=True)
class Step:
    node: Node
    epilogue: Epilogue

    @property
    def extra_reads(self) -> list[Tensor]:
        e = self.epilogue
        return [tensor for tensor in (e.bias, e.addend, e.gate, e.accumulate) if tensor]


def _extend(step: Step, value: Tensor, follower: Node, flag: Tensor) -> Epilogue | None:
    """The epilogue that also does `follower`, which reads the step's result as `value`."""
    e, can = step.epilogue, PRIMITIVES[step.node.op].fusions(step.node)
    if e.bounds or e.accumulate or follower.output.size != value.size:
        return None
    e = replace(e, output=follower.output)
    other = next((tensor for tensor in follower.operands if tensor is not value), None)
    if follower.op == "accumulate" and "accumulate" in can and not e.addend:
        return replace(e, accumulate=flag)
    if follower.op == "add" and other:
        width = step.node.output.shape[-1:]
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


def _grow(graph: Graph, node: Node, free: set[Node], flag: Tensor) -> Step:
    """The node's step, with as many followers as its kernel can do; they leave `free`."""
    step = Step(node, Epilogue(node.output, accumulate=flag if node.op in ACCUMULATING else None))
    if not PRIMITIVES[node.op].fusions(node):
        return step
    value, passed = node.output, []
    while (follower := graph.sole_consumer(value)) and follower in free:
        passed.append(follower)
        if not PRIMITIVES[follower.op].is_view:
            epilogue = _extend(step, value, follower, flag)
            if epilogue is None:
                break
            step = Step(node, epilogue)
            free.difference_update(passed)
        value = follower.output
    return step


def fuse(graph: Graph, nodes: Sequence[Node], accumulate_flag: Tensor) -> list[Step]:
    """The steps that do `nodes`, a part of `graph` that runs as one."""
    free = set(nodes)
    # Backwards, so that of two kernels that feed an addition the later one does it.
    steps = {node: _grow(graph, node, free, accumulate_flag) for node in reversed(nodes)}
    written_at = {node.output: position for position, node in enumerate(nodes)}

    def position(step: Step) -> float:
        """Its node's place, unless the epilogue must wait for something."""
        ready = [written_at.get(tensor, -1) + 0.5 for tensor in step.extra_reads]
        return max([written_at[step.node.output], *ready])

    return sorted((steps[node] for node in nodes if node in free), key=position)
