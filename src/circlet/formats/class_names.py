"""The names of a model's classes."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from circlet.analysis.detector import find_detector, object_classes
from circlet.analysis.logits import endings, score_count
from circlet.analysis.tail import without_tail
from circlet.ir import Model
from circlet.ir.model import check_is_model
from circlet.support.errors import SettingsError, setting

BACKGROUNDS = ("background", "__background__", "_background_", "bg", "???", "")
"""What lists of labels call a detector's."""


def class_count(model: Model) -> int:
    """A single score stands for two classes, no and yes. A detector's background is none."""
    if objects := object_classes(model):
        return objects
    return max(score_count(model.graph), 2) if model.outputs else 0


def name_key(name: str) -> str:
    """Names that differ only in spaces, letter case or the encoding of accents are one."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def checked_names(names: Any, count: int | None, own: Sequence[str] = ()) -> tuple[str, ...]:
    """Only the names that the model has already, its `own`, may repeat: ImageNet has two cranes."""
    is_list = isinstance(names, Iterable) and not isinstance(names, str | bytes | dict)
    listed = tuple(names) if is_list else ()
    if not listed or not all(isinstance(name, str) and name.strip() for name in listed):
        raise SettingsError(f"class names must be a list of texts, not {names!r}")
    uses = Counter(map(name_key, listed))
    new = [name for name, old in zip_longest(listed, own[: len(listed)]) if name != old]
    if any(uses[name_key(name)] > 1 for name in new):
        raise SettingsError(f"the class names {', '.join(listed)} are not all different")
    if count is not None and len(listed) != count:
        new_head = setting("classes", len(listed), python="circlet.replace_head")
        raise SettingsError(
            f"got {len(listed)} class names for a model with {count} classes; if they are to "
            f"replace its own, use {new_head}"
        )
    return tuple(map(str, listed))


def with_class_names(model: Model, names: Iterable[str] | None) -> Model:
    """A model whose file will hold these names for its classes, or none."""
    check_is_model(model)
    own = model.class_names or ()
    checked = None if names is None else checked_names(names, class_count(model), own)
    return replace(model, card=model.card.with_class_names(checked))


def background_in(listed: Sequence[str]) -> list[str]:
    """The first name of a detector's list, if it is no object's."""
    return [name for name in listed[:1] if name_key(name) in BACKGROUNDS]


def fitting_names(
    model: Model, listed: Sequence[str], where: str, problems: list[str]
) -> tuple[str, ...] | None:
    """From another tool's list, which has a name for each score, and may repeat or omit some."""
    count = class_count(model)
    if find_detector(model.graph):
        listed = listed[1:] if len(listed) == count + 1 and background_in(listed) else listed
    elif len(listed) == 1 and count == 2 and score_count(model.graph) == 1:
        graph = without_tail(model.graph)
        if endings(graph)[graph.outputs[0]] != "squashed":
            return None  # it may name a quantity
        listed = ["", *listed]
    if len(listed) != count:
        problems.append(
            f"the {len(listed):,} names in {where}, which do not fit its {count:,} classes"
        )
        return None
    names = tuple(name.strip() or str(index) for index, name in enumerate(listed))
    return None if names == tuple(map(str, range(count))) else names


def names_of_scores(model: Model) -> list[str]:
    """For another tool's list. A single score is that of the second class. A detector's
    background is left out."""
    names = list(model.class_names or map(str, range(class_count(model))))
    return names if find_detector(model.graph) else names[-score_count(model.graph) :]
