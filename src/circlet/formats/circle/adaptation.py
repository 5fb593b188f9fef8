"""Fitting a graph to what a format holds and what its stock runtimes accept."""

from collections.abc import Collection, Container
from dataclasses import replace
from functools import partial

import numpy as np

from circlet.analysis.obstacles import describe_obstacles
from circlet.formats.circle import schema
from circlet.formats.circle.document import document_of
from circlet.formats.circle.flow import as_in_file
from circlet.formats.circle.open_sizes import with_fixed_sizes
from circlet.formats.circle.patch import Updates
from circlet.formats.circle.quantized_forms import (
    has_onert_forms,
    with_imported_forms,
    with_litert_forms,
)
from circlet.formats.circle.resources import with_variables
from circlet.formats.circle.runtimes import SPELLINGS
from circlet.formats.circle.while_loops import with_while_loops
from circlet.ir import FLOAT16, FLOAT32, INT32, Graph, Model, Node, Tensor, constant
from circlet.ir.blocks import Store, release
from circlet.ir.graph import Names
from circlet.ir.storage import holds_reals, stored_values
from circlet.ops import COMPOSITES, operators_with
from circlet.ops.activation import ACTIVATION, FUSABLE_ACTIVATIONS
from circlet.ops.tracing import Tracer, folded_values, make_node
from circlet.ops.unrolling import unrolled
from circlet.support.errors import ModelError, UnsupportedError

# A larger result is stored only if it takes no more room than what it is made from.
ALWAYS_STORED_ELEMENTS = 1 << 16


REDUCTIONS = operators_with(lambda traits: traits.reduces)

# The inputs that LiteRT takes only as int32.
INT32_INPUTS = {
    **dict.fromkeys((*REDUCTIONS, "TRANSPOSE", "RESHAPE", "REVERSE_V2", "CUMSUM"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "ONE_HOT"), (1,)),
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), (1, 2)),
    **dict.fromkeys(("SPLIT", "TRANSPOSE_CONV", "EMBEDDING_LOOKUP"), (0,)),
    "SCATTER_ND": (0, 2),
    "SPLIT_V": (2,),
    "STRIDED_SLICE": (1, 2, 3),
}


# LiteRT takes narrow integers in these for quantized reals, and with no scale miscomputes them.
NARROW_INTEGERS = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))
ARITHMETIC = {
    *("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "POW", "MAXIMUM", "MINIMUM"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
    *("ABS", "NEG", "SIGN", "SQUARE", "SQUARED_DIFFERENCE", "CUMSUM", "RELU"),
    *("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"),
}


def _can_fold(node: Node, known: Container[Tensor]) -> bool:
    if node.op not in COMPOSITES or not all(tensor in known for tensor in node.operands):
        return False
    if any(tensor.quantization or tensor.packed for tensor in node.operands):
        return False
    room = max(ALWAYS_STORED_ELEMENTS, sum(tensor.size for tensor in node.operands))
    return sum(tensor.size for tensor in node.outputs) <= room


def _foldable(graph: Graph) -> list[Node]:
    known, nodes = {tensor for tensor in graph.tensors if tensor.data is not None}, []
    for node in graph.nodes:
        if _can_fold(node, known):
            known.update(node.outputs)
            nodes.append(node)
    return nodes


def _evaluate(node: Node, known: dict[Tensor, Tensor], store: Store) -> dict[Tensor, Tensor]:
    operands = [stored_values(known[tensor]) for tensor in node.operands]
    if node.op == "TRANSPOSE":  # as a view: nearly every weight goes through one
        results = [operands[0].transpose(operands[1].ravel().tolist())]
    elif node.op == "RESHAPE":
        results = [operands[0].reshape(node.output.shape)]
    else:
        results = folded_values(node, [t and known[t] for t in node.inputs])
    folded = {
        output: constant(store.copy(np.asarray(result, output.dtype)), name=output.name)
        for output, result in zip(node.outputs, results, strict=True)
    }
    for operand in operands:
        release(operand)
    return folded


def _as_float16(folded: Tensor, name: str) -> Tensor | None:
    """The same values in half the room, if none is lost."""
    assert folded.data is not None
    with np.errstate(over="ignore"):
        narrow = constant(folded.data, FLOAT16, name)
    assert narrow.data is not None
    return narrow if np.array_equal(narrow.data, folded.data) else None


def fold_constants(graph: Graph) -> Graph:
    """A result made from a single weight takes over its name, and float16 stays float16."""
    known = {tensor: tensor for tensor in graph.tensors if tensor.data is not None}
    made_from = {t: {t} if holds_reals(t) and t.role != "fixed" else set() for t in known}
    foldable = dict.fromkeys(_foldable(graph))
    store = Store(tensor.nbytes for node in foldable for tensor in node.outputs)
    for node in foldable:
        known |= _evaluate(node, known, store)
        weights = {weight for tensor in node.operands for weight in made_from[tensor]}
        made_from |= dict.fromkeys(node.outputs, weights)

    kept = [node for node in graph.nodes if node not in foldable]
    remaining = replace(graph, nodes=tuple(kept))
    names = Names(remaining.tensors)
    replacements, widenings = {}, []
    for tensor in remaining.tensors:
        if tensor not in known or tensor.is_constant:
            continue
        folded, sources = known[tensor], list(made_from[tensor])
        # A batch normalization's shift is made from its scale too.
        namesakes = [source for source in sources if source.role == "bias"] or sources
        if len(namesakes) == 1 and tensor not in graph.outputs:
            folded = replace(folded, name=names.claim(namesakes[0].name))
        was_float16 = sources and all(source.dtype == FLOAT16 for source in sources)
        name = names.claim(f"{tensor.name}/float16") if folded.name == tensor.name else folded.name
        if was_float16 and folded.dtype == FLOAT32 and (narrow := _as_float16(folded, name)):
            widenings.append(make_node("DEQUANTIZE", (narrow,), (tensor,)))
        else:
            replacements[tensor] = folded
    return replace(graph, nodes=(*widenings, *kept)).with_tensors(replacements)


def _is_narrow_integer(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype in NARROW_INTEGERS and not tensor.quantization


def _cast(source: Tensor, result: Tensor, beside: Node) -> Node:
    attrs = {"in_data_type": source.dtype, "out_data_type": result.dtype}
    return make_node("CAST", (source,), (result,), attrs, trains=beside.trains)


def _format_has(op: str, format_name: str) -> bool:
    code = schema.OPERATOR_CODES.get(op)
    return code is not None and (code >= 0 or format_name == "circle")


def _runtimes_apply_activation(node: Node) -> bool:
    if node.op.startswith("CUSTOM:") or node.op.endswith(("RNN", "LSTM", "GRU")):
        return True  # there it is the cell's function, or the operator's own business
    if node.op in ("CONCATENATION", "L2_NORMALIZATION") or node.op not in schema.OPTIONS:
        return False
    return node.attrs[ACTIVATION] in FUSABLE_ACTIVATIONS


def _check_transform_lengths(node: Node) -> None:
    lengths = node.operands[1].data if node.op == "RFFT2D" else None
    if lengths is not None and (lengths & (lengths - 1)).any():
        raise UnsupportedError(
            f"{node.describe()} has the length {lengths.max()}, but LiteRT's Fourier transform "
            "takes only powers of two; save the model as .onnx"
        )


class _Adapter:
    def __init__(
        self, graph: Graph, format_name: str, is_imported: bool, lacking: Collection[str] = ()
    ) -> None:
        self.format_name, self.is_imported, self.lacking = format_name, is_imported, lacking
        self.names = Names(graph.tensors)
        self.nodes: list[Node] = []

    def add(self, node: Node) -> None:
        if self.is_imported:
            _check_transform_lengths(node)
        if node.op not in COMPOSITES or not node.outputs:
            self.nodes.append(node)
        elif node.op in SPELLINGS and self._lacks(node.op):
            for part in self._spelled_out(node):
                self.add(replace(part, trains=node.trains))
        elif self.is_imported and node.op in ARITHMETIC and _is_narrow_integer(node.inputs[0]):
            self._add_in_int32(node)
        else:
            node = self._with_int32_inputs(self._with_bias(_with_depth_multiplier(node)))
            self.nodes += self._with_activation_apart(node)

    def _lacks(self, op: str) -> bool:
        return op in self.lacking or not _format_has(op, self.format_name)

    def _add_in_int32(self, node: Node) -> None:
        inputs = [
            self._as_int32(t, node) if t and _is_narrow_integer(t) else t for t in node.inputs
        ]
        output = node.output
        if _is_narrow_integer(output):
            output = Tensor(self._name(node, "int32"), output.shape, INT32)
        self.add(replace(node, inputs=tuple(inputs), outputs=(output,)))
        if output is not node.output:
            self.nodes.append(_cast(output, node.output, node))

    def _name(self, node: Node, part: str) -> str:
        return self.names.claim(f"{node.output.name}/{part}")

    def _spelled_out(self, node: Node) -> tuple[Node, ...]:
        defaults = COMPOSITES[node.op].defaults
        attrs = {name: node.attrs.get(name, value) for name, value in defaults.items()}
        tracer = Tracer()
        try:
            # The operator's own decomposition checks the operands.
            checked = Tracer().op_all(node.op, *node.inputs, **attrs)
            if [t.dtype for t in node.outputs] != [t.dtype for t in checked]:
                raise UnsupportedError("only its float32 form can be spelled out")
            result = SPELLINGS[node.op](tracer, *node.inputs, **attrs)
        except ModelError as error:
            problem = f"cannot write {node.describe()} to a .{self.format_name} file: {error}"
            raise type(error)(problem) from None
        graph = Graph((), (result,), tuple(tracer.nodes))
        for tensor in graph.tensors:
            if tensor not in node.inputs:
                producer = graph.producers.get(tensor)
                tensor.name = self._name(node, producer.op.lower() if producer else "constant")
        return graph.with_tensors({result: node.output}).nodes

    def _with_bias(self, node: Node) -> Node:
        """LiteRT needs a convolution's bias, and onert a place for a dense layer's. TFLite Micro
        reads a transposed convolution's if it has a place."""
        if node.op == "TRANSPOSE_CONV" and node.inputs[3:] == (None,):
            return replace(node, inputs=node.inputs[:3])
        if node.op == "FULLY_CONNECTED" and len(node.inputs) == 2:
            return replace(node, inputs=(*node.inputs, None))
        is_convolution = node.op in ("CONV_2D", "DEPTHWISE_CONV_2D") and node.output.rank == 4
        if not is_convolution or node.output.dtype != FLOAT32 or any(node.inputs[2:]):
            return node
        zeros = constant(np.zeros(node.output.shape[-1]), FLOAT32, self._name(node, "bias"))
        return replace(node, inputs=(*node.inputs[:2], zeros))

    def _with_int32_inputs(self, node: Node) -> Node:
        inputs = list(node.inputs)
        for index, tensor in enumerate(node.inputs):
            if index in INT32_INPUTS.get(node.op, ()) and tensor and tensor.dtype == np.int64:
                inputs[index] = self._as_int32(tensor, node)
        return node if tuple(inputs) == node.inputs else replace(node, inputs=tuple(inputs))

    def _as_int32(self, tensor: Tensor, reader: Node) -> Tensor:
        name = self.names.claim(f"{tensor.name}/int32")
        if tensor.data is not None:
            # Only the open end of a slice is ever that large.
            limits = np.iinfo(INT32)
            return constant(
                np.clip(tensor.data.astype(np.int64), limits.min, limits.max), INT32, name
            )
        result = Tensor(name, tensor.shape, INT32, unknown_axes=tensor.unknown_axes)
        self.nodes.append(_cast(tensor, result, reader))
        return result

    def _with_activation_apart(self, node: Node) -> list[Node]:
        activation = node.attrs.get(ACTIVATION, "NONE")
        can_part = activation in COMPOSITES and node.output.dtype == FLOAT32
        if not can_part or _runtimes_apply_activation(node):
            return [node]
        linear = replace(node.output, name=self._name(node, "linear"), origin=None)
        return [
            replace(node, outputs=(linear,), attrs={**node.attrs, ACTIVATION: "NONE"}),
            make_node(activation, (linear,), node.outputs, trains=node.trains),
        ]


def _with_depth_multiplier(node: Node) -> Node:
    """Circlet takes it from the shapes, but other runtimes read the option."""
    if node.op != "DEPTHWISE_CONV_2D" or [t.rank for t in node.operands[:2]] != [4, 4]:
        return node
    multiplier = node.operands[1].shape[-1] // max(node.operands[0].shape[-1], 1)
    if node.attrs.get("depth_multiplier") == multiplier:
        return node
    return replace(node, attrs={**node.attrs, "depth_multiplier": multiplier})


def _check_all_translated(model: Model) -> None:
    missing = dict.fromkeys(node.op for node in model.graph.nodes if node.op not in COMPOSITES)
    if missing:
        raise UnsupportedError(f"cannot convert {model.label}: {describe_obstacles(list(missing))}")


def spelled_out(graph: Graph, format_name: str, lacking: Collection[str]) -> Graph:
    """Without those of the `lacking` operators that others can stand in for."""
    adapter = _Adapter(graph, format_name, False, lacking)
    for node in graph.nodes:
        adapter.add(node)
    return replace(graph, nodes=tuple(adapter.nodes))


def as_written(model: Model, format_name: str, updates: Updates) -> Model:
    """The adapted model with its loops and resource variables, in which form it cannot run."""
    document = document_of(model)
    if document and document.flow:
        if model.restructured or document.has_inlined:
            if model.source and model.source.specialize:  # the loops took sizes from the inputs
                model = replace(model, graph=with_fixed_sizes(model))
            model = replace(model, restructured=True)
        else:
            model = as_in_file(model, updates)
    adapted = adapt(model, format_name)
    in_format = partial(spelled_out, format_name=format_name, lacking=())
    graph = with_while_loops(adapted.graph, in_format)
    return replace(adapted, graph=with_variables(document, graph))


def adapt(model: Model, format_name: str) -> Model:
    """The model as its file will hold it."""
    graph, source, document = model.graph, model.source, document_of(model)
    is_restructured = model.restructured or bool(document and document.has_inlined)
    if source and source.format == format_name and not is_restructured:
        return model
    is_imported = source is not None and document is None
    if is_imported:
        _check_all_translated(model)
        graph = fold_constants(with_imported_forms(unrolled(with_fixed_sizes(model))))
        is_restructured = True
    if not (document and document.flow):  # a runtime that ran the file has loops
        graph = unrolled(graph)
    if format_name == "tflite" and has_onert_forms(graph, bool(document and document.is_circle)):
        graph, is_restructured = with_litert_forms(graph), True
    adapter = _Adapter(graph, format_name, is_imported)
    for node in graph.nodes:
        adapter.add(node)
    adapted = replace(graph, nodes=tuple(adapter.nodes))
    is_restructured = is_restructured or adapted.tensors != graph.tensors
    return replace(model, graph=adapted, restructured=is_restructured)
