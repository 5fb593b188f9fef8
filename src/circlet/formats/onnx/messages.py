"""ONNX's message classes, and making the few that Circlet adds to a file."""

import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from circlet.formats.onnx import package

if TYPE_CHECKING:
    import onnx as generated
else:
    generated = package.part(package.MESSAGES)

IR_VERSION = generated.IR_VERSION
AttributeProto = generated.AttributeProto
FunctionProto = generated.FunctionProto
GraphProto = generated.GraphProto
ModelProto = generated.ModelProto
NodeProto = generated.NodeProto
OperatorSetIdProto = generated.OperatorSetIdProto
TensorProto = generated.TensorProto
TypeProto = generated.TypeProto
ValueInfoProto = generated.ValueInfoProto


def make_attribute(name: str, value: Any) -> AttributeProto:
    """Of a number, or of a list of integers."""
    if isinstance(value, numbers.Integral):
        return AttributeProto(name=name, type=AttributeProto.INT, i=int(value))
    if isinstance(value, numbers.Real):
        return AttributeProto(name=name, type=AttributeProto.FLOAT, f=float(value))
    return AttributeProto(name=name, type=AttributeProto.INTS, ints=value)


def make_node(
    op_type: str,
    inputs: Iterable[str],
    outputs: Iterable[str],
    domain: str | None = None,
    **attributes: Any,
) -> NodeProto:
    node = NodeProto(op_type=op_type, input=inputs, output=outputs, domain=domain)
    node.attribute.extend(make_attribute(name, attributes[name]) for name in sorted(attributes))
    return node


def make_tensor_type(code: int, shape: Iterable[int | None]) -> TypeProto:
    """None is a size that is not known."""
    made = TypeProto()
    made.tensor_type.elem_type = code
    made.tensor_type.shape.SetInParent()
    for size in shape:
        made.tensor_type.shape.dim.add(dim_value=size)
    return made
