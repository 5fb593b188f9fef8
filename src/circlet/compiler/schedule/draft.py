"""A step lowered to jobs, for which schedules can then be tried."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from circlet.compiler.graph.fusion import fuse
from circlet.compiler.graph.stages import can_fault, legalize, split_stages
from circlet.compiler.graph.step import micro_batch_graph
from circlet.compiler.graph.vmap import vmap
from circlet.compiler.memory.lifetimes import Lifetimes
from circlet.compiler.memory.placement import live_bytes
from circlet.compiler.schedule.batching import Batching
from circlet.compiler.schedule.jobs import (
    BYTES_PER_CYCLE,
    Job,
    call_cycles,
    find_roots,
    lower_steps,
    shared_cycles,
)
from circlet.compiler.schedule.order import freeing_first, just_in_time, with_updates
from circlet.compiler.schedule.recomputation import Recomputer
from circlet.compiler.task import Task
from circlet.ir import INT32, Tensor
from circlet.kernels import Operand, Target
from circlet.ops import Context, MemoryPolicy
from circlet.ops.update import single_update_calls, widening_call


class Draft:
    def __init__(
        self, task: Task, batching: Batching, policy: MemoryPolicy, target: Target
    ) -> None:
        batched = vmap(task.graph, batching.groups)
        if batched is None:
            batched = task.graph
            batching = batching._replace(groups=1, rounds=batching.rounds * batching.groups)
        self.task, self.batching, self.policy, self.target = task, batching, policy, target
        is_shared = batching.workers == 1 and policy.shares_kernels
        self.worker_target = target if is_shared else replace(target, threads=1)
        self.micro = micro = micro_batch_graph(task, batched)
        weights = task.state.weights
        keeps_frozen = policy.keeps_copies or target.has_flash
        graph = legalize(micro.graph, weights, Context(self.worker_target, policy), batching.rounds)
        self.on_constants, on_weights, on_data = split_stages(graph, weights, keeps_frozen)

        self.accumulate = Tensor("accumulate", (), INT32)
        needs_fault = task.fuses_update or any(map(can_fault, on_data))
        self.fault = Tensor("fault", (), INT32) if needs_fault else None
        self.state = Tensor("state", (task.state_slots, task.state.count))
        self.schedule = Tensor("schedule", (2,))
        early, late = (
            fuse(graph, on_weights, self.accumulate),
            fuse(graph, on_data, self.accumulate),
        )
        self.roots = find_roots([*self.on_constants, *(step.node for step in early + late)])
        self.on_weights = {step.epilogue.output for step in early}
        if task.fuses_update or target.streams_samples or not policy.keeps_copies:
            early, late = [], early + late
        self.prepare = lower_steps(early, self.roots, Context(target, policy))
        body = lower_steps(late, self.roots, Context(self.worker_target, policy, fault=self.fault))

        self.gradients = [self.root(gradient) for gradient in micro.gradients]
        self.placed = set() if task.fuses_update else set(self.gradients)
        self._updates = self._update_jobs() if task.fuses_update else []
        flags = [self.accumulate if self.placed else None, self.fault]
        flags.append(self.schedule if self._updates else None)
        self.given = [*graph.inputs, *filter(None, flags)]
        results = [*micro.outputs, micro.losses, micro.sample_weights, *flags[1:]]
        self.kept = {self.root(tensor) for tensor in results if tensor}
        self._backward = graph.downstream_of(filter(None, [micro.sample_weights]))

        body = just_in_time(body, {job.output for job in body} - self.on_weights)
        self.body = self._updating(body)
        if not policy.keeps_copies:
            forward = self.time_of_loss(body) + 1
            reordered = freeing_first(body, self.kept | set(self.gradients), self.placed, forward)
            self.body = min(self.body, self._updating(reordered), key=self.peak_bytes)

    def root(self, tensor: Tensor) -> Tensor:
        return self.roots.get(tensor, tensor)

    def time_of_loss(self, body: Sequence[Job]) -> int:
        loss = self.micro.losses and self.root(self.micro.losses)
        return next((time for time, job in enumerate(body) if job.output is loss), -1)

    def _update_jobs(self) -> list[Job]:
        rule, layout, jobs = self.task.update, self.task.state, []
        assert rule is not None and self.fault is not None
        for weight, gradient in zip(layout.weights, self.gradients, strict=True):
            first = Operand(self.state, layout.offsets[weight])
            if weight is layout.ranges:
                kernels = [
                    widening_call(self.schedule, Operand(gradient), first, weight.size, 1, 0)
                ]
            else:
                kernels = single_update_calls(
                    rule.op, rule.attrs, first, gradient, self.schedule, self.fault
                )
            touched = weight.nbytes * 2 * (1 + self.task.state_slots)
            cycles = sum(call_cycles(kernel, touched / 2, self.target) for kernel in kernels)
            nothing = Tensor(weight.name, (0,))
            jobs.append(
                Job("optimizer", (gradient,), nothing, kernels, touched, cycles, updates=weight)
            )
        return jobs

    def _updating(self, jobs: list[Job]) -> list[Job]:
        loss = self.micro.losses and self.root(self.micro.losses)
        return with_updates(jobs, self._updates, loss) if self._updates else jobs

    def lifetimes(self, body: Sequence[Job]) -> Lifetimes:
        return Lifetimes(body, self.given, self.kept, self.placed)

    def peak_bytes(self, body: Sequence[Job]) -> int:
        """The most that one worker holds at once."""
        return int(live_bytes(self.lifetimes(body).buffers).max())

    @cached_property
    def _recomputer(self) -> Recomputer:
        results = {job.output for job in self.body}
        lasting = {*self.given, *(self.kept & results)}
        return Recomputer(self.body, lasting, self.placed, results - self._backward)

    def body_within(self, limit: int) -> list[Job] | None:
        """A schedule that recomputes so as to keep a worker to about `limit` bytes."""
        body = self._recomputer.within(limit)
        return None if body is None else self._updating(body)

    def cycles(self, body: Sequence[Job]) -> float:
        """The estimated time of a whole step."""
        threads, (_, workers, rounds) = self.target.threads, self.batching
        once = sum(shared_cycles(job.cycles, threads) for job in self.prepare)
        gathering = 4 * self.task.state.count * workers / BYTES_PER_CYCLE if self.placed else 0
        each = sum(shared_cycles(job.cycles, self.worker_target.threads) for job in body)
        return once + shared_cycles(gathering, threads) + rounds * each
