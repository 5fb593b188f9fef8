"""The card in an ONNX file's properties, or in the files beside it."""

from onnx import ModelProto

from circlet.formats.cards import entry, properties
from circlet.ir import Model


def _properties(proto: ModelProto) -> dict[str, str]:
    """Protobuf gives bytes for a string that is not UTF-8."""
    pairs = [(each.key, each.value) for each in proto.metadata_props]
    return {key: value for key, value in pairs if isinstance(key, str) and isinstance(value, str)}


def with_stored_card(model: Model) -> Model:
    assert model.source is not None
    proto = model.source.document.proto
    found = {each.key: each.value for each in proto.metadata_props}
    problems: list[str] = []
    stated = properties.read(model, _properties(proto), problems)
    # A save leaves the files beside it alone, so they say nothing of a model with an entry.
    if entry.KEY not in found:
        stated = entry.merged(stated, properties.read_beside(model, problems))
    return entry.resolved(model, stated, found.get(entry.KEY), found.get(entry.NAMES_KEY), problems)


def store_card(proto: ModelProto, model: Model, is_trained: bool) -> None:
    """A mere copy keeps its properties, but takes in what the files beside it said."""
    old = _properties(proto)
    new = properties.updated(model, old)
    stated = properties.read(model, new, [])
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
