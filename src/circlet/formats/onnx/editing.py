"""Adding constants to an ONNX graph, and removing what is no longer read."""

from onnx import GraphProto, ModelProto, numpy_helper

from circlet.formats.onnx import protos
from circlet.ir import Array


def names_in(graph: GraphProto) -> set[str]:
    computed = {name for node in protos.nested_nodes(graph.node) for name in node.output}
    return computed | {entry.name for entry in (*graph.input, *graph.initializer)}


def claim_name(wanted: str, taken: set[str]) -> str:
    while wanted in taken:
        wanted += "_"
    taken.add(wanted)
    return wanted


def add_initializer(proto: ModelProto, name: str, values: Array) -> None:
    tensor = numpy_helper.from_array(values, name)
    proto.graph.initializer.append(tensor)
    if proto.ir_version < 4:  # these list every initializer as an input
        declared = proto.graph.input.add(name=name).type.tensor_type
        declared.elem_type = tensor.data_type
        declared.shape.SetInParent()
        for size in values.shape:
            declared.shape.dim.add(dim_value=size)


def remove_unused(graph: GraphProto, candidates: set[str]) -> set[str]:
    """Remove those of the values that nothing reads, and what only they needed. Give all gone."""
    gone: set[str] = set()
    while True:
        read = {name for node in graph.node for name in protos.names_read(node)}
        unused = candidates - gone - read - {value.name for value in graph.output}
        if not unused:
            return gone
        gone |= unused
        for index, node in reversed(list(enumerate(graph.node))):
            if gone.issuperset(node.output):
                candidates = candidates | set(node.input)
                del graph.node[index]
        inputs = {value.name for value in protos.data_inputs(graph)}
        for entries in (graph.input, graph.value_info, graph.initializer):
            for index in reversed(range(len(entries))):
                if entries[index].name in unused - inputs:
                    del entries[index]
