"""A model together with its losses: the tasks to compile, and the batches that feed them."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from circlet.analysis.logits import Prediction, class_axes, endings, prediction_of
from circlet.compiler import StateLayout, Task, UpdateRule
from circlet.data.samples import Arrays
from circlet.ir import INT32, Array, Shape, Tensor, is_byte
from circlet.ir.storage import widen
from circlet.ops import Builder
from circlet.passes.variables import Variables
from circlet.runtime import arrays
from circlet.runtime.engine import CACHED_PROGRAMS
from circlet.runtime.interface import Forward, Interface, Shapes, check_lengths, sample_shapes
from circlet.support.errors import DataError, SettingsError, UnsupportedError, setting
from circlet.training.step import losses
from circlet.training.step.loss_weights import PLAIN, Weighting
from circlet.training.step.targets import (
    CROSS_ENTROPIES,
    Evidence,
    Targets,
    checked_evidence,
    default_loss,
    evidence_of,
)


class Term(NamedTuple):
    """One output's part in the loss."""

    loss: str
    takes_indices: bool


@dataclass(frozen=True, eq=False)
class Tasks:
    samples: Shapes
    whole_forward: Forward
    forward: Forward
    """Its real outputs only."""
    terms: tuple[Term, ...]
    targets: list[Targets]
    train: Task
    evaluate: Task
    predictions: list[Prediction]


class Batch(NamedTuple):
    """Checked for type and shape. The runner checks the values as it reads them."""

    arrays: list[Array]
    """The inputs, then the targets."""
    tasks: Tasks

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
    def all_tasks(self) -> list[Tasks]:
        return [self.tasks]


class _Shaped:
    """The objective for one set of input shapes."""

    def __init__(self, interface: Interface, samples: Shapes, whole: Forward) -> None:
        forward = whole.real_part()
        graph = forward.graph
        self.samples, self.whole_forward, self.forward = samples, whole, forward
        axes = class_axes(interface.model.graph)
        self.predictions = [
            prediction_of(graph, output, _usable_axis(axes.get(declared), sample))
            for declared, output, sample in zip(
                interface.real_outputs, graph.outputs, forward.output_samples, strict=True
            )
        ]
        found = endings(interface.model.graph)
        self.endings = [found[output] for output in interface.real_outputs]
        self.tasks: dict[tuple[Term, ...], Tasks] = {}
        self.targets = []
        outputs, labels = interface.real_outputs, interface.target_labels
        for declared, label, prediction, sample in zip(
            outputs, labels, self.predictions, forward.output_samples, strict=True
        ):
            if prediction.output.size == 0:
                raise UnsupportedError(f"the output {declared.name!r} is empty, so it has no loss")
            has_batch_axis = sample != prediction.output.shape
            classes = losses.class_count(prediction) if sample else 1
            self.targets.append(
                Targets(label, sample, classes, prediction.class_axis, has_batch_axis)
            )


def _usable_axis(axis: int | None, sample: Shape) -> int | None:
    """The axis of channels, if it can hold a sample's classes."""
    if axis is None or -axis > len(sample):
        return None
    # One score for each position, as in (1, length), is a choice among the positions.
    is_one_row = sample[axis] == 1 and len(arrays.without_ones(sample)) < 2
    return None if is_one_row else axis


def _shaped(interface: Interface, variables: Variables, samples: Shapes) -> _Shaped:
    return _Shaped(interface, samples, interface.forward(samples, variables))


class Objective:
    def __init__(
        self,
        interface: Interface,
        variables: Variables,
        state: StateLayout,
        loss: str | Sequence[str] | None,
        update: UpdateRule | None,
        weighting: Weighting = PLAIN,
    ) -> None:
        self.interface, self.weighting = interface, weighting
        weighting.check(len(interface.real_outputs))
        self.loss_names = losses.named_losses(loss, len(interface.real_outputs))
        """Those left open are settled by the first data that is trained on."""
        self._is_named = loss is not None
        self._seen = [Evidence()] * len(self.loss_names)
        """What the targets that chose the losses had in common."""
        self._variables, self._state, self._update = variables, state, update
        self._latest: Tasks | None = None
        shaped = functools.partial(_shaped, self.interface, variables)
        self._shaped = functools.lru_cache(CACHED_PROGRAMS)(shaped)
        if not self.interface.has_free_axes:
            self._imply_losses(self._shaped(self.interface.input_samples))

    def _imply_losses(self, shaped: _Shaped) -> None:
        if None in self.loss_names:
            implied = [losses.IMPLIED_BY.get(p.squashing or "") for p in shaped.predictions]
            self.loss_names = [a or b for a, b in zip(self.loss_names, implied, strict=True)]

    def reweigh(self, weighting: Weighting) -> None:
        """Data that was taken before has to be taken again."""
        self.weighting, self._latest = weighting, None
        self._shaped.cache_clear()

    def settle(self, tasks: Tasks) -> None:
        """Keep these losses, so that other labels later cannot change them unseen."""
        if None in self.loss_names:
            self.loss_names = [term.loss for term in tasks.terms]
        self._latest = tasks

    def with_loss(self, loss: str | Sequence[str] | None) -> "Objective":
        variables, state = self._variables, self._state
        return Objective(self.interface, variables, state, loss, self._update, self.weighting)

    @property
    def knows_shapes(self) -> bool:
        return self.interface.has_bounded_axes or self._latest is not None

    @property
    def awaits_evidence(self) -> bool:
        """Whether a loss was chosen by targets that were all alike, so the next need a look."""
        return any(seen.is_one_mark for seen in self._seen)

    def can_plan(self) -> bool:
        """Whether the losses and the shapes are known."""
        if self.interface.has_bounded_axes:
            self._imply_losses(self._shaped(self.interface.planned_samples))
        return self.knows_shapes and None not in self.loss_names

    def planned_tasks(self) -> Tasks:
        """The tasks for the declared shapes, with class indices as labels where they can be.

        Where nothing bounds the shapes, those of the latest training data count.
        """
        if self._latest and not self.interface.has_bounded_axes:
            return self._latest
        shaped = self._shaped(self.interface.planned_samples)
        self._imply_losses(shaped)
        if None in self.loss_names:
            raise SettingsError(
                "the model ends in neither a softmax nor a sigmoid, and there are no labels to go "
                f"by; name the loss ({setting('loss', ...)}): {', '.join(losses.LOSSES)}"
            )
        terms = tuple(Term(str(name), name == "cross_entropy") for name in self.loss_names)
        return self._tasks(shaped, terms)

    def _shaped_for(self, inputs: list[Array]) -> _Shaped:
        shaped = self._shaped(sample_shapes(inputs))
        self._imply_losses(shaped)
        return shaped

    def _targets(
        self, given: list[Array], shaped: _Shaped, names: Sequence[str | None]
    ) -> list[Array]:
        """As real values, where they are in the type and steps of a quantized output."""
        outputs, found = self.interface.real_outputs, []
        for array, output, targets, name in zip(given, outputs, shaped.targets, names, strict=True):
            if is_byte(output) and array.dtype == output.dtype and targets.fits_output(array):
                are_labels = name in CROSS_ENTROPIES if name else np.isin(array, (0, 1)).all()
                array = array if are_labels else widen(array, output.quantization)
            found.append(array)
        return found

    def _default_losses(self, parts: Iterable[tuple[_Shaped, list[Array]]]) -> list[str]:
        """The losses, with the open ones as all these parts of the targets call for."""
        seen = [Evidence()] * len(self.loss_names)
        for shaped, given in parts:
            if not given or None not in self.loss_names:
                return [name or "mse" for name in self.loss_names]
            is_open = [name is None for name in self.loss_names]
            for index, array in enumerate(self._targets(given, shaped, self.loss_names)):
                if is_open[index]:
                    seen[index] = seen[index].joined(evidence_of(array, shaped.targets[index]))
            if all(each.is_final for each in itertools.compress(seen, is_open)):
                break
        self._seen = seen
        outputs = zip(self.loss_names, seen, shaped.targets, shaped.endings, strict=True)
        return [name or default_loss(each, targets, end) for name, each, targets, end in outputs]

    def tasks_for(self, pieces: Iterable[Arrays]) -> Tasks | None:
        """For data that comes in parts: tasks whose losses suit all of them, to pass as `like`.

        None if the losses are known, or there are no parts.
        """
        if None not in self.loss_names:
            return None
        parts = ((self._shaped_for(piece.inputs), piece.targets) for piece in pieces)
        if (first := next(parts, None)) is None:
            return None
        names = self._default_losses(itertools.chain([first], parts))
        return self._tasks(first[0], tuple(Term(name, name == "cross_entropy") for name in names))

    def take(
        self,
        samples: Arrays,
        like: Tasks | None = None,
        is_whole: bool = True,
        is_augmented: bool = False,
    ) -> Batch:
        """The losses of `like` apply, though they are not settled yet.

        Labels that were augmented, as by mixing, need not look like those that chose the loss.
        """
        inputs, given = self.interface.convert_inputs(samples.inputs), samples.targets
        shaped = self._shaped_for(inputs)
        names = (
            [term.loss for term in like.terms] if like else self._default_losses([(shaped, given)])
        )
        given = given or self._inputs_as_targets(inputs, shaped)
        taken, terms = [], []
        for index, array in enumerate(self._targets(given, shaped, names)):
            name, targets = names[index], shaped.targets[index]
            if not (self._is_named or shaped.predictions[index].squashing or is_augmented):
                earlier, ending = self._seen[index], shaped.endings[index]
                self._seen[index] = checked_evidence(name, earlier, array, targets, ending)
            taken.append(targets.take(array, name))
            terms.append(Term(name, taken[-1].dtype == np.int64))
        check_lengths(inputs + taken, self.interface.input_labels + self.interface.target_labels)
        if is_whole:
            self.interface.check_count(shaped.forward, len(inputs[0]))
        return Batch(inputs + taken, self._tasks(shaped, tuple(terms)))

    def _inputs_as_targets(self, inputs: list[Array], shaped: _Shaped) -> list[Array]:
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

    def adopt(self, batch: Batch) -> Batch:
        """A batch that another objective for the same model has taken."""
        shaped = self._shaped(batch.tasks.samples)
        return Batch(batch.arrays, self._tasks(shaped, batch.tasks.terms))

    def check_values(self, batch: Batch) -> None:
        """Name the first value that the runner would refuse."""
        for array, label in zip(batch.arrays, self.interface.input_labels, strict=False):
            arrays.check_finite(array, label)
        for array, targets in zip(batch.targets, batch.tasks.targets, strict=True):
            if array.dtype == np.int64:
                targets.check_range(array)
            else:
                arrays.check_finite(array, targets.label)

    def _tasks(self, shaped: _Shaped, terms: tuple[Term, ...]) -> Tasks:
        if terms not in shaped.tasks:
            shaped.tasks[terms] = self._build_tasks(shaped, terms)
        return shaped.tasks[terms]

    def _total(self, g: Builder, values: list[Tensor]) -> Tensor:
        """Each sample's loss, from the values for each output."""
        group, factors = self.interface.group_size, self.weighting.loss_weights
        parts = [g.mean(g.reshape(each, (group, each.size // group)), [1]) for each in values]
        return functools.reduce(g.add, map(g.affine, parts, factors) if factors else parts)

    def _build_tasks(self, shaped: _Shaped, terms: tuple[Term, ...]) -> Tasks:
        forward, group_size = shaped.forward.graph, self.interface.group_size
        g = Builder(forward.nodes)
        g.scope = "loss"
        self.weighting.check_losses([term.loss for term in terms])
        inputs, limits, plain, weighted = list(forward.inputs), {}, [], []
        for term, prediction, targets in zip(
            terms, shaped.predictions, shaped.targets, strict=True
        ):
            output = prediction.output
            rows = output.size // targets.classes
            if term.takes_indices:
                limits[len(inputs)] = targets.classes
                inputs.append(Tensor("labels", (rows, 1), INT32))
            elif term.loss == "cross_entropy":
                inputs.append(Tensor("labels", (rows, targets.classes)))
            else:
                inputs.append(Tensor("targets", output.shape))
            values = losses.LOSSES[term.loss](g, prediction, inputs[-1])
            if values.size % group_size:
                raise SettingsError(f"the loss {term.loss!r} must give values for each sample")
            if targets.sample != output.shape:
                losses.check_is_per_sample(term.loss, prediction)
            plain.append(values)
            weighted.append(
                self.weighting.in_training(
                    g, term.loss, prediction, inputs[-1], values, targets.classes
                )
            )

        graph = g.graph(inputs, [self._total(g, weighted)])
        if set(graph.tensors).isdisjoint(self._state.weights) and self._state.weights:
            raise SettingsError(
                "none of the selected weights affects the loss, so nothing would train"
            )
        scored = g.graph(inputs, [*forward.outputs, self._total(g, plain)])
        scoring = Task(graph, group_size, self._state, has_loss=True, index_limits=limits)
        return Tasks(
            shaped.samples,
            shaped.whole_forward,
            shaped.forward,
            terms,
            shaped.targets,
            train=replace(scoring, differentiates=True, update=self._update),
            evaluate=replace(scoring, graph=scored),
            predictions=shaped.predictions,
        )
