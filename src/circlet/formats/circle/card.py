"""The card in a file's metadata entries and in the archive that ends it."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from circlet.analysis.label_tables import label_lookups, looked_up_labels
from circlet.formats.cards import entry, metadata_tables, model_metadata, properties
from circlet.formats.cards.metadata_tables import Table
from circlet.formats.circle.archive import appended_files
from circlet.formats.circle.document import Document, document_of
from circlet.formats.class_names import class_count
from circlet.ir import Card, Model
from circlet.support.errors import ModelError, UnsupportedError

ONNX_PREFIX = "onnx/"
LARGEST_METADATA = 16 << 20
KEYS = (entry.KEY, entry.NAMES_KEY, model_metadata.KEY)

log = logging.getLogger("circlet")


def _decoded(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def encoded(text: str | bytes) -> bytes:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def _labels(model: Model) -> tuple[str, ...] | None:
    has_lookups = bool(label_lookups(model.graph))
    return looked_up_labels(model.graph, class_count(model)) if has_lookups else None


@dataclass
class Records:
    """The metadata entries and appended files that may hold a part of the card, by name."""

    entries: dict[str, bytes] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    def metadata(self, problems: list[str]) -> Table | None:
        if (content := self.entries.get(model_metadata.KEY)) is None:
            return None
        if len(content) > LARGEST_METADATA:
            raise UnsupportedError(
                f"the Model Metadata has {len(content):,} bytes; the limit is {LARGEST_METADATA:,}"
            )
        try:
            return metadata_tables.unpack(content)
        except ModelError as error:
            problems.append(str(error))
            return None

    def onnx_properties(self) -> dict[str, str]:
        return {
            name.removeprefix(ONNX_PREFIX): _decoded(value)
            for name, value in self.entries.items()
            if name.startswith(ONNX_PREFIX)
        }

    def ultralytics_files(self) -> dict[str, tuple[dict[str, Any], properties.Spelling]]:
        texts = {
            name: self.files[name].decode("utf-8-sig", "replace")
            for name in properties.ULTRALYTICS_FILES
            if name in self.files
        }
        found = {name: properties.parsed(text) for name, text in texts.items()}
        return {name: each for name, each in found.items() if isinstance(each[0], dict)}

    def stated(self, model: Model, subgraph: int, problems: list[str]) -> Card:
        """What the forms of other tools say."""
        cards = []
        if root := self.metadata(problems):
            cards.append(model_metadata.read(model, root, subgraph, self.files, problems))
        if subgraph == 0:
            others = [values for values, _ in self.ultralytics_files().values()]
            others.append(self.onnx_properties())
            cards += [properties.read(model, values, problems) for values in others]
        card = entry.merged(*cards)
        return card if card.class_names else card.with_class_names(_labels(model))


def _entries(document: Document) -> dict[str, bytes]:
    buffers: dict[str, Any] = {}
    for record in document.root.metadata or ():
        name = _decoded(record.name or b"")
        is_property = name.lower() in (ONNX_PREFIX + key for key in properties.KEYS)
        if is_property or name in KEYS:
            buffers.setdefault(name, document.buffers[record.buffer])
    return {name: b"" if data is None else data.tobytes() for name, data in buffers.items()}


def _subgraph(model: Model) -> int:
    document = document_of(model)
    return document.main if document else 0


def with_stored_card(model: Model) -> Model:
    document = document_of(model)
    assert document is not None
    if model.source and _labels(model):
        model = replace(model, source=replace(model.source, gives_labels=True))
    records = Records(_entries(document))
    problems: list[str] = []
    labels = model_metadata.label_file(model, records.metadata([]) or {}, document.main)
    records.files = appended_files(
        document.content, problems, {labels or "", *properties.ULTRALYTICS_FILES}
    )
    return entry.resolved(
        model,
        records.stated(model, document.main, problems),
        records.entries.get(entry.KEY),
        records.entries.get(entry.NAMES_KEY),
        problems,
        document.main if document.has_other_subgraphs else None,
    )


def has_model_metadata(model: Model) -> bool:
    """Whether the file's maker described its ends for MediaPipe and the Task Library."""
    document = document_of(model)
    records = Records(_entries(document) if document else {})
    is_own = model_metadata.is_own(records.metadata([]) or {})
    return model_metadata.KEY in records.entries and not is_own


def source_records(model: Model) -> Records:
    """An ONNX file's properties become entries. Exporters keep class names and licences there."""
    if document := document_of(model):
        return Records(_entries(document), appended_files(document.content, []))
    if model.source is None or model.source.format != "onnx":
        return Records()
    proto = model.source.document.proto
    found = {each.key: each.value for each in proto.metadata_props if each.key not in KEYS}
    if proto.doc_string:
        found.setdefault("doc_string", proto.doc_string)
    return Records({ONNX_PREFIX + _decoded(encoded(k)): encoded(v) for k, v in found.items()})


def _update_properties(model: Model, records: Records) -> None:
    old = records.onnx_properties()
    new = properties.updated(model, old)
    for name in old:
        if name in new:
            records.entries[ONNX_PREFIX + name] = encoded(new[name])
        else:
            del records.entries[ONNX_PREFIX + name]
    for name, (values, spelled) in records.ultralytics_files().items():
        if (changed := properties.updated(model, values)) != values:
            records.files[name] = spelled(changed).encode(errors="backslashreplace")


def _update_metadata(model: Model, records: Records, may_add: bool) -> None:
    old = root = records.metadata([])
    if old and model_metadata.is_own(old) and not model_metadata.suits_mediapipe(model):
        del records.entries[model_metadata.KEY]
        for name in metadata_tables.file_names(old):
            records.files.pop(name, None)
        return
    if may_add and model_metadata.KEY not in records.entries:
        root = model_metadata.for_image_classifier()
    if root is None:
        return
    root, records.files = model_metadata.updated(model, root, _subgraph(model), records.files)
    if root != old:
        if metadata_tables.NEWER in root:
            raise UnsupportedError(
                f"the Model Metadata of {model.label} has fields newer than Circlet knows, which "
                "storing other classes or pixels would lose"
            )
        records.entries[model_metadata.KEY] = metadata_tables.pack(root)


def _with_true_forms(model: Model, old: Records, may_add: bool) -> Records:
    new = Records(dict(old.entries), dict(old.files))
    if _subgraph(model) == 0:
        _update_properties(model, new)
    _update_metadata(model, new, may_add)
    return new


def has_stale_forms(model: Model) -> bool:
    """As release 0.1 left the labels of a model with a new head."""
    if model.card == Card():
        return False
    old = source_records(model)
    return _with_true_forms(model, old, may_add=False) != old


def _warn_of_losses(model: Model, old: Records, new: Records) -> None:
    if old.metadata([]) is None:
        return
    if model_metadata.KEY not in new.entries:
        log.info("Left out the Model Metadata, as MediaPipe cannot use this model any more")
        return
    assert model.source is not None
    for index, (tensor, picture) in enumerate(zip(model.inputs, model.card.inputs, strict=False)):
        is_new = picture != model.source.card.input(index)
        if is_new and (obstacle := model_metadata.obstacle(tensor, picture)):
            log.warning("MediaPipe cannot feed %r as it was trained: it %s", tensor.name, obstacle)


def updated_records(model: Model, old: Records, format_name: str) -> Records:
    """What a file that is encoded anew holds in the place of the source's records."""
    document, subgraph = document_of(model), _subgraph(model)
    is_shared = document is not None and document.has_other_subgraphs
    may_add = format_name == "tflite" and not is_shared and model_metadata.suits_mediapipe(model)
    new = _with_true_forms(model, old, may_add)
    _warn_of_losses(model, old, new)
    if document and new == old and not entry.has_changed(model):
        return new
    if not is_shared:
        new.entries.pop(entry.NAMES_KEY, None)
    stated = new.stated(model, subgraph, [])
    overrides = entry.NAMES_KEY in new.entries
    if text := entry.encode(model, stated, new.entries.pop(entry.KEY, None), subgraph, overrides):
        new.entries[entry.KEY] = text.encode()
    return new
