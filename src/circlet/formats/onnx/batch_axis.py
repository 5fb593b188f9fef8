"""Whether a file's symbolic first axis is a batch of independent samples.

The graph is imported with that axis at a prime size that no other axis is a multiple of. Wherever
the prime then divides a size, the samples lie along that axis.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from circlet.analysis.tail import without_tail
from circlet.formats.onnx.importer import Importer
from circlet.ir import Graph, Node, Tensor
from circlet.ir.loop import Loop, OpenLoops, is_loop
from circlet.ops import traits_of
from circlet.support import limits


def step_counts(graph: Graph) -> set[int]:
    return {node.attrs["steps"] for node in OpenLoops(graph).flat.nodes if is_loop(node)}


def unused_prime(graph: Graph) -> int:
    tensors = OpenLoops(graph).flat.tensors
    sizes = {size for tensor in tensors for size in tensor.shape if size} | step_counts(graph)
    primes = (n for n in itertools.count(3) if all(n % factor for factor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def _sample_axes(tensor: Tensor, samples: int) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if size and size % samples == 0]


def _takes_from_own_sample(gather: Node, probe: Importer, samples: int) -> bool:
    """Whether it is x[rows, columns] on a flattened x, and each row picks alike from its own."""
    flat, indices = gather.operands
    x, positions = flat, probe.emitter.value(indices)
    while reshaped := probe.emitter.operands_of(x, "RESHAPE"):
        x = reshaped[0]
    if positions is None or gather.attrs["axis"] != 0:
        return False
    if not x.shape[:1] == indices.shape[:1] == (samples,):
        return False
    owners, columns = np.divmod(positions.reshape(samples, -1), flat.shape[0] // samples)
    return bool((np.arange(samples) == owners.T).all() and (columns == columns[0]).all())


def _axes_worked_along(node: Node, probe: Importer, samples: int) -> list[int]:
    """Axes of the output along which the operator mixes or moves values, yet keeps the size."""
    traits = traits_of(node.op)
    if is_loop(node):
        return list(range(limits.MAX_RANK)) if node.attrs["steps"] % samples == 0 else []
    if traits.works_along:
        return [axis % node.output.rank for axis in traits.works_along]
    if traits.axis_inputs and not (traits.reduces or traits.movement == "cut"):
        return probe.emitter.integers(node.operands[traits.axis_inputs[0]], "axis")
    if node.op == "REVERSE_SEQUENCE":
        return [node.attrs["seq_dim"]]
    if node.op == "GATHER":
        x, indices = node.operands
        first = node.attrs["axis"]
        is_across = first in _sample_axes(x, samples)
        if is_across and not _takes_from_own_sample(node, probe, samples):
            return list(range(first, first + indices.rank))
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
        return traits_of(node.op).movement != "repeat"
    return any(_blocks_differ(operand, samples, probe) for operand in carriers)


def _differs_by_sample(tensor: Tensor, samples: int, probe: Importer) -> bool:
    """Whether a constant holds something else for each position, as a position code does."""
    if tensor.dtype.kind == "i":  # coordinates count the samples, and harm nothing
        return False
    return bool(_sample_axes(tensor, samples)) and _blocks_differ(tensor, samples, probe)


def _with_bodies(
    nodes: Sequence[Node], reached: set[Tensor], varying: set[Tensor]
) -> Iterator[Node]:
    """The nodes, and after each loop those of its body, whose tensors then join the sets."""
    for node in nodes:
        yield node
        if is_loop(node):
            loop = Loop.of(node)
            reached |= loop.reached_from(reached)
            varying |= loop.body.downstream_of(loop.body.inputs)
            yield from _with_bodies(loop.nodes, reached, varying)


def keeps_samples_apart(probe: Importer, sources: list[Tensor], samples: int) -> bool:
    """Whether each of the `samples` rows of `sources` alone decides that row of each output."""
    graph = probe.graph
    if any(traits_of(node.op).fills_up for node in graph.nodes):
        graph = without_tail(graph)  # a list of all images' boxes has no axis of samples
    reached, varying = graph.downstream_of(sources), set(probe.emitter.varying)
    for node in _with_bodies(graph.nodes, reached, varying):
        if node.outputs[0] not in reached:
            continue
        for tensor in node.outputs:
            axes = _sample_axes(tensor, samples)
            if tensor.size % samples**2 == 0 or not axes:
                return False
            if axes[0] in _axes_worked_along(node, probe, samples):
                return False
        constants = (tensor for tensor in node.operands if tensor not in varying)
        if any(_differs_by_sample(tensor, samples, probe) for tensor in constants):
            return False
    return all(tensor.shape[:1] == (samples,) for tensor in graph.outputs)
