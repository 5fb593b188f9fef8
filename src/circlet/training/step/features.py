"""Computing what a frozen backbone makes of the data once, instead of in every epoch."""

from collections.abc import Collection, Iterator, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.compiler import StateLayout, Task
from circlet.ir import FLOAT32, Array, Graph, Node, Tensor, is_byte, run_time_bytes
from circlet.ir.loop import is_loop
from circlet.ops import PRIMITIVES, traits_of
from circlet.runtime.engine import Engine
from circlet.training.step.objective import LossTerm
from circlet.training.streaming import Data

MAX_FEATURE_BYTES = 256 << 20


class Halves(NamedTuple):
    backbone: Task
    head: Task
    passed_on: list[int]
    """The arrays that the head reads too, after the features."""


def _is_layer(node: Node) -> bool:
    return is_loop(node) or traits_of(node.op).linear is not None


def _holds_reals(tensor: Tensor) -> bool:
    return tensor.dtype == FLOAT32 or is_byte(tensor)


def _sources(graph: Graph, tensor: Tensor, varying: Set[Tensor]) -> Iterator[Tensor]:
    """It, and the earlier results from each of which alone it follows without a layer."""
    while True:
        node = graph.producers[tensor]
        source, *others = {t for t in node.operands if t in varying}
        if _is_layer(node) or others or not _holds_reals(source):
            yield tensor
            return
        if not PRIMITIVES[node.op].is_view:
            yield tensor
        tensor = source


def find_features(graph: Graph, state: StateLayout) -> list[Tensor]:
    """Where the frozen layers end. What only widens, pads or views a result is left to the head,
    so that an int8 backbone ends in bytes."""
    trained = graph.downstream_of(state.tensors)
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


def head_of(graph: Graph, features: Collection[Tensor]) -> Graph:
    """The nodes that give the outputs if the features are known. It declares no inputs."""
    rest = tuple(node for node in graph.nodes if set(node.outputs).isdisjoint(features))
    return Graph((), graph.outputs, rest).pruned()


def split_task(task: Task) -> Halves | None:
    """None unless some layer depends on the data but on no weight in training."""
    graph = task.graph
    features = find_features(graph, task.state)
    if not features or task.file_batch_size != 1:
        return None
    if not all(map(_holds_reals, features)):
        return None
    if not graph.downstream_of(task.state.tensors).issuperset(graph.outputs):
        return None

    head = head_of(graph, features)
    passed_on = [index for index, tensor in enumerate(graph.inputs) if tensor in head.consumers]
    inputs = (*features, *(graph.inputs[index] for index in passed_on))
    limits = {
        len(features) + position: task.index_limits[index]
        for position, index in enumerate(passed_on)
        if index in task.index_limits
    }
    return Halves(
        Task(Graph(graph.inputs, tuple(features), graph.nodes).pruned()),
        replace(task, graph=replace(head, inputs=inputs), index_limits=limits),
        passed_on,
    )


class Features(NamedTuple):
    """What stands in for a batch's task and arrays."""

    task: Task
    arrays: list[Array]
    terms: tuple[LossTerm, ...]


def compute_features(engine: Engine, data: Data, halves: Halves | None) -> Features | None:
    """None if there is no backbone, or its features are too large to keep or not finite."""
    if halves is None or (len(data.tasks.terms) > 1 and data.tasks.ignores):
        return None
    if data.samples * sum(t.nbytes for t in halves.head.graph.inputs) > MAX_FEATURE_BYTES:
        return None
    kept: list[Array] = []
    done = 0
    for chunk in data.chunks():
        if chunk.tasks is not data.tasks:
            return None
        features, _ = engine.run(halves.backbone, chunk.arrays)
        if not all(np.isfinite(array).all() for array in features):
            return None
        parts = [*features, *(chunk.arrays[index] for index in halves.passed_on)]
        if chunk is data:
            return Features(halves.head, parts, data.tasks.terms)
        kept = kept or [np.empty((data.samples, *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(kept, parts, strict=True):
            whole[done : done + chunk.samples] = part
        done += chunk.samples
    return Features(halves.head, kept, data.tasks.terms)
