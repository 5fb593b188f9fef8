"""Seeded random inputs that a graph of primitives accepts."""

from collections.abc import Iterator

import numpy as np

from circlet.ir import FLOAT32, Array, Graph, Tensor
from circlet.ops.words import integer_bounds, is_byte, is_integer

SAMPLES = 3
SEED = 0


def noise_for(graph: Graph) -> Iterator[list[Array]]:
    """Ever tamer inputs, each [sample, ...], for a model that cannot digest the ones before."""
    rng = np.random.default_rng(SEED)

    def draw(tensor: Tensor, is_signed: bool, integers: range) -> Array:
        shape = (SAMPLES, *tensor.shape)
        if is_byte(tensor):
            return rng.integers(0, 256, shape, np.uint8).view(tensor.dtype)
        if is_integer(tensor):
            return rng.integers(integers.start, integers.stop, shape, np.int64)
        if tensor.dtype != FLOAT32:
            return rng.integers(0, 2, shape).astype(FLOAT32)
        values = rng.normal(size=shape) if is_signed else rng.uniform(0.1, 1, shape)
        return values.astype(FLOAT32)

    for is_signed in (True, False):  # roots and logarithms need positive numbers
        yield [draw(t, is_signed, _valid_integers(graph, t)) for t in graph.inputs]
    if any(map(is_integer, graph.inputs)):
        for integers in (range(2), range(1, 2), range(1)):
            yield [draw(tensor, False, integers) for tensor in graph.inputs]


def _valid_integers(graph: Graph, tensor: Tensor) -> range:
    """Indices into the smallest table that the input looks up; else 0 and 1, as in a mask."""
    if not is_integer(tensor):
        return range(2)
    reached = graph.downstream_of([tensor])
    lookups = [node for node in graph.nodes if node.op == "gather" and node.operands[1] in reached]
    rows = min((node.operands[0].shape[-2] for node in lookups), default=2)
    return range(max(min(rows, integer_bounds(tensor.dtype)[1] + 1), 1))
