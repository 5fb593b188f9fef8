"""A model together with its losses: the tasks to compile, and the batches that feed them."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from circlet.analysis.detector import candidate_scores
from circlet.analysis.logits import Prediction, as_probabilities, class_axes, endings, prediction_of
from circlet.analysis.probabilities import kind_of_probabilities
from circlet.compiler import StateLayout, Task, UpdateRule
from circlet.data.samples import Arrays
from circlet.ir import INT32, Array, Graph, Shape, Tensor, has_grid
from circlet.ir.storage import widen
from circlet.ops import Builder
from circlet.passes.variables import Variables
from circlet.runtime import arrays
from circlet.runtime.engine import CACHED_PROGRAMS
from circlet.runtime.interface import Forward, Interface, Shapes, check_lengths, sample_shapes
from circlet.support.errors import DataError, SettingsError, UnsupportedError, setting
from circlet.training.step import boxes, losses
from circlet.training.step.causality import check_is_causal
from circlet.training.step.copied_labels import check_is_no_decoder, copied_input
from circlet.training.step.ignoring import has_ignored, split_labels
from circlet.training.step.losses import Weighting
from circlet.training.step.outputs import for_kept_outputs
from circlet.training.step.recordings import scored_as
from circlet.training.step.targets import (
    CROSS_ENTROPIES,
    Evidence,
    Targets,
    checked_evidence,
    default_loss,
    evidence_of,
)
from circlet.training.step.tokens import (
    NEXT_TOKEN,
    TokenTargets,
    predicts_tokens,
    with_padding_out_of_ranges,
)

Losses = tuple[str | None, ...]


class LossTerm(NamedTuple):
    """One output's part in the loss."""

    loss: str
    takes_indices: bool
    ignores: bool = False
    """Whether its targets may hold IGNORED."""
    rows: int = boxes.FEWEST_ROWS
    """For a detector, the true boxes that there is room for in a picture."""


def ignoring(terms: Iterable[LossTerm]) -> tuple[LossTerm, ...]:
    return tuple(term._replace(ignores=term.loss in losses.MAY_IGNORE) for term in terms)


@dataclass(frozen=True, eq=False)
class StepTasks:
    samples: Shapes
    forward: Forward
    """With only the outputs that have a loss."""
    terms: tuple[LossTerm, ...]
    targets: list[Targets]
    train: Task
    evaluate: Task
    predictions: list[Prediction]

    @functools.cached_property
    def ignores(self) -> bool:
        return any(term.ignores for term in self.terms)


class Batch(NamedTuple):
    """Checked for type and shape. The runner checks the values as it reads them."""

    arrays: list[Array]
    """The inputs, then the targets."""
    tasks: StepTasks

    @property
    def samples(self) -> int:
        return len(self.arrays[0])

    @property
    def targets(self) -> list[Array]:
        return self.arrays[-len(self.tasks.terms) :]

    def rows(self, start: int, stop: int) -> "Batch":
        return Batch([array[start:stop] for array in self.arrays], self.tasks)

    def pick(self, rows: Array) -> "tuple[Batch, Array]":
        """A batch that holds those rows, and where it holds them."""
        return self, rows

    def chunks(self) -> "Iterator[Batch]":
        yield self

    @property
    def all_tasks(self) -> list[StepTasks]:
        return [self.tasks]


class _Shaped:
    """The objective for one set of input shapes."""

    def __init__(
        self, interface: Interface, samples: Shapes, whole: Forward, ignore_label: int | None
    ) -> None:
        names = (output.name for output in interface.model.outputs)
        forward = whole.real_part([i for i, name in enumerate(names) if name in interface.left_out])
        graph = forward.graph
        self.samples, self.forward = samples, forward
        axes = class_axes(interface.model.graph)
        self.predictions = [
            prediction_of(graph, output, _usable_axis(axes.get(declared), sample))
            for declared, output, sample in zip(
                interface.real_outputs, graph.outputs, forward.output_samples, strict=True
            )
        ]
        self.predictions = [
            _with_kind(interface.model.graph, declared, graph, prediction)
            for declared, prediction in zip(interface.real_outputs, self.predictions, strict=True)
        ]
        found = endings(interface.model.graph)
        self.endings = [found[output] for output in interface.real_outputs]
        self.tasks: dict[tuple[LossTerm, ...], StepTasks] = {}
        self.targets: list[Targets] = []
        if scores := candidate_scores(interface.model.graph):
            table = graph.outputs[0]
            self.predictions = [Prediction(table, scores.scoring, table, -1)]
            self.targets = [
                boxes.BoxTargets("the list of boxes", forward.output_samples[0], scores)
            ]
            return
        if predicts_tokens(interface.model):
            self.targets = [TokenTargets(forward.output_samples[0], ignore_label)]
            return
        outputs, labels = interface.real_outputs, interface.target_labels
        for declared, label, prediction, sample in zip(
            outputs, labels, self.predictions, forward.output_samples, strict=True
        ):
            if prediction.output.size == 0:
                raise UnsupportedError(f"the output {declared.name!r} is empty, so it has no loss")
            has_batch_axis = sample != prediction.output.shape
            classes = losses.class_count(prediction) if sample else 1
            self.targets.append(
                Targets(label, sample, classes, prediction.class_axis, has_batch_axis, ignore_label)
            )

    def with_implied(self, names: Losses) -> Losses:
        """A final softmax or sigmoid implies the loss that is left open."""
        if isinstance(self.targets[0], boxes.BoxTargets):
            return (names[0] or boxes.DETECTION,)
        implied = (losses.IMPLIED_BY.get(each.squashing or "") for each in self.predictions)
        return tuple(name or other for name, other in zip(names, implied, strict=True))


def _with_kind(model: Graph, declared: Tensor, graph: Graph, prediction: Prediction) -> Prediction:
    """Probabilities are no logits, even where no softmax or sigmoid comes last."""
    if prediction.squashing:
        return prediction
    kind = kind_of_probabilities(model, declared, prediction.class_axis)
    return as_probabilities(graph, prediction, kind)


def _usable_axis(axis: int | None, sample: Shape) -> int | None:
    """The axis of channels, if it can hold a sample's classes."""
    if axis is None or -axis > len(sample):
        return None
    # One score for each position, as in (1, length), is a choice among the positions.
    is_one_row = sample[axis] == 1 and len(arrays.without_ones(sample)) < 2
    return None if is_one_row else axis


def _shaped(
    interface: Interface, variables: Variables, ignore_label: int | None, samples: Shapes
) -> _Shaped:
    return _Shaped(interface, samples, interface.forward(samples, variables), ignore_label)


class TaskBuilder:
    """Builds the tasks for any shapes and losses, and keeps those of the latest shapes."""

    def __init__(
        self,
        interface: Interface,
        variables: Variables,
        state: StateLayout,
        update: UpdateRule | None,
        weighting: Weighting,
    ) -> None:
        weighting.check(len(interface.real_outputs))
        self.interface, self.weighting = interface, weighting
        self._state, self._update = state, update
        shaped = functools.partial(_shaped, interface, variables, weighting.ignore_label)
        self.shaped = functools.lru_cache(CACHED_PROGRAMS)(shaped)

    def shaped_for(self, inputs: Sequence[Array], targets: Sequence[Array]) -> _Shaped:
        """The targets of recordings say whether an output is scored at each chunk or at the end."""
        shaped = self.shaped(sample_shapes(inputs))
        return self.shaped(scored_as(self.interface, shaped.samples, shaped.targets, targets))

    def tasks(self, samples: Shapes, terms: tuple[LossTerm, ...]) -> StepTasks:
        shaped = self.shaped(samples)
        if terms not in shaped.tasks:
            shaped.tasks[terms] = self._build_tasks(shaped, terms)
        return shaped.tasks[terms]

    def _total(self, g: Builder, values: list[Tensor], mending: Tensor | None) -> Tensor:
        """Each sample's loss, from the values for each output."""
        file_batch, factors = self.interface.file_batch_size, self.weighting.loss_weights
        parts = [
            g.mean(g.reshape(each, (file_batch, each.size // file_batch)), [1]) for each in values
        ]
        if mending:
            columns = (
                g.slices(mending, [range(file_batch), range(i, i + 1)]) for i in range(len(parts))
            )
            parts = list(map(g.mul, parts, columns))
        return functools.reduce(g.add, map(g.affine, parts, factors) if factors else parts)

    def _build_tasks(self, shaped: _Shaped, terms: tuple[LossTerm, ...]) -> StepTasks:
        forward, file_batch_size = shaped.forward.graph, self.interface.file_batch_size
        g = Builder(forward.nodes)
        g.scope = "loss"
        self.weighting.check_losses([term.loss for term in terms])
        inputs, limits, plain, weighted = list(forward.inputs), {}, [], []
        for term, prediction, targets in zip(
            terms, shaped.predictions, shaped.targets, strict=True
        ):
            output = prediction.output
            rows = output.size // targets.classes
            if term.loss == boxes.DETECTION:
                inputs.append(Tensor("boxes", (output.shape[0], term.rows, boxes.COLUMNS)))
            elif term.takes_indices:
                if not term.ignores:
                    limits[len(inputs)] = targets.classes
                inputs.append(Tensor("labels", (rows, 1), INT32))
            elif term.loss == "cross_entropy":
                inputs.append(Tensor("labels", (rows, targets.classes)))
            else:
                inputs.append(Tensor("targets", output.shape))
            labels, kept = inputs[-1], None
            if term.loss == NEXT_TOKEN:
                pass  # it skips the ignored rows itself
            elif term.ignores and (term.takes_indices or term.loss != "cross_entropy"):
                labels, kept = split_labels(g, labels, targets.classes)
            values = losses.LOSSES[term.loss](g, prediction, labels)
            if values.size % file_batch_size:
                raise SettingsError(f"the loss {term.loss!r} must give values for each sample")
            if targets.sample != output.shape:
                losses.check_is_per_sample(term.loss, prediction)
            trained = self.weighting.in_training(
                g, term.loss, prediction, labels, values, targets.classes
            )
            if kept:
                kept = g.reshape(kept, values.shape)
                values, trained = g.keep(values, kept), g.keep(trained, kept)
            plain.append(values)
            weighted.append(trained)

        mending = None
        if len(terms) > 1 and any(term.ignores for term in terms):  # see `with_factors`
            mending = Tensor("factors", (file_batch_size, len(terms)))
            inputs.append(mending)
        graph = g.graph(inputs, [self._total(g, weighted, mending)])
        if set(graph.tensors).isdisjoint(self._state.tensors) and self._state.tensors:
            raise SettingsError(
                "none of the selected weights affects the loss, so nothing would train"
            )
        # All logits of a text would be too many to hand out.
        shown = plain if terms[0].loss == NEXT_TOKEN else forward.outputs
        scored = g.graph(inputs, [*shown, self._total(g, plain, mending)])
        if terms[0].loss == NEXT_TOKEN:
            graph = with_padding_out_of_ranges(graph, file_batch_size)
            scored = with_padding_out_of_ranges(scored, file_batch_size)
        scoring = Task(graph, file_batch_size, self._state, has_loss=True, index_limits=limits)
        return StepTasks(
            shaped.samples,
            shaped.forward,
            terms,
            shaped.targets,
            train=replace(scoring, differentiates=True, update=self._update),
            evaluate=replace(scoring, graph=scored),
            predictions=shaped.predictions,
        )


class Objective:
    """A loss for each output, and the checks that turn samples into batches for them."""

    def __init__(
        self,
        builder: TaskBuilder,
        losses: Losses,
        evidence: Sequence[Evidence | None] = (),
        lengths: tuple[int, ...] = (),
    ) -> None:
        self.builder, self.interface = builder, builder.interface
        self.expects_ignored = builder.weighting.ignore_label is not None or NEXT_TOKEN in losses
        """Otherwise only a batch that holds ignored labels gets tasks for them."""
        self.losses = losses
        """None where labels have to decide; see `for_labels`."""
        self._evidence = list(evidence) or [None] * len(losses)
        """Where labels did decide, what all of them so far have had in common."""
        self.lengths = lengths
        """Of the buckets that text trains in."""

    @classmethod
    def named(cls, builder: TaskBuilder, loss: str | Sequence[str] | None) -> "Objective":
        """With the losses that the caller names, or else those that the model implies."""
        interface = builder.interface
        loss = for_kept_outputs(interface, loss)
        names = tuple(losses.named_losses(loss, len(interface.real_outputs)))
        if boxes.DETECTION in names and not candidate_scores(interface.model.graph):
            raise SettingsError(
                f"the loss {boxes.DETECTION} is for all of a detector's outputs together; name it "
                f"once, and give no {setting('outputs')}"
            )
        if NEXT_TOKEN in names and not predicts_tokens(interface.model):
            raise SettingsError(
                f"the loss {NEXT_TOKEN} finds a language model's logits itself; name it once, and "
                f"give no {setting('outputs')}"
            )
        if predicts_tokens(interface.model):
            check_is_causal(interface.model)
            names = (names[0] or NEXT_TOKEN,)
        elif interface.has_bounded_axes:
            names = builder.shaped(interface.planned_samples).with_implied(names)
        return cls(builder, names)

    def on(self, builder: TaskBuilder) -> "Objective":
        """The same losses, with another builder for the same model."""
        return Objective(builder, self.losses, self._evidence, self.lengths)

    def with_lengths(self, lengths: tuple[int, ...]) -> "Objective":
        return Objective(self.builder, self.losses, self._evidence, lengths)

    def expecting_ignored(self) -> "Objective":
        objective = self.on(self.builder)
        objective.expects_ignored = True
        return objective

    def for_labels(self, pieces: Iterable[Arrays]) -> "Objective":
        """With the open losses as all these pieces of the data call for, if there are any."""
        if None not in self.losses:
            return self
        names, shaped = self.losses, None
        seen: dict[int, Evidence] = {}
        for piece in pieces:
            shaped = self.builder.shaped_for(piece.inputs, piece.targets)
            names = shaped.with_implied(names)
            seen = {i: seen.get(i, Evidence()) for i, name in enumerate(names) if name is None}
            if not piece.targets:
                break
            given = self._targets(piece.targets, shaped, names)
            for index, earlier in seen.items():
                seen[index] = earlier.joined(evidence_of(given[index], shaped.targets[index]))
            if all(each.is_final for each in seen.values()):
                break
        if shaped is None:
            return self
        chosen = tuple(
            name or default_loss(seen[index], shaped.targets[index], shaped.endings[index])
            for index, name in enumerate(names)
        )
        evidence = [seen.get(index) for index in range(len(names))]
        return Objective(self.builder, chosen, evidence, self.lengths)

    @property
    def awaits_evidence(self) -> bool:
        """Whether a loss was chosen by targets that were all alike, so the next need a look."""
        return any(seen.is_one_mark for seen in self._evidence if seen)

    def _targets(
        self, given: list[Array], shaped: _Shaped, names: Sequence[str | None]
    ) -> list[Array]:
        """As real values, where they are in the type and steps of a quantized output."""
        outputs, found = self.interface.real_outputs, []
        for array, output, targets, name in zip(given, outputs, shaped.targets, names, strict=True):
            if has_grid(output) and array.dtype == output.dtype and targets.fits_output(array):
                marks = (0, 1, targets.ignore_label or 0)
                are_labels = name in CROSS_ENTROPIES if name else np.isin(array, marks).all()
                array = array if are_labels else widen(array, output.quantization)
            found.append(array)
        return found

    def take(self, samples: Arrays, is_whole: bool = True, is_augmented: bool = False) -> Batch:
        """Labels that were augmented, as by mixing, need not look like those that chose a loss."""
        inputs = self.interface.convert_inputs(samples.inputs)
        shaped = self.builder.shaped_for(inputs, samples.targets)
        names = [name or "mse" for name in self.losses]
        given = samples.targets or self._inputs_as_targets(inputs, shaped)
        taken, terms = [], []
        for index, array in enumerate(self._targets(given, shaped, names)):
            name, targets, earlier = names[index], shaped.targets[index], self._evidence[index]
            if earlier and not (shaped.predictions[index].squashing or is_augmented):
                ending = shaped.endings[index]
                self._evidence[index] = checked_evidence(name, earlier, array, targets, ending)
            taken.append(targets.take(array, name))
            term = LossTerm(name, taken[-1].dtype == np.int64)
            terms.append(
                term._replace(rows=taken[-1].shape[1]) if name == boxes.DETECTION else term
            )
        check_lengths(inputs + taken, self.interface.input_labels + self.interface.target_labels)
        if is_whole:
            self.interface.check_count(shaped.forward, len(inputs[0]))
        labels = [
            array for array, name in zip(taken, names, strict=True) if name in CROSS_ENTROPIES
        ]
        if not (self.expects_ignored or any(map(has_ignored, labels))):
            return Batch(inputs + taken, self.builder.tasks(shaped.samples, tuple(terms)))
        for array, targets in zip(taken, shaped.targets, strict=True):
            if array.dtype == np.int64:  # the runner would not refuse them
                targets.check_range(array)
        return Batch(inputs + taken, self.builder.tasks(shaped.samples, ignoring(terms)))

    def _inputs_as_targets(self, inputs: list[Array], shaped: _Shaped) -> list[Array]:
        if predicts_tokens(self.interface.model):
            return inputs
        sizes = [math.prod(targets.sample) for targets in shaped.targets]
        classifies = any(p.squashing in losses.PROBABILITIES for p in shaped.predictions)
        if classifies or sizes != [math.prod(array.shape[1:]) for array in inputs]:
            raise DataError(
                "the data has no labels (y), and the model is no autoencoder, whose output would "
                "have the shape of its input"
            )
        reals = []
        for array, tensor, targets in zip(
            inputs, self.interface.model.inputs, shaped.targets, strict=True
        ):
            values = widen(array, tensor.quantization)
            is_flat = 1 in (len(targets.sample), values.ndim - 1)
            reals.append(values.reshape(len(values), *targets.sample) if is_flat else values)
        return reals

    def check_is_shifted(self, samples: Arrays) -> None:
        """For all of a data set or its first batch. A later one may well hold only copies."""
        if "cross_entropy" not in self.losses:
            return
        network = self.interface.model
        index = copied_input(network, samples, self.builder.weighting.ignore_label)
        if index is not None:
            check_is_no_decoder(network, samples, index)

    def check_values(self, batch: Batch) -> None:
        """Name the first value that the runner would refuse."""
        for array, label in zip(batch.arrays, self.interface.input_labels, strict=False):
            arrays.check_finite(array, label)
        for array, targets in zip(batch.targets, batch.tasks.targets, strict=True):
            if array.dtype == np.int64:
                targets.check_range(array)
            else:
                arrays.check_finite(array, targets.label)
