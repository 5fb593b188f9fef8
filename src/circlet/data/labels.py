"""Labels as class indices, and checks that they suit the model."""

import contextlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.analysis.logits import with_logits
from circlet.data.dataset import Dataset, Split
from circlet.data.names import listed
from circlet.data.readers.named_arrays import as_text
from circlet.data.spool import read_rows
from circlet.formats.class_names import checked_names, class_count, name_key
from circlet.ir import Array, Model
from circlet.runtime.session import Session
from circlet.support.errors import CircletError, DataError, SettingsError, setting

FEWEST_PROBED, MOST_PROBED = 30, 128
TELLING_ACCURACY = 0.85
SMALLEST_AUTOENCODER = 16

INDEX = re.compile(r"[0-9]{1,9}")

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
            "the shape of its input, like an autoencoder; leave them out with "
            f"{setting('label', 'none')}"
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
            f"{','.join(likely)} rather than the alphabet's; give the order with "
            f"{setting('class_names', ...)}"
        )
        if len(names) > 2:  # with two, an unrelated model often seems so
            raise DataError(f"{data.path}: {doubt}")
        log.warning("Beware: %s", doubt)


def _is_text(y: object) -> bool:
    return isinstance(y, np.ndarray) and y.dtype.kind in "US"


def _are_numbers(names: Sequence[str] | None) -> bool:
    """Such as 10, 20 and 30, which labels then mean instead of indices."""
    if not names or not all(map(INDEX.fullmatch, names)):
        return False
    return list(map(int, names)) != list(range(len(names)))


def _as_names(part: Split) -> Split:
    is_whole = isinstance(part.y, np.ndarray) and part.y.dtype.kind == "i"
    return Split(part.x, np.asarray(part.y).astype(str)) if is_whole else part


def _placed(found: Sequence[str], known: Sequence[str], path: str) -> tuple[str, ...]:
    """The known names, with new ones in the places that have only their index for a name."""
    names, keys = list(known), set(map(name_key, known))
    new = [name for name in found if name_key(name) not in keys]
    used = set(map(name_key, found))
    uses = Counter(map(name_key, known))
    if shared := [name for name in found if uses[name_key(name)] > 1]:
        raise DataError(
            f"{path} has the label {shared[0]!r}, which names several of the model's classes; use "
            f"indices for labels, or start afresh with {setting('classes', ...)}"
        )
    free = [index for index, name in enumerate(known) if name == str(index) and name not in used]
    if len(new) > len(free):
        raise DataError(
            f"{path} has the label {new[len(free)]!r}, but the classes are {listed(known)}; to "
            f"learn more, use {setting('add_classes', ...)}, or to start afresh, "
            f"{setting('classes', ...)}"
        )
    for index, name in zip(free, new, strict=False):
        names[index] = name
    return tuple(names)


def _from_text(data: Dataset, known: tuple[str, ...] | None, count: int | None) -> Dataset:
    labels = [as_text(np.asarray(p.y)) for p in data.parts if _is_text(p.y)]
    spellings = [text for each in labels for text in np.unique(each).tolist()]
    by_key = {name_key(text): text.strip() for text in reversed(spellings)}
    found = [by_key[key] for key in sorted(by_key)]
    if "" in found:
        raise DataError(f"{data.path} has an empty label")
    is_named = by_key.keys() <= set(map(name_key, known or ())) or _are_numbers(known)
    are_indices = all(map(INDEX.fullmatch, found))
    if are_indices and not known and count == len(found) <= max(map(int, found)):
        found, are_indices = sorted(found, key=int), False  # such as the folders 1, 2 and 3
    if are_indices and not is_named:
        indices, names, is_assumed = {key: int(key) for key in by_key}, known, False
    else:
        is_assumed = known is None
        names = tuple(found) if known is None else _placed(found, known, data.path)
        indices = {name_key(name): index for index, name in enumerate(names)}
    if is_assumed and count not in (None, len(found)):
        raise DataError(
            f"{data.path} has {len(found)} labels ({listed(found)}), but the model has {count} "
            f"classes; use {setting('classes', len(found))}, or name all of its own with "
            f"{setting('class_names', ...)}"
        )
    if is_assumed:
        source = "The model names no classes" if count else "No model was given to name the classes"
        log.warning(
            "%s, so they are sorted: %s. %s gives another order",
            source,
            listed(found),
            setting("class_names", ...),
        )

    def numbered(part: Split) -> Split:
        if not _is_text(part.y):
            return part
        texts, members = np.unique(as_text(np.asarray(part.y)), return_inverse=True)
        table = np.array([indices[name_key(text)] for text in texts], np.int64)
        return Split(part.x, table[members].reshape(np.asarray(part.y).shape))

    return replace(data.mapped(numbered), class_names=names, is_order_assumed=is_assumed)


def _renumbered(data: Dataset, own: tuple[str, ...], known: tuple[str, ...]) -> Dataset:
    """Indices into the file's own list of names become indices into the model's."""
    names = _placed(own, known, data.path)
    keys = list(map(name_key, names))
    table: Array = np.array([keys.index(name_key(name)) for name in own])

    def moved(part: Split) -> Split:
        if part.y is None:
            return part
        y = np.asarray(part.y)
        if y.size != len(y) or not np.isin(y, range(len(own))).all():
            raise DataError(
                f"{data.path} lists its classes in another order than the model, so its labels "
                f"must be indices from 0 to {len(own) - 1}"
            )
        return Split(part.x, table[y.astype(np.int64)])

    is_same = np.array_equal(table, range(len(own)))
    return replace(data if is_same else data.mapped(moved), class_names=names)


def _with_indices(data: Dataset, known: tuple[str, ...] | None, count: int | None) -> Dataset:
    """`known` and `count` are the model's names and number of classes."""
    own = data.class_names
    if own and (len(set(map(name_key, own))) < len(own) or not all(map(str.strip, own))):
        own = None
    usable = own if own and count in (None, len(own)) else None
    if data.are_labels_typed and _are_numbers(known):
        data = data.mapped(_as_names)
    if any(_is_text(part.y) for part in data.parts):
        return _from_text(data, known or usable, count)
    if own and known:
        return _renumbered(data, own, known)
    return replace(data, class_names=known or usable)


def known_names(model: Model | None, given: Sequence[str] | None) -> tuple[str, ...] | None:
    """Given names may rename the model's classes, but not move them."""
    stored = model.class_names if model else None
    if given is None:
        return stored
    names = checked_names(given, class_count(model) if model else None)
    places = {name_key(name): index for index, name in enumerate(names)}
    for index, name in enumerate(stored or ()):
        if name != str(index) and places.get(name_key(name), index) != index:
            raise SettingsError(
                f"the model's classes are {listed(stored or ())}, in that order; to start afresh, "
                f"use {setting('classes', ...)}"
            )
    return names


def with_classes(data: Dataset, model: Model | None, known: tuple[str, ...] | None) -> Dataset:
    """With class indices for labels."""
    data = _with_indices(data, known, class_count(model) if model else None)
    if model:
        check_not_autoencoder(data, model)
    if data.is_order_assumed:
        check_assumed_order(data, model)
    return data
