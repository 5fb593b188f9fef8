"""One translation of an ONNX graph and the functions that it calls, for one set of input shapes."""

import contextlib
import itertools
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from circlet.analysis.obstacles import describe_obstacles
from circlet.formats.calls import check_inlined_size
from circlet.formats.onnx import caches, labels, protos, schemas
from circlet.formats.onnx.control import ControlFlow
from circlet.formats.onnx.document import Document
from circlet.formats.onnx.emitter import Emitter
from circlet.formats.onnx.filled_rows import with_marked_rows
from circlet.formats.onnx.integer.forms import DYNAMIC, why_it_cannot_run
from circlet.formats.onnx.messages import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    make_tensor_type,
)
from circlet.formats.onnx.operators import TRANSLATIONS
from circlet.formats.onnx.operators.block_quantized import DEQUANTIZE_BLOCKS
from circlet.formats.onnx.operators.reduction import is_neutral
from circlet.formats.onnx.protos import STANDARD_DOMAINS, TYPE_CODES, nested_nodes
from circlet.formats.onnx.qdq.scales import DEQUANTIZE, check_is_byte, is_qdq
from circlet.formats.onnx.qdq.translation import QdqTranslator, fuse_quantized
from circlet.formats.onnx.schemas import Schema
from circlet.formats.onnx.sequences import SEQUENCE_OPERATORS, TensorList, tensors_in
from circlet.formats.onnx.signatures import is_surely_sound
from circlet.formats.onnx.untranslated import may_be_tail, notes_on, sampled_output
from circlet.formats.onnx.version_1 import is_version_1
from circlet.ir import FLOAT16, Graph, Quantization, Tensor
from circlet.ir.tensor import is_packed_weight
from circlet.ops import COMPOSITES
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError

Opsets = Mapping[str, int]
"""By domain; the standard one is the empty string."""

DEEPEST_CALL = 48
# onnxruntime writes these into the standard domain, whatever the opset.
IN_EVERY_OPSET = ("LayerNormalization", "SimplifiedLayerNormalization")
TAKE_SEQUENCES = (*SEQUENCE_OPERATORS, "Loop", "Identity")
# What NumPy, protobuf and ONNX's own checks raise on a node that makes no sense.
NONSENSE = (
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError),
    MemoryError,
)

Values = MutableMapping[str, Tensor]
FunctionKey = tuple[str, str, str]


class Function(NamedTuple):
    body: FunctionProto
    defaults: Iterable[AttributeProto]


def domain_of(name: str) -> str:
    return "" if name in STANDARD_DOMAINS else name


def full_name(node: NodeProto) -> str:
    domain = domain_of(node.domain)
    return f"{domain}.{node.op_type}" if domain else node.op_type


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def schema_of(node: NodeProto, opsets: Opsets) -> Schema | None:
    domain = domain_of(node.domain)
    return schemas.find_schema(node.op_type, opsets.get(domain, 0), domain)


def has_body(schema: Schema | None) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _closest(versions: Sequence[int], opset: int) -> int:
    """A schema's bodies all mean the same; they differ in the opset that they are written in."""
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(tensor: Tensor | None) -> TypeProto:
    if tensor is None:
        return TypeProto()
    return make_tensor_type(TYPE_CODES[tensor.dtype], tensor.shape)


@schemas.value_errors()
def standard_function(
    node: NodeProto, inputs: Sequence[Tensor | None], opsets: Opsets
) -> Function | None:
    schema = schema_of(node, opsets)
    if schema is None or not has_body(schema):
        return None
    opset = opsets[domain_of(node.domain)]
    if schema.has_function:
        version = _closest(schema.function_opset_versions, opset)
        content = schema.get_function_with_opset_version(version)
    else:
        version = _closest(schema.context_dependent_function_opset_versions, opset)
        types = [_type_of(tensor).SerializeToString() for tensor in inputs]
        content = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    if not content:
        return None
    return Function(FunctionProto.FromString(content), schemas.default_attributes(schema))


def _check_calls(graph: GraphProto, functions: Mapping[FunctionKey, FunctionProto]) -> None:
    def operators_of(key: FunctionKey | None) -> Iterator[list[FunctionKey | None]]:
        for node in nested_nodes((graph if key is None else functions[key]).node):
            called = (node.domain, node.op_type, node.overload)
            yield [called] if called in functions else []

    if functions:
        check_inlined_size([None], operators_of)


def bound_nodes(function: Function, call: NodeProto) -> Sequence[NodeProto]:
    """The body, with the caller's attributes in place of references to them."""
    given = {attribute.name: attribute for attribute in (*function.defaults, *call.attribute)}
    body = FunctionProto()
    body.CopyFrom(function.body)
    for node in nested_nodes(body.node):
        for attribute in list(node.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                node.attribute.remove(attribute)
    return list(body.node)


@contextlib.contextmanager
def _blaming(node: NodeProto) -> Iterator[None]:
    try:
        yield
    except UnsupportedError:
        raise
    except (ModelError, *NONSENSE) as error:
        reason = str(error).partition("\n")[0]
        if not isinstance(error, ModelError):
            reason = f"its inputs or attributes are invalid ({reason})"
        name = node.name or next(iter(node.output), "")
        raise ModelError(f"{node.op_type} {name!r}: {reason}") from None


def _as_stored(values: Values, name: str) -> Tensor:
    require(name in values, f"{name!r} is read, but nothing before defines it")
    return values[name]


def _look_up(values: Values, name: str) -> Tensor:
    tensor = _as_stored(values, name)
    if tensor.packed and "int" in tensor.packed.name:
        check_is_byte(tensor.packed)
    if tensor.packed:
        raise UnsupportedError(f"the type {tensor.packed.name} is not supported")
    return tensor


def _passed_on(values: Values, name: str) -> Tensor:
    """As `_look_up`, where a sequence will do too."""
    found = values.get(name)
    return found if isinstance(found, TensorList) else _look_up(values, name)


def _group_norms(nodes: Sequence[NodeProto], stored: Mapping[str, Tensor]) -> set[str]:
    """The outputs of the instance normalizations that work on channels reshaped into groups."""
    reshapes = [node for node in nodes if protos.is_standard(node, "Reshape")]
    # With one channel in each group, an optimizer may drop the way back. The scale comes next.
    scalings = [
        node
        for node in nodes
        if protos.is_standard(node, "Mul") and any(name in stored for name in node.input)
    ]
    grouped = {node.output[0] for node in reshapes}
    restored = {name for node in (*reshapes, *scalings) for name in node.input}
    return {
        node.output[0]
        for node in nodes
        if protos.is_standard(node, "InstanceNormalization")
        and grouped.intersection(node.input[:1])
        and node.output[0] in restored
    }


class Importer:
    """Translates on construction. A node that cannot be translated stays in the graph, opaque."""

    def __init__(
        self,
        document: Document,
        inputs: Sequence[Tensor],
        moved_scales: Mapping[str, Quantization] | None = None,
        largest_table: int | None = None,
    ) -> None:
        """`largest_table` bounds the constants that are computed, for sizes that are only tried."""
        proto, stored = document.proto, document.stored
        self._proto, self._inputs = proto, caches.completed(proto.graph, inputs)
        self._largest_table = largest_table
        self._opsets = opsets_of(proto.opset_import)
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        _check_calls(proto.graph, self._functions)
        self._inner_weights = {} if is_version_1() else protos.inner_weights(proto.graph)
        self._inner_stored = {id(each): stored[name] for name, each in self._inner_weights.items()}
        """By the identity of their messages, which `_inner_weights` keeps alive."""
        self._visited = 0
        self.obstacles: list[str] = []
        self.values: dict[str, Tensor] = {**stored, **{x.name: x for x in self._inputs}}
        """By their names in the file."""
        names = [*self.values, *(name for node in proto.graph.node for name in node.output)]
        self.emitter = Emitter(inputs, names)
        self.emitter.block_weights = document.block_weights
        self._texts = labels.text_values(proto.graph)
        for name, count in labels.text_tables(proto.graph).items():
            self.values[name] = self.emitter.constant(range(count), "int64")
        self._shapeless: set[str] = set()
        """Values of a tail whose sizes the data decides. Nothing that reads them is translated."""
        self.control = ControlFlow(self.emitter)
        self._qdq = QdqTranslator(self.emitter, document, moved_scales or {})
        nodes = [node for node in self._needed_nodes() if node.output[0] not in stored]
        self._group_norms = _group_norms(nodes, stored)
        for position, node in enumerate(nodes):
            self._add_to_graph(node, later=itertools.islice(nodes, position + 1, None))
        self.graph: Graph = self.emitter.graph(inputs, self._outputs())
        """Its operators are float, also between DEQUANTIZE and QUANTIZE."""

    def fused_graph(self) -> Graph:
        """The graph with quantized operators. It can be taken only once."""
        return fuse_quantized(self.graph, self.emitter.unique_name)

    def is_float16_in_file(self, name: str) -> bool:
        """Of a weight as some node reads it. The translation has it in float32 by then."""
        graph = self._proto.graph
        producers = {output: node for node in graph.node if node.input for output in node.output}
        while node := producers.pop(name, None):
            if protos.is_standard(node, "Cast"):
                return bool(protos.attribute(node, "to", 0) == TensorProto.FLOAT16)
            name = node.input[1 if protos.is_standard(node, "CastLike") else 0]
        declared = {value.name: value.type.tensor_type.elem_type for value in graph.input}
        return declared.get(name) == TensorProto.FLOAT16 or self.values[name].dtype == FLOAT16

    def _operand(self, values: Values, name: str) -> Tensor:
        """As `_look_up`, where a bfloat16 weight will do too."""
        found = values.get(name)
        if isinstance(found, Tensor) and is_packed_weight(found):
            return self.emitter.unpacked(found)
        return _look_up(values, name)

    def _needed_nodes(self) -> list[NodeProto]:
        needed, kept = {value.name for value in self._proto.graph.output} - {""}, []
        for node in reversed(self._proto.graph.node):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(protos.names_read(node))
        return kept[::-1]

    def _add_to_graph(self, node: NodeProto, later: Iterable[NodeProto]) -> None:
        self.emitter.label = next(filter(None, node.output))
        older = len(self.emitter.nodes)
        try:
            if not self._shapeless.isdisjoint(protos.names_read(node)):
                self._add_opaque(node, f"{full_name(node)} (the data decides its input's shape)")
                return
            self._run([node], self.values, self._opsets, depth=0)
        except UnsupportedError as error:
            self.obstacles.append(self._obstacle(node, str(error)))
            if not self._add_opaque(node, self.obstacles[-1]):
                raise self._refusal(later) from None
        made = {tensor for new in self.emitter.nodes[older:] for tensor in new.outputs}
        for name in filter(None, node.output):
            if self.values[name] in made:
                self.values[name].name = name

    def _run(self, nodes: Iterable[NodeProto], values: Values, opsets: Opsets, depth: int) -> None:
        require(depth <= DEEPEST_CALL, "its functions call each other without end")
        for node in nodes:
            # Unrolled loops and ONNX's own functions add to those that were counted.
            self._visited += 1
            limits.check_count(self._visited, limits.MAX_OPERATORS, "operators or more")
            with _blaming(node):
                results = self._results(node, values, opsets, depth)
                own = values.maps[0] if isinstance(values, ChainMap) else values
                for index, name in enumerate(node.output):
                    result = results[index] if index < len(results) else None
                    require(result or not name, f"it has no output {index}")
                    require(name not in own, f"{name!r} is defined twice")
                    if name and result:
                        self._check_table(result)
                        values[name] = result

    def _check_table(self, tensor: Tensor) -> None:
        if self._largest_table is not None and tensor not in self.emitter.varying:
            require(tensor.size <= self._largest_table, f"it makes a table of {tensor.shape}")

    def _results(
        self, node: NodeProto, values: Values, opsets: Opsets, depth: int
    ) -> Sequence[Tensor | None]:
        if is_qdq(node) and node.op_type == DEQUANTIZE and protos.attribute(node, "block_size", 0):
            given = [_as_stored(values, name) if name else None for name in node.input]
            options = {each.name: protos.attribute_value(each) for each in node.attribute}
            return DEQUANTIZE_BLOCKS.apply(self.emitter, given, options)
        takes_sequences = protos.is_standard(node, *TAKE_SEQUENCES)
        look_up = _passed_on if takes_sequences else self._operand
        if (translation := TRANSLATIONS.get(full_name(node))) and translation.takes_packed:
            look_up = _as_stored
        inputs = [look_up(values, name) if name else None for name in node.input]
        if depth and any(x and x.quantization for x in inputs):
            raise UnsupportedError("a branch of it reads quantized integers")
        if protos.is_standard(node, *SEQUENCE_OPERATORS):
            self._check(node, opsets)
            attributes = {each.name: protos.attribute_value(each) for each in node.attribute}
            return [SEQUENCE_OPERATORS[node.op_type](self.emitter, *inputs, **attributes)]
        plain = partial(self._translate, node, values=values, opsets=opsets, depth=depth)
        return plain(inputs) if depth else self._qdq.translate(node, inputs, plain)

    def _translate(
        self,
        node: NodeProto,
        inputs: list[Tensor | None],
        values: Values,
        opsets: Opsets,
        depth: int,
    ) -> Sequence[Tensor | None]:
        if protos.is_standard(node, "Cast") and node.output[0] in self._texts:
            return inputs
        if reason := why_it_cannot_run(node):
            raise UnsupportedError(reason)
        if is_qdq(node) or protos.is_standard(node, DYNAMIC):
            raise UnsupportedError("it quantizes inside a function or a branch")
        if body := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._call(Function(body, body.attribute_proto), node, inputs, opsets, depth)
        attributes = {each.name: protos.attribute_value(each) for each in node.attribute}
        if depth == 0:
            weights = protos.weight_attributes(node)
            attributes |= {each.name: values[name] for name, each in weights.items()}
        if self._is_custom(node):
            return self.emitter.op_all(f"CUSTOM:{node.op_type}", *inputs, **attributes)
        if protos.is_standard(node, *ControlFlow.OPERATORS):
            inline = partial(self._inline, outer=values, opsets=opsets, depth=depth)
            return self.control.translate(node, inputs, inline, opsets.get("", 0))
        if not self._is_known(node, opsets):
            raise UnsupportedError(f"it needs {node.op_type}")
        self._check(node, opsets)
        if depth == 0 and node.output[0] in self._group_norms:
            self._fix_if_neutral(*inputs[1:])
        # A table stays as it lies, and only the rows that are picked get wider.
        if not protos.is_standard(node, "Cast", "CastLike", "Gather", "Identity"):
            inputs = [x and self.emitter.widened(x) for x in inputs]
        if counted := self.control.counted(node, inputs):
            return [counted]
        if translation := TRANSLATIONS.get(full_name(node)):
            self.emitter.opset = opsets.get("", 0)
            self.emitter.output_count = max(
                (index + 1 for index, name in enumerate(node.output) if name), default=0
            )
            return translation.apply(self.emitter, inputs, attributes)
        function = standard_function(node, inputs, opsets)
        if function is None:
            raise UnsupportedError("ONNX gives no definition for these inputs")
        return self._call(function, node, inputs, opsets, depth)

    def _fix_if_neutral(self, scale: Tensor | None, shift: Tensor | None) -> None:
        """PyTorch spells GroupNorm with ones and zeros here; its own scale and shift follow."""
        if scale and shift and is_neutral(self.emitter, scale, shift):
            self.emitter.mark(scale, "fixed")
            self.emitter.mark(shift, "fixed")

    def _check(self, node: NodeProto, opsets: Opsets) -> None:
        """Count the inputs and outputs, and check the attributes' names and types."""
        if is_surely_sound(node, opsets):
            return
        schema = schema_of(node, opsets)
        is_onnxruntimes = node.domain == "com.microsoft" or node.op_type in IN_EVERY_OPSET
        require(schema or is_onnxruntimes, f"opset {opsets.get('')} has no such operator")
        # Files go on using deprecated operators, and runtimes go on running them.
        is_current = schema and not schema.deprecated
        if is_current and node.domain != "ai.onnx" and not any(protos.subgraphs(node)):
            schemas.check_node(node, opsets)

    def _call(
        self,
        function: Function,
        node: NodeProto,
        inputs: Sequence[Tensor | None],
        opsets: Opsets,
        depth: int,
    ) -> list[Tensor | None]:
        body = function.body
        require(len(inputs) <= len(body.input), f"it takes at most {len(body.input)} inputs")
        values = {name: x for name, x in zip(body.input, inputs, strict=False) if x}
        nodes = bound_nodes(function, node)
        absent = set(body.input) - set(values)
        for inner in protos.nested_nodes(nodes):
            inner.input[:] = ["" if name in absent else name for name in inner.input]
        self._run(nodes, values, {**opsets, **opsets_of(body.opset_import)}, depth + 1)
        return [values.get(name) for name in body.output]

    def _inline(
        self,
        graph: GraphProto,
        inputs: Sequence[Tensor],
        nodes: Sequence[NodeProto],
        outer: Values,
        opsets: Opsets,
        depth: int,
    ) -> list[Tensor]:
        messages = protos.own_tensors(graph)
        found = {name: self._inner_stored.get(id(each)) for name, each in messages.items()}
        weights = {name: tensor for name, tensor in found.items() if tensor}
        others = (each for each in graph.initializer if each.name not in weights)
        own = {each.name: self.emitter.constant(protos.array_of(each)) for each in others}
        own |= weights
        own.update(zip((value.name for value in graph.input), inputs, strict=False))
        values = ChainMap(own, outer)
        computed = (node for node in nodes if weights.keys().isdisjoint(node.output))
        self._run(computed, values, opsets, depth + 1)
        return [_passed_on(values, value.name) for value in graph.output]

    def _is_custom(self, node: NodeProto) -> bool:
        is_foreign = node.domain not in protos.STANDARD_DOMAINS
        return is_foreign and f"CUSTOM:{node.op_type}" in COMPOSITES

    def _is_known(self, node: NodeProto, opsets: Opsets) -> bool:
        return (
            full_name(node) in TRANSLATIONS
            or (node.domain, node.op_type, node.overload) in self._functions
            or self._is_custom(node)
            or is_qdq(node)
            or protos.is_standard(node, *SEQUENCE_OPERATORS, *ControlFlow.OPERATORS)
            or has_body(schema_of(node, opsets))
        )

    def _obstacle(self, node: NodeProto, reason: str = "") -> str:
        name = full_name(node)
        if advice := why_it_cannot_run(node):
            return f"{name} ({advice})"
        return f"{name} ({reason})" if self._is_known(node, self._opsets) else name

    def _refusal(self, later: Iterable[NodeProto]) -> UnsupportedError:
        unknown = [node for node in later if not self._is_known(node, self._opsets)]
        counts = Counter([*self.obstacles, *map(self._obstacle, unknown)])
        names = [
            name if count == 1 else f"{name} ({count} times)" for name, count in counts.items()
        ]
        return UnsupportedError(describe_obstacles(names))

    @cached_property
    def _inferred(self) -> dict[str, ValueInfoProto]:
        """What the file declares about its values, and what ONNX can infer."""
        proto = ModelProto()
        proto.CopyFrom(self._proto)
        for value, tensor in zip(protos.data_inputs(proto.graph), self._inputs, strict=True):
            for dim, size in zip(value.type.tensor_type.shape.dim, tensor.shape, strict=True):
                dim.dim_value = size
        with contextlib.suppress(*NONSENSE):
            proto = schemas.with_inferred_shapes(proto)
        return {value.name: value for value in (*proto.graph.value_info, *proto.graph.output)}

    def _declared(self, name: str) -> Tensor | None:
        """A tensor for a value whose type and sizes can be found without translating."""
        value = self._inferred.get(name, ValueInfoProto())
        dtype = protos.TYPES.get(value.type.tensor_type.elem_type)
        dimensions = protos.declared_dimensions(value)
        symbols: dict[protos.Dimension, int] = {}
        for declared, tensor in zip(
            protos.data_inputs(self._proto.graph), self._inputs, strict=True
        ):
            symbols.update(
                zip(protos.declared_dimensions(declared) or (), tensor.shape, strict=True)
            )
        if dtype is None or dimensions is None:
            return None
        sizes = [each if isinstance(each, int) else symbols.get(each, -1) for each in dimensions]
        return None if -1 in sizes else Tensor(name, tuple(sizes), protos.computed_type(dtype))

    def _add_opaque(self, node: NodeProto, obstacle: str) -> bool:
        found = {name: self._declared(name) for name in node.output if name}
        if is_qdq(node) and node.input[0] in self.values:
            found = {node.output[0]: self._qdq.opaque_output(node, self.values[node.input[0]])}
        if self._shapeless.isdisjoint(node.input) and (drawn := sampled_output(node, self.values)):
            found = {node.output[0]: drawn}
        outputs = {name: tensor for name, tensor in found.items() if tensor}
        is_shapeless = len(outputs) < len(found)
        if is_shapeless and not may_be_tail(self._proto.graph, node):
            return False
        for name in found.keys() - outputs.keys():
            self._shapeless.add(name)
        outputs = {name: outputs.get(name) or Tensor(name, ()) for name in found}
        read = (self.values[name] for name in protos.names_read(node) if name in self.values)
        inputs = [tensor for value in read for tensor in tensors_in(value)]
        self.emitter.opaque(f"ONNX:{obstacle}", inputs, list(outputs.values()))
        self.emitter.nodes[-1].attrs = notes_on(node, is_shapeless)
        self.values.update(outputs)
        return True

    def _outputs(self) -> list[Tensor]:
        outputs, declared = [], self._proto.graph.output
        found = with_marked_rows(self.emitter, [_look_up(self.values, v.name) for v in declared])
        for value, tensor in zip(declared, found, strict=True):
            outputs.append(
                tensor if tensor.name == value.name else self.emitter.alias(tensor, value.name)
            )
        cache = caches.find_cache(self._proto.graph)
        for tensor in outputs:
            if cache and tensor.name in cache.presents and not tensor.is_constant:
                tensor.role = "cache"
        return outputs
