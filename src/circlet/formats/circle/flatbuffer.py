"""Reading a FlatBuffer safely, and finding the fields that the schema lacks.

Its tables, vectors and strings may be shared, so a small file can unpack to a vast one.
"""

import functools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from circlet.formats.circle import schema
from circlet.formats.pieces import IDENTIFIERS
from circlet.formats.slot_tables import OFFSET_BYTES, OUT_OF_BOUNDS
from circlet.ir.blocks import Content, release
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import ModelError

BUFFERS_PER_RELEASE = 8
STRING_REUSE = 64
"""Writers may store equal strings once."""
OVERUSED = "it refers to more data than its size allows"

EXTERNAL_BUFFER_SLOTS = (8, 9)
"""Of the Model table, in TFLite alone: the lists of files, and of the buffers in them."""
DATA_FORMAT_SLOT = 5


class _StrictBytes(np.ndarray[Any, Any]):
    """FlatBuffers reads a string by slicing, which would hide that its end was cut off."""

    string_bytes = 0

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop is not None:
            if key.stop >= len(self):
                raise IndexError("a string runs past the end of the file")
            self.string_bytes += key.stop - key.start
            require(self.string_bytes <= STRING_REUSE * len(self), OVERUSED)
        return self.data[key]


@functools.cache
def _releasing_table() -> Any:
    class ModelTable(schema.generated("Model").Model):  # type: ignore[misc]
        def Buffers(self, index: int) -> Any:
            if index % BUFFERS_PER_RELEASE == 0:
                release(self._tab.Bytes)
            return super().Buffers(index)

    return ModelTable


def root_table(content: Any) -> Any:
    return schema.generated("Model").Model.GetRootAs(content)


def model_table(content: Any) -> Any:
    """Reading a buffer's length maps in its surroundings, which would add up to the whole file."""
    model = _releasing_table()()
    model.Init(content, root_table(content)._tab.Pos)
    return model


def strict_model_table(content: Content) -> Any:
    """For reading strings from a file that may be damaged."""
    return model_table(np.frombuffer(content, np.uint8).view(_StrictBytes))


def _check_tables(model: Any, size: int) -> None:
    """From the lengths of the vectors alone."""
    room = size // OFFSET_BYTES
    limits.check_count(min(model.SubgraphsLength(), room), limits.MAX_OPERATORS, "subgraphs")
    tensors = operators = 0
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        tensors += subgraph.TensorsLength()
        operators += subgraph.OperatorsLength()
    others = model.BuffersLength() + model.OperatorCodesLength() + model.MetadataLength()
    for signature in map(model.SignatureDefs, range(model.SignatureDefsLength())):
        others += 1 + signature.InputsLength() + signature.OutputsLength()
    require(tensors + operators + others <= room, OVERUSED)
    limits.check_count(tensors, limits.MAX_TENSORS, "tensors")
    limits.check_count(operators, limits.MAX_OPERATORS, "operators")
    limits.check_count(others, 2 * limits.MAX_TENSORS, "buffers and other records")


def _check_vectors(root: Any, size: int) -> None:
    """They are still views of the file, but the reader makes lists of them."""
    vectors = []
    for subgraph in root.subgraphs or ():
        vectors += [subgraph.inputs, subgraph.outputs]
        for op in subgraph.operators or ():
            vectors += [op.inputs, op.outputs, op.intermediates, op.customOptions]
        for tensor in subgraph.tensors or ():
            vectors += [tensor.shape, tensor.shapeSignature]
    require(sum(len(vector) for vector in vectors if vector is not None) <= size, OVERUSED)


def unpack(content: Content) -> Any:
    """The Model table, with arrays that are views of `content`."""
    try:
        model = strict_model_table(content)
        _check_tables(model, len(content))
        root = schema.generated("Model").ModelT.InitFromObj(model)
    except OUT_OF_BOUNDS:
        raise ModelError(f"it refers to data outside its {len(content):,} bytes") from None
    _check_vectors(root, len(content))
    return root


class _SlotCounter:
    """Stands in for a FlatBuffers builder, to learn how many slots the bindings know."""

    slots = 0

    def StartObject(self, slots: int) -> None:
        self.slots = slots


@functools.cache
def _known_slots(name: str) -> int:
    counter = _SlotCounter()
    schema.generated(name).Start(counter)
    return counter.slots


def _has_unknown_field(name: str, table: Any) -> bool:
    vtable = table.Pos - struct.unpack_from("<i", table.Bytes, table.Pos)[0]
    slots = (struct.unpack_from("<H", table.Bytes, vtable)[0] - 4) // 2
    for slot in range(_known_slots(name), slots):
        offset = table.Offset(4 + 2 * slot)
        is_external = name == "Model" and slot in EXTERNAL_BUFFER_SLOTS
        is_tflite = table.Bytes[4:8] == IDENTIFIERS["tflite"]
        # A load takes TFLite's external buffers in, so that their lists are no loss.
        if offset and not (is_external and (is_tflite or table.VectorLen(offset) == 0)):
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
    for subgraph in _children(root_table(content), "Subgraphs"):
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
