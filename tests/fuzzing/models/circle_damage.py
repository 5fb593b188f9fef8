"""Damage to Circle and TFLite files that leaves them well-formed FlatBuffers."""

import io
import json
import math
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as litert
from circle_schema import circle
from flatbuffers import flexbuffers

from circlet.formats.circle import schema
from circlet.ops import COMPOSITES
from fuzzing.mutation import (
    REALS,
    damage_bytes,
    damage_json,
    edit_list,
    other_integer,
    other_integers,
    other_values,
    wrapped,
)

CODES = sorted(code for name, code in schema.OPERATOR_CODES.items() if name in COMPOSITES)


def _listed(vector):
    return [] if vector is None else list(vector)


def _other_vector(vector, rng):
    return wrapped(other_integers(_listed(vector), rng, wide=False), np.int32)


def _fit_data(root, tensor):
    """Without this, nearly every new shape or type would fail the first check."""
    buffer, size = root.buffers[tensor.buffer], math.prod(map(int, _listed(tensor.shape)))
    if buffer.data is not None and 0 <= size < 10_000:
        buffer.data = np.resize(buffer.data, size * schema.DTYPES[tensor.type].itemsize)


def _reshape(root, tensor, shape):
    """The data keeps its bytes per value, which for blocks of weights no type tells."""
    buffer = root.buffers[tensor.buffer]
    old, new = (math.prod(map(int, sizes)) for sizes in (_listed(tensor.shape), shape))
    if buffer.data is not None and old > 0 and 0 <= new < 20_000:
        buffer.data = np.resize(buffer.data, -(-len(buffer.data) * new // old))
    tensor.shape = shape


def _option(root, graph, rng):
    operator = rng.choice(graph.operators)
    options = operator.builtinOptions or operator.builtinOptions2
    field, value = rng.choice(list(vars(options).items()))
    if isinstance(value, bool):
        setattr(options, field, not value)
    elif isinstance(value, int):
        setattr(options, field, other_integer(value, rng, wide=False))
    elif isinstance(value, float):
        setattr(options, field, rng.choice(REALS))
    else:
        setattr(options, field, _other_vector(value, rng))


def _shape(root, graph, rng):
    tensor = rng.choice(graph.tensors)
    _reshape(root, tensor, _other_vector(tensor.shape, rng))


def _size_everywhere(root, graph, rng):
    """Tensors that agreed on a size still do, so the model often stays valid."""
    old = int(rng.choice(rng.choice(graph.tensors).shape))
    new = other_integer(old, rng, wide=False)
    for tensor in (tensor for each in root.subgraphs for tensor in each.tensors):
        sizes = [new if size == old else int(size) for size in _listed(tensor.shape)]
        _reshape(root, tensor, wrapped(sizes, np.int32))


def _unknown_axis(root, graph, rng):
    tensor = rng.choice(graph.tensors)
    tensor.shapeSignature = [rng.choice([-1, int(size)]) for size in tensor.shape]


def _type(root, graph, rng):
    chosen, new = rng.choice(graph.tensors), rng.choice(list(schema.DTYPES))
    alike = [tensor for tensor in graph.tensors if tensor.type == chosen.type]
    for tensor in rng.choice([[chosen], alike]):
        tensor.type = new
        _fit_data(root, tensor)


def _values(root, graph, rng):
    tensor = rng.choice([t for t in graph.tensors if root.buffers[t.buffer].data is not None])
    buffer = root.buffers[tensor.buffer]
    dtype = schema.DTYPES.get(tensor.type, np.float16)
    buffer.data = other_values(buffer.data.view(dtype), rng).view(np.uint8)


def _quantization(root, graph, rng):
    tensor = rng.choice(graph.tensors)
    record = tensor.quantization
    if record is None or record.scale is None:
        record = tensor.quantization = schema.new_record("QuantizationParameters")
        record.scale, record.zeroPoint = np.float32([0.1]), np.int64([0])
        return
    match rng.randrange(6):
        case 0:
            tensor.quantization = None
        case 1:
            axis = record.quantizedDimension = rng.randrange(len(tensor.shape))
            size = min(int(tensor.shape[axis]), 1000)
            record.scale = np.resize(record.scale, size)
            record.zeroPoint = np.resize(record.zeroPoint, size)
        case 2:
            record.zeroPoint = other_values(record.zeroPoint, rng)
        case _:
            record.scale = other_values(record.scale, rng)


def _wiring(root, graph, rng):
    owner = rng.choice([graph, *graph.operators, *graph.operators])
    field = rng.choice(["inputs", "inputs", "outputs"])
    indices = [int(index) for index in _listed(getattr(owner, field))]
    edit_list(indices, rng, lambda _: rng.randrange(-1, len(graph.tensors)))
    setattr(owner, field, indices)


def _operator(root, graph, rng):
    record, code = rng.choice(root.operatorCodes), rng.choice(CODES)
    record.builtinCode, record.deprecatedBuiltinCode = code, min(code, schema.EXTENDED_CODE)


def _kind_of_tensor(root, graph, rng):
    index = rng.randrange(len(graph.tensors))
    tensor = graph.tensors[index]
    match rng.randrange(5):
        case 0:
            tensor.isVariable = not tensor.isVariable
        case 1:
            tensor.buffer = rng.randrange(len(root.buffers))
        case 2:
            tensor.name = rng.choice([b"", b"\xff", b"a[0]", rng.choice(graph.tensors).name])
        case 3:
            graph.inputs = [*_listed(graph.inputs), index]
        case 4:
            graph.inputs = [other for other in graph.inputs if other != index]
            root.buffers.append(schema.new_record("Buffer"))
            root.buffers[-1].data, tensor.buffer = np.uint8([1, 0, 0, 0]), len(root.buffers) - 1
            _fit_data(root, tensor)


def _attachment(root, graph, rng):
    """Metadata, such as Circle+ settings, or the options of a custom operator."""
    places = [(root.buffers[entry.buffer], "data") for entry in root.metadata or ()]
    places += [(op, "customOptions") for op in graph.operators if op.customOptions is not None]
    owner, field = rng.choice(places)
    damaged = damage_bytes(bytes(getattr(owner, field)), rng)
    setattr(owner, field, np.frombuffer(damaged, np.uint8))


def _custom_option(root, graph, rng):
    operator = rng.choice([op for op in graph.operators if op.customOptions is not None])
    options = json.dumps(flexbuffers.Loads(bytes(operator.customOptions))).encode()
    changed = flexbuffers.Dumps(json.loads(damage_json(options, rng)))
    operator.customOptions = np.frombuffer(changed, np.uint8)


def _order(root, graph, rng):
    """Drops, repeats or swaps operators, subgraphs or signatures."""
    lists = [graph.operators, graph.operators, root.subgraphs, root.signatureDefs]
    edit_list(rng.choice(lists), rng, lambda item: item)


def _scalars(table):
    """Each number and name in it, at any depth, with its table."""
    for field, value in vars(table).items():
        if isinstance(value, int | bytes):
            yield table, field
        for each in value if isinstance(value, list) else [value]:
            if hasattr(each, "Pack"):
                yield from _scalars(each)


def _any_field(root, graph, rng):
    """Rare kinds of table, such as those of blocks, get their turn as often as tensors do."""
    kinds = {}
    for table, field in _scalars(root):
        kinds.setdefault((type(table).__name__, field), []).append(table)
    (_, field), tables = rng.choice(list(kinds.items()))
    table, other = rng.choice(tables), getattr(rng.choice(tables), field)
    if isinstance(other, bytes):
        setattr(table, field, rng.choice([other, b"", b".", b"\0", b"\xff", b"x" * 300]))
    else:
        setattr(table, field, rng.choice([other, other_integer(int(other), rng)]))


EDITS = (
    *(_option, _shape, _values, _size_everywhere, _quantization) * 2,
    *(_unknown_axis, _type, _wiring, _operator, _kind_of_tensor, _attachment),
    *(_custom_option, _order, _any_field, _any_field),
)


def damage(content, rng, edits=EDITS, raw_share=0.15):
    # Circle's schema lacks LiteRT's blocks and external buffers.
    model_type = litert.ModelT if content[4:8] == b"TFL3" else circle.Model.ModelT
    for _ in range(0 if rng.random() < raw_share else 8):
        try:
            root = model_type.InitFromPackedBuf(content)
            for _ in range(rng.choice([1, 1, 2])):
                rng.choice(edits)(root, rng.choice(root.subgraphs), rng)
            builder = flatbuffers.Builder()
            builder.Finish(root.Pack(builder), content[4:8])
            return bytes(builder.Output())
        except Exception:  # the edit does not apply to this file, or the field cannot hold it
            continue
    return damage_bytes(content, rng)


def damage_fields(content, rng):
    return damage(content, rng, [_any_field, _any_field, _any_field, _shape, _type])


def with_files(content, files, method=zipfile.ZIP_STORED):
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return stream.getvalue()


def damage_settings(content, rng):
    return damage(content, rng, [_attachment])
