"""Whether a detector and its data fit each other."""

import logging
from typing import Any

import numpy as np

from circlet.analysis.detector import candidate_scores, find_detector, require_detector
from circlet.analysis.tail import CANDIDATES_NAME, is_real, network_of
from circlet.data import Dataset
from circlet.data.spool import read_rows, rows_per_chunk
from circlet.ir import Array, Model, Tensor
from circlet.ir.model import missing_weights
from circlet.ops import traits_of
from circlet.runtime.arrays import describe_batch
from circlet.runtime.session import Session
from circlet.support.errors import DataError, UnsupportedError, setting

NEARLY_ALL = 0.95

log = logging.getLogger("circlet")


def check_learns_from_boxes(model: Model) -> None:
    """In a blank picture, a softmax gives nearly all to its background."""
    scores = require_detector(model.graph, model.label).scores
    if scores.scoring != "softmax" or missing_weights(model.graph):
        return
    blank = np.zeros(model.inputs[0].shape, np.float32)
    (table,) = Session(network_of(model, [CANDIDATES_NAME]), 1).run(blank)
    logits = table[0, :, 4:].astype(np.float64)
    shares = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True)).mean(0)
    if shares[-1] > NEARLY_ALL:
        raise UnsupportedError(
            f"{model.label} cannot learn from boxes: it gives a blank picture its last class "
            "everywhere, so that is its background, and Circlet needs the background first"
        )


def note_crowded_pictures(data: Dataset, network: Model) -> None:
    """The file's limit is in the shapes of its outputs, on which its application relies."""
    scores = candidate_scores(network.graph)
    if data.source != "boxes" or not (scores and scores.suppression.is_in_file):
        return
    most, crowded = scores.suppression.most, 0
    for y in (np.asarray(part.y) for part in data.parts if part.y is not None):
        stride = rows_per_chunk(y)
        for start in range(0, len(y), stride):
            objects = (read_rows(y, slice(start, start + stride))[..., 0] >= 0).sum(1)
            crowded += int(np.count_nonzero(objects > most))
    if crowded:
        log.warning(
            "The model's file gives at most %d objects, and %s of the pictures have more. It "
            "learns from all of them, but the scores count the rest as missed",
            most,
            f"{crowded:,}",
        )


def _fits(target: Array, output: Tensor) -> bool:
    """With the output's values, or with a class index in the place of one axis."""
    size = int(np.prod(target.shape[1:]))
    whole = output.size // output.shape[0]
    is_open = any(output.unknown_axes)
    return is_open or any(size * each == whole for each in (1, *output.shape[1:]))


def _is_detector(model: Model, network: Model) -> bool:
    tail = (traits_of(node.op) for node in set(model.graph.nodes) - set(network.graph.nodes))
    suppresses = any(traits.shortlists and not traits.works_along for traits in tail)
    return suppresses or find_detector(model.graph) is not None


def check_anchor_targets(y: Any, source: str, model: Model) -> None:
    """Arrays are targets for each anchor, unless the loss says that they are boxes."""
    network, targets = network_of(model), y if isinstance(y, list) else [y]
    if not all(isinstance(target, np.ndarray) for target in targets):
        return
    outputs = [tensor for tensor in network.outputs if is_real(tensor)]
    if not all(tensor.rank > 2 and tensor.size for tensor in outputs):
        return
    fits = len(targets) == len(outputs) and all(map(_fits, targets, outputs))
    if fits or not _is_detector(model, network):
        return
    wanted = " and ".join(f"{describe_batch(t.shape[1:])} for {t.name!r}" for t in outputs)
    given = " and ".join(str(np.shape(target)) for target in targets)
    raise DataError(
        f"{model.label} is a detector, and the labels of {source} are {given}. If they list "
        "each picture's objects, as a class and then left, top, right and bottom in fractions of "
        f"the picture, add {setting('loss', 'detection')}. Else it needs targets for each anchor: "
        f"{wanted}; name the arrays in that order with {setting('label', ...)}"
    )
