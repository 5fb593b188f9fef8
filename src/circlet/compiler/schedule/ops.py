"""Nodes as scheduling sees them: kernel calls, the bytes that they touch, and their time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from circlet.compiler.graph.phases import FusedNode
from circlet.ir import Tensor, run_time_bytes
from circlet.kernels import KernelCall, Target, align
from circlet.ops import PRIMITIVES, Context
from circlet.ops.registry import Roots

BYTES_PER_CYCLE = 24
CYCLES_PER_CALL = 100
CYCLES_PER_TASK = 4000
"""Less work than this is done sooner than another thread can be told of it."""
CYCLES_PER_FOLLOWING_TASK = 1000
"""After a shared call, one thread alone would first have to fetch the others' results."""
CYCLES_PER_EXTRA_TASK = 200_000
"""Long calls are cut finer, so that a thread that falls behind is helped."""
CYCLES_PER_MEETING = 1500
BRIEF_OP_CYCLES = 1250
"""For each lane. With ops this brief, a step that one core's cache holds is best left to it."""
TURNS_PENALTY = 1.05
"""Workers that add to one set of gradients wait for each other."""
SHARING_PENALTY = 1.15
"""Threads that share a kernel wait for each other, and read each other's results."""


def call_cycles(kernel: KernelCall, bytes_touched: float, target: Target) -> float:
    flops_per_cycle = 2 * min(2 * target.isa.lanes, 16)
    return CYCLES_PER_CALL + kernel.flops / flops_per_cycle + bytes_touched / BYTES_PER_CYCLE


def task_count(kernel: KernelCall, bytes_touched: int, target: Target, follows_shared: bool) -> int:
    """Into how many pieces a call is cut for the threads."""
    cycles = call_cycles(kernel, bytes_touched, target)
    least = CYCLES_PER_FOLLOWING_TASK if follows_shared else CYCLES_PER_TASK
    sharing = min(target.threads, int(cycles // least))
    if sharing <= 1:
        return 1
    return min(kernel.units, sharing * min(math.ceil(cycles / CYCLES_PER_EXTRA_TASK), 16))


def shared_cycles(cycles: float, threads: int) -> float:
    """How long work takes that up to `threads` may share."""
    return min(cycles, SHARING_PENALTY * cycles / threads + CYCLES_PER_MEETING)


@dataclass(frozen=True, eq=False)
class Op:
    """A fused node's kernel calls. A schedule may hold it twice; a read means the latest result."""

    name: str
    """The primitive's."""
    layer: str
    reads: tuple[Tensor, ...]
    """Each once, and none a view."""
    outputs: tuple[Tensor, ...]
    kernels: Sequence[KernelCall]
    bytes_touched: int
    cycles: float
    """On one thread."""
    scratch_bytes: int = 0
    """For all threads."""
    may_overwrite: tuple[Tensor, ...] = ()
    """The reads whose bytes can take the first output."""
    updates: Tensor | None = None
    """The weight that it changes."""

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def flops(self) -> int:
        return sum(kernel.flops for kernel in self.kernels)


def scratch_stride(kernel: KernelCall, target: Target) -> int:
    return align(kernel.scratch_bytes, target.alignment)


def _may_overwrite(fused: FusedNode, kernels: Sequence[KernelCall], roots: Roots) -> list[Tensor]:
    e, record = fused.epilogue, PRIMITIVES[fused.node.op]
    if record.in_place:
        return [roots.get(tensor, tensor) for tensor in fused.node.operands]
    # Partial sums that wait in the output would destroy a gate before it is read.
    gate = e.gate if all(kernel.passes == 1 for kernel in kernels) else None
    reads = [roots.get(tensor, tensor) for tensor in (*fused.node.operands, *fused.extra_reads)]
    laid_out_alike = [roots.get(tensor, tensor) for tensor in (e.addend, gate) if tensor]
    return [tensor for tensor in laid_out_alike if reads.count(tensor) == 1]


def lower_node(fused: FusedNode, roots: Roots, context: Context) -> Op:
    node, output, target = fused.node, fused.epilogue.output, context.target
    kernels = PRIMITIVES[node.op].lower(node, fused.epilogue, context) if output.size else []
    reads = tuple(dict.fromkeys(roots.get(t, t) for t in (*node.operands, *fused.extra_reads)))
    touched = sum(run_time_bytes(tensor) for tensor in (*reads, *fused.outputs))
    revisited = max((kernel.passes - 1 for kernel in kernels), default=0) * run_time_bytes(output)
    scratch = max((scratch_stride(kernel, target) for kernel in kernels), default=0)
    overwritable = _may_overwrite(fused, kernels, roots)
    return Op(
        node.op,
        node.output.name,
        reads,
        fused.outputs,
        kernels,
        touched,
        cycles=sum(call_cycles(k, (touched + revisited) / len(kernels), target) for k in kernels),
        scratch_bytes=scratch * target.threads,
        may_overwrite=tuple(t for t in overwritable if run_time_bytes(t) == run_time_bytes(output)),
    )
