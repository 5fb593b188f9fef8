"""All that it takes to rehearse the classes that are absent."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from circlet.analysis.logits import score_count
from circlet.data.samples import Arrays, Part
from circlet.data.spool import CHUNK_BYTES, spooled
from circlet.ir import FLOAT32, Array, Model, has_grid
from circlet.quant.rounding import rounded_model
from circlet.runtime.interface import Interface
from circlet.support.errors import BudgetError, UnsupportedError
from circlet.training.rehearsal.examples import Examples, pieces_of
from circlet.training.rehearsal.forgetting import Gauge
from circlet.training.rehearsal.scorer import Scorer, margins, softmax
from circlet.training.rehearsal.stand_ins import SCOUTS, CannotRehearse, Maker
from circlet.training.rehearsal.synthesis import STEPS

FREE_FLOPS, EPOCHS_OF_WORK = 1.6e11, 5
"""Synthesis may take the first, and besides as much as so many epochs on the user's data."""
FLOPS_PER_VALUE = 1500
"""What a step's Fourier transforms and other array work are worth, for each value of a sample."""
FEWEST_SAMPLES, MOST_SAMPLES = 128, 1200
FEWEST_PER_CLASS = 12
PROBE_SHARE = 0.4
MOST_WITNESSES = 128
WORKING_COPIES = 16
"""Of the samples that are being synthesized."""
USER_SHARE = 0.25
"""The least that the user's samples should make up of what is trained on."""


@dataclass(frozen=True, eq=False)
class Rehearsal:
    absent: tuple[int, ...]
    x: Array
    """Samples to train on, as real values in float32. Large ones lie in a temporary file."""
    y: Array
    """The original's probabilities for them, [sample, score], with zeros for any added class."""
    start: Model
    gauge: Gauge
    threads: int | None
    memory: int | None

    def joined(self, x: Any, y: Any) -> Part:
        """The user's samples, repeated if they are few, and then the rehearsed ones."""
        examples = Examples(self.start, x, y)
        repeats = round(len(self.x) * USER_SHARE / (1 - USER_SHARE) / len(examples))
        rows = np.tile(np.arange(len(examples)), max(repeats, 1))
        marks = examples.labels[rows, None] == np.arange(examples.classes)[-self.y.shape[1] :]
        inputs = spooled(itertools.chain(examples.pieces(rows), pieces_of(self.x)))
        targets = np.concatenate([marks.astype(FLOAT32), self.y])
        if not (isinstance(x, Arrays) and x.provenance):
            return inputs, targets
        provenance = x.provenance.read(rows).with_made_up(len(self.x))
        return Arrays([inputs], [targets], provenance=provenance), None

    def scorer(self, model: Model) -> Scorer:
        return Scorer(rounded_model(model), self.x.shape[1:], self.threads, self.memory)

    def forgotten(self, tuned: Model) -> float:
        """A cautious estimate of the points of accuracy that it has lost on the absent classes."""
        return self.gauge.lost(self.gauge.logits(self.scorer(tuned)))


def _old_classes(original: Model, examples: Examples) -> int:
    return min(max(score_count(original.graph), 2), examples.classes)


def _affordable(scorer: Scorer, examples: Examples, classes: int) -> int:
    model_flops = scorer.slope_flops()
    # A pass without the weights' gradients is two thirds of a training step.
    allowed = FREE_FLOPS + EPOCHS_OF_WORK * len(examples) * 1.5 * model_flops
    each = (STEPS + 1) * (model_flops + FLOPS_PER_VALUE * math.prod(examples.shape))
    count = int(allowed / each) - SCOUTS
    if count < max(FEWEST_SAMPLES, FEWEST_PER_CLASS * classes):
        raise CannotRehearse("making samples of them would take far longer than training")
    return min(count, MOST_SAMPLES)


def _check_input(model: Model) -> None:
    for each in model.inputs:
        if not (each.dtype == FLOAT32 or (has_grid(each) and each.quantization)):
            raise CannotRehearse("the model takes whole numbers, which have no gradient")
    if len(model.inputs) > 1:
        raise CannotRehearse("the model has several inputs")


def rehearse(
    original: Model,
    start: Model,
    x: Any,
    y: Any,
    absent: Sequence[int],
    *,
    seed: int = 0,
    threads: int | None = None,
    memory: int | None = None,
) -> Rehearsal:
    """`start` is the original, or that with added classes. Raises CannotRehearse if nothing can
    stand in for the `absent` ones."""
    _check_input(original)
    examples = Examples(start, x, y)
    if Interface(original).chunks_in((examples.shape,)) > 1:
        raise CannotRehearse("the samples are recordings of several chunks")
    old_classes = _old_classes(original, examples)
    if FEWEST_PER_CLASS * len(absent) > MOST_SAMPLES:
        raise CannotRehearse(f"at most {MOST_SAMPLES // FEWEST_PER_CLASS} classes can be rehearsed")
    try:
        scorer = Scorer(rounded_model(original), examples.shape, threads, memory)
        count = _affordable(scorer, examples, len(absent))
    except (UnsupportedError, BudgetError) as error:
        raise CannotRehearse(f"no gradient can be taken at the model's input: {error}") from None

    rows = examples.some_rows(MOST_WITNESSES, below=old_classes)
    witnesses = spooled(examples.pieces(rows))
    logits = scorer.logits(pieces_of(witnesses)) if len(rows) else np.empty((0, old_classes))
    piece_bytes = min(CHUNK_BYTES, memory // WORKING_COPIES) if memory else CHUNK_BYTES
    maker = Maker(scorer, examples, np.array(absent), seed, piece_bytes)
    lead = maker.typical_lead(margins(logits, examples.labels[rows]))
    numbers = np.split(np.arange(count), [round(PROBE_SHARE * count)])
    probes, taught = (maker.make(some, lead) for some in numbers)

    targets = np.zeros((len(taught.x), examples.classes), FLOAT32)
    targets[:, :old_classes] = softmax(taught.logits)
    targets = targets[:, -score_count(start.graph) :]
    gauge = Gauge(tuple(absent), probes, witnesses, logits)
    return Rehearsal(tuple(absent), taught.x, targets, start, gauge, threads, memory)
