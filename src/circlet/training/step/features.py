"""Computing what a frozen backbone makes of the data once, instead of in every epoch."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.compiler import Task
from circlet.compiler.graph.cut import after_features, find_features, holds_reals
from circlet.ir import Array, Graph
from circlet.runtime.engine import Engine
from circlet.training.step.objective import LossTerm
from circlet.training.streaming import Data

MAX_FEATURE_BYTES = 256 << 20


class Halves(NamedTuple):
    backbone: Task
    head: Task
    passed_on: list[int]
    """The arrays that the head reads too, after the features."""


def split_task(task: Task) -> Halves | None:
    """None unless some layer depends on the data but on no weight in training."""
    graph = task.graph
    features = find_features(graph, task.state.tensors)
    if not features or task.file_batch_size != 1:
        return None
    if not all(map(holds_reals, features)):
        return None
    if not graph.downstream_of(task.state.tensors).issuperset(graph.outputs):
        return None

    head = after_features(graph, features)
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
