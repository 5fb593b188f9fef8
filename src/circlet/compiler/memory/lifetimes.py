"""Deciding which buffer holds each result of a schedule, and for how long."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from circlet.compiler.memory.placement import Buffer
from circlet.compiler.schedule.jobs import Job
from circlet.ir import Tensor, run_time_bytes


@dataclass(eq=False)
class _Result:
    tensor: Tensor
    last_read: int


class Lifetimes:
    """`given` hold values before the first job, and `kept` after the last.
    `placed` outputs have an address already."""

    def __init__(
        self,
        jobs: Sequence[Job],
        given: Iterable[Tensor],
        kept: Iterable[Tensor],
        placed: Collection[Tensor] = (),
    ) -> None:
        self.jobs = jobs
        self.given: dict[Tensor, Buffer] = {}
        self.outputs: dict[int, Buffer] = {}
        """By time, as is the scratch."""
        self.scratch: dict[int, Buffer] = {}
        self.contents: dict[Buffer, Tensor | None] = {}
        """Every buffer, with the last tensor that it holds."""

        latest = {tensor: _Result(tensor, -1) for tensor in given}
        inputs, results = list(latest.values()), {}
        for time, job in enumerate(jobs):
            for tensor in job.reads:
                if tensor in latest:
                    latest[tensor].last_read = time
            if job.output not in placed:
                results[time] = latest[job.output] = _Result(job.output, time)
        for tensor in kept:
            if tensor in latest:
                latest[tensor].last_read = len(jobs)

        for result in inputs:
            self.given[result.tensor] = buffer = Buffer(
                run_time_bytes(result.tensor), -1, result.last_read
            )
            self.contents[buffer] = result.tensor
        self._assign(results)

    def _assign(self, results: dict[int, _Result]) -> None:
        holder = dict(self.given)
        for time, job in enumerate(self.jobs):
            if job.scratch_bytes:
                self.scratch[time] = Buffer(job.scratch_bytes, time, time)
                self.contents[self.scratch[time]] = None
            if time not in results:
                continue
            inputs = (holder[tensor] for tensor in job.may_overwrite if tensor in holder)
            spent = next((buffer for buffer in inputs if buffer.last == time), None)
            buffer = spent or Buffer(run_time_bytes(job.output), time, time)
            buffer.last = results[time].last_read
            self.outputs[time] = holder[job.output] = buffer
            self.contents[buffer] = job.output

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.contents)
