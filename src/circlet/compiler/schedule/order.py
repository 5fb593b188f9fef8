"""Reordering jobs so that fewer bytes are alive at once."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from circlet.compiler.schedule.jobs import Job
from circlet.ir import Tensor, run_time_bytes


def just_in_time(jobs: Sequence[Job], data: Collection[Tensor]) -> list[Job]:
    """Jobs on weights alone wait until their result is wanted. `data` is all else."""
    waiting = {job.output: job for job in jobs if job.output not in data}
    ordered = []
    for job in (job for job in jobs if job.output in data):
        pending = [job]
        while pending:
            wanted = next((tensor for tensor in pending[-1].reads if tensor in waiting), None)
            if wanted:
                pending.append(waiting.pop(wanted))
            else:
                ordered.append(pending.pop())
    return ordered + list(waiting.values())


def freeing_first(
    jobs: Sequence[Job], kept: Collection[Tensor], placed: Collection[Tensor], forward: int
) -> list[Job]:
    """A job that frees as many bytes as it takes runs as soon as it can. One that writes a
    `placed` output waits for the first `forward`, so that a bad loss leaves no trace."""
    made = {job.output for job in jobs}
    readers: dict[Tensor, list[Job]] = defaultdict(list)
    for job in jobs:
        for tensor in made.intersection(job.reads):
            readers[tensor].append(job)
    reads_left = Counter({tensor: len(found) for tensor, found in readers.items()})
    unready = {job: len(made.intersection(job.reads)) for job in jobs}
    ordered: dict[Job, None] = {}

    def pays(job: Job) -> bool:
        if job.output in placed and forward and jobs[forward - 1] not in ordered:
            return False
        freed = sum(run_time_bytes(t) for t in job.reads if reads_left[t] == 1 and t not in kept)
        return freed >= max(0 if job.output in placed else run_time_bytes(job.output), 1)

    for next_in_line in jobs:
        pending = [next_in_line]
        while pending:
            job = pending.pop()
            if job in ordered:
                continue
            ordered[job] = None
            reads_left.subtract(job.reads)
            for reader in readers[job.output]:
                unready[reader] -= 1
            touched = [job.output, *(tensor for tensor in job.reads if reads_left[tensor] == 1)]
            nearby = [reader for tensor in touched for reader in readers[tensor]]
            pending += [job for job in nearby if not unready[job] and pays(job)]
    return list(ordered)


def with_updates(jobs: Iterable[Job], updates: Iterable[Job], loss: Tensor | None) -> list[Job]:
    """Each update follows the loss, its gradient, and the last job that reads its weight."""
    others = [job for job in jobs if job.updates is None]
    written = {job.output: time for time, job in enumerate(others)}
    last_read = {tensor: time for time, job in enumerate(others) for tensor in job.reads}
    following = defaultdict(list)
    for update in updates:
        ready = [written.get(tensor, -1) for tensor in (*update.reads, loss) if tensor]
        assert update.updates is not None
        following[max(*ready, last_read.get(update.updates, -1), 0)].append(update)
    return [each for time, job in enumerate(others) for each in (job, *following[time])]
