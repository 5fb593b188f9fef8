"""Whether a detector and its data fit each other."""

import logging
from typing import Any

import numpy as np

from circlet.analysis.detector import candidate_scores, find_detector, require_detector
from circlet.analysis.tail import CANDIDATES_NAME, is_real, network_of
from circlet.data import Dataset
from circlet.data.answers import MARGIN, ODDS, best_places, confusion
from circlet.data.names import listed
from circlet.data.spool import read_rows, rows_per_chunk
from circlet.ir import Array, Model, Tensor
from circlet.ir.model import missing_weights
from circlet.ops import traits_of
from circlet.ops.boxes import overlaps
from circlet.runtime.arrays import describe_batch
from circlet.runtime.session import Session
from circlet.support.errors import DataError, UnsupportedError, setting
from circlet.training.detections import Suppressor

NEARLY_ALL = 0.95
PROBED_PICTURES, LEAST_OVERLAP, LEAST_SCORE = 32, 0.5, 0.25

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


def _found_as(data: Dataset, network: Model) -> Array:
    """[label, answer]: how often a true box is found, and as which class."""
    scores, part = candidate_scores(network.graph), data.for_evidence()
    assert scores
    x, y = np.asanyarray(part.x), np.asanyarray(part.y)
    session, pairs = Session(network, 1), [np.empty((0, 2), np.int64)]
    suppressor = None
    for row in range(0, len(x), len(x) // PROBED_PICTURES + 1):
        picture, truths = (read_rows(each, slice(row, row + 1)) for each in (x, y))
        table = session.run(picture)[0][0]
        suppressor = suppressor or Suppressor(scores, len(table))
        found, truths = suppressor.detections(table), truths[truths[..., 0] >= 0]
        fits = (overlaps(truths[:, 1:5], found.boxes) >= LEAST_OVERLAP) & (
            found.scores >= LEAST_SCORE
        )
        if (is_found := fits.any(1)).any():
            surest = found.classes[fits[is_found].argmax(1)]
            pairs.append(np.stack([truths[is_found, 0], surest], 1).astype(np.int64))
    labels, answers = np.concatenate(pairs).T
    return confusion(labels, answers, scores.classes)


def check_numbered_classes(data: Dataset, network: Model) -> None:
    """Boxes that have only numbers may count in another order than the model's names."""
    names, labels = network.class_names, data.label_origins
    if data.source != "boxes" or not names or not candidate_scores(network.graph):
        return
    are_numbers = labels and all(label.isdigit() and label not in names for label in labels)
    if not are_numbers or data.for_evidence().y is None:
        return
    if not (network.source and network.source.new_head) and not missing_weights(network.graph):
        counts = _found_as(data, network)
        places = best_places(counts)
        moved = np.flatnonzero(places != np.arange(len(places)))
        if counts[moved, places[moved]].sum() >= ODDS * counts[moved, moved].sum() + MARGIN:
            seen = (f"{n} as {names[places[n]]}" for n in moved if counts[n, places[n]])
            raise DataError(
                f"{data.path} only numbers its classes, and not in the model's order, which is "
                f"{listed(names)}: the model sees {listed(seen)}. Add the export's YAML file, or "
                "a classes.txt with a name on each line in the order of the numbers"
            )
    log.warning(
        "%s only numbers its classes, so they are taken in the model's order: %s. A classes.txt "
        "there can give another",
        data.path,
        listed(f"{number} is {name}" for number, name in enumerate(names)),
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
