"""Reordering ops so that fewer bytes are alive at once."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from circlet.compiler.schedule.lowering import Schedule
from circlet.compiler.schedule.ops import Op
from circlet.ir import Tensor, run_time_bytes


def _just_in_time(ops: Sequence[Op], data: Collection[Tensor]) -> list[Op]:
    """Ops on weights alone wait until their result is wanted. `data` is all else."""
    waiting = {op.output: op for op in ops if op.output not in data}
    ordered = []
    for op in (op for op in ops if op.output in data):
        pending = [op]
        while pending:
            wanted = next((tensor for tensor in pending[-1].reads if tensor in waiting), None)
            if wanted:
                pending.append(waiting.pop(wanted))
            else:
                ordered.append(pending.pop())
    return ordered + list(waiting.values())


def _freeing_first(
    ops: Sequence[Op], kept: Collection[Tensor], placed: Collection[Tensor], forward: int
) -> list[Op]:
    """An op that frees as many bytes as it takes runs as soon as it can. One that writes a
    `placed` output waits for the first `forward`, so that a bad loss leaves no trace."""
    made = {tensor for op in ops for tensor in op.outputs}
    readers: dict[Tensor, list[Op]] = defaultdict(list)
    for op in ops:
        for tensor in made.intersection(op.reads):
            readers[tensor].append(op)
    reads_left = Counter({tensor: len(found) for tensor, found in readers.items()})
    unready = {op: len(made.intersection(op.reads)) for op in ops}
    ordered: dict[Op, None] = {}

    def pays(op: Op) -> bool:
        if op.output in placed and forward and ops[forward - 1] not in ordered:
            return False
        freed = sum(run_time_bytes(t) for t in op.reads if reads_left[t] == 1 and t not in kept)
        taken = sum(run_time_bytes(tensor) for tensor in op.outputs if tensor not in placed)
        return freed >= max(taken, 1)

    for next_in_line in ops:
        pending = [next_in_line]
        while pending:
            op = pending.pop()
            if op in ordered:
                continue
            ordered[op] = None
            reads_left.subtract(op.reads)
            for reader in (reader for tensor in op.outputs for reader in readers[tensor]):
                unready[reader] -= 1
            touched = [*op.outputs, *(tensor for tensor in op.reads if reads_left[tensor] == 1)]
            nearby = [reader for tensor in touched for reader in readers[tensor]]
            pending += [op for op in nearby if not unready[op] and pays(op)]
    return list(ordered)


def _sums_after_neighbours(ops: Sequence[Op]) -> list[Op]:
    """A bias's gradient waits for memory, unless the weight's has just fetched the same."""
    ordered = list(ops)
    for time in range(len(ops) - 1):
        op, following = ops[time : time + 2]
        spared = set(following.reads).difference(following.may_overwrite)
        shares_input = op.name == "sum" and op.reads[0] in spared
        if shares_input and ordered[time] is op and op.output not in following.reads:
            ordered[time : time + 2] = following, op
    return ordered


def with_body(schedule: Schedule, ops: Sequence[Op]) -> Schedule:
    """The schedule with these ops, and with its fused updates as early as they can run: after the
    loss, their gradient, and the last op that reads their weight."""
    others = [op for op in ops if op.updates is None]
    updates = {op.updates: op for op in schedule.body if op.updates}
    if not updates:
        return replace(schedule, body=others)
    written = {tensor: time for time, op in enumerate(others) for tensor in op.outputs}
    last_read = {tensor: time for time, op in enumerate(others) for tensor in op.reads}
    following = defaultdict(list)
    for weight in schedule.step.task.state.tensors:
        update = updates[weight]
        ready = [written.get(tensor, -1) for tensor in (*update.reads, schedule.loss) if tensor]
        following[max(*ready, last_read.get(weight, -1), 0)].append(update)
    body = [each for time, op in enumerate(others) for each in (op, *following[time])]
    return replace(schedule, body=body)


def order(schedule: Schedule) -> Schedule:
    ops = [op for op in schedule.body if op.updates is None]
    ops = _just_in_time(ops, {op.output for op in ops} - schedule.on_weights)
    options = schedule.step.options
    if options.policy.keeps_copies and options.target.runs_here:
        ops = _sums_after_neighbours(ops)
    plain = with_body(schedule, ops)
    if options.policy.keeps_copies:
        return plain
    forward = replace(schedule, body=ops).ops_until_loss
    kept = schedule.kept.union(schedule.gradients)
    freeing = with_body(schedule, _freeing_first(ops, kept, schedule.placed, forward))
    return min(plain, freeing, key=lambda each: each.peak_bytes)
