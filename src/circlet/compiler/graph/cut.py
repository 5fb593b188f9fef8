"""Where the frozen part of a graph ends. The results that the rest reads are its features."""

from collections.abc import Collection, Iterable, Iterator, Set

from circlet.compiler.options import CompileOptions
from circlet.compiler.task import Task
from circlet.ir import FLOAT32, Graph, Node, Tensor, is_byte, run_time_bytes
from circlet.ir.loop import is_loop
from circlet.ops import PRIMITIVES, traits_of


def _is_layer(node: Node) -> bool:
    return is_loop(node) or traits_of(node.op).linear is not None


def can_be_feature(tensor: Tensor) -> bool:
    return tensor.dtype == FLOAT32 or is_byte(tensor)


def _sources(graph: Graph, tensor: Tensor, varying: Set[Tensor]) -> Iterator[Tensor]:
    """It, and the earlier results from each of which alone it follows without a layer."""
    while True:
        node = graph.producers[tensor]
        source, *others = {t for t in node.operands if t in varying}
        if _is_layer(node) or others or not can_be_feature(source):
            yield tensor
            return
        if not PRIMITIVES[node.op].is_view:
            yield tensor
        tensor = source


def find_features(graph: Graph, changing: Iterable[Tensor]) -> list[Tensor]:
    """Where the layers end that none of `changing` reaches. What only widens, pads or views a
    result is left to the head, so that an int8 backbone ends in bytes."""
    trained = graph.downstream_of(changing)
    untrained = graph.downstream_of(graph.inputs) - trained
    layers = [t for n in graph.nodes if _is_layer(n) for t in n.outputs if t in untrained]
    # Whatever else the head needs, such as a mask, it computes from the data itself.
    frozen = graph.downstream_of(layers) - trained
    read = {t for node in graph.nodes if node.output not in frozen for t in node.operands}
    read.update(graph.outputs)
    features: dict[Tensor, None] = {}
    for tensor in (t for t in graph.producers if t in frozen and t in read):
        sources = _sources(graph, tensor, untrained)
        features[min(sources, key=lambda t: 0 if t in features else run_time_bytes(t))] = None
    return list(features)


def handed_out(task: Task, options: CompileOptions) -> list[Tensor]:
    """The features that a board may be asked for, which must lie whole in memory at some time."""
    return find_features(task.graph, task.state.tensors) if options.target.streams_samples else []


def after_features(graph: Graph, features: Collection[Tensor]) -> Graph:
    """The nodes that give the outputs if the features are known. It declares no inputs."""
    rest = tuple(node for node in graph.nodes if set(node.outputs).isdisjoint(features))
    return Graph((), graph.outputs, rest).pruned()
