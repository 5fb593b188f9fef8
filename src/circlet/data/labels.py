"""Labels as class indices, and checks that they suit the model."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from circlet.analysis.logits import with_logits
from circlet.data.answers import (
    Probe,
    are_places_clear,
    best_places,
    confusion,
    learned_classes,
    shows_skill,
)
from circlet.data.dataset import IGNORED, Dataset, Split
from circlet.data.mask_classes import class_table, pixel_counts
from circlet.data.names import listed
from circlet.data.readers.named_arrays import as_text
from circlet.data.spool import chunks_of, converted
from circlet.formats.class_names import checked_names, class_count, name_key
from circlet.ir import Array, Model
from circlet.support.errors import DataError, SettingsError, setting

INDEX = re.compile(r"[0-9]{1,9}")

log = logging.getLogger("circlet")


def gives_probabilities(model: Model) -> bool:
    return bool(with_logits(model.graph)[1])


def _has_new_head(data: Dataset, model: Model) -> bool:
    if data.source == "boxes":  # a detector has many class layers, where others have one head
        return bool(model.source and model.source.new_head)
    return not learned_classes(model).any()


def in_models_order(data: Dataset, model: Model | None) -> Dataset:
    """For names that were only sorted. The inputs must be scaled by now.

    Training in another order than the firmware's would swap the outputs, and score well.
    """
    if not data.is_order_assumed:
        return data
    names = data.class_names or ()
    former = model.source.card.class_names if model and model.source else None
    if former and sorted(map(name_key, former)) == sorted(map(name_key, names)):
        log.info("The classes keep the order that the model had: %s", listed(former))
        return _renumbered(replace(data, is_order_assumed=False), names, former)
    if not model or _has_new_head(data, model):
        source = "The model's head is new" if model else "No model was given to name the classes"
        advice = f"{setting('class_names', ...)} gives another order"
        log.warning("%s, so the classes are sorted: %s. %s", source, listed(names), advice)
        return data
    probe = Probe.of(data, model)
    answers = probe.answers() if probe else None
    if probe and answers is not None:
        counts = confusion(probe.labels, answers, len(names))
        places = best_places(counts)
        is_right = places[probe.labels] == answers
        if shows_skill(probe.labels, is_right) and are_places_clear(counts, places):
            known = tuple(names[index] for index in np.argsort(places))
            log.info(
                "The model's answers show the order of its classes, with %.0f%% right: %s",
                100 * is_right.mean(),
                listed(known),
            )
            return replace(_renumbered(data, names, known), is_order_assumed=False)
    if all(map(INDEX.fullmatch, names)):  # numbers have an order of their own
        log.info("Taking the classes in the order of their numbers: %s", listed(names))
        return data
    raise DataError(
        f"{model.label} does not name its classes, and its answers do not show which is which of "
        f"{listed(names)}; list them in its order, with any new ones last, in "
        f"{setting('class_names', ...)}, or start afresh with {setting('classes', len(names))}"
    )


def _is_text(y: object) -> bool:
    return isinstance(y, np.ndarray) and y.dtype.kind in "US"


def _are_numbers(names: Sequence[str] | None) -> bool:
    """Such as 10, 20 and 30, which labels then mean instead of indices."""
    if not names or not all(INDEX.fullmatch(name.removeprefix("-")) for name in names):
        return False
    return list(map(int, names)) != list(range(len(names)))


def _as_names(part: Split) -> Split:
    is_whole = isinstance(part.y, np.ndarray) and part.y.dtype.kind == "i"
    return Split(part.x, np.asarray(part.y).astype(str)) if is_whole else part


def _with_looked_up(data: Dataset, known: Sequence[str], gives_labels: bool) -> Dataset:
    """For a model that gives numbers of its own for labels, arrays hold those, if they can.

    For any other, they hold the numbers that name its classes only if they cannot be indices."""
    given = [part.y for part in data.parts if part.y is not None]
    arrays = [y for y in given if isinstance(y, np.ndarray) and y.dtype.kind in "iuf" and y.ndim]
    if data.class_names or not given or len(arrays) < len(given):
        return data
    if any(
        y.size != len(y) and (y.dtype.kind == "f" or y.shape[1:] == (len(known),)) for y in arrays
    ):
        return data  # one-hot rows, or probabilities
    found = set(np.unique(np.concatenate([np.unique(y) for y in arrays])).tolist()) - {IGNORED}
    are_whole = all(float(each).is_integer() for each in found)
    fit_indices, fit_names = found <= set(range(len(known))), found <= set(map(int, known))
    are_names = (fit_names or not fit_indices) if gives_labels else (fit_names and not fit_indices)
    # Names that are the indices in another order could never be told from them.
    could_be_told = set(map(int, known)) != set(range(len(known)))
    if found and fit_names and not are_names and could_be_told and not data.are_labels_typed:
        raise DataError(
            f"the labels of {data.path} could be indices from 0, or names of the classes "
            f"({listed(known)}); give the names as text, as with y.astype(str)"
        )
    if not (are_names and are_whole):
        return data

    def named(part: Split) -> Split:
        return part if part.y is None else _as_names(Split(part.x, np.asarray(part.y, np.int64)))

    return data.mapped(named)


def _synonyms(name: str) -> set[str]:
    """Real lists give several for a class, as in "tench, Tinca tinca"."""
    return {name_key(each.replace("_", " ")) for each in (name, *name.split(","))}


def _places_among(known: Sequence[str], found: Sequence[str], path: str) -> dict[str, int | None]:
    """By the exact spelling, else by any. Real lists also repeat names."""
    exact, alike, loose = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, name in enumerate(known):
        exact[name].append(index)
        alike[name_key(name)].append(index)
        for synonym in _synonyms(name):
            loose[synonym].append(index)
    numbers = {str(i): [i] for each in loose.values() if len(each) > 1 for i in each}
    places: dict[str, int | None] = {}
    for name in found:
        key = name_key(name)
        matches = exact[name] or alike[key] or loose[key.replace("_", " ")] or numbers.get(name, [])
        # A class that was just added has only its index for a name, which an old one may have too.
        matches = [index for index in matches if known[index] != str(index)] or matches
        if len(matches) > 1:
            raise DataError(
                f"{path} has the label {name!r}, which could be any of the model's classes "
                f"{listed(matches)}; use the right one of those numbers in its place"
            )
        places[name] = matches[0] if matches else None
    return places


def _placed(
    found: Sequence[str], known: Sequence[str], data: Dataset
) -> tuple[tuple[str, ...], list[int]]:
    """The known names with new ones in the places that have only their index, and each's place."""
    names, places = list(known), _places_among(known, found, data.path)
    taken = set(places.values())
    free = (index for index, name in enumerate(known) if name == str(index) and index not in taken)
    indices = []
    for name, place in places.items():
        index = next(free, None) if place is None else place
        if index is None:
            raise DataError(
                f"{data.origin_of(name)} has the label {name!r}, but the classes are "
                f"{listed(known)}; to learn more, use {setting('add_classes', ...)}, or to start "
                f"afresh, {setting('classes', ...)}"
            )
        names[index] = name if place is None else names[index]
        indices.append(index)
    return tuple(names), indices


def _from_text(
    data: Dataset, known: tuple[str, ...] | None, count: int | None, head: str = "classes"
) -> Dataset:
    labels = [as_text(np.asarray(p.y)) for p in data.parts if _is_text(p.y)]
    spellings = [text for each in labels for text in np.unique(each).tolist()]
    by_key = {name_key(text): text.strip() for text in reversed(spellings)}
    if str(IGNORED) not in (known or ()):
        by_key.pop(str(IGNORED), None)
    found = [by_key[key] for key in sorted(by_key)]
    if not found and spellings:
        raise DataError(f"every label of {data.path} is one to ignore")
    if "" in found:
        raise DataError(f"{data.origin_of('')} has an empty label")
    is_named = by_key.keys() <= set(map(name_key, known or ())) or _are_numbers(known)
    are_indices = all(map(INDEX.fullmatch, found))
    if are_indices and not known and count == len(found) <= max(map(int, found)):
        found, are_indices = sorted(found, key=int), False  # such as the folders 1, 2 and 3
    are_indices = are_indices and not is_named
    is_assumed = known is None and not are_indices
    if are_indices:
        names, places = known, list(map(int, found))
    elif known is None:
        names, places = tuple(found), list(range(len(found)))
    else:
        names, places = _placed(found, known, data)
    indices = dict(zip(map(name_key, found), places, strict=True))
    indices.setdefault(str(IGNORED), IGNORED)
    if is_assumed and count not in (None, len(found)):
        raise DataError(
            f"{data.path} has {len(found)} labels ({listed(found)}), but the model has {count} "
            f"classes; use {setting(head, len(found))}, or name all of its own with "
            f"{setting('class_names', ...)}"
        )

    def numbered(part: Split) -> Split:
        if not _is_text(part.y):
            return part
        texts, members = np.unique(as_text(np.asarray(part.y)), return_inverse=True)
        table = np.array([indices[name_key(text)] for text in texts], np.int64)
        return Split(part.x, table[members].reshape(np.asarray(part.y).shape))

    return replace(data.mapped(numbered), class_names=names, is_order_assumed=is_assumed)


def _with_box_classes(part: Split, places: Array) -> Split:
    def moved(boxes: Array) -> Array:
        boxes = np.array(boxes)
        classes = boxes[..., 0]
        classes[classes >= 0] = places[classes[classes >= 0].astype(np.int64)]
        return boxes

    return part if part.y is None else part._replace(y=converted(part.y, moved))


def _box_classes(data: Dataset) -> list[int]:
    """Those that some box has."""
    found: set[float] = set()
    for y in (part.y for part in data.parts if isinstance(part.y, np.ndarray)):
        for boxes in chunks_of(y):
            found.update(np.unique(boxes[..., 0]).tolist())
    return sorted(int(each) for each in found if each >= 0)


def _with_box_indices(data: Dataset, known: tuple[str, ...] | None, count: int | None) -> Dataset:
    """The classes that the boxes have are numbered as if each were one sample's label."""
    used = _box_classes(data)
    if not used:
        return replace(data, class_names=known, is_order_assumed=False)
    own = data.class_names
    labels = tuple(own[index] if own else str(index) for index in used)
    if own and not known and (not data.is_order_assumed or count == 1):
        # A list may also name classes that no box has, and the model lacks.
        fitting = (names for names in (own, labels) if count in (None, len(names)))
        known = next(fitting, None)
    as_labels = Split(np.empty(0), np.array(labels))
    stand_in = Dataset(data.path, as_labels, None, label_origins=data.label_origins)
    numbered = _from_text(stand_in, known, count)
    places = np.full(used[-1] + 1, -1)
    places[used] = numbered.parts[0].y
    if count is not None and places.max() >= count:
        origin = data.origin_of(str(places.max()))
        raise DataError(
            f"{origin} has a box of the class {places.max()}, but the model's classes are 0 to "
            f"{count - 1}; use {setting('classes', int(places.max()) + 1)}"
        )
    data = data.mapped(partial(_with_box_classes, places=places))
    return replace(
        data, class_names=numbered.class_names, is_order_assumed=numbered.is_order_assumed
    )


def _with_mask_indices(
    data: Dataset, known: tuple[str, ...] | None, count: int, ignore_label: int | None
) -> Dataset:
    """If both the data and the model name their classes, those go by name."""
    own, counts = data.class_names, pixel_counts(data.parts)
    table = class_table(data, counts, len(own) if own and known else count, ignore_label)
    used = np.flatnonzero((counts > 0) & (table != IGNORED))
    if not len(used) and any(part.y is not None for part in data.parts):
        raise DataError(f"every pixel in the masks of {data.path} is one to ignore")
    names = known or (own if own and len(own) == count else None)
    if own and known:
        labels, members = np.unique(table[used], return_inverse=True)
        origins = {own[table[number]]: data.origin_of(str(number)) for number in used}
        found = [own[label] for label in labels]
        names, places = _placed(found, known, replace(data, label_origins=origins))
        table[used] = np.array(places)[members]

    def moved(masks: Array) -> Array:
        return np.where(masks < 0, masks, table[masks.clip(min=0)]).astype(masks.dtype)

    def numbered(part: Split) -> Split:
        return part if part.y is None else part._replace(y=converted(part.y, moved))

    is_same = (table == np.arange(len(table)))[counts > 0].all()
    return replace(data if is_same else data.mapped(numbered), class_names=names)


def _renumbered(data: Dataset, own: tuple[str, ...], known: tuple[str, ...]) -> Dataset:
    """Indices into the file's own list of names become indices into the model's."""
    names, places = _placed(own, known, data)
    table: Array = np.array(places)

    def moved(part: Split) -> Split:
        if part.y is None:
            return part
        if data.source == "boxes":
            return _with_box_classes(part, table)
        y = np.asarray(part.y)
        if y.size != len(y) or not np.isin(y, [IGNORED, *range(len(own))]).all():
            raise DataError(
                f"{data.path} lists its classes in another order than the model, so its labels "
                f"must be indices from 0 to {len(own) - 1}"
            )
        return Split(part.x, np.where(y == IGNORED, IGNORED, table[y.astype(np.int64).clip(min=0)]))

    is_same = np.array_equal(table, range(len(own)))
    return replace(data if is_same else data.mapped(moved), class_names=names)


def _with_indices(
    data: Dataset, known: tuple[str, ...] | None, count: int | None, head: str = "classes"
) -> Dataset:
    """`known` and `count` are the model's names and number of classes, and `head` is the setting
    that gives it another number."""
    own = data.class_names
    if own and (len(set(map(name_key, own))) < len(own) or not all(map(str.strip, own))):
        own = None
    usable = own if own and count in (None, len(own)) else None
    if data.are_labels_typed and _are_numbers(known):
        data = data.mapped(_as_names)
    if any(_is_text(part.y) for part in data.parts):
        return _from_text(data, known or usable, count, head)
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


def _marked(part: Split, ignore_label: int) -> Split:
    """With IGNORED for that label, where each sample has one, so that it becomes no class."""
    y = part.y
    if not isinstance(y, np.ndarray) or not y.ndim or y.size != len(y):
        return part
    if _is_text(y):
        y = as_text(y)
        return Split(part.x, np.where(np.char.strip(y) == str(ignore_label), str(IGNORED), y))
    if y.dtype.kind not in "iu":
        return part
    return Split(part.x, np.where(y == ignore_label, IGNORED, y.astype(np.int64)))


def _check_answers_once(data: Dataset, model: Model) -> None:
    """An encoder without a head gives features for each token, which only look like classes."""
    labels = [np.asarray(part.y) for part in data.parts if part.y is not None]
    output = model.outputs[0]
    if labels and output.rank > 2 and output.shape[1] > 1:
        count = len(set(map(name_key, np.unique(as_text(np.concatenate(labels))).tolist())))
        raise DataError(
            f"{data.path} has a label for each text, but {model.label} answers for each token; "
            f"give it a head for the {count} labels with {setting('add_head', count)}"
        )


def with_indices(
    data: Dataset,
    model: Model | None,
    known: tuple[str, ...] | None,
    ignore_label: int | None = None,
) -> Dataset:
    """With class indices for labels. Names that nothing puts in order are sorted.

    An `ignore_label` among the model's indices means that class, so it is numbered like any other.
    """
    count = class_count(model) if model else None
    if model and data.source == "text":
        _check_answers_once(data, model)
    if data.source == "boxes":
        return _with_box_indices(data, known, count)
    if data.source == "masks" and count:
        return _with_mask_indices(data, known, count, ignore_label)
    if ignore_label is not None and ignore_label not in range(max(count or 0, 2)):
        data = data.mapped(partial(_marked, ignore_label=ignore_label))
    if known and model and _are_numbers(known):
        data = _with_looked_up(data, known, bool(model.source and model.source.gives_labels))
    is_added = model and model.source and model.source.new_head == "added"
    return _with_indices(data, known, count, "add_head" if is_added else "classes")
