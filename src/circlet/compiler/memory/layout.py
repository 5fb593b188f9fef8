"""Laying out the workspace of a scheduled step, which makes it a Program.

Threads that share a kernel divide each weight by its rows. If they divided the flat state instead,
every weight and gradient would travel between their caches in every step.

| each worker's gradients | the update's few bytes | weights prepared for the step | each worker |
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from circlet.compiler.graph.fusion import Step
from circlet.compiler.graph.step import update_graph
from circlet.compiler.memory.lifetimes import Lifetimes
from circlet.compiler.memory.placement import Block, Footprint, Kind, align, place
from circlet.compiler.program import Address, Call, Port, PortKind, Program
from circlet.compiler.schedule.batching import Batching
from circlet.compiler.schedule.draft import Draft
from circlet.compiler.schedule.jobs import Job, Roots, lower_steps, scratch_stride, task_count
from circlet.compiler.task import StateLayout, Task
from circlet.ir import INT32, Graph, Tensor, is_byte, is_integer
from circlet.ir.dtypes import integer_bounds
from circlet.kernels import Operand, Target, constants
from circlet.ops import Context, Epilogue, MemoryPolicy
from circlet.support.errors import UnsupportedError

WORTH_ALIGNING = 4096
"""The bytes from which a part of the workspace starts on a cache line."""


def update_shares(state: StateLayout, units: int, threads: int) -> list[tuple[int, int]]:
    """Ranges of the update's units, equally many for each thread, the first thread's first."""
    weights = sorted(state.weights, key=state.offsets.__getitem__)
    starts = [state.offsets[weight] for weight in weights]

    def owner(unit: int) -> int:
        middle = min(int((unit + 0.5) * constants.CIRCLET_PIECE), state.learned - 1)
        index = bisect.bisect_right(starts, middle) - 1
        return (middle - starts[index]) * threads // weights[index].size

    owned: list[list[tuple[int, int]]] = [[] for _ in range(threads)]
    for thread, run in itertools.groupby(range(units), owner):
        members = list(run)
        owned[thread].append((members[0], members[-1] + 1))
    longest = max(map(len, owned))
    return [share for shares in owned for share in shares + [(0, 0)] * (longest - len(shares))]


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
        if not (tensor.storage.is_word or tensor.storage.is_narrow or tensor.dtype == INT32):
            raise UnsupportedError(f"{tensor.name!r} is {tensor.dtype}; kernels cannot read that")
        root = self.roots.get(tensor, tensor)
        if root not in self.addresses:
            self.addresses[root] = Address("constant", 0, constant=len(self.constants))
            self.constants.append(root)
        return self.addresses[root].moved(tensor.storage.run_time_bytes(offset))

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


def _ports(draft: Draft, memory: Memory, samples: int) -> list[Port]:
    def port(kind: PortKind, tensor: Tensor, bounds: tuple[int, int] = (0, 0)) -> Port:
        size = tensor.storage.run_time_bytes(tensor.size) // samples
        if tensor.quantization is None:
            return Port(kind, memory.address(tensor), size, bounds)
        steps = tensor.quantization
        grid = float(steps.scale[0]), int(steps.zero_point[0]), steps.rounds_as_onnx
        return Port(kind, memory.address(tensor), size, bounds, *grid)

    micro, ports = draft.micro, []
    for index, tensor in enumerate(micro.data):
        limit = draft.task.index_limits.get(index)
        bounds = (0, limit - 1) if limit else integer_bounds(tensor.dtype)
        kind: PortKind = "bytes" if is_byte(tensor) else "indices"
        ports.append(port(kind, tensor, bounds) if is_integer(tensor) else port("floats", tensor))
    ports += [port("output", tensor) for tensor in micro.outputs]
    if micro.sample_weights and micro.losses:
        ports += [port("weights", micro.sample_weights), port("losses", micro.losses)]
    return ports


def _joined(calls: Sequence[Sequence[Call]]) -> list[Call]:
    return list(itertools.chain.from_iterable(calls))


class _Ending:
    """What follows the micro-batches: summing the workers' gradients, and the update."""

    def __init__(self, task: Task, workers: int, target: Target, memory: Memory) -> None:
        self._memory = memory
        self._update = update = update_graph(task, workers, target.alignment if workers > 1 else 4)
        self.gradients = Address("workspace", 0, update.gradients.nbytes // workers)
        memory.addresses[update.gradients] = Address("workspace", 0)
        in_state = [tensor for tensor in (update.state, update.next_state) if tensor]
        memory.addresses.update(dict.fromkeys(in_state, Address("state", 0)))

        steps = [Step(node, Epilogue(node.output)) for node in update.graph.nodes]
        jobs = lower_steps(steps, {}, Context(target))
        lifetimes = Lifetimes(jobs, [update.schedule], update.graph.outputs, in_state)
        self.size = update.gradients.nbytes + place(lifetimes.buffers, 4)
        base = Address("workspace", update.gradients.nbytes)
        calls = memory.settle(lifetimes, base, target)
        self._calls = _joined(calls)
        self._checks = len(_joined(calls[:-1] if update.next_state else calls))
        stays_cached = update.state.nbytes <= 2 * target.threads * target.cache_bytes
        for index, call in enumerate(self._calls):
            if workers == 1 and stays_cached and call.tasks > 1:
                shares = update_shares(task.state, call.kernel.units, target.threads)
                self._calls[index] = replace(call, shares=shares)

    def attach(self, program: Program, accumulate: Address) -> Program:
        return replace(
            program,
            gather=self._calls[: self._checks],
            update=self._calls[self._checks :],
            accumulate=accumulate,
            gradients=self.gradients,
            gradient_squares=self._memory.address(self._update.squares),
            schedule=self._memory.address(self._update.schedule),
        )


def _blocks(draft: Draft, worker: Lifetimes) -> list[Block]:
    gradients, blocks = set(draft.gradients), []
    for buffer, tensor in worker.contents.items():
        kind: Kind = "scratch" if tensor is None or tensor in draft.on_weights else "activations"
        layer = worker.jobs[buffer.first].layer if buffer.first >= 0 else ""
        blocks.append(Block("gradients" if tensor in gradients else kind, layer, buffer))
    return blocks


def assemble(draft: Draft, body: Sequence[Job]) -> Program:
    """`body` is one of the draft's schedules."""
    task, target, workers = draft.task, draft.target, draft.batching.workers
    memory = Memory(draft.roots)
    offsets = [task.state.offsets[weight] for weight in task.state.weights]
    memory.pin(task.state.weights, offsets, Address("state", 0))
    memory.addresses[draft.state] = Address("state", 0)
    ending = _Ending(task, workers, target, memory) if draft.placed else None
    if ending:
        memory.pin(draft.gradients, offsets, ending.gradients)

    def start_of(size: int, earliest: int) -> int:
        return align(earliest, target.alignment) if size >= WORTH_ALIGNING else earliest

    wanted = [*(tensor for job in body for tensor in job.reads), *draft.kept]
    shared, worker = Lifetimes(draft.prepare, [], wanted), draft.lifetimes(body)
    shared_bytes = place(shared.buffers, target.alignment)
    worker_bytes = place(worker.buffers, target.alignment)
    shared_start = start_of(shared_bytes, ending.size if ending else task.reserved_bytes)
    first_worker = start_of(worker_bytes, shared_start + shared_bytes)
    worker_stride = start_of(worker_bytes, worker_bytes)

    prepare = memory.settle(shared, Address("workspace", shared_start), target)
    calls = memory.settle(
        worker, Address("workspace", first_worker, worker_stride), draft.worker_target
    )
    first_update = next((time for time, job in enumerate(body) if job.updates), len(body))
    samples = draft.batching.groups * task.group_size
    ports = _ports(draft, memory, samples)
    gradient_bytes = workers * ending.gradients.worker_stride if ending else 0
    program = Program(
        target,
        micro_batch=samples,
        workers=workers,
        prepare=_joined(prepare),
        body=_joined(calls[:first_update]),
        update=_joined(calls[first_update:]),
        calls_until_loss=len(_joined(calls[: draft.time_of_loss(body) + 1])),
        ports=ports,
        constants=Graph((), tuple(memory.constants), tuple(draft.on_constants)).pruned(),
        workspace_bytes=first_worker + (workers - 1) * worker_stride + worker_bytes,
        footprint=Footprint(
            gradient_bytes, first_worker, workers, worker_stride, _blocks(draft, worker)
        ),
        cycles=draft.cycles(body),
        repeated_flops=_flops(body) - _flops(draft.body),
        fault=memory.address(draft.fault) if draft.fault else None,
        schedule=memory.address(draft.schedule) if task.fuses_update else None,
    )
    return ending.attach(program, memory.address(draft.accumulate)) if ending else program


def _flops(jobs: Sequence[Job]) -> int:
    return sum(kernel.flops for job in jobs for kernel in job.kernels)


def compile_task(task: Task, batching: Batching, target: Target) -> Program:
    """The Program that spares no memory."""
    draft = Draft(task, batching, MemoryPolicy(), target)
    return assemble(draft, draft.body)
