"""How a caller's arrays map onto a streaming model: its state, and recordings of several chunks.

Inside Circlet every array has its samples along the first axis. State whose batch lies elsewhere,
as in [layers, batch, units], is held as [sample, layers, 1, units]. A recording is held as
[sample, chunk, ...].
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.analysis.state import operator_state, state_of, state_outputs
from circlet.ir import Array, Model, Shape, Tensor
from circlet.passes.expansion import graph_for_shapes
from circlet.runtime.arrays import describe_batch
from circlet.support.errors import DataError, ModelError


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _batch_axis(state: Tensor, data: Tensor) -> int | None:
    axes = state.unknown_axes if 0 in data.unknown_axes else range(state.rank)
    fitting = [axis for axis in axes if state.shape[axis] == data.shape[0]]
    is_clear = len(fitting) == 1 or 0 in fitting or data.shape[0] == 1
    return fitting[0] if fitting and is_clear else None


class Stream:
    def __init__(self, model: Model) -> None:
        self.model, graph = model, model.graph
        self.state = state_of(graph)
        self.has_state = bool(self.state or operator_state(graph))
        self.given = {each.before: each for each in self.state if each.before in graph.inputs}
        """The state among the inputs."""
        self.handed_on = state_outputs(graph)
        self.data = [tensor for tensor in graph.inputs if tensor not in self.given]
        self.axes: dict[Tensor, int] = {}
        """Of the state among the inputs and outputs, the batch's axis unless that is the first."""
        self._is_open = False
        self._single: dict[Tensor, Shape] = {}
        """The shapes for one sample, where the import chose a placeholder for the batch."""
        if self.given:
            self._find_batch()
        self.inputs, self.outputs = (
            [self._declared(tensor) for tensor in ends] for ends in (graph.inputs, graph.outputs)
        )
        """As Circlet holds them."""

    def _find_batch(self) -> None:
        graph = self.model.graph
        results = [tensor for tensor in graph.outputs if tensor not in self.handed_on]
        plain = [tensor for tensor in (*self.data, *results) if tensor.rank]
        if len({tensor.shape[0] for tensor in plain}) != 1 or all(t.rank < 2 for t in self.data):
            return
        axes: dict[Tensor, int | None] = {}
        for before, after, _ in self.given.values():
            axes[before] = axes[after] = _batch_axis(before, plain[0])
        found = {tensor: axis for tensor, axis in axes.items() if axis is not None}
        batch, is_open = plain[0].shape[0], 0 in plain[0].unknown_axes
        if batch > 1 and len(found) < len(axes):
            return
        if batch > 1 and is_open:
            everywhere = dict.fromkeys(plain, 0) | found
            single = {tensor: resized(tensor.shape, axis, 1) for tensor, axis in everywhere.items()}
            if not self._runs_with(single):
                return
            self._single = single
        self.axes = {tensor: axis for tensor, axis in found.items() if axis}
        self._is_open = is_open

    def _runs_with(self, shapes: Mapping[Tensor, Shape]) -> bool:
        """The first axis may be time, and only share its placeholder with the batch."""
        inputs, outputs = (
            tuple(shapes.get(tensor, tensor.shape) for tensor in ends)
            for ends in (self.model.inputs, self.model.outputs)
        )
        try:
            graph = graph_for_shapes(self.model, inputs)
        except ModelError:
            return False
        return tuple(tensor.shape for tensor in graph.outputs) == outputs

    def held_shape(self, tensor: Tensor, sizes: Sequence[int]) -> Shape:
        axis, shape = self.axes.get(tensor), tuple(sizes)
        if axis is None or len(shape) != tensor.rank:
            return shape
        return (self._single.get(tensor, tensor.shape)[axis], *resized(shape, axis, 1))

    def _declared(self, tensor: Tensor) -> Tensor:
        shape, axis = self._single.get(tensor, tensor.shape), self.axes.get(tensor)
        if axis is None:
            return replace(tensor, shape=shape) if tensor in self._single else tensor
        free = tuple(0 if each == axis else each + 1 for each in tensor.unknown_axes)
        return replace(tensor, shape=self.held_shape(tensor, shape), unknown_axes=free)

    def with_gaps(self, values: Any, tensors: Sequence[Tensor], state: Collection[Tensor]) -> Any:
        """The caller's inputs or targets, with None for the state if it is left out."""
        others = [tensor.name for tensor in tensors if tensor not in state]
        if len(others) == len(tensors) or not others or values is None:
            return values
        if isinstance(values, Mapping):
            return {**values, **{t.name: values.get(t.name) for t in tensors if t in state}}
        is_list = isinstance(values, list | tuple)
        if len(others) == 1 and not (is_list and _holds_arrays(values, len(tensors))):
            is_wrapped = is_list and _holds_arrays(values, 1)
            values = values if is_wrapped else [values]
        elif not is_list or len(values) != len(others):
            return values
        given = iter(values)
        return [None if tensor in state else next(given) for tensor in tensors]

    def first_state(self, tensor: Tensor, sample: Shape) -> Array:
        """For one sample; or for a file batch, if the file has values for that."""
        part = self.given[tensor]
        return part.first_values((1 if part.first is None else -1, *sample))

    def recording_hint(self, index: int, chunk: Sequence[object]) -> str:
        if not self.state or self.model.graph.inputs[index] in self.given:
            return ""
        hint, length = f"; recordings are {describe_batch(['chunks', *chunk])}", [*chunk, 1][0]
        if not isinstance(length, int) or length == 1:
            return hint
        joined = describe_batch(["length", *chunk[1:]])
        return f"{hint}, or {joined} with a length that is a multiple of {length}"

    def samples_first(self, tensor: Tensor, array: Array) -> Array:
        """State as the caller lays it out, in Circlet's layout."""
        if array.ndim != tensor.rank:
            return array
        # Exporters leave sizes of an output open that its input fixes.
        tensor = next((each.before for each in self.given.values() if each.after is tensor), tensor)
        shape, own = self._single.get(tensor, tensor.shape), self.axes.get(tensor)
        for axis in range(1, tensor.rank):
            others = (a for a in range(tensor.rank) if a != axis and a not in tensor.unknown_axes)
            is_batch = axis == own or (shape[axis] == 1 < array.shape[axis])
            if is_batch and all(array.shape[other] == shape[other] for other in others):
                if own is None and axis in tensor.unknown_axes:
                    continue
                moved = np.moveaxis(array, axis, 0)
                return np.expand_dims(moved, axis + 1) if own else moved
        is_joined = own and shape[own] == 1 and array.shape[1:] == shape[1:]
        return array.reshape(-1, *shape) if is_joined and len(array) % shape[0] == 0 else array

    def as_in_file(self, tensor: Tensor, held: Array) -> Array:
        """With the state's batch where the file has it."""
        if (axis := self.axes.get(tensor)) is None:
            return held
        if self._is_open or tensor.shape[axis] > 1:
            return np.ascontiguousarray(np.moveaxis(held.squeeze(axis + 1), 0, axis))
        return held.reshape(-1, *held.shape[2:])  # joined, as any tensor without a batch is

    def recording_shape(self, index: int, given: Shape, rank: int) -> Shape | None:
        """A sample of that input as (chunks, *chunk), if it is made of chunks of that rank.

        They are stacked, or else joined along their first axis."""
        if not self.has_state or self.model.graph.inputs[index] in self.given:
            return None
        tensor = self.inputs[index]
        axes = range(tensor.rank - rank, tensor.rank)
        chunk = [None if axis in tensor.unknown_axes else tensor.shape[axis] for axis in axes]
        length = chunk[0] if chunk else None
        # A longer sequence for a plain LSTM is more likely a mistake than a recording.
        may_join = bool(self.state) or length == 1
        if len(given) == rank + 1:
            shape = given
        elif len(given) == rank and length and may_join and given[0] % length == 0:
            shape = (given[0] // length, length, *given[1:])
        else:
            return None
        fits = all(size in (None, found) for size, found in zip(chunk, shape[1:], strict=True))
        return shape if fits and shape[0] else None


def _holds_arrays(values: Sequence[Any], count: int) -> bool:
    """As opposed to being one array, written as a list."""
    return len(values) == count and any(v is None or getattr(v, "ndim", 0) > 0 for v in values)


def stacked(target: Array, chunk: Shape, chunks: int) -> Array:
    """A target for each chunk as [sample, chunk, ...], if they are joined along the first axis."""
    if chunks > 1 and chunk and chunk[0] > 1 and target.shape[1:2] == (chunks * chunk[0],):
        return target.reshape(len(target), chunks, chunk[0], *target.shape[2:])
    return target


def chunk_count(samples: Sequence[Shape], chunks: Sequence[Shape]) -> int:
    """1 unless the samples are recordings. An input of one chunk holds for all of them."""
    pairs = zip(samples, chunks, strict=True)
    counts = sorted({sample[0] for sample, chunk in pairs if len(sample) > len(chunk)})
    if len(counts) > 1:
        raise DataError(f"the inputs' recordings have different numbers of chunks: {counts}")
    return counts[0] if counts else 1


class ScoredAtEnd(tuple[Shape, ...]):
    """The shapes of recordings, for which the named outputs are only those of the last chunk."""

    outputs: frozenset[str]

    def __new__(cls, shapes: Sequence[Shape], outputs: frozenset[str]) -> "ScoredAtEnd":
        made = super().__new__(cls, shapes)
        made.outputs = outputs
        return made

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, ScoredAtEnd) and self.outputs == other.outputs
        return is_alike and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, self.outputs))
