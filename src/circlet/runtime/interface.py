"""How batches of any size map onto the shapes that a model file declares."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from circlet.analysis.obstacles import describe_obstacles, find_obstacles
from circlet.analysis.tail import is_real
from circlet.compiler.graph.vmap import samples_are_independent
from circlet.ir import Array, Graph, Model, Shape, Tensor, is_byte
from circlet.ir.dtypes import from_words
from circlet.ir.model import check_is_model
from circlet.ops import Builder
from circlet.passes.noise import with_noise
from circlet.passes.variables import Variables
from circlet.quant.lowering import Simulation, Translator
from circlet.runtime import arrays, caches
from circlet.runtime.stream import ScoredAtEnd, Stream, chunk_count, stacked
from circlet.runtime.streaming_graph import chunk_primitives, recording_primitives
from circlet.support.errors import DataError, ModelError, SettingsError, UnsupportedError, setting

Shapes = tuple[Shape, ...]


@dataclass(frozen=True, eq=False)
class Forward:
    """A model's primitives, for one set of input shapes."""

    graph: Graph
    output_samples: Shapes
    """The shape of one sample of each output."""
    can_pad: bool
    """Whether a file batch may be filled up with samples that do not count."""

    def with_real_outputs(self) -> Graph:
        """The graph with its quantized outputs as floats."""
        g = Builder(self.graph.nodes)
        translator = Translator(g, Simulation())
        return g.graph(self.graph.inputs, [translator.real(each) for each in self.graph.outputs])

    def real_part(self, left_out: Collection[int] = ()) -> "Forward":
        """Without the integer and bool outputs, and with the quantized ones as floats."""
        kept = [i for i, t in enumerate(self.graph.outputs) if is_real(t) and i not in left_out]
        if not kept:
            raise UnsupportedError("the model has no float output, so it has no gradient")
        whole = self.with_real_outputs()
        graph = replace(whole, outputs=tuple(whole.outputs[i] for i in kept)).pruned()
        return Forward(graph, tuple(self.output_samples[i] for i in kept), self.can_pad)


class Interface:
    """A model sees a file batch at a time: `file_batch_size` samples, which is usually 1.

    If its inputs and outputs share no first axis, or its inputs are vectors, whatever it takes in
    one run is one sample. A streaming model's sample may be a recording; see `Stream`.
    """

    def __init__(
        self,
        model: Model,
        bounds: Mapping[str, Sequence[int]] | None = None,
        left_out: frozenset[str] = frozenset(),
        draws: bool = False,
    ) -> None:
        """`draws` says that the caller supplies the noise for any sampling."""
        check_is_model(model)
        if obstacles := find_obstacles(with_noise(model.graph) if draws else model.graph):
            raise UnsupportedError(f"{model.label} cannot run: {describe_obstacles(obstacles)}")
        self.model = model
        if not model.inputs:
            raise UnsupportedError(f"{model.label} has no inputs")
        self.stream = Stream(model)
        self._inputs = inputs = self.stream.inputs
        firsts = {tensor.shape[:1] for tensor in (*inputs, *self.stream.outputs)}
        has_batch = len(firsts) == 1 and any(tensor.rank > 1 for tensor in inputs)
        self.file_batch_size = max(math.prod(firsts.pop()), 1) if has_batch else 1
        self.input_samples = tuple(self._sample_shape(tensor) for tensor in inputs)
        self.input_labels = [f"input {tensor.name!r}" for tensor in model.inputs]
        self.offered_outputs = [tensor for tensor in model.outputs if is_real(tensor)]
        """Those that can have a loss or a cotangent."""
        self.left_out = left_out
        """The names of those for which the data has None."""
        self.real_outputs = outputs = [t for t in self.offered_outputs if t.name not in left_out]
        self.target_labels = [
            "y" if len(outputs) == 1 else f"y for output {tensor.name!r}" for tensor in outputs
        ]
        self._bounds = self._checked_bounds({} if bounds is None else bounds)

    def _checked_bounds(self, bounds: Mapping[str, Sequence[int]]) -> dict[int, Shape]:
        """By input, the largest sample that the caller has promised."""
        names = [tensor.name for tensor in self.model.inputs]
        if not isinstance(bounds, Mapping) or not set(bounds) <= set(names):
            raise SettingsError(
                f"{setting('input_shapes')} must be a dict by input name, of {names}"
            )
        checked = {}
        for name, given in bounds.items():
            index, shape = names.index(name), np.asarray(given)
            tensor, sample = self._inputs[index], self.input_samples[index]
            hidden = tensor.rank - len(sample)
            if shape.ndim == 1 and shape.dtype.kind == "i" and (shape > 0).all():
                if recording := self._recording(index, shape[hidden:].tolist()):
                    checked[index] = recording
                    continue
                shape = np.array(self.stream.held_shape(self.model.inputs[index], shape.tolist()))
            fixed = [axis for axis in range(hidden, tensor.rank) if axis not in tensor.unknown_axes]
            is_shape = (
                shape.shape == (tensor.rank,) and shape.dtype.kind == "i" and (shape > 0).all()
            )
            if not is_shape or any(shape[axis] != tensor.shape[axis] for axis in fixed):
                declared = [
                    "any" if a in tensor.unknown_axes else n for a, n in enumerate(tensor.shape)
                ]
                raise SettingsError(
                    f"{setting('input_shapes')} gives {given} for {name!r}, which is {declared}"
                )
            checked[index] = tuple(shape[hidden:].tolist())
        return checked

    @property
    def planned_samples(self) -> Shapes:
        """The shapes to plan for before any data arrives."""
        return tuple(self._bounds.get(i, shape) for i, shape in enumerate(self.input_samples))

    @property
    def has_free_axes(self) -> bool:
        """Whether the data decides more than the batch size."""
        return any(axis for tensor in self._inputs for axis in tensor.unknown_axes)

    @cached_property
    def has_bounded_axes(self) -> bool:
        """Whether no sample can be larger than those planned for."""
        inputs = enumerate(self._inputs)
        return all(index in self._bounds or not any(t.unknown_axes) for index, t in inputs)

    def _recording(self, index: int, sample: Sequence[int]) -> Shape | None:
        shape = self.stream.recording_shape(index, tuple(sample), len(self.input_samples[index]))
        return shape if shape and shape[0] > 1 else None

    def chunks_in(self, samples: Shapes) -> int:
        return chunk_count(samples, self.input_samples)

    def _primitives(self, samples: Shapes, variables: Variables) -> Graph:
        shapes, recorded = [], []
        for tensor, sample, chunk in zip(self._inputs, samples, self.input_samples, strict=True):
            is_recorded = len(sample) > len(chunk)
            shapes.append(tensor.shape[: tensor.rank - len(chunk)] + sample[is_recorded:])
            recorded.append(is_recorded)
        if not any(recorded):
            return chunk_primitives(self.stream, shapes, variables)
        return recording_primitives(
            self.stream,
            shapes,
            variables,
            batch=self.file_batch_size,
            steps=self.chunks_in(samples),
            recorded=list(itertools.compress(self.model.inputs, recorded)),
            at_end=samples.outputs if isinstance(samples, ScoredAtEnd) else (),
        )

    def _sample_shape(self, tensor: Tensor) -> Shape:
        return tensor.shape[1:] if tensor.shape[:1] == (self.file_batch_size,) else tensor.shape

    def forward(self, samples: Shapes, variables: Variables) -> Forward:
        """`variables` stand in for the weights that are read from the state."""
        try:
            graph = self._primitives(samples, variables)
            for tensor in (*graph.inputs, *graph.outputs):
                if not (tensor.storage.is_word or is_byte(tensor)):
                    raise UnsupportedError(f"{tensor.name!r} is {tensor.dtype}, which cannot run")
                if self.file_batch_size > 1 and tensor.shape[:1] != (self.file_batch_size,):
                    raise ModelError(f"{tensor.name!r} is {tensor.shape}, not as declared")
            for declared, tensor in zip(self.model.outputs, graph.outputs, strict=True):
                if is_real(declared) != is_real(tensor):
                    raise ModelError(f"{declared.name!r} is {tensor.dtype}, not as declared")
        except ModelError as error:
            if samples == self.input_samples:
                raise type(error)(f"{self.model.label} cannot run: {error}") from None
            problem = f"samples of shapes {samples} do not fit the model: {error}"
            raise DataError(problem + self._chunks_hint(samples)) from None
        outputs = tuple(self._sample_shape(tensor) for tensor in graph.outputs)
        return Forward(graph, outputs, samples_are_independent(graph, self.file_batch_size))

    def _chunks_hint(self, samples: Shapes) -> str:
        """Where the file leaves a chunk's length open, a flat recording is taken for one chunk."""
        if not self.stream.state or self.chunks_in(samples) > 1:
            return ""
        for tensor, given, own in zip(self._inputs, samples, self.input_samples, strict=True):
            hidden = tensor.rank - len(own)
            if given != own:
                free = [axis - hidden for axis in tensor.unknown_axes]
                chunk = ["length" if axis in free else size for axis, size in enumerate(own)]
                return (
                    f". Each sample of {tensor.name!r} was taken as one chunk. The file does not "
                    "fix a chunk's length, so cut recordings into the chunks that the model gets "
                    f"when it is deployed: {arrays.describe_batch(['chunks', *chunk])}"
                )
        return ""

    def shape_inputs(self, values: Any) -> list[Array]:
        """The caller's inputs as [sample, ...], still in the caller's types and memory."""
        inputs, stream = self.model.graph.inputs, self.stream
        values = caches.own_inputs(self.model, values)
        if stream.has_state:
            given = arrays.one_each(stream.with_gaps(values, inputs, stream.given), inputs, "input")
        else:
            given = arrays.one_each(values, inputs, "input")
        is_plain = len(given) == 1 and not stream.has_state
        batch = [self._shape_input(0, given[0])] if is_plain else self._shape_each(given)
        check_lengths(batch, self.input_labels)
        return batch

    def _shape_each(self, given: Sequence[Any]) -> list[Array]:
        """State that is left out has its first value. One number, such as a rate, is for all."""
        stream, shaped, for_all = self.stream, [], []
        for index, (tensor, value) in enumerate(zip(self.model.inputs, given, strict=True)):
            if value is None and tensor in stream.given:
                shaped.append(stream.first_state(tensor, self.input_samples[index]))
                for_all.append(True)
                continue
            array = arrays.as_numbers(value, self.input_labels[index])
            for_all.append(array.ndim == 0)
            if array.ndim == 0 and math.prod(self.input_samples[index]) == 1 < len(given):
                array = array.reshape(1, *self.input_samples[index])
            elif tensor in stream.given:
                array = stream.samples_first(tensor, array)
            shaped.append(self._shape_recordings(index, array))
        counts = (len(array) for array, each in zip(shaped, for_all, strict=True) if not each)
        count = max(counts, default=1)
        return [
            _repeated(array, count) if is_for_all else array
            for array, is_for_all in zip(shaped, for_all, strict=True)
        ]

    def _shape_recordings(self, index: int, array: Array) -> Array:
        rank, bound = len(self.input_samples[index]), self._bounds.get(index)
        shape = self.stream.recording_shape(index, array.shape[1:], rank) if array.ndim else None
        if shape is None or shape[0] == 1:
            is_stack_of_one = shape and array.ndim > len(shape)
            return self._shape_input(index, array[:, 0] if is_stack_of_one else array)
        if bound and any(np.greater(shape[-len(bound) :], bound)):
            label = self.input_labels[index]
            raise DataError(f"{label} has samples of shape {shape}, above input_shapes' {bound}")
        return array.reshape(len(array), *shape)

    def shape_target(self, output: Tensor, target: Array, inputs: Sequence[Array]) -> Array:
        """A streaming model's, with its samples and then any chunks along the first axes."""
        if not self.stream.has_state:
            return target
        if output in self.stream.handed_on:
            return self.stream.samples_first(output, target)
        declared = self.stream.outputs[self.model.outputs.index(output)]
        return stacked(target, self._sample_shape(declared), self.chunks_in(sample_shapes(inputs)))

    def convert_inputs(self, batch: Sequence[Array]) -> list[Array]:
        """What `shape_inputs` gave, contiguous and in the types that the runner reads."""
        return list(map(arrays.as_type_of, batch, self.model.graph.inputs, self.input_labels))

    def take_inputs(self, values: Any) -> list[Array]:
        return self.convert_inputs(self.shape_inputs(values))

    def _shape_input(self, index: int, value: Any) -> Array:
        tensor, label = self._inputs[index], self.input_labels[index]
        array, sample = arrays.as_numbers(value, label), self.input_samples[index]
        if array.shape[1:] == sample and array.ndim:
            return array
        hidden = tensor.rank - len(sample)
        free = {axis - hidden for axis in tensor.unknown_axes if axis >= hidden}
        if free and array.ndim == len(sample) + (hidden or array.ndim > len(sample)):
            found = array.shape[-len(sample) :]
            sample = tuple(found[axis] if axis in free else n for axis, n in enumerate(sample))
        batch = as_batch(array, sample, has_batch_axis=bool(hidden))
        if batch is None:
            shown = ["any" if axis in free else size for axis, size in enumerate(sample)]
            raise DataError(
                f"{label} has shape {array.shape}, but the model takes "
                f"{arrays.describe_batch(shown)}{arrays.mismatch_hint(array.shape, sample)}"
                f"{self.stream.recording_hint(index, shown)}"
            )
        bound = self._bounds.get(index, sample)
        if any(size > limit for size, limit in zip(sample[::-1], bound[::-1], strict=False)):
            raise DataError(f"{label} has samples of shape {sample}, above input_shapes' {bound}")
        return batch

    def check_count(self, forward: Forward, samples: int) -> None:
        if samples % self.file_batch_size and not forward.can_pad:
            raise DataError(
                f"{self.model.label} mixes the {self.file_batch_size} samples of its own batch, "
                f"so it takes multiples of {self.file_batch_size} samples, not {samples}"
            )

    def shape_results(self, results: Sequence[Array], tensors: Sequence[Tensor]) -> list[Array]:
        """[sample, element] arrays in the shapes of `tensors`, joined along the first axis."""
        shaped = []
        for words, tensor in zip(results, tensors, strict=True):
            result = from_words(words, tensor.dtype)
            if tensor.rank == 0:
                shaped.append(result.reshape(() if len(result) == 1 else -1))
            else:
                rows = len(result) * tensor.shape[0] // self.file_batch_size
                shaped.append(result.reshape(rows, *tensor.shape[1:]))
        return shaped


def _repeated(rows: Array, count: int) -> Array:
    shape = (count, *rows.shape[1:])
    return np.broadcast_to(rows, shape) if len(rows) == 1 else np.resize(rows, shape)


def as_batch(array: Array, sample: Shape, has_batch_axis: bool) -> Array | None:
    """`array` as [N, *sample], if that is sure to be its meaning. Axes of size 1 may differ."""
    if not has_batch_axis and array.shape == sample:
        return array.reshape(1, *sample)
    if array.ndim and array.shape[1:] == sample:
        return array
    if array.ndim and arrays.without_ones(array.shape[1:]) == arrays.without_ones(sample):
        return array.reshape(len(array), *sample)
    is_joined = not has_batch_axis and sample and array.shape[1:] == sample[1:] and array.ndim
    if is_joined and sample[0] and len(array) % sample[0] == 0:
        return array.reshape(len(array) // sample[0], *sample)
    return None


def check_lengths(batch: Sequence[Array], labels: Sequence[str]) -> None:
    count = len(batch[0])
    if count == 0 or not any(array.size for array in batch):
        raise DataError(f"{labels[0]} is empty")
    for array, label in zip(batch, labels, strict=True):
        if len(array) != count:
            raise DataError(f"{labels[0]} has {count} samples, but {label} has {len(array)}")


def sample_shapes(batch: Sequence[Array]) -> Shapes:
    return tuple(array.shape[1:] for array in batch)
