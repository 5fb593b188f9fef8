"""The FlatBuffer of TFLite Model Metadata, as dictionaries that hold the fields that are present.

No maintained package has its bindings, so this follows a description of schema 1.5.0.
"""

import struct
from typing import Any

import flatbuffers

from circlet.support.errors import ModelError

IDENTIFIER = b"M001"
WORD = 4
REUSE = 8
"""How many times its size a buffer may unpack to. Its tables and strings may be shared."""
MOST_SLOTS = 64
MOST_VALUES = 10_000
"""Tables, texts and numbers. A real file has about a hundred."""

Table = dict[str, Any]

NEWER = "has_newer_fields"
"""Set in the root if the buffer holds what the schema lacks, which `pack` would lose."""

# Each table's fields in the order of their slots. A kind is one of `struct`'s letters, "text", a
# table, a [vector], or a union: the tables that the field before it chooses from, counting from 1.
SCHEMA: dict[str, dict[str, Any]] = {
    "Model": {
        "name": "text",
        "description": "text",
        "version": "text",
        "subgraphs": ["Subgraph"],
        "author": "text",
        "license": "text",
        "files": ["File"],
        "min_parser_version": "text",
    },
    "Subgraph": {
        "name": "text",
        "description": "text",
        "inputs": ["Tensor"],
        "outputs": ["Tensor"],
        "files": ["File"],
        "input_units": ["Unit"],
        "output_units": ["Unit"],
        "input_groups": ["Group"],
        "output_groups": ["Group"],
        "custom": ["Custom"],
    },
    "Tensor": {
        "name": "text",
        "description": "text",
        "dimension_names": ["text"],
        "content": "Content",
        "units": ["Unit"],
        "stats": "Stats",
        "files": ["File"],
    },
    "File": {
        "name": "text",
        "description": "text",
        "type": "B",
        "locale": "text",
        "version": "text",
    },
    "Content": {"type": "B", "properties": ("Feature", "Image", "Box", "Audio"), "range": "Range"},
    "Feature": {},
    "Image": {"color_space": "B", "default_size": "Size"},
    "Size": {"width": "I", "height": "I"},
    "Box": {"index": ["I"], "type": "B", "coordinate_type": "B"},
    "Audio": {"sample_rate": "I", "channels": "I"},
    "Range": {"min": "i", "max": "i"},
    "Unit": {
        "type": "B",
        "options": ("Normalization", "Calibration", "Threshold", "Bert", "SentencePiece", "Regex"),
    },
    "Normalization": {"mean": ["f"], "std": ["f"]},
    "Calibration": {"transformation": "B", "default_score": "f"},
    "Threshold": {"threshold": "f"},
    "Bert": {"files": ["File"]},
    "SentencePiece": {"model_files": ["File"], "files": ["File"]},
    "Regex": {"pattern": "text", "files": ["File"]},
    "Stats": {"max": ["f"], "min": ["f"]},
    "Group": {"name": "text", "tensor_names": ["text"]},
    "Custom": {"name": "text", "data": "bytes"},
}
SCALARS = {"B": "Uint8", "I": "Uint32", "i": "Int32", "f": "Float32"}
DATA_ALIGNMENT = 16


def _is_scalar(kind: Any) -> bool:
    return isinstance(kind, str) and kind in SCALARS


def _chosen(kind: Any, table: Table) -> Any:
    """A union's table, or None if the schema lacks it. Any other kind stays."""
    if not isinstance(kind, tuple):
        return kind
    return dict(enumerate(kind, 1)).get(table.get("type", 0))


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content, self._left = content, REUSE * len(content)
        self._values = 0
        self.has_newer_fields = False

    def _take(self, start: int, size: int) -> bytes:
        self._left -= size
        if start < 0 or size < 0 or start + size > len(self._content) or self._left < 0:
            raise ModelError("its Model Metadata, which is damaged")
        return self._content[start : start + size]

    def _number(self, letter: str, start: int) -> Any:
        return struct.unpack(f"<{letter}", self._take(start, struct.calcsize(letter)))[0]

    def value(self, kind: Any, place: int) -> Any:
        self._values += 1
        if self._values > MOST_VALUES:
            raise ModelError(f"its Model Metadata, which has more than {MOST_VALUES:,} values")
        if _is_scalar(kind):
            return self._number(kind, place)
        start = place + self._number("I", place)
        if isinstance(kind, str) and kind in SCHEMA:
            return self._table(kind, start)
        count, first = self._number("I", start), start + WORD
        if isinstance(kind, list):
            return [self.value(kind[0], first + WORD * index) for index in range(count)]
        raw = self._take(first, count)
        return raw if kind == "bytes" else raw.decode(errors="surrogateescape")

    def _table(self, name: str, start: int) -> Table:
        vtable, fields = start - self._number("i", start), list(SCHEMA[name].items())
        table: Table = {}
        slots = (self._number("H", vtable) - WORD) // 2
        for slot in range(min(slots, MOST_SLOTS)):
            if offset := self._number("H", vtable + WORD + 2 * slot):
                kind = _chosen(fields[slot][1], table) if slot < len(fields) else None
                if kind is None:
                    self.has_newer_fields = True
                else:
                    table[fields[slot][0]] = self.value(kind, start + offset)
        return table


def unpack(content: bytes) -> Table:
    if content[WORD : 2 * WORD] != IDENTIFIER:
        raise ModelError("its Model Metadata, which is of an unknown kind")
    reader = _Reader(content)
    root: Table = reader.value("Model", 0)
    return root | {NEWER: True} if reader.has_newer_fields else root


def _prepend(builder: Any, kind: Any, value: Any) -> None:
    name = SCALARS[kind] if _is_scalar(kind) else "UOffsetTRelative"
    getattr(builder, f"Prepend{name}")(value)


def _built(builder: Any, kind: Any, value: Any) -> Any:
    """A scalar itself, and the offset of anything else."""
    if _is_scalar(kind):
        return value
    if kind == "text":
        return builder.CreateString(value.encode(errors="surrogateescape"))
    if kind == "bytes":
        builder.Prep(DATA_ALIGNMENT, len(value))
        return builder.CreateByteVector(value)
    if isinstance(kind, list):
        items = [_built(builder, kind[0], item) for item in value]
        builder.StartVector(WORD, len(items), WORD)
        for item in reversed(items):
            _prepend(builder, kind[0], item)
        return builder.EndVector()
    fields = [
        (slot, each, _built(builder, _chosen(each, value), value[name]))
        for slot, (name, each) in enumerate(SCHEMA[kind].items())
        if name in value
    ]
    builder.StartObject(len(SCHEMA[kind]))
    for slot, each, item in fields:
        _prepend(builder, each, item)
        builder.Slot(slot)
    return builder.EndObject()


def pack(root: Table) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(_built(builder, "Model", root), IDENTIFIER)
    return bytes(builder.Output())


def file_names(value: Any) -> set[str]:
    """Of all the files that a table refers to, at any depth."""
    if isinstance(value, list):
        return set().union(*map(file_names, value))
    if not isinstance(value, dict):
        return set()
    own = {file.get("name", "") for key in ("files", "model_files") for file in value.get(key, ())}
    return own | file_names(list(value.values()))
