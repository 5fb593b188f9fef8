"""An autoencoder's labels: they are no targets, but say which samples are anomalous."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from circlet.data.dataset import Dataset, Marks, Split, rows_where
from circlet.data.labels import gives_probabilities
from circlet.data.names import listed
from circlet.data.provenance import Provenance
from circlet.data.readers.named_arrays import as_text
from circlet.formats.class_names import name_key
from circlet.ir import Array, Model
from circlet.support.errors import DataError, SettingsError, setting

SURE_SIZE = 16
"""A model that gives back fewer values may well be a classifier with as many inputs as classes."""
SPARE_OUTPUTS = 4
"""For each label. No classifier has so many."""
NORMAL = ("normal", "ok", "good", "healthy", "nominal")
ANOMALOUS = ("anomaly", "anomalies", "anomalous", "abnormal", "outlier", "fault", "faulty", "bad")
NO, YES = ("0", "false", "no"), ("1", "true", "yes")

log = logging.getLogger("circlet")


def is_autoencoder(model: Model) -> bool:
    """Whether its one output could be a copy of its one input."""
    if len(model.inputs) != 1 or len(model.outputs) != 1 or model.class_names:
        return False
    given, taken = (
        [size for size in tensor.shape if size != 1] for tensor in (*model.inputs, *model.outputs)
    )
    is_flat = 1 in (len(given), len(taken)) and model.inputs[0].size == model.outputs[0].size
    is_real = all(t.dtype.kind == "f" or t.quantization for t in (*model.inputs, *model.outputs))
    return (given == taken or is_flat) and is_real and not gives_probabilities(model)


def is_anomaly_detector(model: Model) -> bool:
    """Whatever the data says."""
    if not is_autoencoder(model):
        return False
    return model.card.threshold is not None or model.outputs[0].size >= SURE_SIZE


def is_for_anomalies(data: Dataset, model: Model) -> bool:
    return is_autoencoder(model) and all(part.y is None for part in data.parts)


def _is_one_label(y: object) -> bool:
    if not isinstance(y, np.ndarray) or not y.ndim or y.size != len(y):
        return False
    return y.dtype.kind != "f" or bool(np.isfinite(y).all() and (y == np.rint(y)).all())


def _named(y: Array, class_names: Sequence[str] | None) -> tuple[list[str], Array]:
    """The labels that occur, and for each sample the index of its own."""
    is_text = y.dtype.kind in "US"
    values = as_text(y) if is_text else y.astype(np.int64)
    found, members = np.unique(values.ravel(), return_inverse=True)
    names = dict(enumerate(class_names or ()))
    return [name_key(str(names.get(each, each))) for each in found.tolist()], members


def _evident_normal(counts: dict[str, int], path: str) -> tuple[str, ...]:
    """Of two numbers, 0 is mostly the normal one, but not in all data sets."""
    if words := tuple(label for label in counts if label in NORMAL):
        return words
    if counts.keys() <= set(ANOMALOUS):
        return ()
    denials = tuple(label for label in counts if label in NO)
    are_most_denied = 2 * sum(counts[label] for label in denials) >= sum(counts.values())
    if counts.keys() <= {*NO, *YES} and are_most_denied:
        return denials
    raise DataError(
        f"{path} has the label(s) {listed(counts)}, but the model gives back values in the shape "
        f"of its input, like an autoencoder; say which are normal with {setting('normal', ...)}, "
        f"or leave them out with {setting('label', 'none')}"
    )


def _normal_labels(
    counts: dict[str, int], given: Sequence[str] | None, stored: Sequence[str], path: str
) -> tuple[str, ...]:
    if given is not None:
        labels = tuple(map(name_key, given))
        if not counts.keys() & set(labels):
            raise DataError(f"{path} has no label {listed(labels)}, but only {listed(counts)}")
        return labels
    is_known = counts.keys() & set(stored) or (counts.keys() <= set(YES) and set(stored) & set(NO))
    return tuple(stored) if is_known else _evident_normal(counts, path)


def _are_marks(labels: Collection[str], model: Model) -> bool:
    """Rather than classes, of a model that happens to have as many of those as inputs."""
    size = model.outputs[0].size
    if model.card.threshold is not None or model.card.input(0).normal_labels:
        return True
    if set(labels) <= {*NORMAL, *ANOMALOUS}:
        return size > len(labels)
    classes = max(len(labels), *(int(each) + 1 if each.isdecimal() else 0 for each in labels))
    return size >= max(SURE_SIZE, SPARE_OUTPUTS * classes)


def with_marks(data: Dataset, model: Model | None, normal: str | Sequence[str] | None) -> Dataset:
    """If the model is an autoencoder and each sample has a label, those become `marks`."""
    given = [normal] if isinstance(normal, str | int) else normal
    labelled = [part.y for part in data.parts if part.y is not None]
    is_suited = model and is_autoencoder(model) and labelled and all(map(_is_one_label, labelled))
    if not (model and is_suited and model.outputs[0].size > 1):
        if given is not None and not data.marks:
            raise SettingsError(
                f"{setting('normal')} is for an autoencoder and data with a label for each sample"
            )
        return data
    parts = [
        None if part is None or part.y is None else _named(np.asarray(part.y), data.class_names)
        for part in (data.train, data.test, data.validation)
    ]
    counts: dict[str, int] = {}
    for names, members in filter(None, parts):
        for name, count in zip(names, np.bincount(members).tolist(), strict=True):
            counts[name] = counts.get(name, 0) + count
    if not (given or _are_marks(counts, model)):
        return data
    card = data.card.input(0)
    stored = model.card.input(0).normal_labels or ()
    labels = _normal_labels(counts, given and list(map(str, given)), stored, data.path)
    if others := [label for label in counts if label not in (*labels, *ANOMALOUS)]:
        log.info(
            "Taking %s for anomalous; %s says what is normal",
            listed(others),
            setting("normal", ...),
        )
    marks = Marks(*(part and ~np.isin(part[0], labels)[part[1]] for part in parts))
    return replace(
        data.without_labels(),
        marks=marks,
        class_names=None,
        is_order_assumed=False,
        card=data.card.with_input(0, replace(card, normal_labels=labels or None)),
    )


def only_normal(data: Dataset) -> Dataset:
    """A part that has no normal samples is gone."""

    def kept(part: Split | None) -> Split | None:
        marks = data.marks_of(part)
        return part if marks is None else rows_where(part, ~marks)

    def following(provenance: Provenance | None, part: Split | None) -> Provenance | None:
        marks = data.marks_of(part)
        if provenance is None or marks is None:
            return provenance
        return provenance.read(np.flatnonzero(~marks))

    if data.train and (marks := data.marks_of(data.train)) is not None and marks.any():
        log.info("%s anomalous sample(s) do not train; they are only scored", f"{marks.sum():,}")
    return replace(
        data,
        train=data.for_training(),
        test=kept(data.test),
        validation=kept(data.validation),
        marks=None,
        provenance=following(data.provenance, data.train),
        validation_provenance=following(data.validation_provenance, data.for_validation()),
        test_provenance=following(data.test_provenance, data.for_testing()),
    )
