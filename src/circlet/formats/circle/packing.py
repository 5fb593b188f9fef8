"""From the schema's tables to bytes. What one FlatBuffer cannot hold goes behind it."""

import struct
from typing import Any

import flatbuffers
import numpy as np
from circle_schema import circle

from circlet.errors import OutputError
from circlet.formats.circle.document import indices
from circlet.formats.circle.encoder import BUFFER_ALIGNMENT
from circlet.ir import Array

FLATBUFFER_LIMIT_BYTES = 2**31
INLINE_LIMIT_BYTES = FLATBUFFER_LIMIT_BYTES - 2**26
"""For all buffers together. A FlatBuffer holds 2 GiB, and the tables need some of that."""
ALWAYS_INLINE_BYTES = 128
"""Shapes and axes stay where every tool looks for them."""
BUILT_IN_BYTES = 4096
TABLE_ROOM_BYTES = 1 << 16
OFFSET = struct.Struct("<I")
DATA_SLOT = 4
"""Where a Buffer's vtable lists its first field."""
TOO_LARGE = "the model's tables exceed the 2 GB that one FlatBuffer holds"

Parts = list[bytes | memoryview]


def _packed(root: Any, identifier: bytes) -> memoryview:
    sizes = [data.size for data in _buffers_over(root, 0).values()]
    try:
        # A builder that has to grow holds its content twice.
        builder = flatbuffers.Builder(sum(sizes) + sum(sizes) // 64 + TABLE_ROOM_BYTES)
        builder.Finish(root.Pack(builder), identifier)
    except flatbuffers.builder.BuilderSizeError:
        raise OutputError(TOO_LARGE) from None
    except (TypeError, OverflowError) as error:  # as FlatBuffers reports a number out of range
        raise OutputError(f"a size or an option is too large for the format: {error}") from None
    return memoryview(builder.Bytes)[builder.Head() :]


def _buffers_over(root: Any, size: int) -> dict[int, Array]:
    arrays = {index: buffer.record.data for index, buffer in enumerate(root.buffers)}
    return {index: data for index, data in arrays.items() if data is not None and data.size > size}


def _as_one_flatbuffer(root: Any, identifier: bytes) -> Parts:
    """The builder would copy the large vectors, so they follow what it builds, as views."""
    large = _buffers_over(root, BUILT_IN_BYTES)
    for index in large:
        root.buffers[index].record.data = np.zeros(1, np.uint8)
    tables = _packed(root, identifier)
    parts: Parts = [tables]
    model, end = circle.Model.Model.GetRootAs(tables), len(tables)
    for index, data in large.items():
        padding = -(end + OFFSET.size) % BUFFER_ALIGNMENT
        table = model.Buffers(index)._tab
        field = table.Pos + table.Offset(DATA_SLOT)
        OFFSET.pack_into(tables, field, end + padding - field)
        parts += [bytes(padding) + OFFSET.pack(data.size), data.data]
        end += padding + OFFSET.size + data.size
    if end >= FLATBUFFER_LIMIT_BYTES:
        raise OutputError(TOO_LARGE)
    return parts


def _with_buffers_behind(root: Any, identifier: bytes) -> Parts:
    metadata = {entry.buffer for entry in root.metadata or ()} | set(indices(root.metadataBuffer))
    large = _buffers_over(root, ALWAYS_INLINE_BYTES)
    outside = [(root.buffers[i].record, data) for i, data in large.items() if i not in metadata]
    # Any offset above 1 takes the same room, so a first pass finds where the FlatBuffer ends.
    for record, data in outside:
        record.data, record.offset, record.size = None, 2, data.size
    end = len(_packed(root, identifier))
    parts: Parts = []
    for record, data in outside:
        padding = -end % BUFFER_ALIGNMENT
        record.offset = end + padding
        end = record.offset + data.size
        parts += [bytes(padding), data.data]
    return [_packed(root, identifier), *parts]


def pack(root: Any, identifier: bytes) -> Parts:
    fits = sum(data.size for data in _buffers_over(root, 0).values()) <= INLINE_LIMIT_BYTES
    return _as_one_flatbuffer(root, identifier) if fits else _with_buffers_behind(root, identifier)
