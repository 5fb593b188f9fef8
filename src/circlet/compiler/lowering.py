"""From scheduled jobs to kernel calls with addresses."""

from collections.abc import Iterable

from circlet.compiler.cost import task_count
from circlet.compiler.jobs import Roots, scratch_stride
from circlet.compiler.lifetimes import Lifetimes
from circlet.compiler.program import Address, Call
from circlet.errors import UnsupportedError
from circlet.ir import INT32, Tensor
from circlet.kernels import Operand, Target
from circlet.ops.words import can_run, element_bytes, is_narrow


class Memory:
    """Every tensor's latest address. One that has none is a constant."""

    def __init__(self, roots: Roots) -> None:
        self.roots = roots
        self.addresses: dict[Tensor, Address] = {}
        self.constants: list[Tensor] = []

    def pin(self, tensors: Iterable[Tensor], offsets: Iterable[int], base: Address) -> None:
        """`offsets` count floats."""
        for tensor, offset in zip(tensors, offsets, strict=True):
            self.addresses[tensor] = base.moved(4 * offset)

    def address(self, operand: Tensor | Operand) -> Address:
        tensor, offset = operand if isinstance(operand, Operand) else (operand, 0)
        if not (can_run(tensor) or is_narrow(tensor) or tensor.dtype == INT32):
            raise UnsupportedError(f"{tensor.name!r} is {tensor.dtype}; kernels cannot read that")
        root = self.roots.get(tensor, tensor)
        if root not in self.addresses:
            self.addresses[root] = Address("constant", 0, constant=len(self.constants))
            self.constants.append(root)
        return self.addresses[root].moved(element_bytes(tensor) * offset)

    def settle(self, lifetimes: Lifetimes, base: Address, target: Target) -> list[list[Call]]:
        """Put placed buffers at `base`, and give each job's calls their addresses."""
        for tensor, buffer in lifetimes.given.items():
            self.addresses[tensor] = base.moved(buffer.offset)
        calls: list[list[Call]] = []
        follows_shared = False
        for time, job in enumerate(lifetimes.jobs):
            if output := lifetimes.outputs.get(time):
                self.addresses[job.output] = base.moved(output.offset)
            scratch = lifetimes.scratch.get(time)
            share = job.bytes_touched // max(len(job.kernels), 1)
            calls.append(
                [
                    Call(
                        kernel,
                        operands=tuple(self.address(o) if o else None for o in kernel.operands),
                        scratch=base.moved(scratch.offset) if scratch else None,
                        scratch_stride=scratch_stride(kernel, target),
                        tasks=task_count(kernel, share, target, follows_shared),
                        layer=job.layer,
                        bytes_touched=share,
                    )
                    for kernel in job.kernels
                ]
            )
            follows_shared = any(call.tasks > 1 for call in calls[-1])
        return calls
