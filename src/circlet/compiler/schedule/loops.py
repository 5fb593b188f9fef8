"""Lowering nodes of which some are loops. A loop is one op, whose body works in its scratch.

The body reads and writes its parts of sequences and stacks where they lie. A carry lies where its
last value will, and a step's result takes its place as soon as nothing else reads it. So do the
runs of values that a body takes from a sequence's part, and those that it joins into a stack's.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from circlet.compiler.graph.fusion import fuse_nodes
from circlet.compiler.graph.phases import FusedNode
from circlet.compiler.memory.placement import Lifetimes, place
from circlet.compiler.schedule.ops import Op, lower_node
from circlet.ir import Graph, Node, Shape, Tensor, run_time_bytes
from circlet.ir.loop import Loop, is_loop, like
from circlet.kernels import strides_of
from circlet.ops import PRIMITIVES, Context, Epilogue
from circlet.ops.loops import Strided
from circlet.ops.movement import Concatenate
from circlet.ops.registry import Roots, find_roots
from circlet.support.errors import UnsupportedError

MAX_STRIDE = 2**31 - 1


@dataclass(frozen=True)
class Placement:
    """Where one of a body's tensors lies in an outer one."""

    whole: Tensor
    start: int = 0
    stride: int = 0
    """In bytes, as is the start."""

    def moved(self, distance: int) -> "Placement":
        return replace(self, start=self.start + distance)


Pitches = Mapping[Tensor, int]
"""For sequences whose parts overlap or have gaps, the bytes from each to the next."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopOp(Op):
    """Its own kernels give the carries their first values."""

    steps: int
    body: Lifetimes
    roots: Roots
    placements: Mapping[Tensor, Placement] = field(default_factory=dict)

    @property
    def flops(self) -> int:
        return self.steps * sum(op.flops for op in self.body.ops)


def lower_nodes(
    nodes: Iterable[FusedNode], roots: Roots, context: Context, pitches: Pitches | None = None
) -> list[Op]:
    return [
        _lower_loop(fused, roots, context, pitches or {})
        if is_loop(fused.node)
        else lower_node(fused, roots, context)
        for fused in nodes
        if not PRIMITIVES[fused.node.op].is_view
    ]


def _copy(source: Tensor, destination: Tensor, roots: Roots, context: Context) -> Op:
    node = Node("copy", (source,), (like(source, name=destination.name),))
    return lower_node(FusedNode(node, Epilogue(destination)), roots, context)


def _with_own_results(loop: Loop) -> Loop:
    """Each stack's part is then computed for it alone, and each next carry in the body."""
    roots, nodes = find_roots(loop.nodes), list(loop.nodes)
    computed = {tensor for node in nodes for tensor in node.outputs} - roots.keys()
    taken: set[Tensor] = set()

    def copied(tensor: Tensor) -> Tensor:
        """As early as may be, so that a carry can be overwritten afterwards."""
        written = (time + 1 for time, node in enumerate(nodes) if tensor in node.outputs)
        copy = Node("copy", (tensor,), (like(tensor),))
        nodes.insert(next(written, 0), copy)
        return copy.output

    def own(tensor: Tensor, may_share: bool) -> Tensor:
        root = roots.get(tensor, tensor)
        if root not in computed or (root in taken and not may_share):
            return copied(root)
        taken.add(root)
        return root

    stacks = [series._replace(part=own(series.part, may_share=False)) for series in loop.stacks]
    carries = [carry._replace(after=own(carry.after, may_share=True)) for carry in loop.carries]
    return replace(loop, carries=carries, stacks=stacks, nodes=nodes)


def _can_replace(before: Tensor, after: Tensor, ops: Sequence[Op]) -> bool:
    written = next(time for time, op in enumerate(ops) if after in op.outputs)
    if before in ops[written].reads and before not in ops[written].may_overwrite:
        return False
    return not any(before in op.reads for op in ops[written + 1 :])


def _placements(loop: Loop, pitches: Pitches) -> dict[Tensor, Placement]:
    found = {carry.before: Placement(carry.last) for carry in loop.carries}
    for whole, part, axis in (*loop.sequences, *loop.stacks):
        assert axis == 0, "the steps have been moved to the front"
        size = pitches.get(whole, part.storage.run_time_bytes(part.size))
        if size > MAX_STRIDE:
            raise UnsupportedError(f"one step of {whole.name!r} is larger than 2 GiB")
        start, stride = ((loop.steps - 1) * size, -size) if loop.backward else (0, size)
        found[part] = Placement(whole, start, stride)
    return found


def _is_dense(shape: Shape, strides: Sequence[int]) -> bool:
    steps = zip(shape, strides, strides_of(shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in steps)


def _is_only_a_sequence(body: Graph, tensor: Tensor) -> bool:
    def takes_parts(node: Node) -> bool:
        if not is_loop(node):
            return False
        first, count = node.attrs["carries"], node.attrs["sequences"]
        return tensor not in (*node.operands[:first], *node.operands[first + count :])

    return tensor not in body.outputs and all(map(takes_parts, body.consumers[tensor]))


class _InPlace:
    """Gives places in the outer tensors to what a body would only copy from them, or to them."""

    def __init__(self, loop: Loop, roots: Roots, placements: dict[Tensor, Placement]) -> None:
        self._body, self._roots, self._placements = loop.body, roots, placements
        self._read = {series.part for series in loop.sequences}
        self._written = {series.part for series in loop.stacks}
        self.pitches: dict[Tensor, int] = {}

    def remaining(self, fused: FusedNode) -> list[FusedNode]:
        """What is left to do of a node."""
        node, record = fused.node, PRIMITIVES[fused.node.op]
        if isinstance(record, Strided) and self._reads(node, *record.view(node)):
            return []
        joins_stack = isinstance(record, Concatenate) and node.output in self._written
        if joins_stack and math.prod(node.output.shape[: node.attrs["axis"]]) == 1:
            return self._joins(node)
        return [fused]

    def _reads(self, node: Node, offset: int, strides: Sequence[int]) -> bool:
        source, view = self._roots.get(node.operands[0], node.operands[0]), node.output
        if source not in self._read or view in self._placements:
            return False
        if not _is_dense(view.shape, strides):
            has_dense_parts = _is_dense(view.shape[1:], strides[1:])
            if not (has_dense_parts and _is_only_a_sequence(self._body, view)):
                return False
            self.pitches[view] = view.storage.run_time_bytes(strides[0])
        self._placements[view] = self._placements[source].moved(view.storage.run_time_bytes(offset))
        return True

    def _joins(self, node: Node) -> list[FusedNode]:
        at, copies = self._placements[node.output], []
        for operand in node.operands:
            piece = self._roots.get(operand, operand)
            if piece in self._placements or piece not in self._body.producers:
                copy = Node("copy", (operand,), (piece := like(operand),))
                copies.append(FusedNode(copy, Epilogue(piece)))
            self._placements[piece] = at
            at = at.moved(piece.storage.run_time_bytes(piece.size))
        return copies


def _lower_loop(fused: FusedNode, roots: Roots, context: Context, pitches: Pitches) -> LoopOp:
    node, loop = fused.node, _with_own_results(Loop.of(fused.node))
    inner_roots, placements = find_roots(loop.nodes), _placements(loop, pitches)
    in_place = _InPlace(loop, inner_roots, placements)
    nodes = [left for each in fuse_nodes(loop.body) for left in in_place.remaining(each)]
    ops = lower_nodes(nodes, inner_roots, context, in_place.pitches)
    handing_on = []
    for _, before, after, last in loop.carries:
        if after not in placements and _can_replace(before, after, ops):
            placements[after] = Placement(last)
        else:
            handing_on.append(_copy(after, before, inner_roots, context))
    ops += handing_on
    body = Lifetimes(ops, [], [], placements)
    starts = [_copy(carry.first, carry.last, roots, context) for carry in loop.carries]
    reads = tuple(dict.fromkeys(roots.get(tensor, tensor) for tensor in node.operands))
    return LoopOp(
        node.op,
        node.output.name,
        reads,
        node.outputs,
        [kernel for op in starts for kernel in op.kernels],
        bytes_touched=sum(2 * run_time_bytes(carry.last) for carry in loop.carries),
        cycles=sum(op.cycles for op in starts) + loop.steps * sum(op.cycles for op in ops),
        scratch_bytes=place(body.buffers, context.target.alignment),
        steps=loop.steps,
        body=body,
        roots=inner_roots,
        placements=placements,
    )
