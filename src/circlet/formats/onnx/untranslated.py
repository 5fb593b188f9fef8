"""What can be told about a node that has no translation, and so might be part of a tail."""

from typing import Any

from onnx import GraphProto, NodeProto, TensorProto

from circlet.analysis.tail import MAY_HOLD_WEIGHTS
from circlet.formats.onnx import protos
from circlet.ops.sampling import SIZE_IS_UNKNOWN, is_sampling

WHOLE_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)


def notes_on(node: NodeProto, is_shapeless: bool) -> dict[str, Any]:
    """Trees and support vectors lie in attributes. Without a shape, nothing rules a layer out."""
    if is_sampling(f"ONNX:{node.op_type}") and node.domain in protos.STANDARD_DOMAINS:
        attributes = {each.name: protos.attribute_value(each) for each in node.attribute}
        return {**attributes, SIZE_IS_UNKNOWN: is_shapeless}
    has_tables = any(len(each.floats) > 1 or each.HasField("t") for each in node.attribute)
    has_tables = has_tables or any(protos.subgraphs(node))
    return {MAY_HOLD_WEIGHTS: True} if has_tables or is_shapeless else {}


def may_be_tail(graph: GraphProto, first: NodeProto) -> bool:
    """Whether it follows a node with several stored reals, and no such node follows it."""
    stored = protos.stored_tensors(graph)
    tables = {
        name
        for name, tensor in stored.items()
        if tensor.data_type not in WHOLE_TYPES and max(tensor.dims, default=1) > 1
    }
    learned, reached = set[str](), set(first.output)
    for node in graph.node:
        read = set(protos.names_read(node))
        has_table = bool(read & tables or protos.weight_attributes(node))
        if read & reached:
            if has_table:
                return False
            reached.update(node.output)
        elif has_table and read <= tables | stored.keys():
            tables.update(node.output)
        elif has_table or read & learned:
            learned.update(node.output)
    return not learned.isdisjoint(protos.names_read(first))
