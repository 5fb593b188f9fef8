"""The lowest and highest value of each float tensor, on a seeded sample of real inputs."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from circlet.data.samples import Arrays
from circlet.ir import FLOAT32, Array, Model, Tensor
from circlet.ir.storage import real_values
from circlet.runtime import arrays
from circlet.runtime.interface import Interface, sample_shapes
from circlet.runtime.session import Session
from circlet.support.errors import DataError, RowError

SCANNED_BYTES = 256 << 20
"""In larger data, only the rows that are used are checked."""

Bounds = dict[Tensor, Array]
"""(-lowest, highest), with 0 included. Not finite for a tensor that held infinity or NaN."""

BYTES_AT_ONCE = 16 << 20
MOST_GROUPS_AT_ONCE = 16


def _check_single_calls(interface: Interface, inputs: list[Array]) -> None:
    """State that is left out is one row, repeated. It says nothing of the state's range."""
    pairs = zip(interface.model.inputs, inputs, strict=True)
    lacks_state = any(t in interface.stream.given and not x.strides[0] for t, x in pairs)
    if lacks_state or interface.chunks_in(sample_shapes(inputs)) > 1:
        raise DataError(
            "a streaming model is calibrated on single chunks, each with the state that it meets; "
            "collect those with a stateful Session"
        )


class Selection:
    """Up to `count` samples, all checked by the time that the constructor returns."""

    def __init__(self, interface: Interface, source: Arrays, count: int, seed: int) -> None:
        self._interface, self.inputs = interface, source.inputs
        _check_single_calls(interface, source.inputs)
        available, group = len(self.inputs[0]), interface.file_batch_size
        self.count = min(count, available)
        chosen = np.sort(np.random.default_rng(seed).choice(available, self.count, replace=False))
        # Repeats fill the model's last batch.
        self._rows: list[int] = np.resize(chosen, math.ceil(self.count / group) * group).tolist()
        if sum(array.nbytes for array in self.inputs) <= SCANNED_BYTES:
            self.check_every_row()
        for row in self._rows:
            self._read(row)

    def thinned(self, count: int) -> "Selection":
        """About that many of them, in whole batches of the model."""
        group, fewer = self._interface.file_batch_size, copy.copy(self)
        groups = np.reshape(self._rows, (-1, group))
        fewer._rows = groups[:: math.ceil(len(self._rows) / count)].ravel().tolist()
        fewer.count = min(len(fewer._rows), self.count)
        return fewer

    def check_every_row(self) -> None:
        for array, label in zip(self.inputs, self._interface.input_labels, strict=True):
            arrays.check_finite(array, label)

    def _read(self, row: int) -> list[Array]:
        try:
            sample = self._interface.convert_inputs([array[row : row + 1] for array in self.inputs])
            for array, label in zip(sample, self._interface.input_labels, strict=True):
                arrays.check_finite(array, label)
        except RowError as error:
            raise error.moved(row) from None
        return sample

    def batches(self, groups: int) -> Iterator[list[Array]]:
        """An array for each input, with at most that many of the model's own batches."""
        stride = groups * self._interface.file_batch_size
        for start in range(0, len(self._rows), stride):
            samples = map(self._read, self._rows[start : start + stride])
            yield [np.concatenate(parts) for parts in zip(*samples, strict=True)]


def bounds_of(values: Array) -> Array:
    return np.array([-values.min(initial=0), values.max(initial=0)], FLOAT32)


def groups_at_once(model: Model) -> int:
    activation_bytes = sum(tensor.nbytes for tensor in (*model.inputs, *model.graph.producers))
    return min(max(BYTES_AT_ONCE // max(activation_bytes, 1), 1), MOST_GROUPS_AT_ONCE)


def _in_groups(interface: Interface, array: Array, tensor: Tensor) -> Array:
    axis = interface.stream.axes.get(tensor)
    groups = array.reshape(-1, tensor.shape[axis or 0], *array.shape[1:])
    return groups.swapaxes(1, axis + 2)[:, 0] if axis else groups


def activations(
    model: Model, wanted: Sequence[Tensor], samples: Selection, threads: int | None
) -> Iterator[tuple[Tensor, Array]]:
    """Batch by batch, the values of those tensors and of the model's inputs and outputs."""
    graph = model.graph
    computed = [tensor for tensor in wanted if tensor in graph.producers and tensor.size]
    outputs = tuple(dict.fromkeys([*graph.outputs, *computed]))
    probe = replace(model, graph=replace(graph, outputs=outputs))
    session, interface = Session(probe, threads), Interface(probe)
    # If an inner tensor has another first axis, a batch of the model is one sample of the probe.
    own = Interface(model)
    is_regrouped = interface.file_batch_size != own.file_batch_size
    for batch in samples.batches(groups_at_once(model)):
        if is_regrouped:
            pairs = zip(batch, graph.inputs, strict=True)
            batch = [_in_groups(own, array, tensor) for array, tensor in pairs]
        results = session.run(*batch)
        yield from zip((*graph.inputs, *outputs), (*batch, *results), strict=True)


def calibrate(model: Model, samples: Selection, threads: int | None) -> Bounds:
    reals = [tensor for tensor in model.graph.tensors if tensor.dtype == FLOAT32]
    bounds = {t: bounds_of(real_values(t) if t.is_constant else np.zeros(0)) for t in reals}
    for tensor, values in activations(model, reals, samples, threads):
        if tensor in bounds:
            bounds[tensor] = np.maximum(bounds[tensor], bounds_of(values))
    return bounds
