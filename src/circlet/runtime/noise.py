"""Noise as hidden inputs of a Program, drawn afresh for each sample and call."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.compiler import Task
from circlet.ir import FLOAT32, Array, Graph, Tensor
from circlet.ops import Builder
from circlet.ops.sampling import Distribution
from circlet.passes.noise import Noise, noise_in
from circlet.support import limits
from circlet.support.errors import DataError


def with_noise_inputs(graph: Graph, file_batch_size: int) -> Graph:
    """Primitives whose noise follows their other inputs, with a row for each sample."""
    g, inputs, read = Builder(), [], {}
    for tensor in noise_in(graph):
        # Copies fill a short file batch, so noise that is not the samples' own takes one row.
        is_by_sample = tensor.shape[:1] == (file_batch_size,)
        width = math.prod(tensor.shape[1:]) if is_by_sample else tensor.size
        inputs.append(rows := replace(tensor, shape=(file_batch_size, width)))
        g.scope = tensor.name
        read[tensor] = g.reshape(rows if is_by_sample else g.slice(rows, 0, 0, 1), tensor.shape)
    if not inputs:
        return graph
    g.nodes += graph.with_tensors(read).nodes
    return g.graph((*graph.inputs, *inputs), [read.get(each, each) for each in graph.outputs])


def _drawn(distribution: Distribution, shape: tuple[int, int]) -> Array:
    limits.check_memory(12 * math.prod(shape), "the noise", DataError, "; give fewer samples")
    rng = np.random.default_rng()  # one that was kept would repeat itself in a forked process
    if distribution == "gumbel":
        return rng.gumbel(size=shape).astype(FLOAT32)
    if distribution == "normal":
        return rng.standard_normal(shape, np.float32)
    return rng.random(shape, np.float32)


def fresh_noise(task: Task, given: Sequence[Array]) -> list[Array]:
    """For the task's inputs after those that are given."""
    hidden: Sequence[Tensor] = task.graph.inputs[len(given) :]
    return [
        _drawn(tensor.origin.distribution, (len(given[0]), tensor.shape[1]))
        for tensor in hidden
        if isinstance(tensor.origin, Noise)
    ]
