"""Where a Circle or TFLite file keeps the names of its classes."""

from circlet.formats import class_names
from circlet.formats.circle.document import document_of
from circlet.ir import Model

CLASS_NAMES = class_names.KEY.encode()


def stored_names(model: Model) -> bytes | None:
    if (document := document_of(model)) is None:
        return None
    entries = [entry for entry in document.root.metadata or () if entry.name == CLASS_NAMES]
    return document.buffers[entries[0].buffer].tobytes() if entries else None


def names_have_changed(model: Model) -> bool:
    if model.class_names is None:
        # Those of another signature were left aside, and have to stay.
        document = document_of(model)
        is_shared = document is not None and document.has_other_subgraphs
        return stored_names(model) is not None and not is_shared
    return class_names.encode(model.class_names).encode() != stored_names(model)
