"""Circlet's own entry: the whole card as versioned JSON, and its rank among the other forms."""

import json
import logging
import math
import zlib
from collections.abc import Iterator
from dataclasses import asdict, is_dataclass, replace
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from circlet.formats.class_names import class_count
from circlet.ir import Card, InputCard, Model, Scaling
from circlet.ir.card import can_scale
from circlet.support import limits
from circlet.support.errors import UnsupportedError

KEY = "circlet_card"
NAMES_KEY = "circlet_class_names"
"""Where release 0.1 kept the class names, as a JSON list."""
VERSION = 1

DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
"""What JSON of the wrong make raises."""

Text = str | bytes

log = logging.getLogger("circlet")


def checked_scaling(scale: Any, mean: Any, std: Any) -> Scaling:
    """From three lists of numbers. Raises one of DAMAGE."""
    parts = (scale, mean, std)
    if not all(isinstance(number, int | float) for part in parts for number in part):
        raise TypeError(parts)
    if not (can_scale(scale, True) and can_scale(mean, False) and can_scale(std, True)):
        raise ValueError(parts)
    if len({len(part) for part in parts} - {1}) > 1:
        raise ValueError(parts)
    return Scaling(*(tuple(map(float, part)) for part in parts))


def _as_kind(kind: Any, value: Any) -> Any:
    """Plain data as the type that a card declares, so that a new field needs nothing here."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None else _as_kind(arguments[0], value)
    if kind is Scaling:
        return checked_scaling(**value)
    if isinstance(kind, type) and is_dataclass(kind):
        kinds = get_type_hints(kind)
        return kind(**{name: _as_kind(kinds[name], each) for name, each in value.items()})
    if origin is tuple and isinstance(value, list):
        return tuple(_as_kind(arguments[0], each) for each in value)
    if kind is float and isinstance(value, int | float):
        if not math.isfinite(value):
            raise ValueError(value)
        return float(value)
    if value in arguments if origin is Literal else type(value) is kind:
        return value
    raise TypeError(value)


def _check_sizes(card: InputCard) -> None:
    sizes = (card.window, card.hop, card.sample_rate, card.max_tokens, *(card.size or ()))
    if any(size is not None and size <= 0 for size in sizes):
        raise ValueError(sizes)


def _known(card: InputCard) -> dict[str, Any]:
    return {name: value for name, value in asdict(card).items() if value is not None}


def as_plain(card: Card) -> dict[str, Any]:
    plain = {"class_names": card.class_names, "inputs": [_known(each) for each in card.inputs]}
    return plain if card.threshold is None else plain | {"threshold": card.threshold}


def _facts(card: Card) -> Iterator[tuple[int | None, str, Any]]:
    """Each thing that a card knows: the input that it is about, if any, its field and its value."""
    if card.class_names:
        yield None, "class_names", card.class_names
    if card.threshold is not None:
        yield None, "threshold", card.threshold
    for index, each in enumerate(card.inputs):
        yield from ((index, name, value) for name, value in vars(each).items() if value is not None)


def _with_fact(card: Card, index: int | None, name: str, value: Any) -> Card:
    if index is None:
        return replace(card, **{name: value})
    return card.with_input(index, replace(card.input(index), **{name: value}))


def _digest(*fact: Any) -> int:
    return zlib.crc32(json.dumps(fact, default=asdict).encode())


def merged(*cards: Card) -> Card:
    """Each fact from the first card that knows it."""
    result = Card()
    for card in reversed(cards):
        for fact in _facts(card):
            result = _with_fact(result, *fact)
    return result


def _subgraphs(stored: Text | None, label: str) -> dict[str, Any]:
    if stored is None:
        return {}
    limits.check_json_size(len(stored), f"the card of {label}")
    content = json.loads(stored)
    if content["version"] > VERSION:
        raise UnsupportedError(
            f"{label} says how to read its data in a card of version {content['version']}, and "
            f"this Circlet knows only version {VERSION}; upgrade Circlet"
        )
    return dict(content["subgraphs"].items())


def encode(
    model: Model, stated: Card, old: Text | None, subgraph: int = 0, overrides: bool = False
) -> str | None:
    """`stated` is what the file's other forms will say. The cards of other subgraphs stay.

    An empty card is stored only if it `overrides` something else that a load would find.
    """
    try:
        cards = _subgraphs(old, model.label)
    except DAMAGE:
        cards = {}
    cards.pop(str(subgraph), None)
    if overrides or model.card != Card() or stated != Card():
        seen = [_digest(*fact) for fact in _facts(stated)]
        cards[str(subgraph)] = as_plain(model.card) | {"seen": seen}
    if not cards:
        return None
    content = {"version": VERSION, "subgraphs": cards}
    return json.dumps(content, separators=(",", ":"), default=float)


def _own_card(
    model: Model, stored: Text | None, subgraph: int, problems: list[str]
) -> tuple[Card, set[int]] | None:
    try:
        if (plain := _subgraphs(stored, model.label).get(str(subgraph))) is None:
            return None
        seen = set(plain.pop("seen"))
        if len(plain["inputs"]) > len(model.inputs):
            problems.append("its card, which is for a model with more inputs")
            return None
        card = _as_kind(Card, plain)
        for each in card.inputs:
            _check_sizes(each)
    except DAMAGE:
        problems.append("its card, which is damaged; say how its data is read with flags")
        return None
    # Another tool may have changed the head and kept the entry.
    if card.class_names is not None and len(card.class_names) != class_count(model):
        problems.append("the class names in its card, which do not fit it")
        return card.with_class_names(None), seen
    return card, seen


def _released_names(model: Model, stored: Text, problems: list[str]) -> tuple[str, ...] | None:
    limits.check_json_size(len(stored), f"the list of classes in {model.label}")
    try:
        names: tuple[str, ...] = _as_kind(tuple[str, ...], json.loads(stored))
    except DAMAGE:
        names = ()
    if not names or len(names) != class_count(model):
        problems.append("its class names, which do not fit it")
        return None
    return names


def resolved(
    model: Model,
    stated: Card,
    stored: Text | None,
    released: Text | None,
    problems: list[str],
    subgraph: int | None = None,
) -> Model:
    """The model with the card of its file. `subgraph` is given for a file that has several.

    The entry notes what the other forms said when it was written. What they say differently now,
    another tool has changed since, and that counts. In all else the entry does.
    """
    own = _own_card(model, stored, subgraph or 0, problems)
    card, seen = own or (Card(), set())
    for fact in _facts(stated):
        if _digest(*fact) not in seen:
            before, card = card, _with_fact(card, *fact)
            if own and card != before:
                what = fact[1].replace("_", " ")
                log.info("Using the %s that another tool has put in %s", what, model.label)
    # That release left all other forms as they were. A save removes its entry, unless it may be
    # another subgraph's.
    if released is not None and (own is None or subgraph is None):
        card = card.with_class_names(_released_names(model, released, problems) or card.class_names)
    for problem in problems:
        log.warning("Left aside in %s: %s", model.label, problem)
    assert model.source is not None
    return replace(model, card=card, source=replace(model.source, card=card))


def has_changed(model: Model) -> bool:
    """Whether the file that the model came from would describe it wrongly."""
    source = model.source
    return source is None or source.new_head is not None or model.card != source.card
