"""Loading an ONNX file, and importing it again for other input shapes."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from circlet.analysis.layers import model_of
from circlet.formats.onnx import adapter_base, protos, schemas, weight_data
from circlet.formats.onnx.batch_axis import keeps_samples_apart, step_counts, unused_prime
from circlet.formats.onnx.caches import find_cache, weights_of_cached_side
from circlet.formats.onnx.document import (
    FORMAT,
    Apart,
    Document,
    current_tensors,
    document_from,
    document_of,
)
from circlet.formats.onnx.evaluation_mode import switch_to_evaluation
from circlet.formats.onnx.importer import NONSENSE, Importer, opsets_of
from circlet.formats.onnx.messages import ModelProto, TensorProto, ValueInfoProto
from circlet.formats.onnx.order import sort_nodes
from circlet.formats.onnx.protos import Dimension
from circlet.formats.onnx.qdq.patch import activation_scales
from circlet.formats.onnx.symbols import Relations
from circlet.formats.onnx.version_1 import as_in_version_1, has_changed_operators
from circlet.ir import Graph, Model, Shape, Source, Tensor
from circlet.ir.blocks import Content, Store
from circlet.ir.loop import has_loops
from circlet.ir.tensor import is_stored
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError

OLDEST_OPSET = 7
# None is 1, which would broadcast where other sizes do not.
PLACEHOLDERS = (8, 32, 64, 224, 256, 3, 2, 16, 128, 512, 1024, 16000)
LARGEST_TRIED_TABLE = 1 << 24
"""A mask has the square of a size, so a large placeholder could take gigabytes to fail."""

log = logging.getLogger("circlet")


def _parsed(content: Content, path: str) -> tuple[ModelProto, Apart]:
    rest, lifted = weight_data.lift_weights(content)
    proto = ModelProto.FromString(rest)
    apart: Apart = {}
    # ONNX does not align its weights. Copies are aligned, and let the file's content go.
    is_mapped = not isinstance(content, bytes)
    store = Store((len(each.data) for each in lifted.values()), is_mapped, path)
    stored = protos.stored_tensors(proto.graph)
    names = {id(tensor): name for name, tensor in stored.items()}
    for tensor in protos.all_tensors(proto) if lifted else ():
        taken = lifted.get(tensor.raw_data)
        if taken is None:
            continue
        is_right_field = not taken.is_float_data or tensor.data_type == TensorProto.FLOAT
        require(is_right_field, f"tensor {tensor.name!r} holds floats, but has another type")
        if id(tensor) not in names:
            tensor.raw_data = bytes(taken.data)
            continue
        tensor.ClearField("raw_data")
        apart[names[id(tensor)]] = store.copy(np.frombuffer(taken.data, np.uint8))
    return proto, apart


def read(
    content: Content,
    path: str,
    mapped: bool | None = None,
    adapter: adapter_base.Adapter | None = None,
) -> Model:
    try:
        proto, apart = _parsed(content, path)
        _check(proto)
        sort_nodes(proto)
        data_files = weight_data.bring_in(proto, apart, Path(path), mapped)
        adapter_base.make_plain(proto, apart, adapter)
        if switch_to_evaluation(proto.graph, apart):
            log.warning(
                "%s was exported in training mode; it runs, trains and is saved in evaluation "
                "mode, with its stored statistics and no dropout",
                path,
            )
        return model_from(proto, apart, path, data_files)
    except ModelError as error:
        raise type(error)(f"cannot load {path}: {error}") from None
    except (protos.DecodeError, *NONSENSE):
        raise ModelError(f"cannot load {path}: the ONNX file is damaged or truncated") from None


def _check(proto: ModelProto) -> None:
    require(proto.graph.output and proto.opset_import, "the ONNX file is incomplete or truncated")
    opset = opsets_of(proto.opset_import).get("")
    if opset is not None and opset < OLDEST_OPSET:
        raise UnsupportedError(
            f"its opset {opset} is older than {OLDEST_OPSET}; raise it with onnx.version_converter"
        )
    if opset is not None and not schemas.knows_opset(opset):
        raise UnsupportedError(
            f"its opset {opset} is newer than {schemas.newest_opset()}; upgrade the onnx package"
        )
    limits.check_count(len(proto.graph.node), limits.MAX_OPERATORS, "operators")
    limits.check_count(len(proto.graph.initializer), limits.MAX_TENSORS, "tensors")
    values = [*proto.graph.input, *proto.graph.output]
    names = [name for node in proto.graph.node for name in (node.op_type, *node.output)]
    # Protobuf gives bytes for a string that is not UTF-8.
    is_text = all(isinstance(name, str) for name in (*names, *(value.name for value in values)))
    require(is_text, "a name in it is not text")
    inputs = [value.name for value in proto.graph.input]
    require(len(set(inputs)) == len(inputs), "two of its inputs have the same name")


def _dimensions(value: ValueInfoProto) -> list[Dimension]:
    kind = value.type.WhichOneof("value")
    require(kind, f"input {value.name!r} has no type")
    if kind != "tensor_type":
        raise UnsupportedError(f"input {value.name!r} is not a tensor")
    dimensions = protos.declared_dimensions(value)
    if dimensions is None:
        raise UnsupportedError(f"input {value.name!r} declares no shape, not even a rank")
    return dimensions


class _Signature:
    """The inputs that a file declares, without a decoder's cache unless that is to be `open`."""

    def __init__(self, document: Document, is_open: bool = False) -> None:
        self._document, graph = document, document.proto.graph
        cache = find_cache(graph)
        self._empty = cache.pasts if cache and not is_open else frozenset()
        left_out = {*self._empty, cache.switch} if cache else set()
        values = protos.data_inputs(graph)
        declared = {value.name: _dimensions(value) for value in values}
        self._values = [value for value in values if value.name not in left_out]
        self._dimensions = [declared[value.name] for value in self._values]
        self.symbols = {
            each for shape in self._dimensions for each in shape if isinstance(each, str)
        }
        self.leading = self.symbols & {shape[0] for shape in self._dimensions if shape}
        self._relations = Relations(graph)

    def imported(self, sizes: Mapping[str, int], largest_table: int | None = None) -> Importer:
        inputs = []
        for value, dimensions in zip(self._values, self._dimensions, strict=True):
            shape = tuple(sizes[each] if isinstance(each, str) else each for each in dimensions)
            unknown = tuple(axis for axis, each in enumerate(dimensions) if isinstance(each, str))
            dtype = protos.computed_type(protos.dtype_of(value.type.tensor_type.elem_type))
            limits.check_declared(value.name, shape, dtype.itemsize)
            inputs.append(Tensor(value.name, shape, dtype, unknown_axes=unknown))
        return Importer(self._document, inputs, largest_table=largest_table)

    def _attempts(self, fixed: Mapping[str, int]) -> Iterator[dict[str, int]]:
        for size in PLACEHOLDERS if self.symbols - set(fixed) else PLACEHOLDERS[:1]:
            alike = {**dict.fromkeys(self.symbols, size), **fixed}
            solved = self._relations.solved(alike, size, self._empty) | dict(fixed)
            # Formulas are only names, which a graph need not keep to.
            if not self._relations.has_past and solved != alike:
                yield alike
            yield solved

    def first_that_fits(self, fixed: Mapping[str, int]) -> tuple[Importer, dict[str, int]]:
        """The import with a placeholder for all other symbols, and the sizes that it used.

        Sizes that fit both sides of every If come first, so that the model has all the weights.
        """
        errors: list[ModelError] = []
        partly: tuple[Importer, dict[str, int]] | None = None
        sizes_stored = (tensor.size for tensor in self._document.stored.values())
        largest = max([LARGEST_TRIED_TABLE, *sizes_stored])
        for sizes in self._attempts(fixed):
            try:
                importer = self.imported(sizes, largest if errors or partly else None)
            except UnsupportedError:
                if partly:
                    continue
                raise
            except ModelError as error:
                errors.append(error)
                continue
            if all(isinstance(each, UnsupportedError) for each in importer.control.misfits):
                return importer, sizes
            partly = partly or (importer, sizes)
        if partly:
            return partly
        if len(errors) == 1:
            raise errors[0]
        raise ModelError(
            f"{errors[0]} (its input sizes {sorted(self.symbols)} are symbolic, and none of those "
            "tried fits; give them fixed values in the file)"
        )

    def tied_to_batch(self, single: Importer, sizes: Mapping[str, int]) -> Importer | None:
        """The import for a batch that a recurrent state shares under another name, or under none.

        One sample was then spread over the state's placeholder, and the first output shows it.
        """
        others = {each[1] for each in self._dimensions if each[1:] and isinstance(each[0], int)}
        hidden = {sizes[each] for each in others - self.leading if isinstance(each, str)}
        if len(hidden) != 1 or single.graph.outputs[0].shape[:1] != tuple(hidden):
            return None
        (batch,) = hidden
        try:
            self.imported({**sizes, **dict.fromkeys(self.leading, batch + 1)})
        except ModelError:
            with contextlib.suppress(ModelError):
                return self.imported({**sizes, **dict.fromkeys(self.leading, batch)})
        return None

    def is_batched(self, single: Importer, sizes: Mapping[str, int]) -> bool:
        """Whether the leading symbols count independent samples."""
        if single.obstacles:
            return True  # it cannot run either way
        samples = unused_prime(single.graph)
        try:
            probe = self.imported({**sizes, **dict.fromkeys(self.leading, samples)})
        except ModelError:
            return True  # the 1 is baked in, so single samples are all that it can mean
        if not step_counts(probe.graph) <= step_counts(single.graph):
            return False  # the first axis decides how long a loop runs
        sources = [tensor for tensor in probe.graph.inputs if 0 in tensor.unknown_axes]
        return keeps_samples_apart(probe, sources, samples)


def _import_whole(signature: _Signature) -> Importer:
    """For a first axis that is not a batch: all that one run takes is then a single sample."""
    importer, _ = signature.first_that_fits({})
    graph = importer.graph
    firsts = {tensor.shape[:1] for tensor in (*graph.inputs, *graph.outputs)}
    if len(firsts) == 1 and any(tensor.rank > 1 for tensor in graph.inputs):
        # The runtime would take such an axis for a batch, and cut it into pieces.
        raise UnsupportedError(
            f"its first axis {min(signature.leading)!r} is symbolic, but is not a batch of "
            "independent samples; export the model with the batch first, or fix that size"
        )
    return importer


def import_with_placeholders(document: Document, with_past: bool = False) -> Importer:
    signature = _Signature(document, with_past)
    if not signature.leading:
        return signature.first_that_fits({})[0]
    try:
        single, sizes = signature.first_that_fits(dict.fromkeys(signature.leading, 1))
    except UnsupportedError:
        raise
    except ModelError:
        return _import_whole(signature)
    if tied := signature.tied_to_batch(single, sizes):
        return tied
    return single if signature.is_batched(single, sizes) else _import_whole(signature)


def _with_unknown_outputs(graph: Graph, declared: Sequence[ValueInfoProto]) -> Graph:
    marked = {}
    for tensor, value in zip(graph.outputs, declared, strict=True):
        dimensions = (protos.declared_dimensions(value) or [])[: tensor.rank]
        unknown = tuple(axis for axis, each in enumerate(dimensions) if isinstance(each, str))
        if tensor in graph.producers:
            marked[tensor] = replace(tensor, unknown_axes=unknown)
    return graph.with_tensors(marked)


def model_from(proto: ModelProto, apart: Apart, path: str, data_files: tuple[str, ...]) -> Model:
    document = document_from(proto, apart)
    document = replace(document, copies=weights_of_cached_side(proto.graph, document.stored))
    importer = import_with_placeholders(document)
    graph = importer.fused_graph()
    is_open = any(tensor.unknown_axes for tensor in graph.inputs)
    model = model_of(_with_unknown_outputs(graph, proto.graph.output) if is_open else graph)
    read_names = {t.name for t in importer.emitter.constants_read if is_stored(t)}
    document = replace(document, structural=frozenset(read_names.difference(model.parameters)))
    source = Source(
        path, FORMAT, document, specialize=specialize if is_open else None, companions=data_files
    )
    if cache := find_cache(proto.graph):
        source = replace(source, cache=replace(cache, with_past=with_past))
    return replace(model, source=source)


def with_past(model: Model) -> Model:
    """The decoder that takes its past as inputs, on the model's current weights."""
    document = document_of(model, "given a past")
    current = replace(document, stored=current_tensors(model, document))
    sizes = import_with_placeholders(current, with_past=True).graph.inputs
    graph = Importer(current, sizes, activation_scales(model.graph)).fused_graph()
    opened = model_of(_with_unknown_outputs(graph, document.proto.graph.output))
    assert model.source is not None
    return replace(opened, source=replace(model.source, specialize=specialize), card=model.card)


def specialize(model: Model, shapes: tuple[Shape, ...]) -> Graph:
    """The graph for inputs of these shapes, on the model's current weights."""
    document = document_of(model, "run on inputs of other shapes")
    pairs = zip(model.inputs, shapes, strict=True)
    inputs = [replace(x, shape=shape, quantization=None, origin=None) for x, shape in pairs]
    current = replace(document, stored=current_tensors(model, document))
    return Importer(current, inputs, activation_scales(model.graph)).fused_graph()


def version_1_graph(model: Model) -> Graph | None:
    """The model as release 0.1.0 translated it; None if that is no other than today."""
    source = model.source
    if source is None or source.format != FORMAT or model.restructured:
        return None
    names = {tensor.name for tensor in model.inputs}
    lacks_past = source.cache is not None and not source.cache.pasts <= names
    if not (
        lacks_past or has_loops(model.graph) or has_changed_operators(source.document.proto.graph)
    ):
        return None
    try:
        with as_in_version_1():
            if lacks_past:
                return with_past(model).graph
            return specialize(model, tuple(tensor.shape for tensor in model.inputs))
    except ModelError:
        return None  # that release could not load it
