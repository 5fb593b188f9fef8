"""From a file's bytes to a Model, checking all that later stages rely on."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from circlet.analysis.layers import model_of
from circlet.analysis.quantized import single_scale
from circlet.analysis.quantized_lstm import INTERMEDIATES
from circlet.formats.calls import check_inlined_size
from circlet.formats.circle import (
    block_weights,
    custom_options,
    external_buffers,
    flow,
    resources,
    schema,
)
from circlet.formats.circle.document import (
    Document,
    NodeOrigin,
    Resources,
    TensorOrigin,
    choose_subgraph,
    indices,
    text,
)
from circlet.formats.circle.flatbuffer import unpack
from circlet.formats.one import circle_plus
from circlet.formats.one.circle_plus import stored_settings, with_stored_settings
from circlet.ir import (
    INT32,
    UINT8,
    Array,
    Graph,
    Model,
    Node,
    Quantization,
    Source,
    StoredSettings,
    Tensor,
    constant,
)
from circlet.ir.blocks import Content
from circlet.ir.dtypes import DType, dtype_named
from circlet.ir.graph import Names
from circlet.ops import traits_of
from circlet.ops.custom import UsersComposite
from circlet.ops.registry import COMPOSITES, require
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError

COMPOSITE = "STABLEHLO_COMPOSITE"

MAX_DEPTH = 64

_Item = TypeVar("_Item")


class Inliner:
    """Calls of one decomposition share its constants, as they do in the file."""

    def __init__(self, subgraph: Callable[[int], Graph], names: Names) -> None:
        self._subgraph, self._names = subgraph, names

    def nodes_for(self, node: Node, callers: tuple[int, ...]) -> list[Node]:
        """`callers` are the subgraphs that lead to the node, its own last."""
        if node.op != COMPOSITE:
            return [node]
        index = node.attrs.get("decomposition_subgraph_index")
        if index is None:
            raise ModelError(f"{node.describe()} names no decomposition")
        require(index not in callers, f"{node.describe()} is part of its own decomposition")
        require(len(callers) <= MAX_DEPTH, f"its composites nest more than {MAX_DEPTH} deep")
        body = self._subgraph(index)
        inner_nodes = self._instantiate(node, body)
        return [part for inner in inner_nodes for part in self.nodes_for(inner, (*callers, index))]

    def _instantiate(self, call: Node, body: Graph) -> list[Node]:
        for outer, inner in ((call.operands, body.inputs), (call.outputs, body.outputs)):
            fits = [tensor.dtype for tensor in outer] == [tensor.dtype for tensor in inner]
            require(fits, f"the tensors of {call.describe()} do not fit its decomposition")
        twins = dict(zip(body.inputs, call.operands, strict=True))
        passed_through = []
        for inner_output, output in zip(body.outputs, call.outputs, strict=True):
            if inner_output in body.producers and inner_output not in twins:
                twins[inner_output] = output
            else:
                passed_through.append(self._copy(twins.get(inner_output, inner_output), output))
        for tensor in body.producers:
            if tensor not in twins:
                name = self._names.claim(f"{call.output.name}/{tensor.name}")
                twins[tensor] = replace(tensor, name=name)
        return [*body.with_tensors(twins).nodes, *passed_through]

    def _copy(self, source: Tensor, output: Tensor) -> Node:
        """For a result that is an input, a constant or another result."""
        name = self._names.claim(f"{output.name}/shape")
        if source.unknown_axes:
            order = constant(range(source.rank), INT32, name)
            return Node("TRANSPOSE", (source, order), (output,))
        return Node("RESHAPE", (source, constant(source.shape, INT32, name)), (output,))


def read(
    content: Content,
    path: str,
    signature: str | None = None,
    folder: Path | None = None,
    mapped: bool | None = None,
) -> Model:
    """`folder` is where any external buffers lie."""
    try:
        root = unpack(content)
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot load {path}: {error}") from None
    except ModelError as error:
        raise ModelError(f"{path} is truncated or damaged: {error}") from None
    try:
        require(root.subgraphs, "it has no graph")
        buffers = [_buffer_bytes(content, record) for record in root.buffers or ()] or [None]
        _check_references(root, buffers)
        _check_calls(root)
        data_files = external_buffers.take_in(content, root, buffers, folder, mapped)
        block_weights.read_details(content, root)
        main, signature = choose_subgraph(root, signature, path)
        reader = _SubgraphReader(root, buffers)
        graph, operator_numbers = reader.inlined(main)
        graph, places, taken_out = reader.without_variables(graph, main)
        graph, sources, control = flow.without_flow(graph, reader.called, reader.tensors)
        document = Document(
            content,
            root,
            buffers,
            main,
            reader.tensors,
            signature,
            resources=taken_out,
            flow=control,
        )
        settings = _read_settings(document, [operator_numbers[places[each]] for each in sources])
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot load {path}: {error}") from None
    except ModelError as error:
        raise ModelError(f"{path} is damaged: {error}") from None
    format_name = "circle" if document.is_circle else "tflite"
    model = with_stored_settings(model_of(graph), settings) if settings else model_of(graph)
    document = replace(document, settings=stored_settings(model), data_files=data_files)
    source = Source(path, format_name, document, companions=tuple(data_files))
    if control and not control.fits_any_shapes:
        source = replace(source, specialize=flow.specialize)
    return replace(model, source=source)


def read_subgraph(document: Document, number: int) -> tuple[Graph, list[Tensor]]:
    """As the file has it, with its composites whole; and all its tensors, used or not."""
    reader = _SubgraphReader(document.root, document.buffers)
    return reader.graph(number), reader.tensors[number]


def _read_settings(document: Document, operator_numbers: list[int]) -> StoredSettings | None:
    """They describe the first subgraph. Of several entries the last counts, as in onert-micro."""
    entries = [e for e in document.root.metadata or () if e.name == circle_plus.METADATA_NAME]
    if not entries or document.main != 0:
        return None
    payload = document.buffers[entries[-1].buffer]
    settings = circle_plus.decode_table(b"" if payload is None else payload.tobytes())
    if settings.trainable_ops is None:
        return settings
    listed = set(settings.trainable_ops)
    nodes = tuple(index for index, number in enumerate(operator_numbers) if number in listed)
    return replace(settings, trainable_ops=nodes)


def _item(items: Sequence[_Item] | None, index: int, kind: str) -> _Item:
    if items is None or not 0 <= index < len(items):
        raise ModelError(f"it refers to {kind} {index}, but has {len(items or ())}")
    return items[index]


class _SubgraphReader:
    """Reads each subgraph at most once, and keeps names unique across them."""

    def __init__(self, root: Any, buffers: list[Array | None]) -> None:
        self._root, self._buffers = root, buffers
        self._names = Names()
        self._graphs: dict[int, Graph] = {}
        self.tensors: dict[int, list[Tensor]] = {}

    def inlined(self, number: int) -> tuple[Graph, list[int]]:
        """The graph without composites, and for each node its operator's number in the file."""
        graph, inliner = self.graph(number), Inliner(self.graph, self._names)
        groups = [inliner.nodes_for(node, (number,)) for node in graph.nodes]
        nodes = tuple(node for group in groups for node in group)
        numbers = [index for index, group in enumerate(groups) for _ in group]
        return replace(graph, nodes=nodes), numbers

    def called(self, number: int) -> Graph:
        return self.inlined(number)[0]

    def without_variables(
        self, graph: Graph, number: int
    ) -> tuple[Graph, Sequence[int], Resources | None]:
        called = resources.initializers_of(self._root, number)
        initializers = [each for each in called if each not in self._graphs]
        for each in initializers:
            resources.separate_first_values(self._root, each)
        read = partial(self.graph, has_outputs=False)
        return resources.without_variables(graph, initializers, read, self.tensors, self._names)

    def graph(self, number: int, has_outputs: bool = True) -> Graph:
        if number in self._graphs:
            return self._graphs[number]
        subgraph = _item(self._root.subgraphs, number, "subgraph")
        tensors = self.tensors[number] = self._read_tensors(number, subgraph)
        nodes = [_read_node(self._root, number, op, tensors) for op in subgraph.operators or ()]
        inputs = tuple(tensors[index] for index in indices(subgraph.inputs))
        outputs = tuple(tensors[index] for index in indices(subgraph.outputs))
        require(outputs or not has_outputs, "its graph has no outputs")
        require(len(set(inputs)) == len(inputs), "it lists an input twice")
        graph = self._graphs[number] = Graph(inputs, outputs, tuple(nodes))
        graph.verify()
        return graph

    def _read_tensors(self, number: int, subgraph: Any) -> list[Tensor]:
        records = subgraph.tensors or []
        computed = set(indices(subgraph.inputs))
        computed.update(i for op in subgraph.operators or () for i in indices(op.outputs))
        # These have no data either, and are no weights.
        results = set(indices(subgraph.outputs))
        results.update(i for op in subgraph.operators or () for i in indices(op.intermediates))
        tensors = []
        for index, (record, name) in enumerate(zip(records, _unique_names(records), strict=True)):
            origin = TensorOrigin(number, index, record, self._names.claim(name))
            tensor = _read_tensor(record, origin)
            if index not in computed and record.isVariable:
                tensor = replace(tensor, is_state=True)
            elif index not in computed:
                tensor = _with_data(tensor, self._buffers[record.buffer])
                if index not in results and _lacks_only_values(tensor):
                    tensor = replace(tensor, is_offline=True)
            tensors.append(tensor)
        pairs = zip(tensors, records, strict=True)
        return [block_weights.with_blocks(tensor, record, tensors) for tensor, record in pairs]


def _check_references(root: Any, buffers: list[Array | None]) -> None:
    for subgraph in root.subgraphs:
        used = indices(subgraph.inputs) + indices(subgraph.outputs)
        for op in subgraph.operators or ():
            _item(root.operatorCodes, op.opcodeIndex, "operator code")
            used += [index for index in indices(op.inputs) if index != -1]
            used += indices(op.outputs) + indices(op.intermediates)
        for index in used:
            _item(subgraph.tensors, index, "tensor")
        for tensor in subgraph.tensors or ():
            _item(buffers, tensor.buffer, "buffer")
    for index in [entry.buffer for entry in root.metadata or ()] + indices(root.metadataBuffer):
        _item(buffers, index, "buffer")
    for signature in root.signatureDefs or ():
        subgraph = _item(root.subgraphs, signature.subgraphIndex, "subgraph")
        for entry in (*(signature.inputs or ()), *(signature.outputs or ())):
            _item(subgraph.tensors, entry.tensorIndex, "tensor")


def _check_calls(root: Any) -> None:
    def called_by(op: Any) -> list[int]:
        options = op.builtinOptions or op.builtinOptions2
        fields = vars(options).items() if options else ()
        numbers = [number for name, number in fields if name.endswith("SubgraphIndex")]
        return [number for number in numbers if 0 <= number < len(root.subgraphs)]

    if len(root.subgraphs) > 1:
        check_inlined_size(
            range(len(root.subgraphs)),
            lambda number: map(called_by, root.subgraphs[number].operators or ()),
        )


def _buffer_bytes(content: Content, record: Any) -> Array | None:
    if record.offset > 1:
        require(record.offset + record.size <= len(content), "its weights are truncated")
        return np.frombuffer(content, UINT8, record.size, record.offset)
    data: Array | None = record.data
    return data if data is not None and data.size else None


def _unique_names(records: Sequence[Any]) -> list[str]:
    names = [text(record.name) for record in records]
    uses = Counter(names)
    for index, name in enumerate(names):
        if name and uses[name] == 1:
            continue
        while name == names[index] or name in uses:
            name = f"{name}#{index}"
        names[index] = name
    return names


def _packed_type(record: Any) -> DType | None:
    if record.type not in schema.DTYPES:
        return dtype_named(schema.TYPE_NAMES.get(record.type, f"type {record.type}"))
    if record.sparsity is not None:
        return schema.SPARSE
    if record.compressionType:  # in newer TFLite files, this slot points to an external buffer
        return dtype_named("compressed or external")
    if record.quantization is not None and record.quantization.detailsType:
        return dtype_named("block- or custom-quantized")
    return None


def _read_tensor(record: Any, origin: TensorOrigin) -> Tensor:
    name, shape = origin.given_name, tuple(indices(record.shape))
    signature = indices(record.shapeSignature)
    if len(signature) != len(shape):
        signature = list(shape)
    unknown = tuple(axis for axis, size in enumerate(shape) if -1 in (size, signature[axis]))
    require(min(shape, default=0) >= -1, f"tensor {name!r} has the shape {shape}")
    shape = tuple(1 if size == -1 else size for size in shape)
    packed, dtype = _packed_type(record), schema.DTYPES.get(record.type, UINT8)
    limits.check_declared(name, shape, dtype.itemsize)
    tensor = Tensor(name, shape, dtype, origin=origin)
    quantization = None if packed else _read_quantization(record.quantization, tensor)
    return replace(tensor, quantization=quantization, unknown_axes=unknown, packed=packed)


def _read_quantization(record: Any, tensor: Tensor) -> Quantization | None:
    is_integer = tensor.dtype.kind in "iu"
    if record is None or record.scale is None or not record.scale.size or not is_integer:
        return None
    scale, zero_point = record.scale, record.zeroPoint
    if zero_point is None or not zero_point.size:
        zero_point = np.zeros(1, np.int64)
    # Some converters give a bias the channel axis of its filter.
    axis = record.quantizedDimension if tensor.rank > 1 else 0
    fits = scale.size == 1 or (0 <= axis < tensor.rank and tensor.shape[axis] == scale.size)
    require(
        fits and zero_point.size in (1, scale.size),
        f"tensor {tensor.name!r} of shape {tensor.shape} has {scale.size} scales and "
        f"{zero_point.size} zero points along axis {axis}",
    )
    return Quantization(scale, np.broadcast_to(zero_point, scale.shape), axis)


def _with_data(tensor: Tensor, raw: Array | None) -> Tensor:
    if raw is None:
        is_empty = tensor.size == 0 and math.prod(max(n, 1) for n in tensor.shape) < 2**31
        return replace(tensor, data=np.empty(tensor.shape, tensor.dtype)) if is_empty else tensor
    if tensor.packed:
        return replace(tensor, data=raw)
    require(
        raw.size == tensor.nbytes,
        f"tensor {tensor.name!r} needs {tensor.nbytes:,} bytes for its shape {tensor.shape}, "
        f"but has {raw.size:,}",
    )
    return replace(tensor, data=raw.view(tensor.dtype).reshape(tensor.shape))


def _lacks_only_values(tensor: Tensor) -> bool:
    is_described = tensor.size > 0 and not tensor.packed and not tensor.unknown_axes
    return tensor.data is None and is_described


def _operator_name(code: Any) -> str:
    number = schema.operator_code(code)
    name = schema.OPERATOR_NAMES.get(number, f"OPERATOR_{number}")
    if name == "CUSTOM":
        return f"CUSTOM:{text(code.customCode)}"
    return name


def _read_node(root: Any, subgraph: int, record: Any, tensors: list[Tensor]) -> Node:
    op = _operator_name(root.operatorCodes[record.opcodeIndex])
    options = record.builtinOptions or record.builtinOptions2
    if op in schema.OPTIONS and type(options).__name__ != f"{schema.OPTIONS[op]}T":
        options = schema.new_record(schema.OPTIONS[op])
    attrs = schema.attributes_of(options) if options else {}
    inputs = tuple(None if i == -1 else tensors[i] for i in indices(record.inputs))
    outputs = tuple(tensors[i] for i in indices(record.outputs))
    require(outputs or op not in COMPOSITES, f"a {op} has no output")
    if op in COMPOSITES and not isinstance(COMPOSITES[op], UsersComposite):
        missing = COMPOSITES[op].missing_input(inputs)
        require(missing is None, f"input {missing} of a {op} is missing")
    if op in schema.OUTPUT_TYPE_OPTIONS and outputs:  # converters often leave the option out
        attrs[schema.OUTPUT_TYPE_OPTIONS[op]] = outputs[0].dtype
    if traits_of(op).integer_form == "lstm" and inputs and inputs[0] and inputs[0].quantization:
        scales = (single_scale(tensors[index]) for index in indices(record.intermediates))
        attrs[INTERMEDIATES] = tuple(each or (0.0, 0) for each in scales)
    if op.startswith("CUSTOM:"):
        attrs = custom_options.decode(op, record.customOptions, inputs, outputs)
    return Node(op, inputs, outputs, attrs, NodeOrigin(subgraph, record, op, attrs))
