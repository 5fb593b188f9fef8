"""TFLite's external buffers: weights that lie in files beside the model.

Circle's schema lacks their tables, so the fields are read by their slots.
"""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from circlet.formats.circle import flatbuffer
from circlet.formats.circle.document import text
from circlet.formats.pieces import IDENTIFIERS
from circlet.ir import UINT8, Array
from circlet.ir.blocks import Content, read_or_map
from circlet.ops.registry import require
from circlet.support.errors import ModelError, UnsupportedError

GROUPS_SLOT, BUFFERS_SLOT = flatbuffer.EXTERNAL_BUFFER_SLOTS
TENSOR_ID_SLOT = 10
PLAIN_PACKINGS = ("", "unpacked")


class _Entry(NamedTuple):
    file: str
    offset: int
    length: int
    packing: str


def _field(table: Any, slot: int) -> int:
    """Where it lies in its table; 0 if it is left out."""
    return int(table.Offset(4 + 2 * slot))


def _number(table: Any, slot: int, kind: Any = number_types.Uint32Flags) -> int:
    offset = _field(table, slot)
    return int(table.Get(kind, table.Pos + offset)) if offset else 0


def _string(table: Any, slot: int) -> str:
    offset = _field(table, slot)
    return text(table.String(table.Pos + offset)) if offset else ""


def _tables(table: Any, slot: int) -> list[Any]:
    offset = _field(table, slot)
    if not offset:
        return []
    start, size = table.Vector(offset), flatbuffer.OFFSET_BYTES
    places = range(start, start + size * table.VectorLen(offset), size)
    return [Table(table.Bytes, table.Indirect(place)) for place in places]


def _entries(model: Any) -> dict[int, _Entry]:
    """By their ids."""
    files = [_string(group, 0) for group in _tables(model, GROUPS_SLOT)]
    entries = {}
    for table in _tables(model, BUFFERS_SLOT):
        group = _number(table, 1)
        require(group < len(files), f"it refers to external file {group}, but has {len(files)}")
        offset, length = (_number(table, slot, number_types.Uint64Flags) for slot in (2, 3))
        entries[_number(table, 0)] = _Entry(files[group], offset, length, _string(table, 4))
    return entries


def _external_tensors(content: Content, root: Any) -> list[tuple[Any, _Entry]]:
    model = flatbuffer.strict_model_table(content)
    entries, found = _entries(model._tab), []
    for number, subgraph in enumerate(root.subgraphs if entries else ()):
        table = model.Subgraphs(number)
        for index, record in enumerate(subgraph.tensors or ()):
            if key := _number(table.Tensors(index)._tab, TENSOR_ID_SLOT):
                require(key in entries, f"it lacks the external buffer of {text(record.name)!r}")
                found.append((record, entries[key]))
    return found


def _read(folder: Path | None, name: str, mapped: bool | None) -> tuple[Path, Content]:
    subject = f"its external buffers are in {name!r}"
    if folder is None:
        raise UnsupportedError(f"{subject}; unpack the model and that file into one folder")
    try:
        path = folder / name
        if not path.is_file():
            raise UnsupportedError(f"{subject}, but there is no such file in its folder")
        if not path.resolve().is_relative_to(folder.resolve()):
            raise UnsupportedError(f"{subject}, which lies outside its folder")
        return path, read_or_map(path, mapped)
    except OSError as error:
        raise UnsupportedError(f"{subject}, which cannot be read: {error.strerror}") from None


def take_in(
    content: Content,
    root: Any,
    buffers: list[Array | None],
    folder: Path | None,
    mapped: bool | None,
) -> dict[str, int]:
    """Appends them to `buffers`, and points their tensors there. Gives the sizes of the files."""
    if content[4:8] != IDENTIFIERS["tflite"]:
        return {}
    try:
        tensors = _external_tensors(content, root)
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        raise ModelError("its list of external buffers lies outside the file") from None
    names = dict.fromkeys(entry.file for _, entry in tensors)
    files = {name: _read(folder, name, mapped) for name in names}
    for record, entry in tensors:
        if entry.packing not in PLAIN_PACKINGS:
            raise UnsupportedError(f"its external buffers have the packing {entry.packing!r}")
        _, data = files[entry.file]
        require(entry.offset + entry.length <= len(data), f"{entry.file!r} is truncated")
        buffers.append(np.frombuffer(data, UINT8, entry.length, entry.offset))
        # Circle's schema took the id for a kind of compression.
        record.buffer, record.compressionType = len(buffers) - 1, 0
    return {str(path): len(data) for path, data in files.values()}
