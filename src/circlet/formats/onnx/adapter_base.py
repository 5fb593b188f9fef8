"""The model that an .onnx_adapter belongs to. It takes the factors of its branches as inputs."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from circlet.analysis.branches import SUFFIXES
from circlet.formats.onnx import protos
from circlet.formats.onnx.document import Apart
from circlet.formats.onnx.messages import GraphProto, ModelProto, TensorProto, make_tensor_type
from circlet.ir import Array
from circlet.ir.storage import bytes_of
from circlet.ops.registry import require

KEY = "circlet.adapter_base"
"""Among its properties: a digest of its nodes and weights. Several adapters may share a base."""
RANK_AXES = dict(zip(SUFFIXES, (1, 0), strict=True))


class Adapter(NamedTuple):
    model_version: int
    factors: Mapping[str, Array]


def stated_digest(proto: ModelProto) -> str | None:
    return next((each.value for each in proto.metadata_props if each.key == KEY), None)


def model_version(digest: str) -> int:
    """What ties an adapter to its base. It has to fit an int32."""
    return int(digest[:7], 16)


def _rank_axis(name: str) -> int | None:
    return next((axis for suffix, axis in RANK_AXES.items() if name.endswith(suffix)), None)


def _undeclare(graph: GraphProto, names: set[str]) -> None:
    for values in (graph.input, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name in names:
                del values[index]


def make_inputs(proto: ModelProto, pairs: list[tuple[str, str]]) -> None:
    """Their defaults have the rank 0, so that the base also runs without an adapter."""
    tensors = protos.own_tensors(proto.graph)
    _undeclare(proto.graph, {name for pair in pairs for name in pair})
    proto.ir_version = max(proto.ir_version, protos.INITIALIZERS_AS_DEFAULTS_SINCE)
    for number, pair in enumerate(pairs):
        for name, axis in zip(pair, RANK_AXES.values(), strict=True):
            tensor = tensors[name]
            protos.clear_data(tensor)
            tensor.ClearField("external_data")
            tensor.dims[axis] = 0
            declared = make_tensor_type(tensor.data_type, tensor.dims)
            declared.tensor_type.shape.dim[axis].dim_param = f"lora_rank_{number}"
            proto.graph.input.add(name=name, type=declared)


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in protos.nested_nodes(graph.node):
        yield from protos.subgraphs(node)


def _remove_branches(main: GraphProto, factors: set[str]) -> None:
    for graph in list(_graphs(main)):
        producers = {name: node for node in graph.node for name in node.output}
        gone = {name for name, node in producers.items() if not factors.isdisjoint(node.input)}
        positions = []
        for position, node in enumerate(graph.node):
            if not gone.isdisjoint(node.output):
                positions.append(position)
            elif protos.is_standard(node, "Add") and node.input[1] in gone:
                producers[node.input[0]].output[0] = node.output[0]
                positions.append(position)
        for position in reversed(positions):
            del graph.node[position]
    for index in reversed(range(len(main.initializer))):
        if main.initializer[index].name in factors:
            del main.initializer[index]


def _fill(tensor: TensorProto, values: Array, apart: Apart) -> None:
    axis = _rank_axis(tensor.name)
    assert axis is not None
    fits = values.ndim == 2 and values.shape[1 - axis] == tensor.dims[1 - axis]
    fits = fits and protos.TYPE_CODES[values.dtype] == tensor.data_type
    require(fits, f"the adapter's {tensor.name!r} does not fit it")
    tensor.dims[axis] = values.shape[axis]
    apart[tensor.name] = bytes_of(values)


def make_plain(proto: ModelProto, apart: Apart, adapter: Adapter | None) -> None:
    """A base gets the adapter's factors as weights. Without one, it loses its empty branches."""
    digest = stated_digest(proto)
    if adapter:
        is_its_base = digest and adapter.model_version == model_version(digest)
        require(is_its_base, "it is not the base that the adapter was saved with")
    if digest is None:
        return
    del proto.metadata_props[[each.key for each in proto.metadata_props].index(KEY)]
    empty = {
        tensor.name: tensor
        for tensor in proto.graph.initializer
        if _rank_axis(tensor.name) is not None and 0 in tensor.dims
    }
    _undeclare(proto.graph, set(empty))
    if adapter is None:
        _remove_branches(proto.graph, set(empty))
        return
    require(adapter.factors.keys() == empty.keys(), "the adapter has other factors than it takes")
    for name, tensor in empty.items():
        _fill(tensor, adapter.factors[name], apart)
