"""Finding a decoder's cache of keys and values among a file's inputs and outputs.

A *past* is an input that the graph appends to, along an axis of symbolic size. A merged decoder
holds a side with a cache and one without, and an input, its *switch*, chooses between them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from circlet.formats.onnx import protos
from circlet.formats.onnx.messages import GraphProto, NodeProto, TensorProto, ValueInfoProto
from circlet.ir import Array, Shape, Tensor, constant
from circlet.ir.model import Cache
from circlet.ir.tensor import Imported

# Any two tensors may be joined, so the names must agree before an input is left out.
PAST = re.compile("past|cache", re.IGNORECASE)
PRESENT = re.compile(r"present([._]|$)|past_key_values", re.IGNORECASE)
PAST_INPUTS = {
    ("", "Attention"): (4, 5),
    ("com.microsoft", "Attention"): (4,),
    ("com.microsoft", "MultiHeadAttention"): (6, 7),
    ("com.microsoft", "GroupQueryAttention"): (3, 4),
}
"""Where fused attention takes a past, whose positions lie along the last axis but one."""


def appends(graph: GraphProto) -> Iterator[tuple[str, int, Sequence[str]]]:
    """Each value that is appended to, with the axis, and the names of the node's results."""
    copies: dict[str, str] = {}
    for node in protos.nested_nodes(graph.node):
        sources = [copies.get(name, name) for name in node.input]
        # A cache that starts empty is traced as a Concat of the past alone.
        is_copy = protos.is_standard(node, "Identity", "Cast", "Concat") and len(sources) == 1
        if is_copy and node.output:
            copies[node.output[0]] = sources[0]
        elif protos.is_standard(node, "Concat") and len(sources) > 1:
            yield sources[0], protos.attribute(node, "axis", 0), node.output
        for index in PAST_INPUTS.get((node.domain, node.op_type), ()):
            yield from ((name, -2, node.output[1:]) for name in sources[index : index + 1])


def growing_inputs(graph: GraphProto) -> dict[str, int]:
    """The inputs that could be pasts, whatever their names, each with its axis of positions."""
    declared = {v.name: protos.declared_dimensions(v) or [] for v in protos.data_inputs(graph)}
    found = {}
    for name, axis, _ in appends(graph):
        shape = declared.get(name, [])
        is_inner = len(shape) >= 3 and 0 < abs(axis) < len(shape)
        if is_inner and isinstance(shape[axis], str):
            found[name] = axis % len(shape)
    return found


def _switching(graph: GraphProto) -> NodeProto | None:
    """The If on an input that says whether there is a cache."""
    flags = {
        value.name
        for value in protos.data_inputs(graph)
        if value.type.tensor_type.elem_type == TensorProto.BOOL and PAST.search(value.name)
    }
    choices = (node for node in graph.node if protos.is_standard(node, "If"))
    return next((node for node in choices if flags.intersection(node.input)), None)


def _read_only_with_cache(graph: GraphProto, choice: NodeProto) -> set[str]:
    otherwise = protos.attribute(choice, "else_branch", GraphProto())
    others = [*otherwise.node, *(node for node in graph.node if node != choice)]
    elsewhere = {name for node in others for name in protos.names_read(node)}
    elsewhere.update(value.name for value in (*otherwise.output, *graph.output))
    return set(protos.names_read(choice)) - elsewhere - set(choice.input)


def find_cache(graph: GraphProto) -> Cache | None:
    inputs = protos.data_inputs(graph)
    declared = {value.name: protos.declared_dimensions(value) or [] for value in inputs}
    outputs = tuple(value.name for value in graph.output)
    if len(outputs) == 1 and not any(map(PAST.search, declared)):
        return None  # which spares most models three walks through the graph
    # A convolution's cache is cut to its old length again, and cannot be empty.
    given_out = {name for name, _, results in appends(graph) if set(results) & set(outputs)}
    growing = {
        name: axis
        for name, axis in growing_inputs(graph).items()
        if "past" in name.lower() or (PAST.search(name) and name in given_out)
    }
    pasts, switch = set(growing), None
    if growing and (choice := _switching(graph)):
        # Such as the encoder's keys and values, which the other side computes.
        only = {name for name in _read_only_with_cache(graph, choice) if name in declared}
        if only >= pasts:
            pasts, switch = only, choice.input[0]
    others = [name for name in declared if name not in pasts and name != switch]
    lengths = {declared[name][axis] for name, axis in growing.items()}
    if not others or any(lengths.intersection(declared[name]) for name in others):
        pasts, switch = set(), None
    grown = {name for past, _, results in appends(graph) if past in pasts for name in results}
    least_rank = 3 if pasts else 4
    presents = [
        value.name
        for value in graph.output[1:]
        if value.name in grown or (PRESENT.match(value.name) and _rank(value) >= least_rank)
    ]
    if not (pasts or presents):
        return None
    return Cache(tuple(declared), outputs, frozenset(pasts), switch, frozenset(presents))


def _rank(value: ValueInfoProto) -> int:
    return len(protos.declared_dimensions(value) or ())


def _fixed(name: str, values: Array) -> Tensor:
    tensor = constant(values, name=name)
    tensor.origin, tensor.role = Imported(tensor.data, stored=False), "fixed"
    return tensor


def completed(graph: GraphProto, inputs: Sequence[Tensor]) -> list[Tensor]:
    """All the file's inputs. Constants stand for an empty past and for the switch."""
    given = {tensor.name: tensor for tensor in inputs}
    values = protos.data_inputs(graph)
    if len(inputs) == len(values):
        return list(inputs)
    cache, growing = find_cache(graph), growing_inputs(graph)
    assert cache is not None
    sizes = _sizes_of_symbols(graph, given)
    batch = inputs[0].shape[0] if inputs[0].rank else 1
    for value in values:
        dimensions = protos.declared_dimensions(value) or []
        if value.name == cache.switch:
            has_past = not cache.pasts.isdisjoint(tensor.name for tensor in inputs)
            given[value.name] = _fixed(value.name, np.full([1] * len(dimensions), has_past))
        elif value.name not in given:
            shape = [n if isinstance(n, int) else sizes.get(n, batch) for n in dimensions]
            shape[growing.get(value.name, 0)] = 0
            dtype = protos.computed_type(protos.dtype_of(value.type.tensor_type.elem_type))
            given[value.name] = _fixed(value.name, np.zeros(shape, dtype))
    return [given[value.name] for value in values]


def _sizes_of_symbols(graph: GraphProto, given: Mapping[str, Tensor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for value in graph.input:
        if value.name in given:
            pairs = zip(
                protos.declared_dimensions(value) or (), given[value.name].shape, strict=True
            )
            sizes |= {symbol: size for symbol, size in pairs if isinstance(symbol, str)}
    return sizes


def weights_of_cached_side(
    graph: GraphProto, stored: Mapping[str, Tensor]
) -> dict[str, str | None]:
    """The real arrays that only a merged decoder's side with a cache reads. Each comes with the
    other side's array that it is a copy of, if there is exactly one."""
    cache, choice = find_cache(graph), _switching(graph)
    if cache is None or cache.switch is None or choice is None:
        return {}
    inner = protos.inner_weights(graph)
    then = protos.attribute(choice, "then_branch", GraphProto())
    own = [*protos.own_tensors(then).values(), *protos.inner_weights(then).values()]
    identities = set(map(id, own))
    names = {name for name, message in inner.items() if id(message) in identities}
    names |= _read_only_with_cache(graph, choice) - set(inner)
    reals = {name: t for name, t in stored.items() if t.dtype.kind == "f" or t.quantization}
    alike: dict[tuple[Shape, str], list[str]] = defaultdict(list)
    for name, tensor in reals.items():
        if name not in names:
            alike[tensor.shape, tensor.dtype.name].append(name)

    def original(copy: Tensor) -> str | None:
        others = alike[copy.shape, copy.dtype.name]
        equal = [name for name in others if _are_equal(reals[name], copy)]
        if len(equal) > 1:  # as the scales of new normalizations are
            equal = [name for name in equal if _stem(name) == _stem(copy.name)]
        return equal[0] if len(equal) == 1 else None

    return {name: original(tensor) for name, tensor in reals.items() if name in names}


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.data is not None and b.data is not None and np.array_equal(a.data, b.data)


def _stem(name: str) -> str:
    """Without the number that tells repeated names apart."""
    return re.sub(r"#\d+$", "", name)
