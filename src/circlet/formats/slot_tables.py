"""Reading FlatBuffers tables for which there are no bindings, by the slots of their fields."""

import struct
from typing import Any

import numpy as np
from flatbuffers.table import Table
from numpy.typing import DTypeLike

from circlet.ir import Array

OFFSET_BYTES = 4
OUT_OF_BOUNDS = (struct.error, IndexError, TypeError, ValueError, OverflowError)
"""What reading a damaged buffer raises."""


class SlotTable:
    """A field that is left out reads as zero, or as empty."""

    def __init__(self, content: Any, position: int) -> None:
        self._table = Table(content, position)

    @classmethod
    def at(cls, content: Any, reference: int = 0) -> "SlotTable":
        """`reference` is where the offset to it lies. The root's comes first."""
        return cls(content, reference + struct.unpack_from("<I", content, reference)[0])

    @property
    def position(self) -> int:
        return int(self._table.Pos)

    def _offset(self, slot: int) -> int:
        return int(self._table.Offset(OFFSET_BYTES + 2 * slot))

    def has(self, slot: int) -> bool:
        return self._offset(slot) != 0

    def number(self, slot: int, letter: str) -> Any:
        """`letter` is that of its type in `struct`."""
        place = self.position + self._offset(slot)
        return (
            struct.unpack_from(f"<{letter}", self._table.Bytes, place)[0] if self.has(slot) else 0
        )

    def vector(self, slot: int, dtype: DTypeLike) -> Array:
        if not (offset := self._offset(slot)):
            return np.empty(0, dtype)
        count, start = self._table.VectorLen(offset), self._table.Vector(offset)
        return np.frombuffer(self._table.Bytes, dtype, count, start)

    def string(self, slot: int) -> bytes:
        offset = self._offset(slot)
        return bytes(self._table.String(self.position + offset)) if offset else b""

    def target(self, slot: int) -> int:
        """Where the table, vector or string of a field that is present lies."""
        return int(self._table.Indirect(self.position + self._offset(slot)))

    def child(self, slot: int) -> "SlotTable | None":
        return SlotTable(self._table.Bytes, self.target(slot)) if self.has(slot) else None

    def children(self, slot: int) -> list["SlotTable"]:
        count = len(self.vector(slot, np.uint32))
        start = self._table.Vector(self._offset(slot)) if count else 0
        return [self.at(self._table.Bytes, start + OFFSET_BYTES * index) for index in range(count)]


def table_vector(builder: Any, tables: list[int]) -> int:
    """Adds a vector of the tables at these offsets, and gives its own."""
    builder.StartVector(OFFSET_BYTES, len(tables), OFFSET_BYTES)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    return int(builder.EndVector())
