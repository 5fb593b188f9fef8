"""Rewriting a graph for a file: for the stock runtime that will run it, and with NHWC ends.

LiteRT's built-in kernels let a reshape share its input's memory, and arithmetic overwrite an input
that nothing else reads. It counts the readers of that input and of the memory's first owner, but
not those of the tensors in between, which then read overwritten values.

onert reuses the memory of an output once the last operator that reads it has run.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from circlet.formats.circle.runtimes import RUNTIMES
from circlet.ir import FLOAT32, Graph, Node, Tensor, constant
from circlet.ops import traits_of
from circlet.ops.tracing import make_node
from circlet.passes.driver import run_passes
from circlet.passes.editor import Goal, Pass

IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX")

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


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
        nodes += [make_node("MAXIMUM", (x, x), (y,), trains=node.trains) for x, y in copies.items()]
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
    copies = [make_node("MAXIMUM", (x, x), (output,)) for output, x in inner.items()]
    return replace(graph, nodes=(*graph.with_tensors(inner).nodes, *copies))


def _copy_of(x: Tensor, names: set[str]) -> Tensor:
    name = x.name
    while name in names:
        name += "/copy"
    names.add(name)
    return replace(x, name=name, origin=None)


def for_deployment(
    graph: Graph, passes: Sequence[Pass], format_name: str, allowed: Collection[str] = ()
) -> Graph:
    """The same graph object if no pass changed it.

    Of what the format's leanest runtime cannot run, it adds only the operators `allowed`."""
    runtime = RUNTIMES[format_name]
    lacking = runtime.to_avoid(graph)

    def avoids(node: Node) -> bool:
        if not lacking or node.op in allowed:
            return False
        return node.op in lacking or runtime.refuses(node)

    return run_passes(graph, passes, Goal(format_name, avoids=avoids))[0]


def _in_nhwc(tensor: Tensor) -> Tensor:
    unknown = tuple(i for i, axis in enumerate(TO_NHWC) if axis in tensor.unknown_axes)
    return replace(
        tensor, shape=tuple(tensor.shape[axis] for axis in TO_NHWC), unknown_axes=unknown
    )


def _transpose(x: Tensor, order: Sequence[int], out: Tensor) -> Node:
    return make_node("TRANSPOSE", (x, constant(order, "int32", f"{out.name}/order")), (out,))


def _inner_twins(tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    images = [tensor for tensor in tensors if tensor.rank == 4]
    return {tensor: replace(tensor, name=f"{tensor.name}/nchw", origin=None) for tensor in images}


def with_nhwc_inputs(graph: Graph) -> Graph:
    twins = _inner_twins(graph.inputs)
    inputs = {tensor: _in_nhwc(tensor) for tensor in twins}
    nodes = [_transpose(inputs[tensor], TO_NCHW, twin) for tensor, twin in twins.items()]
    inner = graph.with_tensors(twins)
    all_inputs = tuple(inputs.get(tensor, tensor) for tensor in graph.inputs)
    return Graph(all_inputs, inner.outputs, (*nodes, *inner.nodes))


def with_nhwc_outputs(graph: Graph) -> Graph:
    twins = _inner_twins([tensor for tensor in graph.outputs if tensor in graph.producers])
    outputs = {tensor: _in_nhwc(tensor) for tensor in twins}
    nodes = [_transpose(twin, TO_NHWC, outputs[tensor]) for tensor, twin in twins.items()]
    inner = graph.with_tensors(twins)
    return Graph(
        inner.inputs, tuple(outputs.get(t, t) for t in graph.outputs), (*inner.nodes, *nodes)
    )
