"""Damage to ONNX files that leaves them well-formed protobuf."""

import copy
import math

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from circlet.formats.onnx import protos
from circlet.formats.onnx.operators import TRANSLATIONS
from fuzzing.mutation import (
    REALS,
    TEXTS,
    damage_bytes,
    edit_list,
    other_integer,
    other_integers,
    other_values,
)

WORDS = (b"", b"SAME_UPPER", b"SAME_LOWER", b"VALID", b"reflect", b"edge", b"linear", b"reverse")
CONTRIB_ATTRIBUTES = {
    *("bits", "block_size", "gather_axis", "quantize_axis", "accuracy_level", "num_heads"),
    *("local_window_size", "do_rotary", "rotary_embedding_dim", "interleaved", "unidirectional"),
}


def _any_node(model, rng):
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    return rng.choice([node for body in bodies for node in protos.nested_nodes(body)])


def _graphs(model):
    nodes = protos.nested_nodes(model.graph.node)
    return [model.graph, *(graph for node in nodes for graph in protos.subgraphs(node))]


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


def _contrib_attribute(model, rng):
    """ONNX has no schemas of onnxruntime's own operators."""
    node = rng.choice([node for node in model.graph.node if node.domain == "com.microsoft"])
    name = rng.choice(sorted(CONTRIB_ATTRIBUTES - {each.name for each in node.attribute}))
    node.attribute.append(helper.make_attribute(name, other_integer(2, rng)))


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
    for tensor in protos.all_tensors(model):
        if old in tensor.dims:
            _resize(tensor, [new if size == old else size for size in tensor.dims])
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name in ("K", "N", "hidden_size") and attribute.i == old:
                attribute.i = new


def _declaration(model, rng):
    graph = rng.choice([model.graph, *_graphs(model)])
    value = rng.choice([*graph.input, *graph.input, *graph.output])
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
    graph, node = rng.choice(_graphs(model)), _any_node(model, rng)
    known = ["", *sorted(protos.names_in(graph))]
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


def _external_entry(model, rng):
    tensor = rng.choice([each for each in protos.all_tensors(model) if each.external_data])
    entry = rng.choice(tensor.external_data)
    if entry.value.isdecimal() and rng.random() < 0.8:
        entry.value = str(other_integer(int(entry.value), rng))
    elif rng.random() < 0.8:
        entry.value = rng.choice([*TEXTS[:5], "model.onnx", "../model/model.data", "9" * 5000])
    else:
        entry.key = rng.choice(["location", "offset", "length", "checksum", ""])


def _order(model, rng):
    """Drops, repeats or swaps the nodes or the ends of any graph or function."""
    owner = rng.choice([*_graphs(model), *model.functions])
    field = rng.choice([owner.node, owner.input, owner.output])
    items = [copy.deepcopy(item) for item in field]
    edit_list(items, rng, lambda item: item)
    del field[:]
    field.extend(items)


def _call(model, rng):
    """A function may come to call itself."""
    node, function = _any_node(model, rng), rng.choice(model.functions)
    node.op_type, node.domain = function.name, function.domain


EDITS = (
    *(_attribute, _new_attribute, _values, _size_everywhere) * 2,
    *(_shape, _declaration, _type, _wiring, _operator, _opset, _external),
    *(_contrib_attribute, _order, _call),
)


def damage(content, rng, edits=EDITS):
    for _ in range(8 if rng.random() < 0.85 else 0):
        try:
            model = onnx.ModelProto.FromString(content)
            for _ in range(rng.choice([1, 1, 2])):
                rng.choice(edits)(model, rng)
            return model.SerializeToString()
        except Exception:  # the edit does not apply to this file, or the field cannot hold it
            continue
    return damage_bytes(content, rng)


def damage_external_data(content, rng):
    return damage(content, rng, [_external_entry, _external_entry, _external_entry, _shape])
