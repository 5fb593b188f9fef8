"""Optimizing a model for deployment.

LiteRT's built-in kernels let a reshape share its input's memory, and arithmetic overwrite an input
that nothing else reads. It counts the readers of that input and of the memory's first owner, but
not those of the tensors in between, which then read overwritten values.

onert reuses the memory of an output once the last operator that reads it has run.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from circlet.analysis.layers import with_graph
from circlet.formats.circle.runtimes import RUNTIMES
from circlet.ir import FLOAT32, Graph, Model, Node, Tensor, constant
from circlet.ir.model import check_is_model
from circlet.ops import traits_of
from circlet.passes.driver import PASSES, run_passes
from circlet.passes.editor import Goal, Pass
from circlet.support.errors import SettingsError

IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX")

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
FORMATS = ("circle", "tflite")


def _may_overwrite(graph: Graph, node: Node) -> list[Tensor]:
    operands = node.operands if node.op in IN_PLACE else []
    computed = [x for x in operands if x in graph.producers and graph.sole_consumer(x)]
    return [x for x in computed if x.size == node.output.size]


def with_safe_sharing(graph: Graph) -> Graph:
    """Where that could happen, the arithmetic gets a copy."""
    borrowers: set[Tensor] = set()
    endangering: set[Tensor] = set()
    names = {tensor.name for tensor in graph.tensors}
    nodes = []
    for node in graph.nodes:
        overwritten = _may_overwrite(graph, node)
        if traits_of(node.op).movement == "reshape" and (x := node.operands[0]) in graph.producers:
            borrowers.add(node.output)
            if x in endangering or (x in borrowers and not graph.sole_consumer(x)):
                endangering.add(node.output)
        elif overwritten:
            borrowers.add(node.output)
        copies = {x: _copy_of(x, names) for x in overwritten if x in endangering}
        # max(x, x) is exact, never works in place, and no pass removes it again.
        nodes += [Node("MAXIMUM", (x, x), (y,), trains=node.trains) for x, y in copies.items()]
        nodes.append(replace(node, inputs=tuple(x and copies.get(x, x) for x in node.inputs)))
    return Graph(graph.inputs, graph.outputs, tuple(nodes))


def read_outputs(graph: Graph) -> set[Tensor]:
    """The computed float outputs that an operator also reads."""
    computed = [t for t in graph.outputs if t in graph.producers and t.dtype == FLOAT32]
    return {tensor for tensor in computed if graph.consumers.get(tensor)}


def with_outputs_apart(graph: Graph, except_for: Collection[str] = ()) -> Graph:
    """Outputs that are read become copies, unless their names are in `except_for`."""
    names, read = {tensor.name for tensor in graph.tensors}, read_outputs(graph)
    outputs = [t for t in dict.fromkeys(graph.outputs) if t in read and t.name not in except_for]
    inner = {tensor: _copy_of(tensor, names) for tensor in outputs}
    copies = [Node("MAXIMUM", (x, x), (output,)) for output, x in inner.items()]
    return replace(graph, nodes=(*graph.with_tensors(inner).nodes, *copies))


def _copy_of(x: Tensor, names: set[str]) -> Tensor:
    name = x.name
    while name in names:
        name += "/copy"
    names.add(name)
    return replace(x, name=name, origin=None)


def optimize(
    model: Model,
    *,
    only: Sequence[str] | str | None = None,
    skip: Sequence[str] | str | None = None,
    nhwc_inputs: bool = False,
    nhwc_outputs: bool = False,
    format: str | None = None,
) -> Model:
    """A model with the same results and less work.

    `only` and `skip` name passes. With `nhwc_inputs` or `nhwc_outputs`, those of four axes change
    from NCHW to NHWC. `format` is the one that the model will be saved in; by default its own.
    """
    check_is_model(model)
    return rewrite(model, select_passes(only, skip), nhwc_inputs, nhwc_outputs, format)


def target_format(model: Model, given: str | None) -> str:
    if given is None:
        return "circle" if model.source and model.source.format == "circle" else "tflite"
    if given not in FORMATS:
        raise SettingsError(f"format must be 'circle' or 'tflite', not {given!r}")
    return given


def rewrite(
    model: Model,
    passes: Sequence[Pass],
    nhwc_inputs: bool = False,
    nhwc_outputs: bool = False,
    format_name: str | None = None,
    allowed: Collection[str] = (),
) -> Model:
    """Of what the format's leanest runtime cannot run, it adds only the operators `allowed`."""
    format_name = target_format(model, format_name)
    graph = model.graph
    graph = _with_nhwc_inputs(graph) if nhwc_inputs else graph
    graph = _with_nhwc_outputs(graph) if nhwc_outputs else graph
    runtime = RUNTIMES[format_name]
    lacking = runtime.to_avoid(graph)

    def avoids(node: Node) -> bool:
        if not lacking or node.op in allowed:
            return False
        return node.op in lacking or runtime.refuses(node)

    graph, _ = run_passes(graph, passes, Goal(format_name, avoids=avoids))
    if graph is model.graph:
        return model
    if format_name == "tflite":
        return with_graph(model, with_safe_sharing(graph))
    read_before = {tensor.name for tensor in read_outputs(model.graph)}
    return with_graph(model, with_outputs_apart(graph, except_for=read_before))


def select_passes(only: Sequence[str] | str | None, skip: Sequence[str] | str | None) -> list[Pass]:
    known = [one.name for one in PASSES]

    def names(given: Sequence[str] | str) -> list[str]:
        listed = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
        if unknown := [name for name in listed if name not in known]:
            raise SettingsError(f"there is no pass {unknown[0]!r}; they are {', '.join(known)}")
        return list(listed)

    chosen = set(known if only is None else names(only)) - set(names(skip or ()))
    return [one for one in PASSES if one.name in chosen]


def _in_nhwc(tensor: Tensor) -> Tensor:
    unknown = tuple(i for i, axis in enumerate(TO_NHWC) if axis in tensor.unknown_axes)
    return replace(
        tensor, shape=tuple(tensor.shape[axis] for axis in TO_NHWC), unknown_axes=unknown
    )


def _transpose(x: Tensor, order: Sequence[int], out: Tensor) -> Node:
    return Node("TRANSPOSE", (x, constant(order, "int32", f"{out.name}/order")), (out,))


def _inner_twins(tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    images = [tensor for tensor in tensors if tensor.rank == 4]
    return {tensor: replace(tensor, name=f"{tensor.name}/nchw", origin=None) for tensor in images}


def _with_nhwc_inputs(graph: Graph) -> Graph:
    twins = _inner_twins(graph.inputs)
    inputs = {tensor: _in_nhwc(tensor) for tensor in twins}
    nodes = [_transpose(inputs[tensor], TO_NCHW, twin) for tensor, twin in twins.items()]
    inner = graph.with_tensors(twins)
    all_inputs = tuple(inputs.get(tensor, tensor) for tensor in graph.inputs)
    return Graph(all_inputs, inner.outputs, (*nodes, *inner.nodes))


def _with_nhwc_outputs(graph: Graph) -> Graph:
    twins = _inner_twins([tensor for tensor in graph.outputs if tensor in graph.producers])
    outputs = {tensor: _in_nhwc(tensor) for tensor in twins}
    nodes = [_transpose(twin, TO_NHWC, outputs[tensor]) for tensor, twin in twins.items()]
    inner = graph.with_tensors(twins)
    return Graph(
        inner.inputs, tuple(outputs.get(t, t) for t in graph.outputs), (*inner.nodes, *nodes)
    )
