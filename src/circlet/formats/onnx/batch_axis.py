"""Whether a symbolic first axis is a batch. It may as well be time, which must not be cut up.

The graph is imported with that axis at a prime size that no other axis is a multiple of. Wherever
the prime then divides a size, the samples lie along that axis.
"""

import itertools

from circlet.formats.onnx.importer import Importer
from circlet.ir import Graph, Node, Tensor


def unused_prime(graph: Graph) -> int:
    sizes = {size for tensor in graph.tensors for size in tensor.shape if size}
    primes = (n for n in itertools.count(3) if all(n % factor for factor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def _sample_axes(tensor: Tensor, samples: int) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if size and size % samples == 0]


def _axes_worked_along(node: Node, probe: Importer, samples: int) -> list[int]:
    """Axes of the output along which the operator mixes or moves values, yet keeps the size."""
    if node.op in ("SOFTMAX", "LOCAL_RESPONSE_NORMALIZATION"):
        return [node.output.rank - 1]
    if node.op in ("CUMSUM", "REVERSE_V2"):
        return probe.emitter.integers(node.operands[1], "axis")
    if node.op.endswith(("_2D", "_CONV")) or node.op.startswith("RESIZE"):
        return [1, 2, 3]
    if node.op == "REVERSE_SEQUENCE":
        return [node.attrs["seq_dim"]]
    if node.op == "GATHER":
        x, indices = node.operands
        first = node.attrs["axis"]
        is_across = first in _sample_axes(x, samples)
        return list(range(first, first + indices.rank)) if is_across else []
    return []


def _blocks_differ(tensor: Tensor, samples: int, probe: Importer) -> bool:
    values = probe.emitter.value(tensor)
    if values is not None:
        blocks = values.swapaxes(0, _sample_axes(tensor, samples)[0]).reshape(samples, -1)
        return bool((blocks != blocks[0]).any())
    # It is computed from offline weights, so go by where its axis of samples comes from.
    node = probe.emitter.producers[tensor]
    carriers = [operand for operand in node.operands if _sample_axes(operand, samples)]
    if not carriers:
        return node.op not in ("BROADCAST_TO", "TILE")
    return any(_blocks_differ(operand, samples, probe) for operand in carriers)


def _differs_by_sample(tensor: Tensor, samples: int, probe: Importer) -> bool:
    """Whether a constant holds something else for each position, as a position code does."""
    if tensor.dtype.kind == "i":  # coordinates count the samples, and harm nothing
        return False
    return bool(_sample_axes(tensor, samples)) and _blocks_differ(tensor, samples, probe)


def keeps_samples_apart(probe: Importer, sources: list[Tensor], samples: int) -> bool:
    """Whether each of the `samples` rows of `sources` alone decides that row of each output."""
    graph = probe.graph
    reached = graph.downstream_of(sources)
    for node in graph.nodes:
        if node.outputs[0] not in reached:
            continue
        for tensor in node.outputs:
            axes = _sample_axes(tensor, samples)
            if tensor.size % samples**2 == 0 or not axes:
                return False
            if axes[0] in _axes_worked_along(node, probe, samples):
                return False
        constants = (tensor for tensor in node.operands if tensor not in probe.emitter.varying)
        if any(_differs_by_sample(tensor, samples, probe) for tensor in constants):
            return False
    return all(tensor.shape[:1] == (samples,) for tensor in graph.outputs)
