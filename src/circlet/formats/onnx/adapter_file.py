"""onnxruntime's .onnx_adapter: a FlatBuffer of values for the inputs of its base."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from circlet.formats import ADAPTER_IDENTIFIER, base_of
from circlet.formats.onnx import adapter_base, protos, reader, weight_data, writer
from circlet.formats.onnx.adapter_base import Adapter
from circlet.formats.onnx.branches import stored_factors
from circlet.formats.onnx.document import Apart
from circlet.formats.onnx.messages import ModelProto
from circlet.formats.slot_tables import OUT_OF_BOUNDS, SlotTable, table_vector
from circlet.ir import Array, Model
from circlet.ir.blocks import Content, byte_blocks, read_or_map
from circlet.ir.storage import bytes_of
from circlet.support.errors import ModelError, OutputError
from circlet.support.files import atomic_write, check_writable

PURPOSE = "saved as .onnx_adapter"
FORMAT_VERSION = 1
DATA_ALIGNMENT = 8
# The fields of its two tables, in order.
NAME, DIMS, DATA_TYPE, RAW_DATA = range(4)
OWN_FORMAT, ADAPTER_VERSION, MODEL_VERSION, PARAMETERS = range(4)


def _parameter(builder: Any, name: str, values: Array) -> int:
    text = builder.CreateString(name)
    dims = builder.CreateNumpyVector(np.array(values.shape, np.int64))
    builder.Prep(DATA_ALIGNMENT, values.nbytes)
    data = builder.CreateNumpyVector(bytes_of(values))
    builder.StartObject(4)
    builder.PrependUOffsetTRelativeSlot(NAME, text, 0)
    builder.PrependUOffsetTRelativeSlot(DIMS, dims, 0)
    builder.PrependInt32Slot(DATA_TYPE, protos.TYPE_CODES[values.dtype], 0)
    builder.PrependUOffsetTRelativeSlot(RAW_DATA, data, 0)
    return int(builder.EndObject())


def _encoded(adapter: Adapter) -> memoryview:
    parameters = adapter.factors
    room = sum(values.nbytes + len(name.encode()) + 128 for name, values in parameters.items())
    builder = flatbuffers.Builder(room)
    tables = [_parameter(builder, name, parameters[name]) for name in sorted(parameters)]
    listed = table_vector(builder, tables)
    builder.StartObject(4)
    builder.PrependInt32Slot(OWN_FORMAT, FORMAT_VERSION, 0)
    builder.PrependInt32Slot(MODEL_VERSION, adapter.model_version, 0)
    builder.PrependUOffsetTRelativeSlot(PARAMETERS, listed, 0)
    builder.Finish(builder.EndObject(), ADAPTER_IDENTIFIER)
    return memoryview(builder.Bytes)[builder.Head() :]


def _decoded(content: Content) -> Adapter:
    root, factors, left = SlotTable.at(content), {}, len(content)
    if root.number(OWN_FORMAT, "i") != FORMAT_VERSION:
        raise ValueError("another version")
    for table in root.children(PARAMETERS):
        name = table.vector(NAME, np.uint8).tobytes().decode()
        if name in factors:
            raise ValueError("a name repeats")
        values = table.vector(RAW_DATA, np.uint8).view(protos.TYPES[table.number(DATA_TYPE, "i")])
        left -= len(name) + values.nbytes
        if left < 0:
            raise ValueError("its parameters share their bytes")
        factors[name] = np.require(values, requirements="A").reshape(table.vector(DIMS, np.int64))
    return Adapter(root.number(MODEL_VERSION, "i"), factors)


def read(content: Content, path: str, mapped: bool | None) -> Model:
    """The base, with the adapter as its side branches."""
    try:
        adapter = _decoded(content)
    except (*OUT_OF_BOUNDS, KeyError):
        raise ModelError(f"cannot load {path}: the adapter is damaged or truncated") from None
    base = base_of(path)
    try:
        base_content = read_or_map(base, mapped)
    except OSError as error:
        raise ModelError(f"cannot read {base}, the base of {path}: {error.strerror}") from None
    return reader.read(base_content, str(base), mapped, adapter)


def _digest(proto: ModelProto, apart: Apart) -> str:
    digest = hashlib.sha256()
    for node in proto.graph.node:
        digest.update(node.SerializeToString(deterministic=True))
    for name, tensor in sorted(protos.stored_tensors(proto.graph).items()):
        data = apart.get(name)
        if data is None and tensor.data_type in protos.TYPES:
            data = protos.array_of(tensor)
        for block in byte_blocks(tensor.raw_data if data is None else data):
            digest.update(block)
    return digest.hexdigest()


def _base(model: Model) -> tuple[ModelProto, Apart, str]:
    proto, apart = writer.parts_to_save(model)
    pairs = [(a.name, b.name) for a, b in stored_factors(model, PURPOSE).values()]
    adapter_base.make_inputs(proto, pairs)
    for name in (name for pair in pairs for name in pair):
        apart.pop(name, None)
    digest = _digest(proto, apart)
    proto.metadata_props.add(key=adapter_base.KEY, value=digest)
    return proto, apart, digest


def _check_is_same_base(base: Path, digest: str, path: Path) -> None:
    if not base.exists():
        return
    with contextlib.suppress(OSError, ValueError, KeyError, protos.DecodeError):
        there = ModelProto.FromString(weight_data.lift_weights(read_or_map(base))[0])
        if adapter_base.stated_digest(there) == digest:
            return
    raise OutputError(
        f"cannot write {path}: {base} is another model than the base that it needs; choose another "
        "folder, or remove that file"
    )


def check_savable(model: Model, path: Path) -> None:
    base = base_of(path)
    stored_factors(model, PURPOSE)
    writer.check_savable(model, base)
    check_writable(path)
    if base.exists():
        _check_is_same_base(base, _base(model)[2], path)


def save(model: Model, path: Path) -> None:
    base = base_of(path)
    pairs = stored_factors(model, PURPOSE).values()
    writer.check_savable(model, base)
    proto, apart, digest = _base(model)
    _check_is_same_base(base, digest, path)
    factors = {factor.name: np.asarray(factor.data) for pair in pairs for factor in pair}
    with atomic_write(path) as file:
        file.write(_encoded(Adapter(adapter_base.model_version(digest), factors)))
        writer.write(proto, apart, base)
