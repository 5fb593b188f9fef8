"""Saving new weights by overwriting the old ones in a copy of the file."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from circlet.formats.circle.document import Document, address, indices
from circlet.formats.circle.pieces import Pieces
from circlet.formats.circle.updates import Updates, has_new_scales
from circlet.ir import Array, Tensor
from circlet.ir.storage import bytes_of, real_limits, same_bytes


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
    if _has_impossible_axis(document):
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
