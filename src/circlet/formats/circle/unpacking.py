"""Unpacking a FlatBuffer in time and memory proportional to its size.

Its tables, vectors and strings may be shared, so a small file can unpack to a vast one.
"""

import struct
from typing import Any

import numpy as np
from circle_schema import circle

from circlet import limits
from circlet.errors import ModelError
from circlet.ir.mapped_file import Content, release
from circlet.ops.registry import require

OFFSET_BYTES = 4
BUFFERS_PER_RELEASE = 8
STRING_REUSE = 64
"""Writers may store equal strings once."""
OVERUSED = "it refers to more data than its size allows"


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


class _ModelTable(circle.Model.Model):  # type: ignore[misc]
    """Reading a buffer's length maps in its surroundings, which would add up to the whole file."""

    def Buffers(self, index: int) -> Any:
        if index % BUFFERS_PER_RELEASE == 0:
            release(self._tab.Bytes)
        return super().Buffers(index)


def model_table(content: Any) -> Any:
    model = _ModelTable()
    model.Init(content, circle.Model.Model.GetRootAs(content)._tab.Pos)
    return model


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
        model = model_table(np.frombuffer(content, np.uint8).view(_StrictBytes))
        _check_tables(model, len(content))
        root = circle.Model.ModelT.InitFromObj(model)
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        raise ModelError(f"it refers to data outside its {len(content):,} bytes") from None
    _check_vectors(root, len(content))
    return root
