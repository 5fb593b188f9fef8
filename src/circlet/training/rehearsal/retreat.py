"""Giving up as little of what a model has learned as it takes to keep the absent classes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from circlet.analysis.head import ClassConstant, find_head
from circlet.analysis.tail import network_of
from circlet.ir import FLOAT32, Array, Model
from circlet.ir.storage import real_values
from circlet.quant.rounding import rounded_model
from circlet.support.errors import UnsupportedError
from circlet.training.rehearsal.examples import Examples
from circlet.training.rehearsal.forgetting import LIMIT
from circlet.training.rehearsal.material import Rehearsal
from circlet.training.rehearsal.scorer import softmax

SHARES = (0.7, 0.5, 0.35, 0.2, 0.1)
"""Of the change that training made."""
SHARES_BESIDE_NEW_CLASSES = (0.5, 0.15, 0.0)
"""Of all but the added classes' own weights, which stay whole."""
HANDICAPS = (0.0, *np.geomspace(0.1, 30, 40))
"""What may be taken off the biases of the added classes."""
ROWS_TO_JUDGE_BY = 200


def _network(rehearsal: Rehearsal, model: Model) -> Model:
    """It ends where the one that was rehearsed does."""
    return network_of(model, [output.name for output in rehearsal.start.outputs])


def _head_constants(model: Model) -> list[ClassConstant]:
    try:
        constants = find_head(model, model.graph).constants
    except UnsupportedError:
        return []
    return [each for each in constants if each.weight.name in model.parameters]


def _blend(rehearsal: Rehearsal, tuned: Model, share: float, head: list[ClassConstant]) -> Model:
    """In the constants of `head`, the added classes keep all of their change."""
    axes = {each.weight.name: each.forms.get(each.weight) for each in head}
    added = slice(rehearsal.gauge.old_classes, None)
    weights = {}
    for name, weight in tuned.parameters.items():
        if name not in rehearsal.start.parameters:  # a factor of a new side branch
            weights[weight] = FLOAT32.type(share**0.5) * real_values(weight)
            continue
        if weight.blocks:
            continue
        old, new = real_values(rehearsal.start.parameters[name]), real_values(weight)
        if np.array_equal(old, new):
            continue
        weights[weight] = values = old + FLOAT32.type(share) * (new - old)
        if (axis := axes.get(name)) is not None:
            np.moveaxis(values, axis, 0)[added] = np.moveaxis(new, axis, 0)[added]
    return tuned.with_weights(weights)


def _blends(rehearsal: Rehearsal, tuned: Model, head: list[ClassConstant]) -> Iterator[Model]:
    yield tuned
    for share in SHARES:
        yield _blend(rehearsal, tuned, share, [])
    for share in SHARES_BESIDE_NEW_CLASSES if head else ():
        yield _blend(rehearsal, tuned, share, head)


def _handicapped(model: Model, bias: str, handicaps: Array) -> Model:
    weight = model.parameters[bias]
    return model.with_weights({weight: real_values(weight) - handicaps.reshape(weight.shape)})


def _logits(rehearsal: Rehearsal, model: Model, examples: Examples, rows: Array) -> list[Array]:
    scorer = rehearsal.scorer(_network(rehearsal, model))
    return [rehearsal.gauge.logits(scorer), scorer.logits(examples.pieces(rows))]


def retreat(
    rehearsal: Rehearsal, tuned: Model, x: Any, y: Any, limit: float = LIMIT
) -> Model | None:
    """The model between the start and `tuned` that is best on (x, y) and forgets at most `limit`.

    It is rounded as its file would be. Whether it has learned enough is for the caller to judge.
    """
    network = _network(rehearsal, tuned)
    examples = Examples(network, x, y)
    rows = examples.some_rows(ROWS_TO_JUDGE_BY)
    is_added = np.arange(examples.classes) >= rehearsal.gauge.old_classes
    head = _head_constants(network) if is_added.any() else []
    bias = head[-1].weight.name if head and head[-1].role == "bias" else None
    trials = np.outer(HANDICAPS if bias else [0], is_added).astype(FLOAT32)
    best, best_score = None, -1.0
    for model in _blends(rehearsal, tuned, head):
        probed, logits = _logits(rehearsal, model, examples, rows)
        passing = (each for each in trials if rehearsal.gauge.lost(probed - each) <= limit)
        if (handicaps := next(passing, None)) is None:
            continue
        score = softmax(logits - handicaps)[np.arange(len(rows)), examples.labels[rows]].mean()
        if score > best_score:
            changed = rounded_model(_handicapped(model, bias, handicaps) if bias else model)
            # Rounding or a clamp may keep a bias from doing what it should.
            if rehearsal.forgotten(_network(rehearsal, changed)) <= limit:
                best, best_score = changed, score
    return best
