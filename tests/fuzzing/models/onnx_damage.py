"""Damage to ONNX files that leaves them well-formed protobuf."""

import math

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from circlet.formats.onnx import protos
from circlet.formats.onnx.operators import TRANSLATIONS
from fuzzing.mutation import (
    REALS,
    damage_bytes,
    edit_list,
    other_integer,
    other_integers,
    other_values,
)

WORDS = (b"", b"SAME_UPPER", b"SAME_LOWER", b"VALID", b"reflect", b"edge", b"linear", b"reverse")


def _any_node(model, rng):
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    return rng.choice([node for body in bodies for node in protos.nested_nodes(body)])


def _store(tensor, array):
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _resize(tensor, shape):
    if min(shape, default=0) >= 0 and math.prod(shape) < 10_000:
        _store(tensor, np.resize(numpy_helper.to_array(tensor), shape))
    else:
        tensor.dims[:] = shape


def _attribute(model, rng):
    attribute = rng.choice(_any_node(model, rng).attribute)
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = other_integer(attribute.i, rng)
        case AttributeProto.INTS:
            attribute.ints[:] = other_integers(attribute.ints, rng)
        case AttributeProto.FLOAT:
            attribute.f = rng.choice(REALS)
        case AttributeProto.STRING:
            attribute.s = rng.choice(WORDS)
        case _:
            attribute.type = rng.choice(AttributeProto.AttributeType.values())


def _new_attribute(model, rng):
    node = _any_node(model, rng)
    schema = onnx.defs.get_schema(node.op_type, model.opset_import[0].version)
    name = rng.choice(sorted(set(schema.attributes) - {each.name for each in node.attribute}))
    values = {
        "INT": other_integer(1, rng),
        "INTS": other_integers([1] * rng.choice([1, 2, 4]), rng),
        "FLOAT": rng.choice(REALS),
        "FLOATS": [rng.choice(REALS)],
        "STRING": rng.choice(WORDS),
    }
    node.attribute.append(helper.make_attribute(name, values[schema.attributes[name].type.name]))


def _values(model, rng):
    tensor = rng.choice(list(protos.all_tensors(model)))
    _store(tensor, other_values(numpy_helper.to_array(tensor), rng))


def _shape(model, rng):
    tensor = rng.choice(list(protos.all_tensors(model)))
    _resize(tensor, other_integers(tensor.dims, rng))


def _size_everywhere(model, rng):
    dims = [dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim]
    sizes = [size for tensor in model.graph.initializer for size in tensor.dims]
    old = rng.choice([*sizes, *(dim.dim_value for dim in dims)])
    new = other_integer(old, rng)
    for dim in dims:
        if dim.dim_value == old:
            dim.dim_value = new
    for tensor in model.graph.initializer:
        _resize(tensor, [new if size == old else size for size in tensor.dims])


def _declaration(model, rng):
    value = rng.choice([*model.graph.input, *model.graph.input, *model.graph.output])
    dims = value.type.tensor_type.shape.dim
    if dims and rng.random() < 0.4:
        rng.choice(dims).dim_param = rng.choice(["N", "T", ""])
        return
    sizes = other_integers([dim.dim_value or 1 for dim in dims], rng)
    del dims[:]
    for size in sizes:
        dims.add(dim_value=size)


def _type(model, rng):
    code = rng.choice([*protos.TYPES, rng.randrange(25)])
    if rng.random() < 0.4:
        rng.choice(model.graph.input).type.tensor_type.elem_type = code
        return
    tensor = rng.choice(list(protos.all_tensors(model)))
    with np.errstate(all="ignore"):
        _store(tensor, numpy_helper.to_array(tensor).astype(protos.TYPES.get(code, np.uint8)))
    tensor.data_type = code


def _wiring(model, rng):
    graph, node = model.graph, _any_node(model, rng)
    known = ["", *(each.name for each in (*graph.input, *graph.initializer))]
    known += [name for other in graph.node for name in other.output]
    if rng.random() < 0.2:
        rng.choice(graph.output).name = rng.choice(known)
        return
    field = rng.choice([node.input, node.input, node.output])
    names = list(field)
    edit_list(names, rng, lambda _: rng.choice(known))
    field[:] = names


def _operator(model, rng):
    node = _any_node(model, rng)
    node.op_type = rng.choice(sorted(TRANSLATIONS))
    del node.attribute[:]


def _opset(model, rng):
    model.opset_import[0].version = rng.randint(6, onnx.defs.onnx_opset_version())


def _external(model, rng):
    tensor = rng.choice(model.graph.initializer)
    entries = {
        "location": rng.choice(["input", "input", "absent", "", ".", "\0", "x" * 300]),
        "offset": str(other_integer(4, rng)),
        "length": str(rng.choice([len(tensor.raw_data), other_integer(4, rng)])),
    }
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)


EDITS = (
    *(_attribute, _new_attribute, _values, _size_everywhere) * 2,
    *(_shape, _declaration, _type, _wiring, _operator, _opset, _external),
)


def damage(content, rng):
    for _ in range(8 if rng.random() < 0.85 else 0):
        try:
            model = onnx.ModelProto.FromString(content)
            for _ in range(rng.choice([1, 1, 2])):
                rng.choice(EDITS)(model, rng)
            return model.SerializeToString()
        except Exception:  # the edit does not apply to this file, or the field cannot hold it
            continue
    return damage_bytes(content, rng)
