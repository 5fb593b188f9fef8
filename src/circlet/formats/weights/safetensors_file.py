"""Weights as safetensors. The package of that name would copy them, on writing and on reading."""

import json
import math
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from circlet.ir import Array, Shape
from circlet.ir.blocks import Content, byte_blocks
from circlet.ir.dtypes import numpy_types
from circlet.ops.registry import require
from circlet.support.errors import ModelError, OutputError, UnsupportedError

LENGTH_BYTES = 8
LONGEST_HEADER = 100_000_000
DATA_ALIGNMENT = 64
METADATA = "__metadata__"
ALIASES = "circlet_aliases"
"""In the metadata: JSON that gives, for a name without bytes of its own, [other name, shape]."""

TYPES = numpy_types("safetensors")
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


def is_safetensors(content: Content) -> bool:
    return content[4:9] == b"\0\0\0\0{"


def write(file: BinaryIO, arrays: Mapping[str, Array], aliases: Mapping[str, str]) -> None:
    """An array that `aliases` names has the bytes of another, and is not written again."""
    listed = {name: [other, arrays[name].shape] for name, other in aliases.items()}
    own = {name: array for name, array in arrays.items() if name not in aliases}
    header, values = encode(own, {ALIASES: json.dumps(listed)} if aliases else {})
    file.writelines(byte_blocks(header, *values))


def encode(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> tuple[bytes, list[Array]]:
    """The start of the file, and the arrays in the order in which they follow."""
    header: dict[str, Any] = {METADATA: metadata} if metadata else {}
    # The format allows no gaps. With the widest types first, all arrays are aligned anyway.
    names = sorted(arrays, key=lambda n: -arrays[n].itemsize)
    end = 0
    for name in names:
        array = arrays[name]
        if name == METADATA or array.dtype not in TYPE_NAMES:
            raise OutputError(f"safetensors cannot hold the {array.dtype} tensor {name!r}")
        offsets = [end, end + array.nbytes]
        kind = TYPE_NAMES[array.dtype]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": offsets}
        end += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % DATA_ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text, [arrays[name] for name in names]


def read(content: Content) -> dict[str, Array]:
    """Views of `content`."""
    length = int.from_bytes(content[:LENGTH_BYTES], "little")
    start = LENGTH_BYTES + length
    require(length <= LONGEST_HEADER and start <= len(content), "its header is truncated")
    data = np.frombuffer(content, np.uint8)[start:]
    try:
        header = json.loads(content[LENGTH_BYTES:start])
        metadata = header.pop(METADATA, None) or {}
        arrays = {name: _array(name, entry, data) for name, entry in header.items()}
        for name, (other, shape) in json.loads(metadata.get(ALIASES, "{}")).items():
            arrays[name] = arrays[other].reshape(_sizes(shape))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ModelError("its header is damaged") from None
    return arrays


def _sizes(listed: list[Any]) -> Shape:
    if not all(type(size) is int and size >= 0 for size in listed):
        raise ValueError("not sizes")
    return tuple(listed)


def _array(name: str, entry: dict[str, Any], data: Array) -> Array:
    if entry["dtype"] not in TYPES:
        raise UnsupportedError(f"{name!r} has the type {entry['dtype']}, which is not supported")
    dtype, shape = TYPES[entry["dtype"]], _sizes(entry["shape"])
    begin, end = _sizes(entry["data_offsets"])
    require(end <= data.size, f"it is truncated within or before {name!r}")
    fills = end - begin == math.prod(shape) * dtype.itemsize
    require(fills, f"the data of {name!r} does not fill its shape {shape}")
    return data[begin:end].view(dtype).reshape(shape)
