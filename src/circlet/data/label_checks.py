"""Whether labels mean to a model what they seem to."""

import contextlib
import logging

import numpy as np

from circlet.data.dataset import Dataset
from circlet.data.spool import read_rows
from circlet.errors import CircletError, DataError
from circlet.ir import Array, Model
from circlet.runtime.logits import with_logits
from circlet.runtime.session import Session

FEWEST_PROBED, MOST_PROBED = 30, 128
TELLING_ACCURACY = 0.85
SMALLEST_AUTOENCODER = 16

log = logging.getLogger("circlet")


def gives_probabilities(model: Model) -> bool:
    return bool(with_logits(model.graph)[1])


def _indices(data: Dataset) -> Array | None:
    y = data.parts[0].y
    is_index = isinstance(y, np.ndarray) and y.dtype.kind in "iu" and y.ndim and y.size == len(y)
    return np.ravel(y) if y is not None and is_index and len(y) else None


def check_not_autoencoder(data: Dataset, model: Model) -> None:
    """Labels such as normal and faulty would make classes of its first two outputs."""
    y, shapes = _indices(data), [tensor.shape for tensor in model.outputs]
    if y is None or len(shapes) != 1 or shapes != [tensor.shape for tensor in model.inputs]:
        return
    size = model.outputs[0].size
    if size >= max(SMALLEST_AUTOENCODER, 4 * (int(y.max()) + 1)) and not gives_probabilities(model):
        raise DataError(
            f"{data.path} has labels up to {y.max()}, but the model gives back {size:,} values in "
            "the shape of its input, like an autoencoder; leave them out with --label none"
        )


def _answers(data: Dataset, model: Model, rows: Array) -> Array | None:
    x = data.parts[0].x
    with contextlib.suppress(CircletError, IndexError):  # whatever takes the data will say why
        inputs = [read_rows(array, rows) for array in (x if isinstance(x, list) else [x])]
        scores = Session(model, threads=1).run(*inputs)[0]
        return np.asarray(scores.reshape(len(rows), -1).argmax(1))
    return None


def _order_by_answers(data: Dataset, model: Model, names: tuple[str, ...]) -> tuple[str, ...]:
    """The order in which the model gets nearly all samples right, if there is one."""
    y = _indices(data)
    if y is None or len(y) < FEWEST_PROBED:
        return names
    rows = np.sort(np.random.default_rng(0).permutation(len(y))[:MOST_PROBED])
    answers, labels = _answers(data, model, rows), y[rows]
    if answers is None:
        return names
    places = [np.bincount(answers[labels == i], minlength=1).argmax() for i in range(len(names))]
    is_order = sorted(places) == list(range(len(names)))
    if not is_order or np.mean(np.take(places, labels) == answers) < TELLING_ACCURACY:
        return names
    return tuple(names[index] for index in np.argsort(places))


def check_assumed_order(data: Dataset, model: Model | None) -> None:
    """Training in another order than the firmware's would swap the outputs, and score well."""
    names = data.class_names or ()
    likely = _order_by_answers(data, model, names) if model else names
    if likely != names:
        doubt = (
            f"the model does not name its classes, and its answers suggest the order "
            f"{','.join(likely)} rather than the alphabet's; give the order with --class-names"
        )
        if len(names) > 2:  # with two, an unrelated model often seems so
            raise DataError(f"{data.path}: {doubt}")
        log.warning("Beware: %s", doubt)
