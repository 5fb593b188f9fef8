"""Reading and editing ONNX messages: types, tensors, attributes and graphs."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf import message  # type: ignore[import-untyped]

from circlet.formats.onnx.messages import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    make_tensor_type,
)
from circlet.ir import FLOAT16, FLOAT32, Array, Shape
from circlet.ir.dtypes import DType, dtype_named, numpy_types, storage_of
from circlet.ir.graph import Names
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError

DecodeError: type[Exception] = message.DecodeError
EncodeError: type[Exception] = message.EncodeError

INITIALIZERS_AS_DEFAULTS_SINCE = 4
STANDARD_DOMAINS = ("", "ai.onnx")
TYPES = {code: dtype for code, dtype in numpy_types("onnx").items() if dtype.kind != "c"}
TYPE_CODES = {dtype: code for code, dtype in TYPES.items()}
TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
SINGLE_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.TENSOR: "t",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.GRAPH: "g",
    AttributeProto.TYPE_PROTO: "tp",
}
LIST_FIELDS = {
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.TYPE_PROTOS: "type_protos",
}

Dimension = int | str
"""A size, or the name of a symbol."""


def dtype_of(code: int) -> np.dtype[Any]:
    if code in TYPES:
        return TYPES[code]
    if not code or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not a tensor type")
    raise UnsupportedError(f"the type {TensorProto.DataType.Name(code).lower()} is not supported")


def computed_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Float16 is only stored. All that a file computes in it is float32 here."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def storage_type(code: int) -> DType:
    """Also of a type that only loads and saves."""
    if code in TYPES:
        return storage_of(TYPES[code])
    return dtype_named(TensorProto.DataType.Name(code).lower())


def shape_of(tensor: TensorProto) -> Shape:
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"tensor {tensor.name!r} has the shape {list(tensor.dims)}")
    itemsize = TYPES[tensor.data_type].itemsize if tensor.data_type in TYPES else 1
    limits.check_declared(tensor.name, tensor.dims, itemsize)
    return tuple(tensor.dims)


def _listed_values(tensor: TensorProto, dtype: np.dtype[Any]) -> Array:
    """Each type has its field. Those under four bytes lie in the low bits of an int32."""
    if dtype.itemsize < 4:
        words = np.array(tensor.int32_data, np.int32)
        return words.astype(f"u{dtype.itemsize}").view(dtype)
    if dtype.kind == "f":
        return np.array(tensor.float_data if dtype == FLOAT32 else tensor.double_data, dtype)
    if dtype.kind == "u":
        return np.array(tensor.uint64_data, np.uint64).astype(dtype)
    return np.array(tensor.int32_data if dtype.itemsize == 4 else tensor.int64_data, dtype)


def _own_values(tensor: TensorProto, dtype: np.dtype[Any]) -> Array:
    if tensor.HasField("segment") or tensor.data_location == TensorProto.EXTERNAL:
        raise ValueError("the message does not hold all of them")
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype)
    return _listed_values(tensor, dtype)


def array_of(tensor: TensorProto, raw: Array | None = None) -> Array:
    """`raw` holds the bytes, if the message does not. The result is then a view of them."""
    dtype, shape = dtype_of(tensor.data_type), shape_of(tensor)
    try:
        if raw is not None:
            return raw.view(dtype).reshape(shape)
        return _own_values(tensor, dtype).reshape(shape)
    except (ValueError, TypeError, OverflowError):
        raise ModelError(
            f"the data of tensor {tensor.name!r} does not fill its shape {list(shape)}"
        ) from None


def tensor_of(name: str, values: Array) -> TensorProto:
    code = TYPE_CODES[values.dtype]
    return TensorProto(
        name=name or None, dims=values.shape, data_type=code, raw_data=values.tobytes()
    )


def clear_data(tensor: TensorProto) -> None:
    """The tensor's name, type, shape and notes stay."""
    for field in (*TYPED_FIELDS, "raw_data"):
        tensor.ClearField(field)


def attribute_value(attribute: AttributeProto) -> Any:
    kind = attribute.type
    if attribute.ref_attr_name:
        raise ValueError(f"{attribute.name!r} refers to an attribute of a function")
    if kind in SINGLE_FIELDS:
        return getattr(attribute, SINGLE_FIELDS[kind])
    if kind in LIST_FIELDS:
        return list(getattr(attribute, LIST_FIELDS[kind]))
    if kind == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if kind == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    if kind != AttributeProto.UNDEFINED:
        raise ValueError(f"{attribute.name!r} has an unknown type")
    return None


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((attribute_value(each) for each in node.attribute if each.name == name), default)


def declared_dimensions(value: ValueInfoProto) -> list[Dimension] | None:
    """None if not even the rank is declared."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    dimensions: list[Dimension] = []
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            dimensions.append(dim.dim_value)
        else:
            dimensions.append(dim.dim_param or f"{value.name}[{axis}]")
    return dimensions


NUMBERS = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type in NUMBERS:  # as nearly all are, which is quicker to ask
            continue
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in their branches and bodies."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def names_read(node: NodeProto) -> list[str]:
    """A node's inputs, and every name that its branches or body mention."""
    names = []
    for inner in nested_nodes([node]):
        names.extend(inner.input)
        names.extend(value.name for graph in subgraphs(inner) for value in graph.output)
    return [name for name in dict.fromkeys(names) if name]


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor that may keep its data in another file."""
    yield from model.graph.initializer
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    for node in (node for body in bodies for node in nested_nodes(body)):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
        for graph in subgraphs(node):
            yield from graph.initializer


def opset_of(proto: ModelProto) -> int:
    """Of the standard domain; 0 for a file that uses only others."""
    return max((s.version for s in proto.opset_import if s.domain in STANDARD_DOMAINS), default=0)


def is_standard(node: NodeProto, *op_types: str) -> bool:
    return node.domain in STANDARD_DOMAINS and node.op_type in op_types


def own_tensors(graph: GraphProto) -> dict[str, TensorProto]:
    """Its initializers and what its Constant nodes hold, without those of branches and bodies."""
    found = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if is_standard(node, "Constant") and len(node.output) == len(node.attribute) == 1:
            attribute = node.attribute[0]
            if attribute.name == "value" and attribute.HasField("t"):
                found[node.output[0]] = attribute.t
    return found


def can_be_inner_weight(tensor: TensorProto) -> bool:
    return tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16) and bool(tensor.dims)


def inner_weights(graph: GraphProto) -> dict[str, TensorProto]:
    """The real arrays in branches and bodies. A name that repeats gets a number: w, w#2."""
    inner = [each for node in nested_nodes(graph.node) for each in subgraphs(node)]
    if not inner:
        return {}
    outer = [entry.name for entry in (*graph.input, *graph.initializer)]
    names = Names([*outer, *(name for node in graph.node for name in node.output)])
    return {
        names.claim(name): tensor
        for each in inner
        for name, tensor in own_tensors(each).items()
        if can_be_inner_weight(tensor)
    }


def stored_tensors(graph: GraphProto) -> dict[str, TensorProto]:
    """The tensors that can be weights."""
    return own_tensors(graph) | inner_weights(graph)


def weight_attributes(node: NodeProto) -> dict[str, AttributeProto]:
    """Linear models hold their weights in attributes. These get names, as tensors have."""
    if node.domain != "ai.onnx.ml" or node.op_type not in ("LinearClassifier", "LinearRegressor"):
        return {}
    return {
        f"{output}.{attribute.name}": attribute
        for output in node.output[-1:]
        for attribute in node.attribute
        if attribute.name in ("coefficients", "intercepts") and attribute.floats
    }


def all_weight_attributes(graph: GraphProto) -> dict[str, AttributeProto]:
    return {name: each for node in graph.node for name, each in weight_attributes(node).items()}


def data_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Old files list their initializers among the inputs."""
    initialized = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in initialized]


def names_in(graph: GraphProto) -> set[str]:
    computed = {name for node in nested_nodes(graph.node) for name in node.output}
    return computed | {entry.name for entry in (*graph.input, *graph.initializer)}


def claim_name(wanted: str, taken: set[str]) -> str:
    while wanted in taken:
        wanted += "_"
    taken.add(wanted)
    return wanted


def declare_initializer(proto: ModelProto, tensor: TensorProto) -> None:
    proto.graph.initializer.append(tensor)
    if proto.ir_version < INITIALIZERS_AS_DEFAULTS_SINCE:  # these list every one as an input
        declared = make_tensor_type(tensor.data_type, tensor.dims)
        proto.graph.input.add(name=tensor.name, type=declared)


def add_initializer(proto: ModelProto, name: str, values: Array) -> None:
    declare_initializer(proto, tensor_of(name, values))


def remove_unused(graph: GraphProto, candidates: set[str]) -> set[str]:
    """Remove those of the values that nothing reads, and what only they needed. Give all gone."""
    gone: set[str] = set()
    while True:
        read = {name for node in graph.node for name in names_read(node)}
        unused = candidates - gone - read - {value.name for value in graph.output}
        if not unused:
            return gone
        gone |= unused
        for index, node in reversed(list(enumerate(graph.node))):
            if gone.issuperset(node.output):
                candidates = candidates | set(node.input)
                del graph.node[index]
        inputs = {value.name for value in data_inputs(graph)}
        for entries in (graph.input, graph.value_info, graph.initializer):
            for index in reversed(range(len(entries))):
                if entries[index].name in unused - inputs:
                    del entries[index]
