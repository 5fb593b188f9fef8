"""The card in an ONNX file's properties, or in the files beside it."""

import logging
from dataclasses import replace

from circlet.formats.cards import entry, properties
from circlet.formats.class_names import class_count
from circlet.formats.onnx import labels
from circlet.formats.onnx.messages import ModelProto
from circlet.ir import Card, Model

log = logging.getLogger("circlet")


def _properties(proto: ModelProto) -> dict[str, str]:
    """Protobuf gives bytes for a string that is not UTF-8."""
    pairs = [(each.key, each.value) for each in proto.metadata_props]
    return {key: value for key, value in pairs if isinstance(key, str) and isinstance(value, str)}


def _stated(model: Model, proto: ModelProto, found: dict[str, str], problems: list[str]) -> Card:
    """Names in the properties go before the labels that the graph gives."""
    card = properties.read(model, found, problems)
    return card if card.class_names else card.with_class_names(_labels(model, proto))


def _labels(model: Model, proto: ModelProto) -> tuple[str, ...] | None:
    has_lists = any(labels.label_lists(proto.graph))
    return labels.stated_labels(proto.graph, class_count(model)) if has_lists else None


def _store_labels(proto: ModelProto, model: Model) -> None:
    """A new head's classes get their names only from the data."""
    names = model.class_names
    if not names or len(set(names)) < len(names):
        return
    labels.write_labels(proto, len(names), names)
    if any(each.read() != list(names) for each in labels.label_lists(proto.graph)):
        log.warning("The file's labels are numbers, so it gives each class as its place, from 0")


def with_stored_card(model: Model) -> Model:
    assert model.source is not None
    proto = model.source.document.proto
    found = {each.key: each.value for each in proto.metadata_props}
    problems: list[str] = []
    stated = _stated(model, proto, _properties(proto), problems)
    model = replace(model, source=replace(model.source, gives_labels=bool(_labels(model, proto))))
    # A save leaves the files beside it alone, so they say nothing of a model with an entry.
    if entry.KEY not in found:
        stated = entry.merged(stated, properties.read_beside(model, problems))
    return entry.resolved(model, stated, found.get(entry.KEY), found.get(entry.NAMES_KEY), problems)


def store_card(proto: ModelProto, model: Model, is_trained: bool) -> None:
    """A mere copy keeps its properties, but takes in what the files beside it said."""
    if model.source and model.source.new_head == "replaced":
        _store_labels(proto, model)
    old = _properties(proto)
    new = properties.updated(model, old)
    stated = _stated(model, proto, new, [])
    has_entry = entry.KEY in old or entry.NAMES_KEY in old
    is_outdated = entry.has_changed(model) or (is_trained and new != old)
    if not is_outdated and (has_entry or stated == model.card):
        return
    new.pop(entry.NAMES_KEY, None)
    overrides = properties.has_hugging_face_ends(model)
    if text := entry.encode(model, stated, new.pop(entry.KEY, None), overrides=overrides):
        new[entry.KEY] = text
    for index, each in reversed(list(enumerate(proto.metadata_props))):
        if each.key in (entry.KEY, entry.NAMES_KEY) or (each.key in old and each.key not in new):
            del proto.metadata_props[index]
        elif each.key in old and new[each.key] != old[each.key]:
            each.value = new[each.key]
    if text:
        proto.metadata_props.add(key=entry.KEY, value=text)
