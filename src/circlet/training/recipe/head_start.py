"""Fitting the last layer before anything else moves.

Gradients from a head that knows nothing spoil the features, and a head alone is often enough.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.analysis.class_layers import ClassLayers, find_class_layers
from circlet.analysis.detector import candidate_scores
from circlet.analysis.head import Head, find_head
from circlet.analysis.tail import Names, network_of
from circlet.compiler import Task
from circlet.data.samples import Arrays
from circlet.ir import FLOAT32, Array, Graph, Model, Tensor, is_byte
from circlet.ir.storage import real_values
from circlet.ops import traits_of
from circlet.support.errors import BudgetError, NumericalError, UnsupportedError
from circlet.training.fit.feeds import ArrayFeed
from circlet.training.optimizers import Adam
from circlet.training.recipe.coverage import ENOUGH
from circlet.training.recipe.linear_fit import Linear, Link, Rows, most_rows
from circlet.training.recipe.rates import brief_run
from circlet.training.step.features import Features
from circlet.training.step.halves import behind_backbone
from circlet.training.step.objective import StepTasks
from circlet.training.step.runner import Runner
from circlet.training.step.spec import StepSpec, specify
from circlet.training.streaming import Bucketed, Data, take_data

Values = Mapping[str, Array]

LINKS: dict[tuple[str, str | None], Link] = {
    ("cross_entropy", "softmax"): "softmax",
    ("cross_entropy", None): "softmax",
    ("binary_cross_entropy", "logistic"): "logistic",
    ("binary_cross_entropy", None): "logistic",
    ("mse", None): "identity",
    ("mae", None): "identity",
    ("huber", None): "identity",
}
"""By the loss, and what squashes the output."""
ROOM_BELOW, ROOM_ABOVE = 1.2, 1.5
"""For quantized scores, beyond those of the samples."""
LEAST_BYTES, MOST_BYTES = 4 << 20, 256 << 20
STEPPED_RATE = 1e-2
ROWS_AT_ONCE = 64


def head_of(model: Model, outputs: Names) -> Head | ClassLayers | None:
    network = network_of(model, outputs)
    with contextlib.suppress(UnsupportedError):
        if candidate_scores(network.graph):
            return find_class_layers(model, model.graph)
        return find_head(network, network.graph)
    return None


def weight_names(head: Head | ClassLayers) -> tuple[str, ...]:
    return tuple(each.weight.name for each in head.constants if each.role != "filler")


def trains_whole(head: Head | ClassLayers, spec: StepSpec) -> bool:
    learned = (each.weight for each in head.constants if each.role != "filler")
    return all(weight in spec.trained.tensors for weight in learned)


def blank_classes(head: Head | ClassLayers | None) -> Array:
    """A mask of those that a new or grown head has yet to learn."""
    return head.blank_classes() if head else np.zeros(1, bool)


def _only_passes_on(graph: Graph, tensor: Tensor) -> bool:
    node = graph.producers[tensor]
    traits = traits_of(node.op)
    keeps_values = traits.changes_layout or traits.changes_precision
    return keeps_values or traits.squashes or traits.arithmetic == "shift"


def _backbone(tasks: StepTasks, matrix: str) -> Task | None:
    """What the step's own graph computes before it first needs the matrix."""
    graph, state = tasks.forward.graph, tasks.train.state
    scores = graph.downstream_of([tensor for tensor in state.tensors if tensor.name == matrix])
    before = graph.downstream_of(graph.inputs) - scores
    read = {x for node in graph.nodes if node.output in scores for x in node.operands} & before
    read = {x for x in read if not is_byte(x)}  # an int8 head's stand-in has them as floats
    if [tensor.dtype for tensor in read] != [FLOAT32]:
        return None
    return Task(replace(graph, outputs=tuple(read)).pruned(), tasks.train.file_batch_size, state)


class LinearHead(NamedTuple):
    """A head whose scores are one product of a sample's features, so that it can be solved for."""

    runner: Runner
    head: Head
    link: Link
    matrix: Tensor
    bias: Tensor | None
    backbone: Task
    """From the inputs to the features."""
    frozen: Features | None = None
    """What the run keeps of the frozen layers' results, which the head then shares."""
    groups: Array | None = None
    """Each sample's recording, if samples share any."""
    frozen_buckets: Sequence[Features] = ()
    """As `frozen`, for text."""

    @classmethod
    def of(cls, runner: Runner, head: Head | ClassLayers, tasks: StepTasks) -> "LinearHead | None":
        if isinstance(head, ClassLayers):
            return None
        graph, group = runner.spec.model.graph, tasks.train.file_batch_size
        link = LINKS.get((tasks.terms[0].loss, tasks.predictions[0].squashing))
        (_, matrix, forms), *others = (each for each in head.constants if each.role != "filler")
        is_plain = all(_only_passes_on(graph, t) for t in head.axes if t is not head.layer.output)
        is_plain &= not head.is_clamped and [each.role for each in others] in ([], ["bias"])
        is_one_row = head.layer.output.size == group * head.classes
        is_one_row &= group == 1 or tasks.forward.can_pad
        if tasks.ignores and link == "logistic" and head.classes > 1:
            return None  # a sample may have only some of its labels
        if not (link and is_plain and is_one_row and matrix in forms):
            return None
        backbone = _backbone(tasks, matrix.name)
        if not backbone or backbone.graph.outputs[0].size != group * head.features:
            return None  # as when the file leaves the number of positions open
        return cls(runner, head, link, matrix, others[0].weight if others else None, backbone)

    def sharing(self, feed: ArrayFeed) -> "LinearHead":
        return self._replace(frozen=feed.features, frozen_buckets=feed.bucket_features)

    @property
    def _axis(self) -> int:
        return self.head.constants[0].forms[self.matrix]

    def _original(self) -> Linear:
        matrix = np.moveaxis(real_values(self.matrix), self._axis, -1)
        bias = real_values(self.bias).ravel() if self.bias else np.zeros(self.head.classes, FLOAT32)
        return Linear(1.0, matrix.reshape(-1, self.head.classes), bias)

    def most_rows(self, flops: float) -> int:
        room = min(max(self.runner.spec.settings.memory or MOST_BYTES, LEAST_BYTES), MOST_BYTES)
        return most_rows(self.head.features, self.head.classes, flops, room)

    def rows(self, data: Data, rows: Array, flops: float) -> Rows:
        """The features of as many of those samples as the work and the memory allow."""
        rng = np.random.default_rng(self.runner.spec.settings.seed)
        rows = np.sort(rng.permutation(rows)[: self.most_rows(flops)])
        if isinstance(data, Bucketed):
            features, targets = self._by_bucket(data, rows)
        else:
            features, targets = self._features_and_targets(data, rows)
        original = self._original()
        scores = features @ original.matrix + original.bias
        groups = None if self.groups is None else self.groups[rows]
        return Rows(self.link, features, scores, targets, self._weights(targets), groups)

    def _by_bucket(self, data: Bucketed, rows: Array) -> tuple[Array, Array]:
        found, buckets = [], data.buckets[rows]
        for bucket in np.unique(buckets):
            part = data.parts[bucket]
            backbone = _backbone(part.tasks, self.matrix.name)
            assert backbone is not None
            self.runner.engine.planner.add_buckets([backbone])
            frozen = self.frozen_buckets[bucket] if self.frozen_buckets else None
            places = np.searchsorted(data.rows_in(bucket), rows[buckets == bucket])
            own = self._replace(backbone=backbone, frozen=frozen)
            found.append(own._features_and_targets(part, places))
        back = np.argsort(np.argsort(buckets, kind="stable"))
        features, targets = (np.concatenate(parts)[back] for parts in zip(*found, strict=True))
        return features, targets

    def _features_and_targets(self, data: Data, rows: Array) -> tuple[Array, Array]:
        features, targets, frozen = [], [], self.frozen
        rest = behind_backbone(self.backbone, frozen.halves) if frozen else None
        stride = min(ROWS_AT_ONCE, frozen.window_rows) if frozen else ROWS_AT_ONCE
        for start in range(0, len(rows), stride):
            some = rows[start : start + stride]
            if frozen and rest and (batch := frozen.read(some)):
                task, inputs, target = rest, batch.arrays, batch.targets[0]
            else:
                batch, picked = data.pick(some)
                task, (*inputs, target) = self.backbone, (array[picked] for array in batch.arrays)
            features.append(self.runner.engine.run(task, inputs)[0][0])
            if target.dtype.kind != "f":
                target = target == np.arange(self.head.classes)
            targets.append(target.reshape(len(some), -1).astype(FLOAT32))
        self.runner.release_memory()  # the solver takes the workspace's place
        return np.concatenate(features), np.concatenate(targets)

    def _weights(self, targets: Array) -> Array:
        """How much was recorded of a new or rare class says little of how common it is."""
        builder, blank = self.runner.spec.objective.builder, blank_classes(self.head)
        if self.link != "softmax":
            return np.ones(len(targets), FLOAT32)
        by_class = np.ones(self.head.classes)
        if builder.weighting.class_weights is not None:
            by_class = builder.weighting.class_table(self.head.classes)
        else:
            counts = np.maximum(targets.sum(0), 1)
            is_uneven = blank.any() or counts.min() < ENOUGH
            by_class = counts ** (-0.5 if blank.all() else -1 if is_uneven else 0)
        weights = targets @ by_class
        return np.asarray(weights / (weights.mean() or 1), FLOAT32)

    def values(self, fitted: Linear, rows: Rows) -> Values:
        """For the state."""
        original = self._original()
        matrix = fitted.trust * original.matrix + fitted.matrix
        bias = fitted.trust * original.bias + fitted.bias
        shape = np.moveaxis(np.broadcast_to(0, self.matrix.shape), self._axis, -1).shape
        values = {self.matrix.name: np.moveaxis(matrix.reshape(shape), -1, self._axis)}
        if self.bias:
            values[self.bias.name] = bias.reshape(self.bias.shape)
        return {**values, **self._ranges(rows.features @ matrix, bias)}

    def _ranges(self, products: Array, bias: Array) -> Values:
        """Only those after the last layer may move, and those of a kept head only outward."""
        state, widening = self.runner.state, self.runner.spec.trained.variables.simulation.widening
        if state.range_table is None or not widening:
            return {}
        scores = np.stack([products + bias, products] if len(widening) > 1 else [products + bias])
        needed = np.maximum([-ROOM_BELOW * scores.min(), ROOM_ABOVE * scores.max()], 1e-3)
        table, rows = state.range_table.copy(), list(widening)
        is_new = blank_classes(self.head).all()
        table[rows] = needed if is_new else np.maximum(table[rows], needed)
        return dict.fromkeys(state.ranges, table)


def stepped(
    runner: Runner, head: Head | ClassLayers, samples: Arrays, rows: Array, steps: int
) -> Values | None:
    """For a head that cannot be solved for. None if there is no room beside the runner's state."""
    spec, planner = runner.spec, runner.engine.planner
    memory = planner.memory and max(planner.memory - planner.state_bytes, 1)
    settings = replace(spec.settings, trainable=weight_names(head), optimizer=Adam(), memory=memory)
    runner.release_memory()
    with contextlib.suppress(BudgetError, NumericalError):
        own = Runner.start(specify(spec.model, settings, spec, is_trial=True), planner.target, True)
        data = take_data(own.spec.objective, samples)
        own.prepare(data, None)
        feed = ArrayFeed(own, data, samples, True, None)
        feed.rows = rows
        brief_run(own, feed, steps, STEPPED_RATE)
        return _in_terms_of(runner, own)
    return None


def _in_terms_of(runner: Runner, other: Runner) -> Values:
    values = {name: array.copy() for name, array in other.state.weights.items()}
    if runner.state.range_table is None or other.state.range_table is None:
        return values
    table = runner.state.range_table.copy()
    ours: Mapping[str, int] = runner.spec.trained.variables.simulation.rows
    for name, row in other.spec.trained.variables.simulation.rows.items():
        table[ours[name]] = other.state.range_table[row]
    return values | dict.fromkeys(runner.state.ranges, table)
