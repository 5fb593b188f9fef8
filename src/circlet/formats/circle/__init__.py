"""Circle and TFLite, which share all but a few details of one schema."""

from dataclasses import replace

from circlet.formats.cards import entry
from circlet.formats.circle.adaptation import adapt, as_written
from circlet.formats.circle.card import has_stale_forms, with_stored_card
from circlet.formats.circle.document import document_of, signatures_of
from circlet.formats.circle.flatbuffer import find_unknown_fields
from circlet.formats.circle.flow import has_outgrown_flow
from circlet.formats.circle.patch import find_updates, patch_weights, shared_constants
from circlet.formats.circle.prefix import with_new_card
from circlet.formats.circle.reader import read
from circlet.formats.circle.writer import STRUCTURE_TABLES, tensor_table, write
from circlet.formats.one.circle_plus import stored_settings
from circlet.formats.pieces import Pieces
from circlet.ir import Model, Tensor
from circlet.quant.rounding import rounded_model
from circlet.support.errors import CheckpointError

__all__ = [
    "can_gain_tensors",
    "encode",
    "encode_in_pieces",
    "is_too_new_to_rewrite",
    "numbered_tensors",
    "read",
    "shared_with_other_subgraphs",
    "signatures_of",
    "with_stored_card",
]


def encode(model: Model, format_name: str) -> bytes:
    return encode_in_pieces(model, format_name).joined()


def encode_in_pieces(model: Model, format_name: str) -> Pieces:
    """The file's bytes. Where only weights changed, everything else stays as it was."""
    model = rounded_model(model)
    graph, source, document = model.graph, model.source, document_of(model)
    updates = find_updates(document, graph) if document else {}
    if document and has_outgrown_flow(document, model, updates):
        model = replace(model, restructured=True)
    is_same_file = source and source.format == format_name and not model.restructured
    has_new_card = entry.has_changed(model) or bool(updates and has_stale_forms(model))
    if document and is_same_file and stored_settings(model) == document.settings:
        may_patch = not has_new_card or is_too_new_to_rewrite(model)
        patched = patch_weights(document, updates) if may_patch else None
        if patched and has_new_card:
            patched = with_new_card(model, document, patched, format_name)
        if patched:
            return patched
    return write(as_written(model, format_name, updates), format_name, updates)


def can_gain_tensors(model: Model) -> bool:
    """Whether it is from a Circle or TFLite file that would lose nothing by being written anew."""
    document = document_of(model)
    if document is None or model.restructured:
        return document is not None
    has_tables = any(entry.name in STRUCTURE_TABLES for entry in document.root.metadata or ())
    has_calls = document.has_inlined or document.flow is not None
    return not (has_tables or has_calls or find_unknown_fields(document.content))


def is_too_new_to_rewrite(model: Model) -> bool:
    document = document_of(model)
    return document is not None and bool(find_unknown_fields(document.content))


def shared_with_other_subgraphs(model: Model) -> set[Tensor]:
    document = document_of(model)
    return shared_constants(document, model.graph) if document else set()


def numbered_tensors(model: Model) -> dict[Tensor, int]:
    """Every tensor of the model's Circle file, with its index there."""
    if model.source and document_of(model) is None:
        raise CheckpointError(
            f"ONE's checkpoints belong to a Circle file; convert {model.label}, and train that"
        )
    return {tensor: index for index, tensor in enumerate(tensor_table(adapt(model, "circle")))}
