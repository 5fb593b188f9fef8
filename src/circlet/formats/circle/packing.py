"""From the schema's tables to bytes. What one FlatBuffer cannot hold goes behind it."""

from typing import Any

import flatbuffers

from circlet.errors import OutputError
from circlet.formats.circle.document import indices
from circlet.formats.circle.encoder import BUFFER_ALIGNMENT
from circlet.ir import Array

INLINE_LIMIT_BYTES = 2**31 - 2**26
"""For all buffers together. A FlatBuffer holds 2 GiB, and the tables need some of that."""
ALWAYS_INLINE_BYTES = 128
"""Shapes and axes stay where every tool looks for them."""
TABLE_ROOM_BYTES = 1 << 16


def _packed(root: Any, identifier: bytes) -> memoryview:
    sizes = [buffer.record.data.size for buffer in root.buffers if buffer.record.data is not None]
    try:
        # A builder that has to grow holds its content twice.
        builder = flatbuffers.Builder(sum(sizes) + sum(sizes) // 64 + TABLE_ROOM_BYTES)
        builder.Finish(root.Pack(builder), identifier)
    except flatbuffers.builder.BuilderSizeError:
        raise OutputError("the model's tables exceed the 2 GB that one FlatBuffer holds") from None
    except (TypeError, OverflowError) as error:  # as FlatBuffers reports a number out of range
        raise OutputError(f"a size or an option is too large for the format: {error}") from None
    return memoryview(builder.Bytes)[builder.Head() :]


def _to_move_out(root: Any) -> list[tuple[Any, Array]]:
    records = {
        i: each.record for i, each in enumerate(root.buffers) if each.record.data is not None
    }
    if sum(record.data.size for record in records.values()) <= INLINE_LIMIT_BYTES:
        return []
    metadata = {entry.buffer for entry in root.metadata or ()} | set(indices(root.metadataBuffer))
    return [
        (record, record.data)
        for index, record in records.items()
        if index not in metadata and record.data.size > ALWAYS_INLINE_BYTES
    ]


def pack(root: Any, identifier: bytes) -> list[bytes | memoryview]:
    outside = _to_move_out(root)
    if not outside:
        return [_packed(root, identifier)]
    # Any offset above 1 takes the same room, so a first pass finds where the FlatBuffer ends.
    for record, data in outside:
        record.data, record.offset, record.size = None, 2, data.size
    end = len(_packed(root, identifier))
    parts: list[bytes | memoryview] = []
    for record, data in outside:
        padding = -end % BUFFER_ALIGNMENT
        record.offset = end + padding
        end = record.offset + data.size
        parts += [bytes(padding), data.data]
    return [_packed(root, identifier), *parts]
