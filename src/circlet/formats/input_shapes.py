"""Fixing the sizes that a model leaves open."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from circlet.analysis.layers import with_graph
from circlet.analysis.obstacles import describe_obstacles, find_obstacles
from circlet.ir import Graph, Model, Shape, Tensor
from circlet.ir.model import check_is_model
from circlet.ops.tracing import infer_shapes
from circlet.support.errors import ModelError, SettingsError, UnsupportedError


def _checked_shape(tensor: Tensor, sizes: Sequence[int]) -> Shape:
    is_shape = isinstance(sizes, Sequence) and all(isinstance(n, Integral) and n > 0 for n in sizes)
    if not is_shape:
        raise SettingsError(
            f"the shape of {tensor.name!r} must be positive integers, not {sizes!r}"
        )
    shape = tuple(map(int, sizes))
    fixed_axes = set(range(tensor.rank)) - set(tensor.unknown_axes)
    if len(shape) != tensor.rank or any(shape[axis] != tensor.shape[axis] for axis in fixed_axes):
        declared = (str(n) if axis in fixed_axes else "?" for axis, n in enumerate(tensor.shape))
        raise SettingsError(
            f"the shape {shape} does not fit input {tensor.name!r}, which is "
            f"[{','.join(declared)}]; only unknown sizes can be chosen"
        )
    return shape


def _inferred_anew(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    if obstacles := find_obstacles(graph):
        raise UnsupportedError(describe_obstacles(obstacles))
    graph = graph.pruned()
    inferred, failures = infer_shapes(graph, shapes)
    for node, error in failures.items():
        raise type(error)(f"{node.describe()}: {error}")
    return graph.with_tensors({t: replace(t, shape=shape) for t, shape in inferred.items()})


def _closed(graph: Graph, fixed_inputs: set[str]) -> Graph:
    """Without unknown axes, except behind the inputs that keep theirs."""
    open_inputs = [t for t in graph.inputs if t.unknown_axes and t.name not in fixed_inputs]
    still_open = graph.downstream_of(open_inputs)
    closing = [t for t in graph.tensors if t.unknown_axes and t not in still_open]
    return graph.with_tensors({tensor: replace(tensor, unknown_axes=()) for tensor in closing})


def _with_followers(model: Model, given: dict[str, Shape]) -> tuple[tuple[Shape, ...], set[str]]:
    """Each input's shape, and the names of those that have no open size left."""
    following: dict[str, dict[int, int]] = {}
    if given and model.source and model.source.format == "onnx":
        from circlet.formats.onnx.following import following_sizes  # onnx is slow to import

        following = following_sizes(model, given)
    shapes, fixed = [], set(given)
    for tensor in model.inputs:
        sizes = following.get(tensor.name, {})
        own = tuple(sizes.get(axis, size) for axis, size in enumerate(tensor.shape))
        shapes.append(given.get(tensor.name, own))
        if len(sizes) == len(tensor.unknown_axes):
            fixed.add(tensor.name)
    return tuple(shapes), fixed


def with_input_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> Model:
    """The model with the unknown sizes of the named inputs fixed, and those that follow."""
    check_is_model(model)
    if not isinstance(shapes, Mapping):
        raise SettingsError(f"expected shapes by input name, not a {type(shapes).__name__}")
    cache = model.source.cache if model.source else None
    if cache and cache.with_past and (cache.pasts & shapes.keys()) - {x.name for x in model.inputs}:
        model = cache.with_past(model)
    names = [tensor.name for tensor in model.inputs]
    if strangers := [name for name in shapes if name not in names]:
        listed = ", ".join(map(repr, names))
        raise SettingsError(f"{model.label} has no input {strangers[0]!r}; it has {listed}")
    checked = {x.name: _checked_shape(x, shapes[x.name]) for x in model.inputs if x.name in shapes}
    if not any(tensor.unknown_axes for tensor in model.inputs if tensor.name in shapes):
        return model
    wanted, fixed = _with_followers(model, checked)
    source = model.source
    try:
        if source is None or source.specialize is None:
            return with_graph(model, _closed(_inferred_anew(model.graph, wanted), fixed))
        if model.restructured:
            raise UnsupportedError("it was rewritten for the shapes that it has now")
        graph = _closed(source.specialize(model, wanted), fixed)
    except ModelError as error:
        given = ", ".join(f"{name} {shape}" for name, shape in zip(names, wanted, strict=True))
        left = ", ".join(repr(name) for name in names if name not in fixed)
        advice = f"; give a shape for {left} too" if left else ""
        message = f"{model.label} cannot take the inputs {given}: {error}{advice}"
        raise type(error)(message) from None
    return replace(with_graph(model, graph), source=source, restructured=False)
