"""Taking large weights out of an ONNX file's bytes and back in, so that protobuf copies none.

While a weight is out, a ticket stands in its tensor's `raw_data`.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from circlet.ir.blocks import MAPPED_AROUND_BYTES, Content, release

LARGE_BYTES = 16 * 1024
TICKET_BYTES = 16

# Field numbers, in ModelProto, GraphProto, NodeProto, AttributeProto and TensorProto.
GRAPH = 7
NODE, INITIALIZER = 1, 5
ATTRIBUTE = 5
TENSOR = 5
FLOAT_DATA, RAW_DATA = 4, 9

Route = Mapping[int, Any]
"""The fields to go into, each with the route from there. A tensor has an empty one."""
TO_WEIGHTS: Route = {GRAPH: {INITIALIZER: {}, NODE: {ATTRIBUTE: {TENSOR: {}}}}}
Parts = list[bytes | memoryview]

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
    start = released = 0
    while start < len(message):
        if start - released > MAPPED_AROUND_BYTES:
            release(message[released:start])
            released = start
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


def _delimited(number: int, payload: Parts) -> Parts:
    return [_varint(number * 8 + DELIMITED) + _varint(sum(map(len, payload))), *payload]


def _with_data_changed(
    message: memoryview, route: Route, shortest: int, change: Callable[[_Field], Parts | None]
) -> Parts:
    """`change` may give other bytes for a tensor's data, if it has at least `shortest`."""
    if not route:
        fields = list(_fields(message))
        data = [field for field in fields if field.number in (FLOAT_DATA, RAW_DATA)]
        new = change(data[0]) if len(data) == 1 and len(data[0].payload) >= shortest else None
        if new is None:
            return [bytes(message)]
        parts: Parts = []
        for field in fields:
            parts += _delimited(RAW_DATA, new) if field is data[0] else [bytes(field.whole)]
        return parts
    parts = []
    for field in _fields(message):
        if field.kind == DELIMITED and field.number in route and len(field.payload) >= shortest:
            inner = _with_data_changed(field.payload, route[field.number], shortest, change)
            parts += _delimited(field.number, inner)
        else:
            parts.append(bytes(field.whole))
    return parts


def new_ticket() -> bytes:
    return os.urandom(TICKET_BYTES)


def lift_weights(content: Content) -> tuple[bytes, dict[bytes, Lifted]]:
    """The model with tickets for its large weights, and the weights by their tickets.

    Raises ValueError or KeyError for bytes that are no protobuf message.
    """
    lifted = {}

    def lift(field: _Field) -> Parts:
        ticket = new_ticket()
        lifted[ticket] = Lifted(field.payload, field.number == FLOAT_DATA)
        return [ticket]

    return b"".join(_with_data_changed(memoryview(content), TO_WEIGHTS, LARGE_BYTES, lift)), lifted


def with_weights(model: bytes, weights: Mapping[bytes, memoryview]) -> Parts:
    """The file's bytes, with each ticket exchanged for a view of its weight."""

    def exchange(field: _Field) -> Parts | None:
        weight = weights.get(bytes(field.payload))
        return None if weight is None else [weight]

    return _with_data_changed(memoryview(model), TO_WEIGHTS, TICKET_BYTES, exchange)
