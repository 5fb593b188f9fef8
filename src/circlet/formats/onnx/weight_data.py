"""Weights' bytes outside ONNX's messages: in data files, or lifted out to spare protobuf a copy.

While a weight is out, a ticket stands in its tensor's `raw_data`.
"""

import contextlib
import glob
import logging
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlet.formats.onnx.document import Apart
from circlet.formats.onnx.messages import ModelProto, TensorProto
from circlet.formats.onnx.protos import TYPES, all_tensors, stored_tensors
from circlet.ir import Array
from circlet.ir.blocks import (
    MAPPED_AROUND_BYTES,
    Buffer,
    Content,
    Store,
    blocks_from,
    byte_blocks,
    open_unchanging,
    release,
)
from circlet.support.errors import ModelError
from circlet.support.files import atomic_write, sync
from circlet.support.text import first_few

LARGE_BYTES = 16 * 1024
TICKET_BYTES = 16

# Field numbers, in ModelProto, GraphProto, NodeProto, AttributeProto and TensorProto.
GRAPH = 7
NODE, INITIALIZER = 1, 5
ATTRIBUTE = 5
TENSOR, SUBGRAPH = 5, 6
FLOAT_DATA, RAW_DATA = 4, 9

Route = Mapping[int, Any]
"""The fields to go into, each with the route from there. A tensor has an empty one."""
IN_GRAPH: dict[int, Route] = {INITIALIZER: {}}
IN_GRAPH[NODE] = {ATTRIBUTE: {TENSOR: {}, SUBGRAPH: IN_GRAPH}}
TO_WEIGHTS: Route = {GRAPH: IN_GRAPH}
Parts = list[bytes | memoryview]

VARINT, DELIMITED = 0, 2
FIXED_SIZES = {1: 8, 5: 4}
LONGEST_VARINT = 10

ALIGNMENT = 4096  # lets a runtime map each tensor
DIGEST_LENGTH = 12
OFFLINE_SUFFIX = ".offline"
"""Of the file that a skeleton names for its weights. It is never written."""

log = logging.getLogger("circlet")


class _Field(NamedTuple):
    number: int
    kind: int
    whole: memoryview
    payload: memoryview


class Lifted(NamedTuple):
    data: memoryview
    is_float_data: bool
    """Packed floats have the bytes that `raw_data` would have, if the tensor is float32."""


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count, byte in enumerate(message[start : start + LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("a number does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _fields(message: memoryview) -> Iterator[_Field]:
    start = released = 0
    while start < len(message):
        if start - released > MAPPED_AROUND_BYTES:
            release(message[released:start])
            released = start
        tag, begin = _read_varint(message, start)
        number, kind = divmod(tag, 8)
        if kind == VARINT:
            end = _read_varint(message, begin)[1]
        elif kind == DELIMITED:
            length, begin = _read_varint(message, begin)
            end = begin + length
        else:
            end = begin + FIXED_SIZES[kind]
        if end > len(message):
            raise ValueError("a field is cut off")
        yield _Field(number, kind, message[start:end], message[begin:end])
        start = end


def _delimited(number: int, payload: Parts) -> Parts:
    return [_varint(number * 8 + DELIMITED) + _varint(sum(map(len, payload))), *payload]


def _with_data_changed(
    message: memoryview, route: Route, shortest: int, change: Callable[[_Field], Parts | None]
) -> Parts:
    """`change` may give other bytes for a tensor's data, if it has at least `shortest`."""
    if not route:
        fields = list(_fields(message))
        data = [field for field in fields if field.number in (FLOAT_DATA, RAW_DATA)]
        new = change(data[0]) if len(data) == 1 and len(data[0].payload) >= shortest else None
        if new is None:
            return [bytes(message)]
        parts: Parts = []
        for field in fields:
            parts += _delimited(RAW_DATA, new) if field is data[0] else [bytes(field.whole)]
        return parts
    parts = []
    for field in _fields(message):
        if field.kind == DELIMITED and field.number in route and len(field.payload) >= shortest:
            inner = _with_data_changed(field.payload, route[field.number], shortest, change)
            parts += _delimited(field.number, inner)
        else:
            parts.append(bytes(field.whole))
    return parts


def new_ticket() -> bytes:
    return os.urandom(TICKET_BYTES)


def lift_weights(content: Content) -> tuple[bytes, dict[bytes, Lifted]]:
    """The model with tickets for its large weights, and the weights by their tickets.

    Raises ValueError or KeyError for bytes that are no protobuf message.
    """
    lifted = {}

    def lift(field: _Field) -> Parts:
        ticket = new_ticket()
        lifted[ticket] = Lifted(field.payload, field.number == FLOAT_DATA)
        return [ticket]

    return b"".join(_with_data_changed(memoryview(content), TO_WEIGHTS, LARGE_BYTES, lift)), lifted


def with_weights(model: bytes, weights: Mapping[bytes, memoryview]) -> Parts:
    """The file's bytes, with each ticket exchanged for a view of its weight."""

    def exchange(field: _Field) -> Parts | None:
        weight = weights.get(bytes(field.payload))
        return None if weight is None else [weight]

    return _with_data_changed(memoryview(model), TO_WEIGHTS, TICKET_BYTES, exchange)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _is_cached_with(model_path: Path, link: Path) -> bool:
    """Whether both are links from a snapshot in Hugging Face's cache to that repository's blobs."""
    blobs = Path(os.path.realpath(model_path)).parent
    folder = Path(os.path.realpath(model_path.parent))
    return (
        blobs.name == "blobs"
        and folder.is_relative_to(blobs.with_name("snapshots"))
        and Path(os.path.realpath(link.parent)).is_relative_to(folder)
        and Path(os.path.realpath(link)).parent == blobs
    )


def _file_inside(model_path: Path, tensor: TensorProto) -> Path:
    folder = model_path.parent
    location, subject = _entries(tensor).get("location"), f"tensor {tensor.name!r}"
    if not isinstance(location, str) or not location or "\0" in location:
        raise ModelError(f"{subject} names no file for its external data")
    path = Path(os.path.realpath(folder / location))
    is_inside = path.is_relative_to(os.path.realpath(folder))
    is_its_own = is_inside or _is_cached_with(model_path, folder / location)
    if Path(location).is_absolute() or not is_its_own:
        raise ModelError(
            f"{subject} keeps its data in {location!r}, which is outside the model's folder; "
            "copy the file there"
        )
    return path


def _read_files(paths: Collection[Path], mapped: bool | None) -> dict[Path, Array]:
    """Their size together decides whether they are mapped: some models have one for each tensor."""
    sizes = {path: path.stat().st_size for path in paths}
    store, contents = Store(sizes.values(), mapped, next(iter(paths), None)), {}
    for path, size in sizes.items():
        with open_unchanging(path) as (file, _):
            contents[path] = store.add(blocks_from(file, size), (size,), np.uint8)
    return contents


def _part_for(tensor: TensorProto, content: Array, path: Path) -> Array:
    entries, subject = _entries(tensor), f"tensor {tensor.name!r}"
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", content.size - offset))
    except ValueError:
        raise ModelError(f"the offset or length of {subject} is not a number") from None
    if min(offset, length) < 0 or offset + length > content.size:
        raise ModelError(f"{path.name} is too short for {subject}")
    return content[offset : offset + length]


def bring_in(
    model: ModelProto, apart: Apart, model_path: Path, mapped: bool | None
) -> tuple[str, ...]:
    """Find all external data. Large weights, and those whose file is absent, are put `apart`.

    The `external_data` entries of what was found stay, to mark what goes out again. Returns the
    files that were read.
    """
    stored, absent, outside = stored_tensors(model.graph), set(), []
    names = {id(tensor): name for name, tensor in stored.items()}
    for tensor in all_tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            outside.append((tensor, _file_inside(model_path, tensor)))
        else:
            tensor.ClearField("external_data")
    try:
        contents = _read_files({path for _, path in outside if path.is_file()}, mapped)
    except OSError as error:
        subject = error.filename or "its external data"
        raise ModelError(f"cannot read {subject}: {error.strerror}") from None
    for tensor, path in outside:
        data = _part_for(tensor, contents[path], path) if path in contents else None
        name = names.get(id(tensor))
        tensor.ClearField("data_location")
        if data is None:
            location = _entries(tensor)["location"]
            if name is None or tensor.data_type not in TYPES:
                raise ModelError(
                    f"tensor {tensor.name!r} keeps its data in {location!r}, which is missing"
                )
            absent.add(location)
            tensor.ClearField("external_data")
            apart[name] = None
        elif name is not None and data.size >= LARGE_BYTES:
            apart[name] = data
        else:
            tensor.raw_data = b"".join(byte_blocks(data))
    if unexpected := sorted(each for each in absent if not each.endswith(OFFLINE_SUFFIX)):
        missing = model_path.parent / unexpected[0]
        log.warning("%s is missing, so the weights in it are offline", missing)
    return tuple(map(str, contents))


def _point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def mark_offline(tensors: Sequence[TensorProto], path: Path) -> None:
    offset = 0
    for tensor in tensors:
        length = math.prod(tensor.dims) * TYPES[tensor.data_type].itemsize
        _point_at(tensor, path.name + OFFLINE_SUFFIX, offset, length)
        offset += length + -length % ALIGNMENT


def _name_for(digest: str, path: Path) -> Path:
    """A free one, or that of a file with this very content."""
    import hashlib  # with OpenSSL, it takes 3 MiB

    for length in range(DIGEST_LENGTH, len(digest)):
        candidate = path.with_name(f"{path.name}.{digest[:length]}.data")
        if not os.path.lexists(candidate):
            break
        with contextlib.suppress(OSError), candidate.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == digest:
                break
    return candidate


@contextlib.contextmanager
def writing_out(tensors: Sequence[tuple[TensorProto, Array]], path: Path) -> Iterator[None]:
    """Point these tensors at one file beside `path`, which appears if the block succeeds.

    The name follows from the content. So no save takes its data from another model, such as a
    copy of the one that it replaces, and no crash can pair one model with another's weights.
    """
    if not tensors:
        yield
        return
    import hashlib

    parts: list[Buffer] = []
    offsets, end, digest = [], 0, hashlib.sha256()
    for _, data in tensors:
        offsets.append(end + -end % ALIGNMENT)
        parts += [bytes(offsets[-1] - end), data]
        end = offsets[-1] + data.size
    for block in byte_blocks(*parts):
        digest.update(block)
    data_file = _name_for(digest.hexdigest(), path)
    for (tensor, data), offset in zip(tensors, offsets, strict=True):
        _point_at(tensor, data_file.name, offset, data.size)
    earlier = sorted(set(path.parent.glob(f"{glob.escape(path.name)}.*.data")) - {data_file})
    if earlier:
        names = first_few([each.name for each in earlier])
        log.info("Keeping %s, which a copy of an earlier %s may need", names, path.name)
    if data_file.exists():
        yield
        return
    with atomic_write(data_file, like=path) as file:
        file.writelines(byte_blocks(*parts))
        sync(file)
        yield
