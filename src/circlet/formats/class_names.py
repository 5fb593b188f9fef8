"""The names of a classifier's classes, which a model file keeps in its metadata as a JSON list."""

import json
import logging
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from circlet.analysis.logits import score_count
from circlet.ir import Model
from circlet.ir.model import check_is_model
from circlet.support.errors import SettingsError

KEY = "circlet_class_names"

log = logging.getLogger("circlet")


def class_count(model: Model) -> int:
    """A single score stands for two classes, no and yes."""
    return max(score_count(model.graph), 2) if model.outputs else 0


def name_key(name: str) -> str:
    """Names that differ only in spaces, letter case or the encoding of accents are one."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def checked_names(names: Any, count: int | None) -> tuple[str, ...]:
    is_list = isinstance(names, Iterable) and not isinstance(names, str | bytes | dict)
    listed = tuple(names) if is_list else ()
    if not listed or not all(isinstance(name, str) and name.strip() for name in listed):
        raise SettingsError(f"class names must be a list of texts, not {names!r}")
    if len(set(map(name_key, listed))) < len(listed):
        raise SettingsError(f"the class names {', '.join(listed)} are not all different")
    if count is not None and len(listed) != count:
        raise SettingsError(f"got {len(listed)} class names for a model with {count} classes")
    return tuple(map(str, listed))


def with_class_names(model: Model, names: Iterable[str] | None) -> Model:
    """A model whose file will hold these names for its classes, or none."""
    check_is_model(model)
    checked = None if names is None else checked_names(names, class_count(model))
    return replace(model, card=model.card.with_class_names(checked))


def encode(names: tuple[str, ...]) -> str:
    return json.dumps(names)


def with_stored_names(model: Model, stored: str | bytes | None) -> Model:
    """Another tool may have changed the head and kept the entry, so a misfit is no error."""
    if stored is None:
        return model
    try:
        return with_class_names(model, json.loads(stored))
    except (ValueError, RecursionError, SettingsError):
        log.warning("The class names in %s do not fit it, and are left aside", model.label)
        return model
