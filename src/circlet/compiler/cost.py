"""Estimating time from shapes, in cycles. It only ranks plans and decides what threads share."""

import math

from circlet.kernels import KernelCall, Target

BYTES_PER_CYCLE = 24
CYCLES_PER_CALL = 100
CYCLES_PER_TASK = 4000
"""Less work than this is done sooner than another thread can be told of it."""
CYCLES_PER_FOLLOWING_TASK = 1000
"""After a shared call, one thread alone would first have to fetch the others' results."""
CYCLES_PER_EXTRA_TASK = 200_000
"""Long calls are cut finer, so that a thread that falls behind is helped."""
CYCLES_PER_MEETING = 1500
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
