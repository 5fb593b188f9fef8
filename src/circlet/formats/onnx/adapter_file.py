"""onnxruntime's .onnx_adapter, and the base model that takes the factors in it as inputs."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flatbuffers  # type: ignore[import-untyped]
import numpy as np

from circlet.formats.onnx import protos, weight_data, writer
from circlet.formats.onnx.branches import stored_factors
from circlet.formats.onnx.document import Apart
from circlet.formats.onnx.messages import ModelProto, make_tensor_type
from circlet.ir import Array, Model
from circlet.ir.blocks import byte_blocks, read_or_map
from circlet.ir.storage import bytes_of
from circlet.support.errors import OutputError
from circlet.support.files import atomic_write, check_writable

PURPOSE = "saved as .onnx_adapter"
IDENTIFIER = b"TORT"
FORMAT_VERSION = 1
DATA_ALIGNMENT = 8
BASE_KEY = "circlet.adapter_base"
"""In the base's properties: a digest of its nodes and weights. Adapters may share a base."""
RANK = "lora_rank"
INITIALIZERS_AS_DEFAULTS_SINCE = 4


def _parameter(builder: Any, name: str, values: Array) -> int:
    text = builder.CreateString(name)
    dims = builder.CreateNumpyVector(np.array(values.shape, np.int64))
    builder.Prep(DATA_ALIGNMENT, values.nbytes)
    data = builder.CreateNumpyVector(bytes_of(values))
    builder.StartObject(4)
    builder.PrependUOffsetTRelativeSlot(0, text, 0)
    builder.PrependUOffsetTRelativeSlot(1, dims, 0)
    builder.PrependInt32Slot(2, protos.TYPE_CODES[values.dtype], 0)
    builder.PrependUOffsetTRelativeSlot(3, data, 0)
    return int(builder.EndObject())


def _encoded(parameters: Mapping[str, Array]) -> memoryview:
    room = sum(values.nbytes + len(name.encode()) + 128 for name, values in parameters.items())
    builder = flatbuffers.Builder(room)
    tables = [_parameter(builder, name, parameters[name]) for name in sorted(parameters)]
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    listed = builder.EndVector()
    builder.StartObject(4)  # the adapter's and the model's versions stay 0
    builder.PrependInt32Slot(0, FORMAT_VERSION, 0)
    builder.PrependUOffsetTRelativeSlot(3, listed, 0)
    builder.Finish(builder.EndObject(), IDENTIFIER)
    return memoryview(builder.Bytes)[builder.Head() :]


def _make_input(proto: ModelProto, name: str, rank_axis: int, symbol: str) -> None:
    """Its default has the rank 0, so that the base also runs without an adapter."""
    tensor = next(each for each in proto.graph.initializer if each.name == name)
    protos.clear_data(tensor)
    tensor.ClearField("external_data")
    tensor.dims[rank_axis] = 0
    for values in (proto.graph.input, proto.graph.value_info):
        for index in [i for i, value in enumerate(values) if value.name == name]:
            del values[index]
    value = proto.graph.input.add(name=name, type=make_tensor_type(tensor.data_type, tensor.dims))
    value.type.tensor_type.shape.dim[rank_axis].dim_param = symbol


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
    for number, pair in enumerate(stored_factors(model, PURPOSE).values()):
        for factor, rank_axis in zip(pair, (1, 0), strict=True):
            _make_input(proto, factor.name, rank_axis, f"{RANK}_{number}")
            apart.pop(factor.name, None)
    proto.ir_version = max(proto.ir_version, INITIALIZERS_AS_DEFAULTS_SINCE)
    digest = _digest(proto, apart)
    proto.metadata_props.add(key=BASE_KEY, value=digest)
    return proto, apart, digest


def _check_is_same_base(base: Path, digest: str, path: Path) -> None:
    if not base.exists():
        return
    with contextlib.suppress(OSError, ValueError, KeyError, protos.DecodeError):
        there = ModelProto.FromString(weight_data.lift_weights(read_or_map(base))[0])
        if any((each.key, each.value) == (BASE_KEY, digest) for each in there.metadata_props):
            return
    raise OutputError(
        f"cannot write {path}: {base} is another model than the base that it needs; choose another "
        "folder, or remove that file"
    )


def check_savable(model: Model, path: Path, base: Path) -> None:
    stored_factors(model, PURPOSE)
    writer.check_savable(model, base)
    check_writable(path)
    if base.exists():
        _check_is_same_base(base, _base(model)[2], path)


def save(model: Model, path: Path, base: Path) -> None:
    pairs = stored_factors(model, PURPOSE).values()
    writer.check_savable(model, base)
    proto, apart, digest = _base(model)
    _check_is_same_base(base, digest, path)
    with atomic_write(path) as file:
        file.write(_encoded({t.name: np.asarray(t.data) for pair in pairs for t in pair}))
        writer.write(proto, apart, base)
