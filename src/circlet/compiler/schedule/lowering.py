"""A step as a schedule: its nodes lowered to kernel calls, in the order in which they run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from circlet.compiler.graph.phases import Phases, can_fault
from circlet.compiler.graph.step import StepGraph
from circlet.compiler.memory.placement import Lifetimes, live_bytes
from circlet.compiler.schedule.loops import lower_nodes
from circlet.compiler.schedule.ops import (
    BRIEF_OP_CYCLES,
    BYTES_PER_CYCLE,
    TURNS_PENALTY,
    Op,
    call_cycles,
    shared_cycles,
)
from circlet.compiler.schedule.preparation import worth_keeping
from circlet.ir import INT32, Node, Tensor
from circlet.kernels import Operand
from circlet.ops import PRIMITIVES
from circlet.ops.registry import Roots, find_roots
from circlet.ops.update import SCALARS, Update


@dataclass(frozen=True)
class Controls:
    """The tensors that the runner sets or reads; None where a step has no use for one."""

    state: Tensor
    accumulate: Tensor | None
    fault: Tensor | None
    scalars: Tensor | None
    """The learning rate and the step count, for an update that is fused into the body."""


@dataclass(frozen=True, eq=False)
class Schedule:
    step: StepGraph
    on_constants: Sequence[Node]
    prepare: Sequence[Op]
    """Run once per step."""
    body: Sequence[Op]
    """Run by a worker for each micro-batch."""
    controls: Controls
    roots: Roots
    on_weights: frozenset[Tensor]
    """The results that do not depend on the data."""

    def root(self, tensor: Tensor) -> Tensor:
        return self.roots.get(tensor, tensor)

    @property
    def gradients(self) -> list[Tensor]:
        return [self.root(gradient) for gradient in self.step.gradients]

    @property
    def placed(self) -> set[Tensor]:
        """The results that lie outside a worker's buffers: the gradients that it accumulates."""
        return set(self.gradients) if self.controls.accumulate else set()

    @property
    def given(self) -> list[Tensor]:
        """What holds a value before the body."""
        flags = self.controls.accumulate, self.controls.fault, self.controls.scalars
        return [*self.step.graph.inputs, *filter(None, flags)]

    @property
    def kept(self) -> set[Tensor]:
        """What is read after the body."""
        step, controls = self.step, self.controls
        read = *step.outputs, step.losses, step.sample_weights, controls.fault, controls.scalars
        return {self.root(tensor) for tensor in read if tensor}

    @property
    def loss(self) -> Tensor | None:
        return self.step.losses and self.root(self.step.losses)

    @property
    def ops_until_loss(self) -> int:
        loss = self.loss
        return next((time + 1 for time, op in enumerate(self.body) if loss in op.outputs), 0)

    def prepared_lifetimes(self) -> Lifetimes:
        wanted = [*(tensor for op in self.body for tensor in op.reads), *self.kept]
        return Lifetimes(self.prepare, [], wanted)

    def lifetimes(self) -> Lifetimes:
        return Lifetimes(self.body, self.given, self.kept, self.placed)

    @cached_property
    def peak_bytes(self) -> int:
        """The most that one worker holds at once."""
        return int(live_bytes(self.lifetimes().buffers).max())

    @cached_property
    def cycles(self) -> float:
        """The estimated time of a whole step."""
        options = self.step.options
        threads, rounds = options.target.threads, options.batching.rounds
        sharing, copies = options.worker_target.threads, options.gradient_copies
        once = sum(shared_cycles(op.cycles, threads) for op in self.prepare)
        gathered = self.step.task.gradient_bytes * copies if self.controls.accumulate else 0
        each = sum(shared_cycles(op.cycles, sharing) for op in self.body)
        each *= TURNS_PENALTY if copies < options.batching.workers else 1
        return once + shared_cycles(gathered / BYTES_PER_CYCLE, threads) + rounds * each

    @property
    def is_for_one_core(self) -> bool:
        """The backward pass sums over what threads divide, so each would fetch all the other's."""
        task, target = self.step.task, self.step.options.target
        held = self.peak_bytes + task.gradient_bytes * (1 + task.state_vectors)
        brief = BRIEF_OP_CYCLES * target.isa.lanes * len(self.body)
        is_brief = sum(op.cycles for op in self.body) < brief
        return bool(self.gradients) and is_brief and held <= target.cache_bytes

    @property
    def repeated_flops(self) -> int:
        """What a micro-batch spends on computing results again."""
        return _flops(self.body) - _flops(list(set(self.body)))


def _flops(ops: Sequence[Op]) -> int:
    return sum(op.flops for op in ops)


def _controls(phases: Phases) -> Controls:
    task = phases.step.task
    state = Tensor("state", (task.state_vectors, task.state.words))
    fault = Tensor("fault", (), INT32)
    if task.fuses_update:
        return Controls(state, None, fault, Tensor("scalars", (SCALARS,)))
    accumulate = phases.accumulate if phases.step.gradients else None
    needs_fault = any(can_fault(node) for node, _ in phases.on_data)
    return Controls(state, accumulate, fault if needs_fault else None, None)


def _fused_updates(step: StepGraph, roots: Roots, controls: Controls) -> list[Op]:
    """One for each tensor of the state, if the update is fused."""
    task, scalars = step.task, controls.scalars
    if not (scalars and controls.fault):
        return []
    rules = {tensor: rule for slot, rule in task.updates for tensor in slot.tensors}
    ops = []
    for weight, viewed in zip(task.state.tensors, step.gradients, strict=True):
        gradient, rule = roots.get(viewed, viewed), rules[weight]
        first, record = Operand(controls.state, task.state.places[weight]), PRIMITIVES[rule.op]
        assert isinstance(record, Update)
        kernels = record.fused_calls(rule.op, rule.attrs, first, gradient, scalars, controls.fault)
        touched = weight.nbytes * 2 * (1 + step.task.state_vectors)
        cycles = sum(call_cycles(kernel, touched / 2, step.options.target) for kernel in kernels)
        nothing = (Tensor(weight.name, (0,)),)
        name, reads = kernels[-1].kernel, (gradient,)
        ops.append(Op(name, "optimizer", reads, nothing, kernels, touched, cycles, updates=weight))
    return ops


def lower(phases: Phases) -> Schedule:
    schedule, step = _lower(phases), phases.step
    if step.options.worker_target.threads == 1 or not schedule.is_for_one_core:
        return schedule
    options = replace(step.options, policy=replace(step.options.policy, shares_kernels=False))
    return _lower(replace(phases, step=replace(step, options=options)))


def _lower(phases: Phases) -> Schedule:
    step, early, late = phases.step, phases.on_weights, phases.on_data
    target, policy, controls = step.options.target, step.options.policy, _controls(phases)
    roots = find_roots([*phases.on_constants, *(node for node, _ in (*early, *late))])
    on_weights = frozenset(epilogue.output for _, epilogue in early)
    updates = _fused_updates(step, roots, controls)
    # Weights are prepared apart only if several micro-batches or calls can share the copies.
    shares_copies = policy.keeps_copies and not (updates or target.streams_samples)
    room = step.task.prepared_room
    if not (shares_copies or room):
        early, late = [], [*early, *late]
    context = step.context
    ahead = lower_nodes(early, roots, replace(context, target=target))
    kept = worth_keeping(ahead, room or math.inf)
    prepare = [op for op in ahead if op in kept]
    in_worker = replace(context, fault=controls.fault)
    body = [op for op in ahead if op not in kept] + lower_nodes(late, roots, in_worker) + updates
    return Schedule(step, phases.on_constants, prepare, body, controls, roots, on_weights)
