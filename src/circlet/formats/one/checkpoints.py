"""onert's and onert-micro's checkpoints, which share one frame.

A header, a section of weights, for Adam one each of m and v, and a footer. A section is a table of
offsets from the start of the file, then raw tensors. No names, shapes or checksum are stored.

onert stores every constant in use, frozen or not. Their order is that of a libstdc++ unordered_map,
keyed by tensor index, after the copies that onert makes while it compiles. They are replayed here.

onert-micro stores the trained layers' weights, by tensor index. Its Adam works on the sum of a
batch's gradients, so its moments are rescaled on the way in and out.
"""

import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from circlet.formats.checkpoints.snapshot import CheckpointSpec, Snapshot
from circlet.formats.circle import numbered_tensors
from circlet.ir import FLOAT32, Array, Tensor
from circlet.ir.blocks import Buffer, Content, Store, byte_blocks, holds_everywhere
from circlet.ir.storage import same_bytes, stored_values
from circlet.support.errors import CheckpointError, DamagedCheckpointError

MAGIC = struct.pack("<H", 429)
SCHEMA = 1
HEADER = struct.Struct("<2sBx4I")
FOOTER = struct.Struct("<2I")
OFFSET_BYTES = 4
ADAM_MOMENTS = ("m", "v")

BUCKET_COUNTS = (13, 29, 59, 127, 257, 541, 1109, 2357, 5087, 10273, 20753, 42043, 85229)

TRAINED_OPERATORS = ("FULLY_CONNECTED", "CONV_2D", "GRU")


class Section(NamedTuple):
    offsets: Sequence[int]
    start: int
    """Of the tensors' bytes."""
    end: int


class File(NamedTuple):
    content: Content
    sections: list[Section]
    step: int
    epoch: int

    def entries(self, section: Section, order: Sequence[int]) -> dict[int, memoryview]:
        """Each slot's bytes, given the order in which the slots' tensors lie."""
        bounds = [*(section.offsets[slot] for slot in order), section.end]
        if bounds[0] != section.start or bounds != sorted(bounds):
            raise DamagedCheckpointError("its table of offsets is damaged")
        content = memoryview(self.content)
        return {slot: content[bounds[i] : bounds[i + 1]] for i, slot in enumerate(order)}


def _parse(content: Content) -> File:
    if len(content) < HEADER.size + FOOTER.size:
        raise DamagedCheckpointError("it is truncated")
    _, schema, first, second, footer, count = HEADER.unpack_from(content)
    if schema != SCHEMA:
        raise CheckpointError(f"it has ONE's schema {schema}, newer than the {SCHEMA} known here")
    if footer != len(content) - FOOTER.size:
        raise DamagedCheckpointError(
            f"it is truncated or damaged: it has {len(content):,} bytes, but its header says "
            f"{footer + FOOTER.size:,}"
        )
    if not second and first not in (0, footer):
        raise DamagedCheckpointError("its header is damaged")
    starts = [HEADER.size, first, second] if second else [HEADER.size]
    sections = []
    for start, end in zip(starts, [*starts[1:], footer], strict=True):
        if not HEADER.size <= start <= start + OFFSET_BYTES * count <= end <= footer:
            raise DamagedCheckpointError("its header is damaged")
        offsets = struct.unpack_from(f"<{count}I", content, start)
        sections.append(Section(offsets, start + OFFSET_BYTES * count, end))
    return File(content, sections, *FOOTER.unpack_from(content, footer))


def _write_sections(
    file: BinaryIO,
    sections: Sequence[Mapping[int, Array]],
    slots: int,
    counters: tuple[int, int],
    points_past: bool,
) -> None:
    """`sections` give slots' values in file order; the other slots get the offset 0.

    `counters` are the step and the epoch. With `points_past`, a file without moments names the
    footer as the start of m, as onert's does.
    """
    body: list[Buffer] = []
    starts, end = [], HEADER.size
    try:
        for entries in sections:
            starts.append(end)
            offsets, end = [0] * slots, end + OFFSET_BYTES * slots
            for slot, values in entries.items():
                offsets[slot] = end
                end += values.nbytes
            body += [struct.pack(f"<{slots}I", *offsets), *entries.values()]
        moments = starts[1:] or [end if points_past else 0, 0]
        header, footer = HEADER.pack(MAGIC, SCHEMA, *moments, end, slots), FOOTER.pack(*counters)
    except struct.error:
        raise CheckpointError("the format is limited to 4 GiB and 2^32 steps") from None
    file.writelines(byte_blocks(header, *body, footer))


def tensor_numbers(spec: CheckpointSpec) -> tuple[dict[Tensor, int], int]:
    """Each tensor's index in the model's Circle file, and how many that has."""
    if parts := [tensor for tensor in spec.stored if not tensor.is_constant]:
        raise CheckpointError(f"ONE's checkpoints hold whole weights, and {parts[0].name!r} is not")
    if narrow := [tensor for tensor in spec.trained if tensor.dtype != FLOAT32]:
        raise CheckpointError(
            f"ONE trains float32 weights, but {narrow[0].name!r} is {narrow[0].dtype}"
        )
    if set(spec.moments) not in (set(), set(ADAM_MOMENTS)):
        raise CheckpointError("ONE's checkpoints have no place for SGD's momentum")
    numbers = numbered_tensors(spec.model)
    return numbers, len(numbers)


def check_size(tensor: Tensor, data: memoryview) -> None:
    if len(data) != tensor.nbytes:
        raise CheckpointError(
            f"it is another model's: it has {len(data):,} bytes where {tensor.name!r} needs "
            f"{tensor.nbytes:,}"
        )


def as_array(tensor: Tensor, data: memoryview) -> Array:
    check_size(tensor, data)
    return np.frombuffer(data, FLOAT32).reshape(tensor.shape)


def check_frozen(tensor: Tensor, data: memoryview) -> None:
    check_size(tensor, data)
    if not same_bytes(np.frombuffer(data, np.uint8), stored_values(tensor)):
        raise CheckpointError(
            f"its {tensor.name!r} differs from the model's, which this trainer does not train; it "
            "is another model's, or was made with another `trainable`"
        )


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


def _ordered_constants(spec: CheckpointSpec) -> list[Tensor]:
    graph = spec.model.graph
    numbers, count = tensor_numbers(spec)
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


def write_onert(file: BinaryIO, snapshot: Snapshot, spec: CheckpointSpec) -> None:
    tensors = _ordered_constants(spec)
    groups = [snapshot.weights, *(snapshot.moments[name] for name in spec.moments)]
    sections: list[dict[int, Array]] = [{} for _ in groups]
    for slot, tensor in enumerate(tensors):
        for group, section in zip(groups, sections, strict=True):
            if tensor.name in group:
                section[slot] = group[tensor.name]
            else:
                section[slot] = stored_values(tensor) if group is snapshot.weights else np.empty(0)
    _write_sections(file, sections, len(tensors), (snapshot.step, 0), points_past=True)


def _decode_onert(file: File, spec: CheckpointSpec) -> Snapshot:
    tensors = _ordered_constants(spec)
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
        check_size(tensor, data)
    trained = set(spec.trained)
    for tensor in (tensor for tensor in tensors if tensor not in trained):
        check_frozen(tensor, stored[tensor])
    names = ADAM_MOMENTS if stored_moments else ()
    spec.check_optimizer("adam" if names else "sgd", names, must_match=False)

    moments = {}
    for name, entries in zip(names, stored_moments, strict=True):
        spec.check_trained([tensor.name for tensor, data in entries.items() if data])
        moments[name] = {t.name: as_array(t, entries[t]) for t in spec.trained}
    weights = {tensor.name: as_array(tensor, stored[tensor]) for tensor in spec.trained}
    return Snapshot(weights, moments, file.step)


def _moment_scales(spec: CheckpointSpec) -> dict[str, np.float32]:
    return {"m": np.float32(spec.averaged_over), "v": np.float32(spec.averaged_over**2)}


def _saved_tensors(spec: CheckpointSpec) -> list[Tensor]:
    """Last operator first. onert-micro expects every layer from the first trained one on."""
    nodes, trained = spec.model.graph.nodes, set(spec.trained)
    first = next(index for index, node in enumerate(nodes) if trained & set(node.inputs))
    saved = [
        tensor
        for node in reversed(nodes[first:])
        for tensor in node.operands
        if tensor in trained or (tensor.is_constant and node.op in TRAINED_OPERATORS)
    ]
    return list(dict.fromkeys(saved))


def _scaled(
    moments: Mapping[str, Array], scaling: Callable[[Array, np.float32], Array], scale: np.float32
) -> dict[str, Array]:
    store = Store(moment.nbytes for moment in moments.values())
    with np.errstate(over="ignore", invalid="ignore"):  # the callers check
        return {
            name: store.computed(scaling, FLOAT32, moment, np.asarray(scale))
            for name, moment in moments.items()
        }


def _zeros_like(tensor: Tensor) -> Array:
    return np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)


def write_onert_micro(file: BinaryIO, snapshot: Snapshot, spec: CheckpointSpec) -> None:
    numbers, count = tensor_numbers(spec)
    tensors, weights = _saved_tensors(spec), snapshot.weights
    sections = [{numbers[t]: weights.get(t.name, stored_values(t)) for t in tensors}]
    # Before its first step onert-micro's Adam has no moments.
    if spec.moments and snapshot.step:
        for kind, scale in _moment_scales(spec).items():
            scaled = _scaled(snapshot.moments[kind], np.multiply, scale)
            for name, moment in scaled.items():
                if not holds_everywhere(np.isfinite, moment):
                    raise CheckpointError(
                        f"the moments of {name!r} are too large for onert-micro's format"
                    )
            sections.append({numbers[t]: scaled.get(t.name, _zeros_like(t)) for t in tensors})
    _write_sections(file, sections, count, (snapshot.step, snapshot.epoch), points_past=False)


def _entries(file: File, section: Section) -> dict[int, memoryview]:
    present = [index for index, offset in enumerate(section.offsets) if offset]
    return file.entries(section, sorted(present, key=section.offsets.__getitem__))


def _decode_onert_micro(file: File, spec: CheckpointSpec) -> Snapshot:
    numbers, count = tensor_numbers(spec)
    constants = {index: tensor for tensor, index in numbers.items() if tensor.is_constant}
    stored, *stored_moments = (_entries(file, section) for section in file.sections)
    if len(file.sections[0].offsets) != count or not stored.keys() <= constants.keys():
        raise CheckpointError("it is another model's: its tensors are not this model's constants")
    trained = {numbers[tensor]: tensor for tensor in spec.trained}
    for index, data in stored.items():
        check = check_size if index in trained else check_frozen
        check(constants[index], data)
    spec.check_trained([tensor.name for index, tensor in trained.items() if index in stored])
    weights = {tensor.name: as_array(tensor, stored[i]) for i, tensor in trained.items()}

    if not stored_moments and spec.moments and file.step == 0:
        zeros = {tensor.name: _zeros_like(tensor) for tensor in spec.trained}
        return Snapshot(weights, dict.fromkeys(spec.moments, zeros), 0, file.epoch)
    names = ADAM_MOMENTS if stored_moments else ()
    spec.check_optimizer("adam" if names else "sgd", names, must_match=False)
    moments = {}
    for name, entries in zip(names, stored_moments, strict=True):
        if entries.keys() != stored.keys():
            raise DamagedCheckpointError(f"its moment {name} is not for the tensors it stores")
        scale = _moment_scales(spec)[name]
        arrays = {t.name: as_array(t, entries[i]) for i, t in trained.items()}
        moments[name] = _scaled(arrays, np.divide, scale)
    return Snapshot(weights, moments, file.step, file.epoch)


def is_checkpoint(content: Content) -> bool:
    return content[: len(MAGIC)] == MAGIC


def decode(content: Content, spec: CheckpointSpec) -> Snapshot:
    file = _parse(content)
    # onert stores every tensor that it counts, while onert-micro counts all there are.
    is_micro = 0 in file.sections[0].offsets
    return _decode_onert_micro(file, spec) if is_micro else _decode_onert(file, spec)
