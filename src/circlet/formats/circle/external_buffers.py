"""TFLite's external buffers: weights that lie in files beside the model.

Circle's schema lacks their tables, so the fields are read by their slots.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlet.formats.circle import flatbuffer
from circlet.formats.circle.document import text
from circlet.formats.pieces import IDENTIFIERS
from circlet.formats.slot_tables import OUT_OF_BOUNDS, SlotTable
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


def _entries(model: SlotTable) -> dict[int, _Entry]:
    """By their ids."""
    files = [text(group.string(0)) for group in model.children(GROUPS_SLOT)]
    entries = {}
    for table in model.children(BUFFERS_SLOT):
        key, group = table.number(0, "I"), table.number(1, "I")
        require(group < len(files), f"it refers to external file {group}, but has {len(files)}")
        offset, length = table.number(2, "Q"), table.number(3, "Q")
        entries[key] = _Entry(files[group], offset, length, text(table.string(4)))
    return entries


def _external_tensors(content: Content, root: Any) -> list[tuple[Any, _Entry]]:
    model = flatbuffer.strict_model_table(content)
    entries, found = _entries(SlotTable.at(model._tab.Bytes)), []
    for number, subgraph in enumerate(root.subgraphs if entries else ()):
        table = model.Subgraphs(number)
        for index, record in enumerate(subgraph.tensors or ()):
            if key := SlotTable(content, table.Tensors(index)._tab.Pos).number(TENSOR_ID_SLOT, "I"):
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
    except OUT_OF_BOUNDS:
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
