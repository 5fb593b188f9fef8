"""A custom operator's attributes, which by convention are a FlexBuffers map."""

from typing import Any

import numpy as np

from circlet.errors import OutputError
from circlet.formats.circle.unpacking import STRING_REUSE
from circlet.ir import Array, Node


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


def decode(raw: Any) -> dict[str, Any]:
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


def encode(node: Node) -> Array:
    from flatbuffers import flexbuffers

    try:
        return np.frombuffer(flexbuffers.Dumps(_plain(dict(node.attrs))), np.uint8)
    except (TypeError, ValueError) as error:
        raise OutputError(
            f"cannot store the attributes of {node.describe()}: {error}; use numbers, strings "
            "and lists"
        ) from None
