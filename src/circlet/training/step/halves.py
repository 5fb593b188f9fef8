"""Cutting a task where its frozen backbone ends, and compiling the two halves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from circlet.compiler import CompileOptions, Program, Task, compile_task
from circlet.compiler.graph.cut import after_features, can_be_feature, find_features
from circlet.ir import Graph, Tensor
from circlet.runtime.engine import Planner

CACHED_HALVES = 16


class Halves(NamedTuple):
    backbone: Task
    head: Task
    passed_on: list[int]
    """The arrays that the head reads too, after the features."""

    @property
    def features(self) -> tuple[Tensor, ...]:
        return self.backbone.graph.outputs


def split_task(task: Task, targets: int) -> Halves | None:
    """None unless some layer depends on the data but on no weight in training.

    The last inputs are that many `targets`, and they stay the last."""
    graph = task.graph
    features = find_features(graph, task.state.tensors)
    if not features or task.file_batch_size != 1:
        return None
    if not all(map(can_be_feature, features)):
        return None
    if not graph.downstream_of(task.state.tensors).issuperset(graph.outputs):
        return None

    head, inputs = after_features(graph, features), graph.inputs[:-targets]
    passed_on = [index for index, tensor in enumerate(inputs) if tensor in head.consumers]
    passed_on += range(len(inputs), len(graph.inputs))
    head = replace(head, inputs=(*features, *(graph.inputs[index] for index in passed_on)))
    limits = {
        len(features) + position: task.index_limits[index]
        for position, index in enumerate(passed_on)
        if index in task.index_limits
    }
    reads_targets = not graph.downstream_of(graph.inputs[-targets:]).isdisjoint(features)
    backbone = Graph(graph.inputs if reads_targets else inputs, tuple(features), graph.nodes)
    return Halves(
        Task(backbone.pruned()),
        replace(task, graph=head, index_limits=limits),
        passed_on,
    )


def behind_backbone(task: Task, halves: Halves) -> Task | None:
    """Another task on the same graph, as one that takes what the head takes, if that is enough."""
    inputs = halves.head.graph.inputs
    rest = replace(after_features(task.graph, halves.features), inputs=inputs)
    is_enough = set(task.graph.inputs).intersection(rest.tensors).issubset(inputs)
    return replace(task, graph=rest) if is_enough else None


class Splitter:
    """It gives a backbone one Program for any number of samples, and for training and scoring
    alike. So a sample's features do not depend on when they are computed, or beside which others.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._backbones: dict[tuple[Sequence[Tensor], CompileOptions | None], Task] = {}
        self._halves: dict[tuple[Task, CompileOptions | None], Halves | None] = {}

    def halves(self, task: Task, targets: int, step: Task) -> Halves | None:
        """Under a budget they spare memory just as the whole training `step` does."""
        options = None if self._planner.memory is None else self.program(step).options
        if (task, options) not in self._halves:
            if len(self._halves) == CACHED_HALVES:
                self._halves.clear()
                self._backbones.clear()
            self._halves[task, options] = self._compiled(split_task(task, targets), options)
        return self._halves[task, options]

    def program(self, task: Task) -> Program:
        return self._planner.program(task, self._planner.batch_size)

    def _compiled(self, halves: Halves | None, options: CompileOptions | None) -> Halves | None:
        if halves is None:
            return None
        backbone = self._backbones.setdefault((halves.features, options), halves.backbone)
        pinned = self._planner.pinned
        if backbone not in pinned:
            pinned[backbone] = (
                compile_task(backbone, options) if options else self.program(backbone)
            )
        if options:
            pinned[halves.head] = compile_task(halves.head, options)
        return halves._replace(backbone=backbone)
