"""Choosing the micro-batches and the workers, by what their traffic to memory costs."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from circlet.compiler.options import Batching, CompileOptions
from circlet.compiler.task import Task
from circlet.ir import WORD_BYTES, Graph, Tensor, run_time_bytes
from circlet.ir.loop import is_loop
from circlet.kernels import Target
from circlet.ops import PRIMITIVES

# Costs are in bytes moved from beyond a core's own cache.
NODE_OVERHEAD = 2048
"""Starting a node's kernels, and their partly filled tiles."""
MEETING_OVERHEAD = 24 * 1024
"""Threads meeting after one node."""
SHARED_CACHE_RATIO = 4
"""How much larger a core's share of the last cache is taken to be than its own."""
COLD_RATIO = 8
LEAST_COLD_BYTES = 8 << 20
"""Fetching ahead pays where a core touches this much in a step, and that many times its cache."""
MEMORY_PENALTY = 3
"""What a byte from main memory costs."""
STREAMED_COST = 1.5
ACTIVATION_VISITS = 2
"""How often a kernel waits for an activation or its gradient."""
GATHERING_VISITS = 2
"""With several workers, gradients travel to the core that updates them, and weights back."""
MEMORY_WEIGHT = 3
"""What a byte of the workspace costs by being held, beyond the first FREE_BYTES."""
FREE_BYTES = 64 << 20
WORTH_OVERLAYING = 4 << 20
HANDOVER_COST = 6
"""For a byte of activations, where threads that share kernels read each other's results."""


def overlays_gradients(batching: Batching, gradient_bytes: int) -> bool:
    """Where a bounded step is one micro-batch, activations lie where gradients will be written."""
    return batching.workers == batching.rounds == 1 and gradient_bytes >= WORTH_OVERLAYING


class _Sizes(NamedTuple):
    activations: int
    """Of one file batch."""
    weights: int
    gradients: int
    nodes: int


def _stored(graph: Graph, data: Iterable[Tensor]) -> tuple[list[int], int]:
    """The bytes of each result that takes memory of its own, and how many are computed in all."""
    varying, sizes, count = graph.downstream_of(data), [], 0
    for node in (node for node in graph.nodes if node.output in varying):
        if is_loop(node):
            body, steps = node.attrs["body"], node.attrs["steps"]
            each_step, _ = _stored(body, body.inputs)
            sizes += [steps * size for size in each_step]
            count += steps * len(body.nodes)
        elif not (PRIMITIVES[node.op].is_view or PRIMITIVES[node.op].in_place):
            sizes.append(run_time_bytes(node.output))
            count += 1
    return sizes, count


def _overlaid_bytes(task: Task, activation_bytes: int, gradient_bytes: int) -> float:
    """The most of both at once, as the backward pass frees the one and writes the other."""
    graph = task.graph
    varying = graph.downstream_of(graph.inputs)
    trained = graph.downstream_of(task.state.tensors) - varying
    nodes = [node for node in graph.nodes if node.output in varying]
    held = np.cumsum([node.output.size for node in nodes], dtype=float)
    weights = [sum(x.size for x in node.operands if x in trained) for node in reversed(nodes)]
    written = np.cumsum(weights, dtype=float)[::-1]
    activations = activation_bytes * held / max(held[-1], 1)
    gradients = gradient_bytes * written / max(written[0], 1)
    return float((activations + gradients).max())


def _measure(task: Task) -> _Sizes:
    graph = task.graph
    stored, count = _stored(graph, graph.inputs)
    sizes = [*map(run_time_bytes, graph.inputs), *stored] or [0]
    frozen = sum(WORD_BYTES * tensor.size for tensor in graph.tensors if tensor.is_constant)
    trainable = WORD_BYTES * task.state.count
    if not task.differentiates:
        return _Sizes(2 * max(sizes), frozen + trainable, 0, count)
    return _Sizes(sum(sizes) + 2 * max(sizes), 2 * (frozen + trainable), trainable, 3 * count)


def _traffic(working_set: float, cache: float) -> float:
    """The cost of each byte of a working set that is walked over and over."""
    beyond_own = max(0.0, 1 - cache / max(working_set, 1))
    beyond_shared = max(0.0, 1 - SHARED_CACHE_RATIO * cache / max(working_set, 1))
    return 0.5 + beyond_own + (MEMORY_PENALTY - 1) * beyond_shared


def _cost(batching: Batching, sizes: _Sizes, target: Target, held: float) -> float:
    """What one thread spends on a batch, apart from arithmetic that every choice needs."""
    sharing = target.threads if batching.workers == 1 else 1
    activations = batching.file_batches * sizes.activations / sharing
    parameters = (sizes.weights + 2 * sizes.gradients) / sharing
    # Weights stream in while they are multiplied, which hides how far away they lie.
    parameter_cost = min(_traffic(parameters, target.cache_bytes), STREAMED_COST)
    per_node = NODE_OVERHEAD + (MEETING_OVERHEAD if sharing > 1 else 0)
    per_round = (
        ACTIVATION_VISITS * activations * _traffic(activations, target.cache_bytes)
        + parameters * parameter_cost
        + per_node * sizes.nodes
        + (HANDOVER_COST * activations if sharing > 1 else 0)
    )
    # Where times are close, the smaller workspace wins.
    footprint = MEMORY_WEIGHT * max(held - FREE_BYTES, 0)
    gathering = GATHERING_VISITS * (batching.workers - 1) * sizes.gradients * parameter_cost
    return batching.rounds * per_round + gathering + footprint


def outgrows_cache(task: Task, options: CompileOptions) -> bool:
    """An export's kernels do without the scratch and the stack that fetching ahead takes."""
    target = options.worker_target
    if not target.runs_here:
        return False
    sizes = _measure(task)
    touched = options.batching.file_batches * sizes.activations + sizes.weights + sizes.gradients
    cold = max(COLD_RATIO * target.cache_bytes, LEAST_COLD_BYTES)
    return touched > cold * target.threads


def choose_batching(
    task: Task, file_batches: int, target: Target, is_bounded: bool = False
) -> Batching:
    """The cheapest way to run a batch of `file_batches`. It follows from shapes alone."""
    if task.fuses_update or target.streams_samples:
        return Batching(1, 1, 1)
    sizes = _measure(task)
    candidates = set()
    for workers in {1, min(target.threads, file_batches)}:
        share = math.ceil(file_batches / workers)
        for rounds in {*range(1, min(share, 64) + 1), share}:
            size = math.ceil(share / rounds)
            candidates.add(Batching(size, workers, math.ceil(share / size)))

    def cost(batching: Batching) -> float:
        activations = batching.file_batches * sizes.activations
        held: float = batching.workers * (activations + sizes.gradients)
        if is_bounded and overlays_gradients(batching, sizes.gradients):
            held = _overlaid_bytes(task, activations, sizes.gradients)
        return _cost(batching, sizes, target, held)

    return min(sorted(candidates), key=cost)
