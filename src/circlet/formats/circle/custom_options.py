"""The options of custom operators: a FlexBuffers map, or for MediaPipe's a C struct of int32."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from circlet.formats.circle import schema
from circlet.formats.circle.flatbuffer import STRING_REUSE
from circlet.ir import Array, Node, Tensor
from circlet.ops import COMPOSITES, mediapipe
from circlet.ops.activation import ACTIVATION
from circlet.ops.custom import UsersComposite
from circlet.ops.registry import require
from circlet.support.errors import OutputError

ENUMERATIONS = {"padding": {1: "SAME", 2: "VALID"}, ACTIVATION: schema.ENUMERATIONS[ACTIVATION]}
LEFT_OUT = {"padding": "VALID", ACTIVATION: "NONE"}
"""Unpooling reads neither, and LiteRT accepts only these."""


class _Struct(NamedTuple):
    fields: tuple[str, ...]
    spare_bytes: int = 0
    """At its end, for what a runtime computes."""

    @property
    def layout(self) -> struct.Struct:
        return struct.Struct(f"<{len(self.fields)}i")


_STRIDES = ("padding", "stride_w", "stride_h")
_POOL = _Struct((*_STRIDES, "filter_width", "filter_height", ACTIVATION), spare_bytes=16)
STRUCTS = {
    mediapipe.TRANSPOSE_CONV_BIAS: _Struct(_STRIDES),
    mediapipe.MAX_POOL_ARGMAX: _POOL,
    mediapipe.MAX_UNPOOL: _POOL,
}


def _fits(root: Any, size: int) -> bool:
    """Members may be shared, and so stand for exponentially many values."""
    pending, left = [root], STRING_REUSE * size
    while pending and left >= 0:
        value = pending.pop()
        left -= 1
        if value.IsVector:  # a map is one too, of its values
            members = value.AsVector
            left -= len(members)
            pending += [members[index] for index in range(min(len(members), size))]
        elif value.IsTypedVector:
            left -= len(value.AsTypedVector)
        elif value.IsString or value.IsBlob:
            left -= len(value.AsStringBytes if value.IsString else value.AsBlob)
    return left >= 0


def decode_map(raw: Any) -> dict[str, Any]:
    """Empty if the bytes are anything else, which they may be."""
    from flatbuffers import flexbuffers

    try:
        root = flexbuffers.GetRoot(bytes(raw))
        values = root.Value if _fits(root, len(raw)) else None
    except Exception:  # its decoder fails in many ways on other content
        return {}
    return values if isinstance(values, dict) else {}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    raise TypeError(f"it holds a {type(value).__name__}")


def encode_map(node: Node) -> Array:
    from flatbuffers import flexbuffers

    try:
        return np.frombuffer(flexbuffers.Dumps(_plain(dict(node.attrs))), np.uint8)
    except (TypeError, ValueError) as error:
        raise OutputError(
            f"cannot store the attributes of {node.describe()}: {error}; use numbers, strings "
            "and lists"
        ) from None


def _struct_of(op: str) -> _Struct | None:
    """A user's own definition of the operator goes first."""
    return None if isinstance(COMPOSITES.get(op), UsersComposite) else STRUCTS.get(op)


def decode(
    op: str, raw: Array | None, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]
) -> dict[str, Any]:
    known = _struct_of(op)
    if known is None:
        return decode_map(raw)
    content = b"" if raw is None else raw.tobytes()
    require(len(content) >= known.layout.size, f"the options of a {op} are cut short")
    numbers = zip(known.fields, known.layout.unpack_from(content), strict=True)
    attrs = {name: ENUMERATIONS.get(name, {}).get(number, number) for name, number in numbers}
    if op == mediapipe.TRANSPOSE_CONV_BIAS:
        attrs |= _extra_sizes(attrs, [*inputs[:2], *outputs])
    return attrs


def _extra_sizes(attrs: dict[str, Any], tensors: Sequence[Tensor | None]) -> dict[str, int]:
    """By how much the declared output exceeds the usual one. No option says so."""
    images = [tensor for tensor in tensors if tensor and tensor.rank == 4]
    if len(images) != 3:
        return {}
    x, filters, output = images
    extras = {}
    for axis, letter in ((1, "h"), (2, "w")):
        if axis not in (*x.unknown_axes, *output.unknown_axes):
            stride, padding = attrs[f"stride_{letter}"], attrs["padding"]
            usual = mediapipe.upsampled_size(x.shape[axis], filters.shape[axis], stride, padding)
            extras[f"extra_{letter}"] = output.shape[axis] - usual
    return extras


def encode(node: Node) -> Array:
    known = _struct_of(node.op)
    if known is None:
        return encode_map(node)
    attrs, numbers = {**LEFT_OUT, **node.attrs}, []
    for name in known.fields:
        codes = {word: code for code, word in ENUMERATIONS.get(name, {}).items()}
        numbers.append(codes.get(attrs[name], attrs[name]))
    return np.frombuffer(known.layout.pack(*numbers) + bytes(known.spare_bytes), np.uint8)
