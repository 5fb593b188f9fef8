"""New metadata for a file that is too new to be encoded anew.

A FlatBuffer's offsets are relative and point forward. So a new root, put in front of the old bytes,
can use all the old tables without knowing what they hold.
"""

import flatbuffers
import numpy as np

from circlet.formats.circle import schema
from circlet.formats.circle.archive import with_archive
from circlet.formats.circle.card import encoded, source_records, updated_records
from circlet.formats.circle.document import Document
from circlet.formats.circle.encoder import INLINE_LIMIT_BYTES
from circlet.formats.circle.flatbuffer import find_unknown_fields
from circlet.formats.pieces import Pieces
from circlet.formats.slot_tables import SlotTable, table_vector
from circlet.ir import Model

VERSION, BUFFERS, METADATA, SLOTS = 0, 4, 6, 8
"""Of the Model table. All its other fields are offsets too."""
ALIGNMENT = 64
"""The old bytes move by a multiple of it."""


def _can_move(document: Document) -> bool:
    """Not if anything is found by its distance from the file's start."""
    root = document.root
    operators = (op for subgraph in root.subgraphs for op in subgraph.operators or ())
    places = [op.largeCustomOptionsOffset for op in operators]
    places += [buffer.offset for buffer in root.buffers or ()]
    return max(places, default=0) <= 1 and len(document.content) <= INLINE_LIMIT_BYTES


def _prefix(document: Document, stale: set[bytes], added: dict[bytes, bytes]) -> bytes:
    # A builder counts its offsets back from its end, so those of the old tables are negative.
    builder, old = flatbuffers.Builder(), SlotTable.at(document.content)
    builder.Prep(ALIGNMENT, 0)
    fields = {slot: -old.target(slot) for slot in range(VERSION + 1, SLOTS) if old.has(slot)}
    buffers = [-table.position for table in old.children(BUFFERS)]
    buffers = buffers or [schema.new_record("Buffer").Pack(builder)]  # the first stands for none
    listed = zip(old.children(METADATA), document.root.metadata or (), strict=True)
    entries = [-table.position for table, entry in listed if entry.name not in stale]
    for name, payload in added.items():
        buffer, entry = schema.new_record("Buffer"), schema.new_record("Metadata")
        buffer.data, entry.name, entry.buffer = np.frombuffer(payload, np.uint8), name, len(buffers)
        buffers.append(buffer.Pack(builder))
        entries.append(entry.Pack(builder))
    fields |= {BUFFERS: table_vector(builder, buffers), METADATA: table_vector(builder, entries)}
    builder.StartObject(SLOTS)
    builder.PrependUint32Slot(VERSION, document.root.version, 0)
    for slot, offset in fields.items():
        builder.PrependUOffsetTRelative(offset)
        builder.Slot(slot)
    builder.Finish(builder.EndObject(), document.content[4:8])
    return bytes(builder.Output())


def with_new_card(
    model: Model, document: Document, patched: Pieces, format_name: str
) -> Pieces | None:
    """None if the root itself has unknown fields, or the old bytes must stay where they are."""
    if "Model" in find_unknown_fields(document.content) or not _can_move(document):
        return None
    old = source_records(model)
    new = updated_records(model, old, format_name)
    stale = {encoded(name) for name, _ in old.entries.items() - new.entries.items()}
    added = {encoded(k): v for k, v in new.entries.items() if old.entries.get(k) != v}
    parts = [_prefix(document, stale, added), *patched.parts]
    return with_archive(parts, document.content, old.files, new.files)
