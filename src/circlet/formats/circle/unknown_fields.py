"""Finding what a file holds beyond the schema that Circlet knows, which a rewrite would lose."""

import functools
import struct
from collections.abc import Iterator
from typing import Any

from circle_schema import circle

from circlet.formats.circle import schema
from circlet.formats.circle.unpacking import model_table
from circlet.ir.mapped_file import Content

# Newer TFLite converters write lists of external buffers even when there are none.
EXTERNAL_BUFFER_SLOTS = (8, 9)
DATA_FORMAT_SLOT = 5


class _SlotCounter:
    """Stands in for a FlatBuffers builder, to learn how many slots the bindings know."""

    slots = 0

    def StartObject(self, slots: int) -> None:
        self.slots = slots


@functools.cache
def _known_slots(name: str) -> int:
    counter = _SlotCounter()
    getattr(circle, name).Start(counter)
    return counter.slots


def _has_unknown_field(name: str, table: Any) -> bool:
    vtable = table.Pos - struct.unpack_from("<i", table.Bytes, table.Pos)[0]
    slots = (struct.unpack_from("<H", table.Bytes, vtable)[0] - 4) // 2
    for slot in range(_known_slots(name), slots):
        offset = table.Offset(4 + 2 * slot)
        may_be_empty = name == "Model" and slot in EXTERNAL_BUFFER_SLOTS
        if offset and not (may_be_empty and table.VectorLen(offset) == 0):
            return True
    return False


def _children(parent: Any, field: str) -> Iterator[Any]:
    return map(getattr(parent, field), range(getattr(parent, f"{field}Length")()))


def _tables(content: Content) -> Iterator[tuple[str | None, Any]]:
    """Each table with the name of its type, or None for options of an unknown type."""
    model = model_table(content)
    yield "Model", model._tab
    yield from (("Buffer", buffer._tab) for buffer in _children(model, "Buffers"))
    records: list[Any] = []
    for field in ("OperatorCodes", "Metadata", "SignatureDefs", "Subgraphs"):
        records += _children(model, field)
    for subgraph in _children(model, "Subgraphs"):
        for tensor in _children(subgraph, "Tensors"):
            records += filter(None, [tensor, tensor.Quantization(), tensor.Sparsity()])
        for op in _children(subgraph, "Operators"):
            records.append(op)
            if op.BuiltinOptionsType() and op.BuiltinOptions():
                yield schema.OPTIONS_NAMES.get(op.BuiltinOptionsType()), op.BuiltinOptions()
            if op.BuiltinOptions2Type() and op.BuiltinOptions2():
                yield schema.OPTIONS2_NAMES.get(op.BuiltinOptions2Type()), op.BuiltinOptions2()
    yield from ((type(record).__name__, record._tab) for record in records)


def is_channels_first(content: Content) -> bool:
    """Whether an old Circle file sets `data_format`, which the bindings no longer have."""
    for subgraph in _children(circle.Model.Model.GetRootAs(content), "Subgraphs"):
        offset = subgraph._tab.Offset(4 + 2 * DATA_FORMAT_SLOT)
        start = subgraph._tab.Pos + offset
        if offset and start < len(content) and content[start]:
            return True
    return False


def find_unknown_fields(content: Content) -> list[str]:
    """The kinds of table that hold something unknown."""
    try:
        found = {
            name or "operator options"
            for name, table in _tables(content)
            if name is None or _has_unknown_field(name, table)
        }
    except (struct.error, TypeError):
        return ["damaged tables"]
    return sorted(found)
