"""onert-micro's weight-only file: an offset for each tensor of one Circle file, then the bytes."""

import struct
from collections.abc import Mapping, Sequence
from typing import BinaryIO

import numpy as np

from circlet.formats.circle.adaptation import adapt
from circlet.formats.circle.document import document_of
from circlet.formats.circle.writer import tensor_table
from circlet.ir import Array, Model, Tensor
from circlet.ir.blocks import Content, byte_blocks
from circlet.ops.registry import require
from circlet.support.errors import DataError, OutputError, UnsupportedError

SUFFIX = ".wof"
MAGIC, VERSION = 429, 1
HEADER = struct.Struct("<HBxI")
OFFSET = np.dtype("<u4")
LARGEST_BYTES = 2**32


def is_wof(content: Content) -> bool:
    return content[:2] == MAGIC.to_bytes(2, "little")


def tensors_by_index(model: Model, format_name: str | None = None) -> list[Tensor]:
    """As the model's file lists them; by default, the file in its own format."""
    format_name = format_name or (model.source.format if model.source else "circle")
    document = document_of(model)
    if format_name == "onnx" or (document and (document.has_other_subgraphs or document.flow)):
        raise UnsupportedError(
            "a .wof file belongs to a Circle or TFLite model of one subgraph; use .safetensors "
            f"for {model.label}"
        )
    return tensor_table(adapt(model, format_name))


def _aligned(offset: int, itemsize: int) -> int:
    return offset + -offset % itemsize


def write(file: BinaryIO, arrays: Mapping[int, Array], tensor_count: int) -> None:
    offsets = [0] * tensor_count
    end = HEADER.size + OFFSET.itemsize * tensor_count
    for index in sorted(arrays):
        offsets[index] = _aligned(end, arrays[index].itemsize)
        end = offsets[index] + arrays[index].nbytes
    if end > LARGEST_BYTES:
        raise OutputError(f"the weights take {end:,} bytes, too many for .wof; use .safetensors")
    file.write(HEADER.pack(MAGIC, VERSION, tensor_count) + np.array(offsets, OFFSET).tobytes())
    for index in sorted(arrays):
        file.write(bytes(offsets[index] - file.tell()))
        file.writelines(byte_blocks(arrays[index]))


def read(content: Content, tensors: Sequence[Tensor]) -> dict[str, Array]:
    """Views of `content`, by name. The file has no shapes, so only sizes can be checked."""
    require(len(content) >= HEADER.size, "it is truncated")
    _, version, count = HEADER.unpack_from(content)
    if version != VERSION:
        raise UnsupportedError(f"it is a .wof file of version {version}, not {VERSION}")
    if count != len(tensors):
        raise DataError(f"it is for a model of {count} tensors, but this one has {len(tensors)}")
    end = HEADER.size + OFFSET.itemsize * count
    require(len(content) >= end, "it is truncated")
    offsets = np.frombuffer(content, OFFSET, count, HEADER.size).tolist()
    arrays, before = {}, "the header"
    for offset, index in sorted((offset, i) for i, offset in enumerate(offsets) if offset):
        tensor = tensors[index]
        if offset not in (end, _aligned(end, tensor.dtype.itemsize)):
            raise DataError(f"the size that it has for {before} is not the model's")
        end, before = offset + tensor.nbytes, repr(tensor.name)
        require(end <= len(content), f"it is truncated, or its {before} is too small")
        values = np.frombuffer(content, tensor.dtype, tensor.size, offset)
        arrays[tensor.name] = values.reshape(tensor.shape)
    if end != len(content):
        raise DataError(f"the size that it has for {before} is not the model's")
    return arrays
