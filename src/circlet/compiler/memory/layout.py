"""Laying out the workspace of a scheduled step, which makes it a Program.

| each worker's gradients | the update's few bytes | weights prepared for the step | each worker |

The one worker of a step with a single micro-batch also uses the room of gradients yet to come.
"""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from circlet.compiler.batching import overlays_gradients
from circlet.compiler.graph.phases import FusedNode
from circlet.compiler.graph.step import StepGraph
from circlet.compiler.memory.placement import (
    Block,
    Buffer,
    Footprint,
    Kind,
    Lifetimes,
    place,
    place_around,
)
from circlet.compiler.program import Address, Call, Effect, LoopCall, Port, PortKind, Program
from circlet.compiler.schedule.loops import LoopOp, lower_nodes
from circlet.compiler.schedule.lowering import Schedule
from circlet.compiler.schedule.ops import scratch_stride, task_count
from circlet.compiler.task import StateLayout, Task
from circlet.ir import INT32, WORD_BYTES, Graph, Node, Tensor, is_byte, is_integer
from circlet.ir.dtypes import integer_bounds
from circlet.kernels import KernelCall, Operand, Target, align, constants
from circlet.ops import Builder, Context, Epilogue
from circlet.ops.registry import Roots
from circlet.ops.update import SCALARS
from circlet.support.errors import UnsupportedError
from circlet.support.limits import MAX_ELEMENTS

WORTH_ALIGNING = 4096
"""The bytes from which a part of the workspace starts on a cache line."""


def _update_shares(state: StateLayout, units: int, threads: int) -> list[tuple[int, int]]:
    """Ranges of the update's units, equally many for each thread, the first thread's first.

    Threads that share a kernel divide each weight by its rows. If they divided the flat state
    instead, every weight and gradient would travel between their caches in every step.
    """
    weights = sorted(state.learned, key=state.offsets.__getitem__)
    starts = [state.offsets[weight] for weight in weights]

    def owner(unit: int) -> int:
        middle = min(int((unit + 0.5) * constants.CIRCLET_PIECE), state.learned_count - 1)
        index = bisect.bisect_right(starts, middle) - 1
        return (middle - starts[index]) * threads // weights[index].size

    owned: list[list[tuple[int, int]]] = [[] for _ in range(threads)]
    for thread, run in itertools.groupby(range(units), owner):
        members = list(run)
        owned[thread].append((members[0], members[-1] + 1))
    longest = max(map(len, owned))
    return [share for shares in owned for share in shares + [(0, 0)] * (longest - len(shares))]


class _AddressMap:
    """Every tensor's latest address. One that has none is a constant."""

    def __init__(self, roots: Roots) -> None:
        self.roots = dict(roots)
        self._depth = 0
        """Of the loops around the calls in hand."""
        self.addresses: dict[Tensor, Address] = {}
        self.constants: list[Tensor] = []

    def pin(self, tensors: Iterable[Tensor], offsets: Iterable[int], base: Address) -> None:
        """`offsets` count floats."""
        for tensor, offset in zip(tensors, offsets, strict=True):
            self.addresses[tensor] = base.moved(WORD_BYTES * offset)

    def address(self, operand: Tensor | Operand) -> Address:
        tensor, offset = operand if isinstance(operand, Operand) else (operand, 0)
        if not (tensor.storage.is_word or tensor.storage.is_narrow or tensor.dtype == INT32):
            raise UnsupportedError(f"{tensor.name!r} is {tensor.dtype}; kernels cannot read that")
        root = self.roots.get(tensor, tensor)
        if root not in self.addresses:
            self.addresses[root] = Address("constant", 0, constant=len(self.constants))
            self.constants.append(root)
        return self.addresses[root].moved(tensor.storage.run_time_bytes(offset))

    def assign(self, lifetimes: Lifetimes, base: Address, target: Target) -> list[list[Call]]:
        """Put placed buffers at `base`, and give each op's calls their addresses."""
        for tensor, buffer in lifetimes.given.items():
            self.addresses[tensor] = base.moved(buffer.offset)
        calls: list[list[Call]] = []
        follows_shared = False
        for time, op in enumerate(lifetimes.ops):
            for tensor, buffer in lifetimes.outputs[time].items():
                self.addresses[tensor] = base.moved(buffer.offset)
            scratch = lifetimes.scratch.get(time)
            share = op.bytes_touched // max(len(op.kernels), 1)
            calls.append(
                [
                    Call(
                        kernel,
                        operands=tuple(
                            self.address(o) if o else None for o in kernel.ordered_operands
                        ),
                        scratch=base.moved(scratch.offset) if scratch else None,
                        scratch_stride=scratch_stride(kernel, target),
                        tasks=task_count(kernel, share, target, follows_shared),
                        layer=op.layer,
                        bytes_touched=share,
                    )
                    for kernel in op.kernels
                ]
            )
            if isinstance(op, LoopOp):
                calls[-1] += self._loop(op, base.moved(scratch.offset if scratch else 0), target)
            follows_shared = any(call.tasks > 1 for call in calls[-1])
        return calls

    def _loop(self, op: LoopOp, scratch: Address, target: Target) -> list[Call]:
        depth = self._depth
        for tensor, placement in op.placements.items():
            whole = self.address(placement.whole).moved(placement.start)
            outer = (*whole.strides, *[0] * (depth - len(whole.strides)))
            self.addresses[tensor] = whole._replace(strides=(*outer, placement.stride))
        self.roots.update(op.roots)
        self._depth += 1
        body = _joined(self.assign(op.body, scratch, target))
        self._depth -= 1
        counter = KernelCall("loop", "", {}, {}, units=op.steps)
        head = LoopCall(counter, (), None, 0, 1, op.layer, 0, length=len(body), depth=depth)
        return [head, *(replace(call, repeats=call.repeats * op.steps) for call in body)]


def _ports(step: StepGraph, memory: _AddressMap, samples: int) -> list[Port]:
    def port(kind: PortKind, tensor: Tensor, bounds: tuple[int, int] = (0, 0)) -> Port:
        size = tensor.storage.run_time_bytes(tensor.size) // samples
        if tensor.quantization is None:
            return Port(kind, memory.address(tensor), size, bounds)
        steps = tensor.quantization
        grid = float(steps.scale[0]), int(steps.zero_point[0]), steps.rounds_as_onnx
        return Port(kind, memory.address(tensor), size, bounds, *grid)

    ports = []
    for index, tensor in enumerate(step.data):
        limit = step.task.index_limits.get(index)
        bounds = (0, limit - 1) if limit else integer_bounds(tensor.dtype)
        kind: PortKind = "bytes" if is_byte(tensor) else "indices"
        ports.append(port(kind, tensor, bounds) if is_integer(tensor) else port("floats", tensor))
    ports += [port("output", tensor) for tensor in step.outputs]
    if step.sample_weights and step.losses:
        ports += [port("weights", step.sample_weights), port("losses", step.losses)]
    return ports


def _joined(calls: Sequence[Sequence[Call]]) -> list[Call]:
    return list(itertools.chain.from_iterable(calls))


class _UpdateGraph(NamedTuple):
    graph: Graph
    gradients: Tensor
    """Every worker's."""
    squares: Tensor
    """Their total's sum of squares, which is finite only if all of it is."""
    state: Tensor
    scalars: Tensor
    next_states: list[Tensor]
    """After the update of each slot. All are the state, in place."""


def _update_graph(task: Task, copies: int, alignment: int) -> _UpdateGraph:
    count = task.state.count
    if count > MAX_ELEMENTS:
        raise UnsupportedError(f"{count:,} weights would train, but at most {MAX_ELEMENTS:,} can")
    gradients = Tensor("gradients", (copies, align(WORD_BYTES * count, alignment) // WORD_BYTES))
    state = Tensor("state", (task.state_vectors, task.state.words))
    scalars = Tensor("scalars", (SCALARS,))
    g = Builder()
    g.scope = "optimizer"
    squares = g.sum(g.emit("gather_gradients", gradients, count=task.state.learned_count), [0])
    states = [state]
    for slot, rule in task.updates:
        # Not emitted, since the state as a whole may be larger than a kernel could index.
        inputs, result = (states[-1], gradients, scalars), Tensor(g.scope, state.shape)
        place = min(task.state.places[tensor] for tensor in slot.tensors)
        attrs = {**rule.attrs, "start": slot.start, "place": place, "count": slot.size}
        g.nodes.append(Node(rule.op, inputs, (result,), attrs))
        states.append(result)
    graph = g.graph([gradients, state, scalars], [squares, *states[1:]])
    return _UpdateGraph(graph, gradients, squares, state, scalars, states[1:])


class _Ending:
    """What follows the micro-batches: summing the workers' gradients, and the update."""

    def __init__(self, task: Task, copies: int, target: Target, memory: _AddressMap) -> None:
        self._memory = memory
        self._update = update = _update_graph(task, copies, target.alignment if copies > 1 else 4)
        self.gradient_bytes = update.gradients.nbytes
        self.gradients = Address("workspace", 0, self.gradient_bytes // copies if copies > 1 else 0)
        memory.addresses[update.gradients] = Address("workspace", 0)
        in_state = [update.state, *update.next_states]
        memory.addresses.update(dict.fromkeys(in_state, Address("state", 0)))

        nodes = [FusedNode(node, Epilogue(node.output)) for node in update.graph.nodes]
        ops = lower_nodes(nodes, {}, Context(target))
        lifetimes = Lifetimes(ops, [update.scalars], update.graph.outputs, in_state)
        self.size = update.gradients.nbytes + place(lifetimes.buffers, 4)
        base = Address("workspace", update.gradients.nbytes)
        calls = memory.assign(lifetimes, base, target)
        self._calls = _joined(calls)
        self._checks = len(_joined(calls[: len(calls) - len(update.next_states)]))
        stays_cached = update.state.nbytes <= 2 * target.threads * target.cache_bytes
        for index, call in enumerate(self._calls):
            if copies == 1 and stays_cached and call.tasks > 1:
                shares = _update_shares(task.state, call.kernel.units, target.threads)
                self._calls[index] = replace(call, shares=shares)

    def attach(self, program: Program, accumulate: Address) -> Program:
        return replace(
            program,
            gather=self._calls[: self._checks],
            update=self._calls[self._checks :],
            accumulate=accumulate,
            gradients=self.gradients,
            gradient_squares=self._memory.address(self._update.squares),
            scalars=self._memory.address(self._update.scalars),
        )


def _blocks(schedule: Schedule, worker: Lifetimes) -> list[Block]:
    gradients, blocks = set(schedule.gradients), []
    for buffer, tensor in worker.contents.items():
        kind: Kind = "scratch" if tensor is None or tensor in schedule.on_weights else "activations"
        layer = worker.ops[buffer.first].layer if buffer.first >= 0 else ""
        blocks.append(Block("gradients" if tensor in gradients else kind, layer, buffer))
    return blocks


def _lasting_blocks(schedule: Schedule, offsets: Sequence[int], end: int) -> list[Block]:
    """Each gradient, from the op that writes it on; and all that follows them, up to `end`."""
    body, size = schedule.body, WORD_BYTES * schedule.step.task.state.count
    written = {tensor: time for time, op in enumerate(body) for tensor in op.outputs}
    blocks = [Block("scratch", "", Buffer(end - size, -1, len(body), size))]
    for gradient, offset in zip(schedule.gradients, offsets, strict=True):
        first = written[gradient]
        buffer = Buffer(WORD_BYTES * gradient.size, first, len(body), WORD_BYTES * offset)
        blocks.append(Block("gradients", body[first].layer, buffer))
    return blocks


def _effects(
    schedule: Schedule, worker: Lifetimes, calls: Sequence[Sequence[Call]], base: Address
) -> list[Effect]:
    def addresses(buffers: Mapping[Tensor, Buffer]) -> dict[Tensor, Address]:
        return {tensor: base.moved(buffer.offset) for tensor, buffer in buffers.items()}

    effects = [Effect(range(0), (), addresses(worker.given))]
    for time, op in enumerate(worker.ops):
        start = effects[-1].calls.stop
        own = range(start, start + len(calls[time]))
        effects.append(Effect(own, op.reads, addresses(worker.outputs[time])))
    end = effects[-1].calls.stop
    return [*effects, Effect(range(end, end), tuple(schedule.kept), {})]


def lay_out(schedule: Schedule) -> Program:
    step, body, controls = schedule.step, schedule.body, schedule.controls
    task, options = step.task, step.options
    target, workers = options.target, options.batching.workers
    memory = _AddressMap(schedule.roots)
    offsets = [task.state.offsets[weight] for weight in task.state.tensors]
    memory.pin(task.state.places, task.state.places.values(), Address("state", 0))
    memory.addresses[controls.state] = Address("state", 0)
    updating = target if workers > 1 else options.worker_target
    ending = (
        _Ending(task, options.gradient_copies, updating, memory) if controls.accumulate else None
    )
    if ending:
        memory.pin(schedule.gradients, offsets, ending.gradients)

    def start_of(size: int, earliest: int) -> int:
        return align(earliest, target.alignment) if size >= WORTH_ALIGNING else earliest

    shared, worker = schedule.prepared_lifetimes(), schedule.lifetimes()
    shared_bytes = place(shared.buffers, target.alignment)
    shared_start = start_of(shared_bytes, ending.size if ending else task.reserved_bytes)
    gradient_bytes = ending.gradient_bytes if ending else 0
    pinned: list[Block] = []
    if ending and options.is_bounded and overlays_gradients(options.batching, gradient_bytes):
        pinned = _lasting_blocks(schedule, offsets, shared_start + shared_bytes)
        around = [block.buffer for block in pinned]
        worker_bytes = place_around(worker.buffers, around, target.alignment)
        first_worker = gradient_bytes = 0
    else:
        worker_bytes = place(worker.buffers, target.alignment)
        first_worker = start_of(worker_bytes, shared_start + shared_bytes)
    worker_stride = start_of(worker_bytes, worker_bytes)

    prepare = memory.assign(shared, Address("workspace", shared_start), target)
    worker_base = Address("workspace", first_worker, worker_stride)
    calls = memory.assign(worker, worker_base, options.worker_target)
    first_update = next((time for time, op in enumerate(body) if op.updates), len(body))
    samples = options.batching.file_batches * task.file_batch_size
    ports = _ports(step, memory, samples)
    blocks = pinned + _blocks(schedule, worker)
    program = Program(
        options,
        micro_batch=samples,
        prepare=_joined(prepare),
        body=_joined(calls[:first_update]),
        update=_joined(calls[first_update:]),
        calls_until_loss=len(_joined(calls[: schedule.ops_until_loss])),
        ports=ports,
        constants=Graph((), tuple(memory.constants), tuple(schedule.on_constants)).pruned(),
        workspace_bytes=first_worker + (workers - 1) * worker_stride + worker_bytes,
        footprint=Footprint(gradient_bytes, first_worker, workers, worker_stride, blocks),
        cycles=schedule.cycles,
        repeated_flops=schedule.repeated_flops,
        fault=memory.address(controls.fault) if controls.fault else None,
        scalars=memory.address(controls.scalars) if controls.scalars else None,
    )
    if target.streams_samples:
        effects = _effects(schedule, worker, calls, worker_base)
        program = replace(program, effects=effects, roots=schedule.roots)
    if ending and controls.accumulate:
        return ending.attach(program, memory.address(controls.accumulate))
    return program
