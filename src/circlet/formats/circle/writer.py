"""Encoding a graph anew, carrying over all else that its source file held."""

import copy
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.formats.circle import block_weights, schema, versions
from circlet.formats.circle.archive import with_archive
from circlet.formats.circle.card import Records, encoded, source_records, updated_records
from circlet.formats.circle.control import CALLS
from circlet.formats.circle.document import (
    Document,
    TensorOrigin,
    document_of,
    indices,
    renumbered_signatures,
    text,
)
from circlet.formats.circle.encoder import Encoder, intermediates, pack
from circlet.formats.circle.flatbuffer import find_unknown_fields, is_channels_first
from circlet.formats.circle.patch import Updates
from circlet.formats.circle.while_loops import SUBGRAPHS
from circlet.formats.one import circle_plus
from circlet.formats.one.circle_plus import stored_settings
from circlet.formats.pieces import IDENTIFIERS, Pieces
from circlet.ir import Array, Graph, Model, Tensor
from circlet.ir.model import missing_weights
from circlet.support.errors import UnsupportedError

log = logging.getLogger("circlet")

# Metadata that describes particular operators and tensor sizes.
STRUCTURE_TABLES = {
    b"ONE_source_table",
    b"ONE_op_table",
    b"ONE_execution_plan_table",
    b"OfflineMemoryAllocation",
}


def _source_index(tensor: Tensor, document: Document | None) -> int | None:
    origin = tensor.origin
    if document and isinstance(origin, TensorOrigin) and origin.subgraph == document.main:
        return origin.index
    return None


def tensor_table(model: Model) -> list[Tensor]:
    """The tensors to write, in their old order, which other tools' files refer to."""
    graph, document = model.graph, document_of(model)
    tensors = [*graph.tensors, *(t for node in graph.nodes for t in intermediates(node, document))]
    if document and not model.restructured:
        present = {_source_index(tensor, document) for tensor in tensors}
        tensors += [t for i, t in enumerate(document.main_tensors()) if i not in present]
    elif document and missing_weights(graph):
        # The weights file still has those that a rewrite found unused, and must still bind.
        names = {tensor.name for tensor in tensors}
        tensors += [t for t in document.main_tensors() if t.is_offline and t.name not in names]

    def position(tensor: Tensor) -> float:
        index = _source_index(tensor, document)
        return math.inf if index is None else index

    return sorted(dict.fromkeys(tensors), key=position)


def _subgraph(
    encoder: Encoder,
    graph: Graph,
    tensors: Sequence[Tensor],
    is_renumbered: bool,
    all_records: list[Any],
) -> Any:
    """The subgraphs of its new loops are appended to `all_records`."""
    listed = {tensor: block_weights.listed_tensors(tensor, encoder.document) for tensor in tensors}
    tensors = list(dict.fromkeys([*tensors, *(t for each in listed.values() for t in each)]))
    positions = {tensor: index for index, tensor in enumerate(tensors)}
    record = schema.new_record("SubGraph")
    record.name = "main"
    record.tensors = [encoder.tensor(tensor, is_renumbered) for tensor in tensors]
    for tensor, its_own in listed.items():
        if its_own:
            places = [positions[each] for each in its_own]
            block_weights.renumber(record.tensors[positions[tensor]], places)
    record.operators = [encoder.operator(node, positions, record.tensors) for node in graph.nodes]
    record.inputs = [positions[tensor] for tensor in graph.inputs]
    record.outputs = [positions[tensor] for tensor in graph.outputs]
    for node, operator in zip(graph.nodes, record.operators, strict=True):
        if SUBGRAPHS in node.attrs:
            _add_loop(encoder, node.attrs[SUBGRAPHS], operator, all_records)
    return record


def _add_loop(encoder: Encoder, graphs: Sequence[Graph], operator: Any, records: list[Any]) -> None:
    cond, body = (_subgraph(encoder, graph, graph.tensors, True, records) for graph in graphs)
    cond.name, body.name = f"while_cond_{len(records)}", f"while_body_{len(records)}"
    numbers = {"cond_subgraph_index": len(records), "body_subgraph_index": len(records) + 1}
    operator.builtinOptions = schema.options_from("WhileOptions", numbers)
    operator.builtinOptionsType = schema.OPTIONS_TAGS["WhileOptions"]
    records += [cond, body]


def _other_subgraph(encoder: Encoder, source: Any, number: int, updates: Updates) -> Any:
    record = schema.new_record("SubGraph")
    record.tensors = [
        encoder.source_tensor(tensor, updates.get((number, index)))
        for index, tensor in enumerate(source.tensors or ())
    ]
    record.operators = [
        encoder.source_operator(operator, number, record.tensors)
        for operator in source.operators or ()
    ]
    record.inputs, record.outputs = source.inputs, source.outputs
    return record


def _staying(document: Document, graph: Graph) -> list[Any]:
    """The file's subgraphs; or only the first, if nothing calls the others any more."""
    is_calling = any(node.op in CALLS and SUBGRAPHS not in node.attrs for node in graph.nodes)
    sources: list[Any] = document.root.subgraphs
    return sources if document.has_other_subgraphs or is_calling else sources[:1]


def _subgraphs(
    encoder: Encoder, document: Document, sources: list[Any], main: Any, updates: Updates
) -> list[Any]:
    records = []
    for number, source in enumerate(sources):
        is_main = number == document.main
        record = main if is_main else _other_subgraph(encoder, source, number, updates)
        record.name = source.name
        records.append(record)
    return records


def _operator_versions(codes: list[Any]) -> set[tuple[str, int]]:
    return {(schema.OPERATOR_NAMES.get(schema.operator_code(c), ""), c.version) for c in codes}


def _runtime_version(encoder: Encoder, document: Document, buffer: int) -> Array | None:
    stated, operators = document.buffers[buffer], _operator_versions(encoder.code_records())
    if stated is None or operators == _operator_versions(document.root.operatorCodes or []):
        return stated
    return np.frombuffer(versions.oldest_release(operators, stated.tobytes()), np.uint8)


def _metadata(encoder: Encoder, model: Model, before: Records, after: Records) -> list[Any]:
    document, settings = encoder.document, stored_settings(model)
    is_new = settings != (document.settings if document else None)
    if document and document.main != 0 and is_new:
        raise UnsupportedError(
            f"Circle+ settings describe the first subgraph, not signature {document.signature!r}"
        )
    if document and (document.has_inlined or document.resources or document.flow) and settings:
        is_new = True  # the file had its operators in another order, or its composites whole
    old = (document.root.metadata if document else None) or []
    stale = [e.name for e in old if model.restructured and e.name in STRUCTURE_TABLES]
    if stale:
        log.info("Left out, as they describe the old graph: %s", ", ".join(map(text, stale)))
    if is_new:
        stale.append(circle_plus.METADATA_NAME)
    carried = before.entries if document else {}
    replaced = [name for name, value in carried.items() if after.entries.get(name) != value]
    stale += map(encoded, replaced)
    entries = [copy.copy(entry) for entry in old if entry.name not in stale]
    for entry in entries:
        if document and entry.name == versions.METADATA_NAME:
            entry.buffer = encoder.buffer(_runtime_version(encoder, document, entry.buffer))
        else:
            entry.buffer = encoder.source_buffer(entry.buffer)
    added = {
        encoded(name): each for name, each in after.entries.items() if carried.get(name) != each
    }
    if is_new and settings:
        added[circle_plus.METADATA_NAME] = circle_plus.encode_table(settings)
    for name, payload in added.items():
        entry = schema.new_record("Metadata")
        entry.name, entry.buffer = name, encoder.buffer(np.frombuffer(payload, np.uint8))
        entries.append(entry)
    return entries


def write(model: Model, format_name: str, updates: Updates) -> Pieces:
    document = document_of(model)
    if document and (unknown := find_unknown_fields(document.content)):
        raise UnsupportedError(
            f"{model.label} has fields newer than Circlet knows (in {', '.join(unknown)}), which "
            "rewriting it would lose; only new weights and a new card can be saved to it, in its "
            "own format"
        )
    if document and document.has_inlined:
        log.info("The composites of %s are written as their decompositions", model.label)
    if document and document.data_files:
        log.info("The external buffers of %s are written into the model file", model.label)
    if document and document.is_circle and is_channels_first(document.content):
        log.warning("Left out the retired channels-first mark; the layout itself is unchanged")
    encoder = Encoder(document, format_name)
    tensors = tensor_table(model)
    sources = _staying(document, model.graph) if document else [None]
    records = list(sources)
    main = _subgraph(encoder, model.graph, tensors, model.restructured, records)
    root = schema.new_record("Model")
    root.version = schema.VERSIONS[format_name]
    root.description = "Circlet"
    root.subgraphs = [main]
    if document:
        old = document.root
        root.description = old.description
        root.subgraphs = _subgraphs(encoder, document, sources, main, updates)
        root.metadataBuffer = list(map(encoder.source_buffer, indices(old.metadataBuffer))) or None
        old_indices = [_source_index(tensor, document) for tensor in tensors]
        kept = {index: now for now, index in enumerate(old_indices) if index is not None}
        root.signatureDefs = renumbered_signatures(document, main, kept) or None
    root.subgraphs += records[len(sources) :]
    root.operatorCodes = encoder.code_records()
    before = source_records(model)
    after = updated_records(model, before, format_name)
    root.metadata = _metadata(encoder, model, before, after) or None
    root.buffers = encoder.buffers

    parts = pack(root, IDENTIFIERS[format_name])
    return with_archive(parts, document.content if document else b"", before.files, after.files)
