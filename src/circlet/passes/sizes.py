"""What passes may assume about shapes.

Declared shapes are not trusted, but inferred again. An unknown batch size is replaced by a prime
that divides no other size, so that any size shows whether it follows the batch, and an identity
between sizes that holds for the prime holds for every batch. With any other unknown axis, only the
ranks of the tensors that depend on it are reliable.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from circlet.ir import Graph, Shape, Tensor
from circlet.ops.tracing import infer_shapes

OPEN_END = 2**30
"""Converters write a slice without an end as one with a huge end."""


class Sizes:
    def __init__(self, batch: int | None = None, unreliable: set[Tensor] | None = None) -> None:
        self.batch = batch
        self._unreliable = unreliable or set()

    def follows_batch(self, size: int) -> bool:
        return bool(self.batch and size and size % self.batch == 0)

    def are_known(self, *tensors: Tensor) -> bool:
        """Whether their shapes are exact, up to the batch size."""
        return self._unreliable.isdisjoint(tensors)

    def are_fixed(self, tensor: Tensor) -> bool:
        return self.are_known(tensor) and not any(map(self.follows_batch, tensor.shape))

    def can_reshape_to(self, shape: Shape) -> bool:
        return sum(map(self.follows_batch, shape)) <= 1

    def derived(self, tensor: Tensor, model: Tensor) -> Tensor:
        if model in self._unreliable:
            self._unreliable.add(tensor)
        return tensor

    def restored(self, graph: Graph) -> Graph:
        """The graph with the batch size back at 1, and marked as unknown."""
        if self.batch is None:
            return graph
        changed = {}
        for tensor in graph.tensors:
            axes = tuple(axis for axis, size in enumerate(tensor.shape) if self.follows_batch(size))
            if axes and not tensor.is_constant:
                shape = list(tensor.shape)
                for axis in axes:
                    shape[axis] //= self.batch
                changed[tensor] = replace(tensor, shape=tuple(shape), unknown_axes=axes)
        return graph.with_tensors(changed)


def _largest_slice_bound(graph: Graph) -> int:
    """A slice clips its bounds, so a batch below them would hide that it cuts larger ones."""
    slices = [node for node in graph.nodes if node.op == "STRIDED_SLICE"]
    bounds = [t.data for node in slices for t in node.operands[1:] if t.data is not None]
    magnitudes = [abs(bound) for array in bounds for bound in array.ravel().tolist()]
    return int(max((bound for bound in magnitudes if bound < OPEN_END), default=0))


def _prime_dividing_none(sizes: set[int], above: int) -> int:
    for n in itertools.count(max(above + 1, 11)):
        is_prime = all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
        if is_prime and all(size % n for size in sizes if size):
            break
    return n


def _probe_batch(
    graph: Graph, shapes: Mapping[Tensor, Shape], without_rule: int
) -> tuple[int, dict[Tensor, Shape]] | None:
    """None unless each size either stays or grows in proportion to the batch."""
    sizes = {size for tensor in graph.tensors for size in shapes.get(tensor, tensor.shape)}
    batch = _prime_dividing_none(sizes, _largest_slice_bound(graph))
    batched = [(batch, *t.shape[1:]) if t.unknown_axes else t.shape for t in graph.inputs]
    probed, failed = infer_shapes(graph, batched)
    if len(failed) != without_rule:
        return None
    for tensor, shape in shapes.items():
        if len(probed[tensor]) != len(shape):
            return None
        if any(new not in (n, n * batch) for n, new in zip(shape, probed[tensor], strict=True)):
            return None
    return batch, probed


def _with_shapes(
    graph: Graph, shapes: Mapping[Tensor, Shape]
) -> tuple[Graph, dict[Tensor, Tensor]]:
    changed = {t: replace(t, shape=shape) for t, shape in shapes.items() if shape != t.shape}
    return graph.with_tensors(changed) if changed else graph, changed


def with_checked_sizes(graph: Graph) -> tuple[Graph, Sizes]:
    open_inputs = [tensor for tensor in graph.inputs if tensor.unknown_axes]
    shapes, failed = infer_shapes(graph, [tensor.shape for tensor in graph.inputs])
    declared = [tensor for node in failed for tensor in node.outputs]
    # An operator without a shape rule is taken at its word only if its inputs are fixed.
    opened = graph.downstream_of(open_inputs)
    doubtful = [t for t in declared if t in opened or t.unknown_axes or not t.shape]

    only_batch_is_open = all(t.unknown_axes == (0,) and t.shape[0] == 1 for t in open_inputs)
    can_probe = bool(open_inputs) and only_batch_is_open and not doubtful
    if can_probe and (probe := _probe_batch(graph, shapes, len(failed))):
        batch, probed = probe
        return _with_shapes(graph, probed)[0], Sizes(batch)

    unreliable = graph.downstream_of([*open_inputs, *doubtful])
    # Placeholders stay as the file has them, unless it has not even the rank.
    shapes = {t: s for t, s in shapes.items() if t not in unreliable or len(s) != t.rank}
    graph, changed = _with_shapes(graph, shapes)
    return graph, Sizes(None, {changed.get(tensor, tensor) for tensor in unreliable})
