"""From tensors and operators to the schema's tables, and from those to bytes."""

import copy
import struct
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from circlet.formats.circle import custom_options, schema
from circlet.formats.circle.document import Document, NodeOrigin, TensorOrigin, indices, text
from circlet.formats.circle.flatbuffer import root_table
from circlet.formats.circle.patch import has_new_scales
from circlet.formats.circle.versions import required_version
from circlet.formats.pieces import BUFFER_ALIGNMENT
from circlet.ir import Array, Node, Tensor
from circlet.ir.storage import bytes_of
from circlet.ops import COMPOSITES
from circlet.support.errors import OutputError, UnsupportedError

CUSTOM_PREFIX = "CUSTOM:"

# Circle's own values, which mean nothing or something else in TFLite.
SHUFFLED_FLOAT_WEIGHTS = 127
LAST_SHARED_QUANTIZATION_DETAILS = 1

FLATBUFFER_LIMIT_BYTES = 2**31
INLINE_LIMIT_BYTES = FLATBUFFER_LIMIT_BYTES - 2**26
"""For all buffers together. A FlatBuffer holds 2 GiB, and the tables need some of that."""
ALWAYS_INLINE_BYTES = 128
"""Shapes and axes stay where every tool looks for them."""
BUILT_IN_BYTES = 4096
TABLE_ROOM_BYTES = 1 << 16
OFFSET = struct.Struct("<I")
DATA_SLOT = 4
"""Where a Buffer's vtable lists its first field."""
TOO_LARGE = "the model's tables exceed the 2 GB that one FlatBuffer holds"

Parts = list[bytes | memoryview]


class _AlignedBuffer:
    """A Buffer table whose data starts at the alignment that the schema asks for."""

    def __init__(self, data: Array | None) -> None:
        self.record = schema.new_record("Buffer")
        # onert takes even an empty vector to mean that the tensor is constant.
        self.record.data = data if data is not None and data.size else None

    def Pack(self, builder: Any) -> Any:
        if self.record.data is not None:
            builder.Prep(BUFFER_ALIGNMENT, self.record.data.size)
        return self.record.Pack(builder)


class Encoder:
    def __init__(self, document: Document | None, format_name: str) -> None:
        self.document = document
        self.format_name = format_name
        self.buffers = [_AlignedBuffer(None)]
        self.buffer_indices: dict[tuple[int, int], int] = {}
        self.codes: dict[tuple[int, bytes | None, int], int] = {}

    def buffer(self, data: Array | None) -> int:
        """Tensors that shared a buffer and are unchanged share one again."""
        if data is None:
            return 0
        raw = bytes_of(data)
        key = (raw.ctypes.data, raw.size)
        if key not in self.buffer_indices:
            self.buffer_indices[key] = len(self.buffers)
            self.buffers.append(_AlignedBuffer(raw))
        return self.buffer_indices[key]

    def source_buffer(self, index: int) -> int:
        assert self.document is not None
        return self.buffer(self.document.buffers[index])

    def _code(self, number: int, custom: bytes | None, version: int) -> int:
        if number < 0 and self.format_name == "tflite":
            name = schema.OPERATOR_NAMES.get(number, number)
            raise UnsupportedError(f"TFLite has no operator {name}; save as .circle")
        return self.codes.setdefault((number, custom, version), len(self.codes))

    def code_records(self) -> list[Any]:
        records = []
        for number, custom, version in self.codes:
            record = schema.new_record("OperatorCode")
            # onert reads the first field, and onert-micro the second.
            record.deprecatedBuiltinCode = min(number, schema.EXTENDED_CODE)
            record.builtinCode = number
            record.customCode, record.version = custom, version
            records.append(record)
        return records

    def _source_code(self, source: Any, subgraph: int, record: Any, tensors: list[Any]) -> int:
        """The code for `record`, which was `source` in the file's subgraph of that number."""
        assert self.document is not None
        code = self.document.root.operatorCodes[source.opcodeIndex]
        number = schema.operator_code(code)
        op = schema.OPERATOR_NAMES.get(number, "")
        needed = required_version(op, record, tensors)
        # TFLite's converter chose its versions with care. Circle's converters often write 1.
        old_tensors = self.document.root.subgraphs[subgraph].tensors
        if self.document.is_circle or needed > required_version(op, source, old_tensors):
            return self._code(number, code.customCode, max(code.version, needed))
        return self._code(number, code.customCode, code.version)

    def _new_code(self, op: str, record: Any, tensors: list[Any]) -> int:
        if op.startswith(CUSTOM_PREFIX) and op in COMPOSITES:
            name = op.removeprefix(CUSTOM_PREFIX).encode()
            return self._code(schema.OPERATOR_CODES["CUSTOM"], name, 1)
        if op not in schema.OPERATOR_CODES:
            raise UnsupportedError(f"neither Circle nor TFLite has the operator {op}")
        return self._code(schema.OPERATOR_CODES[op], None, required_version(op, record, tensors))

    def _copy_operator(self, source: Any) -> Any:
        assert self.document is not None
        weights_format = getattr(source.builtinOptions, "weightsFormat", None)
        if weights_format == SHUFFLED_FLOAT_WEIGHTS and self.format_name == "tflite":
            raise UnsupportedError("TFLite has no shuffled float32 weights; save as .circle")
        record = copy.copy(source)
        if source.largeCustomOptionsOffset > 1:
            start, size = source.largeCustomOptionsOffset, source.largeCustomOptionsSize
            record.customOptions = np.frombuffer(self.document.content, np.uint8)[start:][:size]
            record.largeCustomOptionsOffset = record.largeCustomOptionsSize = 0
        return record

    def source_operator(self, source: Any, subgraph: int, tensors: list[Any]) -> Any:
        record = self._copy_operator(source)
        record.opcodeIndex = self._source_code(source, subgraph, record, tensors)
        return record

    def operator(self, node: Node, positions: Mapping[Tensor, int], tensors: list[Any]) -> Any:
        origin = _origin_of(node)
        record = self._copy_operator(origin.record) if origin else schema.new_record("Operator")
        if origin is None or origin.attrs is not node.attrs:
            _set_options(record, node)
        record.inputs = [positions[tensor] if tensor else -1 for tensor in node.inputs]
        record.outputs = [positions[tensor] for tensor in node.outputs]
        record.intermediates = [positions[t] for t in intermediates(node, self.document)] or None
        if origin:
            record.opcodeIndex = self._source_code(origin.record, origin.subgraph, record, tensors)
        else:
            record.opcodeIndex = self._new_code(node.op, record, tensors)
        return record

    def _check_storage(self, record: Any) -> None:
        """Refuses storage forms that the other format would read differently."""
        if self.document is None or self.document.is_circle == (self.format_name == "circle"):
            return
        details = record.quantization.detailsType if record.quantization else 0
        if record.type < 0:
            form = f"type {schema.TYPE_NAMES.get(record.type, record.type)}"
        elif record.compressionType:
            form = "compression or external storage"
        elif details > LAST_SHARED_QUANTIZATION_DETAILS:
            form = "block quantization"
        else:
            return
        own = "circle" if self.document.is_circle else "tflite"
        raise UnsupportedError(
            f"a .{self.format_name} file cannot hold the {form} of tensor {text(record.name)!r}; "
            f"save as .{own}"
        )

    def _set_values(self, record: Any, tensor: Tensor) -> None:
        if not record.isVariable:
            record.buffer = self.buffer(tensor.data)
        if tensor.quantization:
            blank = schema.new_record("QuantizationParameters")
            is_stale = has_new_scales(record, tensor)
            record.quantization = copy.copy(record.quantization or blank)
            if is_stale:
                record.quantization.min = record.quantization.max = None
            record.quantization.scale = np.array(tensor.quantization.scale, np.float32)
            record.quantization.zeroPoint = np.array(tensor.quantization.zero_point, np.int64)

    def source_tensor(self, source: Any, update: Tensor | None = None) -> Any:
        self._check_storage(source)
        record = copy.copy(source)
        if update is None:
            record.buffer = self.source_buffer(source.buffer)
        else:
            self._set_values(record, update)
        return record

    def tensor(self, tensor: Tensor, is_renumbered: bool) -> Any:
        origin = tensor.origin if isinstance(tensor.origin, TensorOrigin) else None
        record = schema.new_record("Tensor")
        if origin:
            self._check_storage(origin.record)
            record = copy.copy(origin.record)
        if record.isVariable:
            record.buffer = self.source_buffer(record.buffer)
        is_inlined = origin and self.document and origin.subgraph != self.document.main
        # A name that the load made from the old index must still find the weight.
        needs_given_name = is_inlined or (tensor.is_offline and is_renumbered)
        if origin is None or needs_given_name or origin.given_name != tensor.name:
            record.name = tensor.name
        record.shape = list(tensor.shape)
        if tensor.unknown_axes or record.shapeSignature is not None:
            sizes = enumerate(tensor.shape)
            record.shapeSignature = [-1 if axis in tensor.unknown_axes else n for axis, n in sizes]
        record.isVariable = record.isVariable or tensor.is_state
        if not tensor.packed:
            record.type = schema.TYPE_CODES[tensor.dtype]
        elif origin is None and tensor.blocks:
            raise UnsupportedError(
                f"a .{self.format_name} file cannot hold {tensor.name!r}, which is quantized in "
                "ONNX's blocks; keep the model as .onnx, or quantize it to int8"
            )
        elif origin is None:
            raise UnsupportedError(f"cannot write {tensor.name!r}, which is {tensor.packed.name}")
        self._set_values(record, tensor)
        if tensor.quantization:
            record.quantization.quantizedDimension = tensor.quantization.axis
        return record


def _origin_of(node: Node) -> NodeOrigin | None:
    """None also for a node that a rewrite has made into another operator."""
    origin = node.origin
    return origin if isinstance(origin, NodeOrigin) and origin.op == node.op else None


def intermediates(node: Node, document: Document | None) -> list[Tensor]:
    origin = _origin_of(node)
    if document is None or origin is None:
        return []
    tensors = document.loaded[origin.subgraph]
    return [tensors[index] for index in indices(origin.record.intermediates)]


def _set_options(record: Any, node: Node) -> None:
    if node.op in schema.OPTIONS:
        table, outputs = schema.OPTIONS[node.op], len(node.outputs)
        counts = {"values_count": len(node.inputs), "num": outputs, "num_splits": outputs}
        record.builtinOptions = schema.options_from(table, {**node.attrs, **counts})
        record.builtinOptionsType = schema.OPTIONS_TAGS[table]
    elif node.op.startswith(CUSTOM_PREFIX) and node.attrs:
        record.customOptions = custom_options.encode(node)


def _packed(root: Any, identifier: bytes) -> memoryview:
    sizes = [data.size for data in _buffers_over(root, 0).values()]
    try:
        # A builder that has to grow holds its content twice.
        builder = flatbuffers.Builder(sum(sizes) + sum(sizes) // 64 + TABLE_ROOM_BYTES)
        builder.Finish(root.Pack(builder), identifier)
    except flatbuffers.builder.BuilderSizeError:
        raise OutputError(TOO_LARGE) from None
    except (TypeError, OverflowError) as error:  # as FlatBuffers reports a number out of range
        raise OutputError(f"a size or an option is too large for the format: {error}") from None
    return memoryview(builder.Bytes)[builder.Head() :]


def _buffers_over(root: Any, size: int) -> dict[int, Array]:
    arrays = {index: buffer.record.data for index, buffer in enumerate(root.buffers)}
    return {index: data for index, data in arrays.items() if data is not None and data.size > size}


def _as_one_flatbuffer(root: Any, identifier: bytes) -> Parts:
    """The builder would copy the large vectors, so they follow what it builds, as views."""
    large = _buffers_over(root, BUILT_IN_BYTES)
    for index in large:
        root.buffers[index].record.data = np.zeros(1, np.uint8)
    tables = _packed(root, identifier)
    parts: Parts = [tables]
    model, end = root_table(tables), len(tables)
    for index, data in large.items():
        padding = -(end + OFFSET.size) % BUFFER_ALIGNMENT
        table = model.Buffers(index)._tab
        field = table.Pos + table.Offset(DATA_SLOT)
        OFFSET.pack_into(tables, field, end + padding - field)
        parts += [bytes(padding) + OFFSET.pack(data.size), data.data]
        end += padding + OFFSET.size + data.size
    if end >= FLATBUFFER_LIMIT_BYTES:
        raise OutputError(TOO_LARGE)
    return parts


def _with_buffers_behind(root: Any, identifier: bytes) -> Parts:
    metadata = {entry.buffer for entry in root.metadata or ()} | set(indices(root.metadataBuffer))
    large = _buffers_over(root, ALWAYS_INLINE_BYTES)
    outside = [(root.buffers[i].record, data) for i, data in large.items() if i not in metadata]
    # Any offset above 1 takes the same room, so a first pass finds where the FlatBuffer ends.
    for record, data in outside:
        record.data, record.offset, record.size = None, 2, data.size
    end = len(_packed(root, identifier))
    parts: Parts = []
    for record, data in outside:
        padding = -end % BUFFER_ALIGNMENT
        record.offset = end + padding
        end = record.offset + data.size
        parts += [bytes(padding), data.data]
    return [_packed(root, identifier), *parts]


def pack(root: Any, identifier: bytes) -> Parts:
    fits = sum(data.size for data in _buffers_over(root, 0).values()) <= INLINE_LIMIT_BYTES
    return _as_one_flatbuffer(root, identifier) if fits else _with_buffers_behind(root, identifier)
