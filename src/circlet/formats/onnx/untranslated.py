"""What can be told about a node that has no translation, and so might be part of a tail."""

from collections.abc import Mapping
from typing import Any

from circlet.analysis.tail import MAY_HOLD_WEIGHTS
from circlet.formats.onnx import protos
from circlet.formats.onnx.messages import GraphProto, NodeProto, TensorProto
from circlet.ir import INT32, Tensor
from circlet.ops.sampling import SIZE_IS_UNKNOWN, is_sampling

WHOLE_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)


def _is_sampler(node: NodeProto) -> bool:
    return is_sampling(f"ONNX:{node.op_type}") and node.domain in protos.STANDARD_DOMAINS


def notes_on(node: NodeProto, is_shapeless: bool) -> dict[str, Any]:
    """Trees and support vectors lie in attributes. Without a shape, nothing rules a layer out."""
    if _is_sampler(node):
        attributes = {each.name: protos.attribute_value(each) for each in node.attribute}
        return {**attributes, SIZE_IS_UNKNOWN: is_shapeless}
    has_tables = any(len(each.floats) > 1 or each.HasField("t") for each in node.attribute)
    has_tables = has_tables or any(protos.subgraphs(node))
    return {MAY_HOLD_WEIGHTS: True} if has_tables or is_shapeless else {}


def sampled_output(node: NodeProto, values: Mapping[str, Tensor]) -> Tensor | None:
    """Of a sampler that follows its input, whose shape ONNX's own inference may have lost."""
    if not _is_sampler(node) or len(node.input) != 1 or node.input[0] not in values:
        return None
    x = values[node.input[0]]
    shape, dtype = x.shape, x.dtype
    if node.op_type == "Multinomial":
        shape, dtype = (*shape[:1], protos.attribute(node, "sample_size", 1)), INT32
    dtype = protos.TYPES.get(protos.attribute(node, "dtype", 0), dtype)
    is_sound = all(isinstance(size, int) and size >= 0 for size in shape)
    return Tensor(node.output[0], shape, protos.computed_type(dtype)) if is_sound else None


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
