"""From fused steps to kernel calls with addresses."""

import math

from circlet.compiler.fusion import Step
from circlet.compiler.lifetimes import Lifetimes
from circlet.compiler.placement import Buffer, align, place
from circlet.compiler.program import Address, Call
from circlet.errors import UnsupportedError
from circlet.ir import Tensor
from circlet.kernels import KernelCall, Operand, Target
from circlet.ops import PRIMITIVES, Context
from circlet.ops.words import can_run, word_bytes

CYCLES_PER_TASK = 4000
"""Less work than this is done sooner than another thread can be told of it."""
CYCLES_PER_FOLLOWING_TASK = 1000
"""After a shared call, one thread alone would first have to fetch the others' results."""
CYCLES_PER_EXTRA_TASK = 200_000
"""Long calls are cut finer, so that a thread that falls behind is helped."""


class Stage:
    """Steps that run in one go, with their kernel calls and buffers."""

    def __init__(
        self,
        steps: list[Step],
        roots: dict[Tensor, Tensor],
        target: Target,
        fault: Tensor | None = None,
    ) -> None:
        self._context = Context(target, fault=fault)
        self.steps = [step for step in steps if not PRIMITIVES[step.node.op].is_view]
        self.target = target
        self.lifetimes = Lifetimes(roots)
        self.kernels = [self._lower(step) for step in self.steps]
        for time, kernels in enumerate(self.kernels):
            if size := max(map(self.scratch_stride, kernels), default=0):
                self.lifetimes.scratch[time] = Buffer(size * target.threads, time, time)

    def _lower(self, step: Step) -> list[KernelCall]:
        if step.node.output.size == 0:
            return []
        return PRIMITIVES[step.node.op].lower(step.node, step.epilogue, self._context)

    def scratch_stride(self, kernel: KernelCall) -> int:
        return align(kernel.scratch_bytes, self.target.alignment)

    def reads(self) -> list[Tensor]:
        return [t for step in self.steps for t in (*step.node.operands, *step.extra_reads)]

    def place(self) -> int:
        return place(self.lifetimes.all_buffers(), self.target.alignment)

    def tasks(self, kernel: KernelCall, bytes_touched: int, follows_shared: bool) -> int:
        threads = self.target.threads
        cycles = kernel.flops / (2 * min(2 * self.target.isa.lanes, 16)) + bytes_touched / 24
        least = CYCLES_PER_FOLLOWING_TASK if follows_shared else CYCLES_PER_TASK
        sharing = min(threads, int(cycles // least))
        if sharing <= 1:
            return 1
        return min(kernel.units, sharing * min(math.ceil(cycles / CYCLES_PER_EXTRA_TASK), 16))


class Memory:
    """Every tensor's address. One that has none is a constant."""

    def __init__(self, roots: dict[Tensor, Tensor]) -> None:
        self.roots = roots
        self.addresses: dict[Tensor, Address] = {}
        self.constants: list[Tensor] = []

    def address(self, operand: Tensor | Operand) -> Address:
        tensor, offset = operand if isinstance(operand, Operand) else (operand, 0)
        if not can_run(tensor):
            raise UnsupportedError(f"{tensor.name!r} is {tensor.dtype}; kernels cannot read that")
        root = self.roots.get(tensor, tensor)
        if root not in self.addresses:
            self.addresses[root] = Address("constant", 0, constant=len(self.constants))
            self.constants.append(root)
        return self.addresses[root].moved(4 * offset)

    def settle(self, stage: Stage, base: Address) -> list[Call]:
        """Put a placed stage at `base`, and give its calls their addresses."""
        for tensor, buffer in stage.lifetimes.buffers.items():
            self.addresses[tensor] = base.moved(buffer.offset)
        calls: list[Call] = []
        for time, (step, kernels) in enumerate(zip(stage.steps, stage.kernels, strict=True)):
            scratch = stage.lifetimes.scratch.get(time)
            touched = {*step.node.operands, *step.extra_reads, step.epilogue.output}
            share = sum(word_bytes(tensor) for tensor in touched) // max(len(kernels), 1)
            follows_shared = bool(calls) and calls[-1].tasks > 1
            calls += [
                Call(
                    kernel,
                    operands=tuple(self.address(o) if o else None for o in kernel.operands),
                    scratch=base.moved(scratch.offset) if scratch else None,
                    scratch_stride=stage.scratch_stride(kernel),
                    tasks=stage.tasks(kernel, share, follows_shared),
                    layer=step.node.output.name,
                    bytes_touched=share,
                )
                for kernel in kernels
            ]
        return calls
