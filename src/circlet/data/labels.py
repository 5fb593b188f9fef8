"""From labels that are names to class indices, in an order that lasts."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.data.archives import as_text
from circlet.data.dataset import Dataset, Split
from circlet.data.label_checks import check_assumed_order, check_not_autoencoder
from circlet.data.names import listed
from circlet.errors import DataError, SettingsError
from circlet.formats.class_names import checked_names, class_count, name_key
from circlet.ir import Array, Model

INDEX = re.compile(r"[0-9]{1,9}")

log = logging.getLogger("circlet")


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
    free = [index for index, name in enumerate(known) if name == str(index) and name not in used]
    if len(new) > len(free):
        raise DataError(
            f"{path} has the label {new[len(free)]!r}, but the classes are {listed(known)}; to "
            "learn more, use --add-classes, or to start afresh, --classes"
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
            f"classes; use --classes {len(found)}, or name all of its own with --class-names"
        )
    if is_assumed:
        source = "The model names no classes" if count else "No model was given to name the classes"
        log.warning(
            "%s, so they are sorted: %s. --class-names gives another order", source, listed(found)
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
                "use --classes"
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
