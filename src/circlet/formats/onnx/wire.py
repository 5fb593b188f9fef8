"""Lifting large weights out of an ONNX file's bytes, so that protobuf never copies them."""

from collections.abc import Iterator
from typing import NamedTuple

from circlet.ir.mapped_file import Content

LARGE_BYTES = 16 * 1024

# Field numbers, in ModelProto, GraphProto and TensorProto.
GRAPH = 7
INITIALIZER = 5
FLOAT_DATA, RAW_DATA = 4, 9

VARINT, DELIMITED = 0, 2
FIXED_SIZES = {1: 8, 5: 4}
LONGEST_VARINT = 10


class _Field(NamedTuple):
    number: int
    kind: int
    whole: memoryview
    payload: memoryview


class Lifted(NamedTuple):
    data: memoryview
    is_float_data: bool
    """Packed floats have the bytes that `raw_data` would have, if the tensor is float32."""


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count, byte in enumerate(message[start : start + LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("a number does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _fields(message: memoryview) -> Iterator[_Field]:
    start = 0
    while start < len(message):
        tag, begin = _read_varint(message, start)
        number, kind = divmod(tag, 8)
        if kind == VARINT:
            end = _read_varint(message, begin)[1]
        elif kind == DELIMITED:
            length, begin = _read_varint(message, begin)
            end = begin + length
        else:
            end = begin + FIXED_SIZES[kind]
        if end > len(message):
            raise ValueError("a field is cut off")
        yield _Field(number, kind, message[start:end], message[begin:end])
        start = end


def _delimited(number: int, payload: bytes) -> bytes:
    return _varint(number * 8 + DELIMITED) + _varint(len(payload)) + payload


def _split_tensor(tensor: _Field) -> tuple[bytes | memoryview, Lifted | None]:
    if len(tensor.payload) < LARGE_BYTES:
        return tensor.whole, None
    fields = list(_fields(tensor.payload))
    data = [field for field in fields if field.number in (FLOAT_DATA, RAW_DATA)]
    if len(data) != 1 or len(data[0].payload) < LARGE_BYTES:
        return tensor.whole, None
    rest = b"".join(field.whole for field in fields if field is not data[0])
    return _delimited(INITIALIZER, rest), Lifted(data[0].payload, data[0].number == FLOAT_DATA)


def lift_weights(content: Content) -> tuple[bytes, list[Lifted | None]]:
    """The model without its large initializers' data, and for each initializer what it lost.

    Raises ValueError or KeyError for bytes that are no protobuf message.
    """
    model: list[bytes | memoryview] = []
    lifted = []
    for field in _fields(memoryview(content)):
        if (field.number, field.kind) != (GRAPH, DELIMITED):
            model.append(field.whole)
            continue
        graph: list[bytes | memoryview] = []
        for member in _fields(field.payload):
            if (member.number, member.kind) != (INITIALIZER, DELIMITED):
                graph.append(member.whole)
                continue
            rest, data = _split_tensor(member)
            graph.append(rest)
            lifted.append(data)
        model.append(_delimited(GRAPH, b"".join(graph)))
    return b"".join(model), lifted
