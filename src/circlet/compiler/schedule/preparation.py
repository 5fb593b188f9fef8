"""Choosing which work on the weights alone is worth keeping, where there is room for only some."""

from collections.abc import Sequence

from circlet.compiler.schedule.ops import Op
from circlet.ir import Tensor, run_time_bytes


def _bytes(ops: set[Op]) -> int:
    return sum(run_time_bytes(op.output) + op.scratch_bytes for op in ops)


def worth_keeping(ops: Sequence[Op], room: float) -> set[Op]:
    """Those that save the most time for their bytes, each with all that it is computed from."""
    if _bytes(set(ops)) <= room:
        return set(ops)
    needs: dict[Tensor, set[Op]] = {}
    for op in ops:
        needs[op.output] = {op}.union(*(needs.get(tensor, ()) for tensor in op.reads))

    def gain(group: set[Op]) -> float:
        return sum(op.flops for op in group) / max(_bytes(group), 1)

    kept: set[Op] = set()
    for group in sorted(needs.values(), key=gain, reverse=True):
        if (size := _bytes(group - kept)) <= room:
            kept |= group
            room -= size
    return kept
