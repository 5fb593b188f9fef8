"""Saving new weights by overwriting the old ones, in a file that is put together from views."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.formats.circle.document import (
    Document,
    Place,
    TensorOrigin,
    address,
    indices,
    origin_of,
    text,
)
from circlet.formats.circle.neighbours import between_same_layers, find_neighbours
from circlet.formats.pieces import Pieces
from circlet.ir import Array, Graph, Tensor
from circlet.ir.storage import bytes_of, same_bytes
from circlet.ir.tensor import same_grid
from circlet.quant.fixed_point import real_limits
from circlet.support.errors import UnsupportedError, setting
from circlet.support.text import first_few

Updates = dict[Place, Tensor]


def _as_loaded(document: Document, tensor: Tensor) -> Tensor:
    return document.tensor_at(origin_of(tensor).place)


def is_stored_constant(document: Document, tensor: Tensor) -> bool:
    """A rewrite that renames or resizes a constant has made another one of it."""
    if not tensor.is_constant or not isinstance(tensor.origin, TensorOrigin):
        return False
    loaded = _as_loaded(document, tensor)
    is_alike = (tensor.shape, tensor.dtype) == (loaded.shape, loaded.dtype)
    return is_alike and tensor.name == loaded.name and loaded.is_constant and loaded.size > 0


def _same_values(a: Tensor, b: Tensor) -> bool:
    if a.is_offline != b.is_offline:
        return False
    if a.data is not None and b.data is not None and not same_bytes(a.data, b.data):
        return False
    return a.quantization is None or b.quantization is None or same_grid(a, b)


def _scales(record: Any) -> tuple[bytes, list[int]] | None:
    quantization = record.quantization
    if quantization is None or quantization.scale is None or not quantization.scale.size:
        return None
    return quantization.scale.tobytes(), indices(quantization.zeroPoint)


def has_new_scales(record: Any, tensor: Tensor) -> bool:
    old, new = _scales(record), tensor.quantization
    return old is not None and new is not None and old[0] != new.scale.tobytes()


def _could_be_twin(record: Any, loaded: Tensor) -> bool:
    """Converters merge equal buffers, so that unrelated zeros or ones share them too."""
    own = origin_of(loaded).record
    if record.isVariable or record.type != own.type or _scales(record) != _scales(own):
        return False
    assert loaded.data is not None
    same_shape = indices(record.shape) == indices(own.shape)
    return same_shape or bool((loaded.data != loaded.data.flat[0]).any())


def _other_constants(document: Document) -> Iterator[tuple[Place, Any, int]]:
    """The place, record and address of each constant outside the model's graph."""
    for number, subgraph in enumerate(document.root.subgraphs):
        if number in document.loaded:
            continue
        for index, record in enumerate(subgraph.tensors or ()):
            rebound = document.rebound.get((number, index))
            raw = rebound.data if rebound else document.buffers[record.buffer]
            if raw is not None:
                yield (number, index), record, address(raw)


def shared_constants(document: Document, graph: Graph) -> set[Tensor]:
    """Those whose bytes a subgraph outside the model reads too."""
    elsewhere = {start for _, _, start in _other_constants(document)}
    stored = (tensor for tensor in graph.tensors if is_stored_constant(document, tensor))
    loaded = {tensor: _as_loaded(document, tensor).data for tensor in stored}
    return {t for t, data in loaded.items() if data is not None and address(data) in elsewhere}


def _twin_of(record: Any, candidates: list[Tensor]) -> Tensor:
    namesakes = [tensor for tensor in candidates if origin_of(tensor).record.name == record.name]
    first, *others = namesakes or candidates
    if all(_same_values(first, other) for other in others):
        return first
    names = first_few([tensor.name for tensor in (first, *others)])
    raise UnsupportedError(
        f"{text(record.name)!r} of another signature shared its values with {names}, which now "
        f"differ, and nothing tells which of them it is; leave them out of {setting('trainable')}"
    )


def _rescaled_reads(
    document: Document, changed: Sequence[Tensor]
) -> Iterator[tuple[Place, Tensor]]:
    """Every subgraph that reads a quantized variable states its scales again."""
    scaled = {origin_of(tensor).place: tensor for tensor in changed if tensor.quantization}
    if not (document.resources and scaled):
        return
    variables = document.resources.variables.items()
    weights = {key: scaled.get(each.weight) for key, each in variables if each.weight}
    for number, subgraph in enumerate(document.root.subgraphs):
        handles: dict[int, Tensor | None] = {}
        for record in subgraph.operators or ():
            options, outputs = record.builtinOptions, indices(record.outputs)[:1]
            if hasattr(options, "sharedName"):
                key = (text(options.container), text(options.sharedName))
                handles |= dict.fromkeys(outputs, weights.get(key))
            elif len(inputs := indices(record.inputs)) == 1 and (weight := handles.get(inputs[0])):
                yield from (((number, index), replace(weight, data=None)) for index in outputs)


def find_updates(document: Document, graph: Graph) -> Updates:
    stored = [tensor for tensor in graph.tensors if is_stored_constant(document, tensor)]
    changed = [t for t in stored if not _same_values(t, _as_loaded(document, t))]
    updates = dict(document.rebound)
    for tensor in graph.tensors:
        is_activation = not tensor.is_constant and isinstance(tensor.origin, TensorOrigin)
        if is_activation and not _same_values(tensor, _as_loaded(document, tensor)):
            updates[origin_of(tensor).place] = tensor
    updates.update({origin_of(tensor).place: tensor for tensor in changed})
    if not changed:
        return updates

    updates.update(_rescaled_reads(document, changed))
    sharers = defaultdict(list)
    # Other signatures read a variable itself, so their constants are no copies of it.
    for tensor in (t for t in stored if origin_of(t).subgraph not in document.initializers):
        if (data := _as_loaded(document, tensor).data) is not None:
            sharers[address(data)].append(tensor)
    is_changed = set(changed)
    neighbours = find_neighbours(document) if document.has_other_subgraphs else {}
    for place, record, start in _other_constants(document):
        candidates = [t for t in sharers[start] if _could_be_twin(record, _as_loaded(document, t))]
        candidates = between_same_layers(place, candidates, neighbours)
        twin = _twin_of(record, candidates) if candidates else None
        if twin is not None and twin in is_changed:
            updates[place] = twin
    return updates


def _uses(document: Document) -> Counter[int]:
    """How many fields of the file point at each array. Converters merge equal ones."""
    arrays = [document.buffers[entry.buffer] for entry in document.root.metadata or ()]
    for subgraph in document.root.subgraphs:
        for record in subgraph.tensors or ():
            arrays.append(document.buffers[record.buffer])
            if record.quantization is not None:
                scales = record.quantization
                arrays += [scales.scale, scales.zeroPoint, scales.min, scales.max]
    return Counter(address(array) for array in arrays if array is not None)


def _changes(
    document: Document, record: Any, tensor: Tensor
) -> Iterator[tuple[Array | None, Array]]:
    """Pairs of a view of the file and what it should hold."""
    if tensor.data is not None:
        yield document.buffers[record.buffer], tensor.data
    if tensor.quantization is not None and record.quantization is None:
        yield None, tensor.quantization.scale
    elif tensor.quantization is not None:
        yield record.quantization.scale, tensor.quantization.scale
        noted = (record.quantization.min, record.quantization.max)
        if has_new_scales(record, tensor) and all(end is not None and end.size for end in noted):
            yield from zip(noted, real_limits(tensor), strict=True)
        # The file may give one zero point for all channels, or none for 0.
        old = record.quantization.zeroPoint
        if np.any(tensor.quantization.zero_point != (old if old is not None and old.size else 0)):
            yield old, tensor.quantization.zero_point


def _has_impossible_axis(document: Document) -> bool:
    """Old converters gave a bias the channel axis of its filter, which LiteRT now refuses."""
    records = (record for graph in document.root.subgraphs for record in graph.tensors or ())
    return any(
        record.quantization.quantizedDimension >= max(len(indices(record.shape)), 1)
        for record in records
        if record.quantization is not None and record.quantization.scale is not None
    )


def patch_weights(document: Document, updates: Updates) -> Pieces | None:
    """The patched file; or None if tensors that share bytes now differ, or one needs more."""
    if document.rebound or any(tensor.is_offline for tensor in updates.values()):
        return None
    if document.data_files or _has_impossible_axis(document):
        return None
    writes: dict[int, list[Array]] = defaultdict(list)
    for (subgraph, index), tensor in updates.items():
        record = document.root.subgraphs[subgraph].tensors[index]
        for place, values in _changes(document, record, tensor):
            if place is None or place.nbytes != values.nbytes:
                return None
            if not same_bytes(values, place):
                writes[address(place)].append(values)

    content = np.frombuffer(document.content, np.uint8)
    uses = _uses(document)
    parts, done = [], 0
    for target, (replacement, *others) in sorted(writes.items()):
        offset = target - address(content)
        agree = all(same_bytes(replacement, other) for other in others)
        if not agree or 1 + len(others) != uses[target] or offset < done:
            return None
        parts += [content[done:offset].data, bytes_of(replacement).data]
        done = offset + replacement.nbytes
    return Pieces([*parts, content[done:].data])
