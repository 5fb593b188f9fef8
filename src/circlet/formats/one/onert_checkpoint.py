"""onert's checkpoint. It holds every constant in use, frozen or not, in an order of onert's own.

It is the iteration order of a libstdc++ unordered_map, keyed by tensor index, after the copies
that onert makes while it compiles. This module replays them.
"""

from collections.abc import Collection, Iterable
from typing import BinaryIO

import numpy as np

from circlet.formats.checkpoints.snapshot import Snapshot, Subject
from circlet.formats.one import checkpoint_frame as layout
from circlet.ir import Array, Tensor
from circlet.ir.storage import stored_values
from circlet.support.errors import CheckpointError

BUCKET_COUNTS = (13, 29, 59, 127, 257, 541, 1109, 2357, 5087, 10273, 20753, 42043, 85229)


class _HashTable:
    """Keys of one bucket lie together. A new key goes before them, a new bucket before all."""

    def __init__(self, keys: Iterable[int] = ()) -> None:
        self._buckets: dict[int, list[int]] = {}
        self._size = self._growths = 0
        for key in keys:
            self.insert(key)

    def in_order(self) -> list[int]:
        return [key for bucket in reversed(self._buckets.values()) for key in reversed(bucket)]

    def _place(self, key: int) -> None:
        self._buckets.setdefault(key % BUCKET_COUNTS[self._growths], []).append(key)

    def insert(self, key: int) -> None:
        if self._size == BUCKET_COUNTS[self._growths]:
            if self._size == BUCKET_COUNTS[-1]:
                raise CheckpointError("onert's tensor order is not known for so many tensors")
            old_keys, self._buckets = self.in_order(), {}
            self._growths += 1
            for old in old_keys:
                self._place(old)
        self._place(key)
        self._size += 1


def checkpoint_order(
    count: int,
    used: Collection[int],
    constants: Collection[int],
    inputs: Collection[int],
    output: int,
) -> list[int]:
    """The indices of the constants, for a graph of `count` tensors of which `used` are in use."""
    expected, loss = count, count + 1
    table = _HashTable(key for key in _HashTable(range(count)).in_order() if key in used)
    table.insert(expected)
    table.insert(loss)

    # Each tensor at the graph's border gets a twin.
    table = _HashTable(table.in_order())
    border = [key for key in table.in_order() if key in (*inputs, expected, output)]
    twins = {key: loss + 1 + position for position, key in enumerate(border)}
    for twin in twins.values():
        table.insert(twin)

    outside = {*inputs, expected, twins[output]}
    table = _HashTable(_HashTable(key for key in table.in_order() if key not in outside).in_order())
    return _HashTable(key for key in table.in_order() if key in constants).in_order()


def _ordered_constants(subject: Subject) -> list[Tensor]:
    graph = subject.model.graph
    numbers, count = layout.tensor_numbers(subject)
    if len(graph.outputs) != 1 or graph.outputs[0] not in graph.producers:
        raise CheckpointError("onert trains only models with one computed output")
    constants = {numbers[t]: t for t in graph.tensors if t.is_constant}
    for tensor in constants.values():
        if len(graph.consumers[tensor]) > 1:
            raise CheckpointError(
                f"several operators share the constant {tensor.name!r}; onert unties such a "
                "constant, and the order of its tensors cannot then be established"
            )
    used = {numbers[tensor] for tensor in graph.tensors}
    inputs = [numbers[tensor] for tensor in graph.inputs]
    order = checkpoint_order(count, used, constants, inputs, numbers[graph.outputs[0]])
    return [constants[index] for index in order]


def write(file: BinaryIO, snapshot: Snapshot, subject: Subject) -> None:
    tensors = _ordered_constants(subject)
    groups = [snapshot.weights, *(snapshot.moments[name] for name in subject.moments)]
    sections: list[dict[int, Array]] = [{} for _ in groups]
    for slot, tensor in enumerate(tensors):
        for group, section in zip(groups, sections, strict=True):
            if tensor.name in group:
                section[slot] = group[tensor.name]
            else:
                section[slot] = stored_values(tensor) if group is snapshot.weights else np.empty(0)
    layout.write(file, sections, len(tensors), (snapshot.step, 0), points_past=True)


def decode(file: layout.File, subject: Subject) -> Snapshot:
    tensors = _ordered_constants(subject)
    if len(file.sections[0].offsets) != len(tensors):
        raise CheckpointError(
            f"it is another model's: it has {len(file.sections[0].offsets)} tensors, and the "
            f"model {len(tensors)}"
        )
    stored, *stored_moments = (
        dict(zip(tensors, file.entries(section, range(len(tensors))).values(), strict=True))
        for section in file.sections
    )
    # Sizes and frozen bytes are the only evidence that the order is right.
    for tensor, data in stored.items():
        layout.check_size(tensor, data)
    trained = set(subject.trained)
    for tensor in (tensor for tensor in tensors if tensor not in trained):
        layout.check_frozen(tensor, stored[tensor])
    names = layout.ADAM_MOMENTS if stored_moments else ()
    subject.check_optimizer("adam" if names else "sgd", names, must_match=False)

    moments = {}
    for name, entries in zip(names, stored_moments, strict=True):
        subject.check_trained([tensor.name for tensor, data in entries.items() if data])
        moments[name] = {t.name: layout.as_array(t, entries[t]) for t in subject.trained}
    weights = {tensor.name: layout.as_array(tensor, stored[tensor]) for tensor in subject.trained}
    return Snapshot(weights, moments, file.step)
