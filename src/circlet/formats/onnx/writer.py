"""Saving: the trained values go into a copy of the file that the model came from."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from circlet.analysis.branches import find_branches
from circlet.formats.onnx import protos, weight_data
from circlet.formats.onnx.card import store_card
from circlet.formats.onnx.document import Apart, Document, current_tensors, document_of
from circlet.formats.onnx.messages import ModelProto, TensorProto
from circlet.formats.onnx.qdq.patch import ScalePatch
from circlet.formats.onnx.qdq.scales import steps_of
from circlet.ir import FLOAT32, Array, Model, Tensor
from circlet.ir.blocks import Store, byte_blocks
from circlet.ir.storage import bytes_of, has_moved, real_pieces, same_bytes
from circlet.ir.tensor import Imported, is_made_by_importer, is_stored
from circlet.quant.rounding import rounded, rounded_graph
from circlet.support.errors import OutputError, UnsupportedError
from circlet.support.files import PathLike, atomic_write, check_writable, is_mount_point, sync

PURPOSE = "saved as .onnx"
TRAINED_BASE = "circlet.trained_base"
"""The property of a file whose side branches, as an adapter, would not give the same model."""
MESSAGE_LIMIT_BYTES = 2**31
INLINE_LIMIT_BYTES = MESSAGE_LIMIT_BYTES - 2**26
"""For all weights together. A protobuf message holds 2 GiB, and the graph needs some of that."""


def _has_changed(tensor: Tensor) -> bool:
    origin = tensor.origin
    if not isinstance(origin, Imported):
        return False
    if origin.values is None or tensor.data is None:
        return True
    return not same_bytes(tensor.data, origin.values)


def _as_float(tensor: Tensor, document: Document, store: Store) -> Tensor:
    """A quantized weight that its file holds in float32. Untrained, it keeps the file's values."""
    original = document.unrounded[tensor.name]
    if tensor.data is None:
        return tensor
    if original.data is not None and tensor.quantization:
        steps = steps_of(original.data, tensor.quantization, tensor.dtype)
        if same_bytes(steps, tensor.data):
            return original
    reals = store.add(real_pieces(tensor), tensor.shape, FLOAT32)
    return replace(original, data=reals, is_offline=False)


def trained_parts(model: Model, purpose: str = PURPOSE) -> tuple[ModelProto, Apart]:
    """A copy of the user's graph, and the bytes of its large, changed and offline weights."""
    proto, document = ModelProto(), document_of(model, purpose)
    for tensor in model.graph.tensors:
        if is_made_by_importer(tensor) and _has_changed(rounded(tensor)):
            raise OutputError(
                f"{tensor.name!r} was trained, but the ONNX graph computes it and has no place to "
                "store it; save as .tflite or .circle, or leave it out of what trains"
            )
    proto.CopyFrom(document.proto)
    messages = protos.stored_tensors(proto.graph)
    apart: Apart = {}
    model = replace(model, graph=rounded_graph(model.graph))
    tensors = {name: rounded(each) for name, each in current_tensors(model, document).items()}
    patch = ScalePatch(document, model.graph, tensors)
    store = Store(tensor.nbytes for tensor in document.unrounded.values())
    attributes = protos.all_weight_attributes(proto.graph)
    for name, tensor in patch.tensors.items():
        if name in attributes:
            if tensor.data is None:
                raise OutputError(f"{name!r} is an attribute of its node, and cannot be offline")
            attributes[name].floats[:] = tensor.data.tolist()
            continue
        if tensor.quantization and messages[name].data_type == TensorProto.FLOAT:
            tensor = _as_float(tensor, document, store)
        if name in document.apart or _has_changed(tensor):
            protos.clear_data(messages[name])
            apart[name] = None if tensor.data is None else bytes_of(tensor.data)
    patch.apply(proto, apart)
    document.spelling.fold(proto, apart)
    return proto, apart


def _is_too_large(proto: ModelProto, sizes: Mapping[str, int]) -> bool:
    messages = protos.stored_tensors(proto.graph)
    inline = (size for name, size in sizes.items() if not messages[name].external_data)
    return sum(inline) > INLINE_LIMIT_BYTES


def _place_data(
    proto: ModelProto, apart: Apart, path: Path
) -> tuple[dict[bytes, memoryview], list[tuple[TensorProto, Array]]]:
    """The bytes that go into the messages, by their tickets, and those that go into a data file."""
    messages = protos.stored_tensors(proto.graph)
    names = {id(tensor): name for name, tensor in messages.items() if name in apart}
    sizes = {name: data.size for name, data in apart.items() if data is not None}
    is_too_large = _is_too_large(proto, sizes)
    outside: list[tuple[TensorProto, Array]] = []
    inside, offline = {}, []
    for tensor in protos.all_tensors(proto):
        if id(tensor) not in names:
            if tensor.external_data:
                outside.append((tensor, np.frombuffer(tensor.raw_data, np.uint8)))
        elif (data := apart[names[id(tensor)]]) is None:
            offline.append(tensor)
        elif tensor.external_data or is_too_large:
            outside.append((tensor, data))
        else:
            tensor.raw_data = weight_data.new_ticket()
            inside[tensor.raw_data] = data.data
    weight_data.mark_offline(offline, path)
    return inside, outside


def _check_both_sides_learn(model: Model, document: Document) -> None:
    strangers = [name for name, original in document.copies.items() if original is None]
    cache = model.source.cache if model.source else None
    if not (strangers and cache and cache.with_past):
        return
    if own := [name for name in strangers if name in cache.with_past(model).parameters]:
        raise UnsupportedError(
            f"{model.label} cannot be {PURPOSE}: only the side with a cache reads {own[0]!r}, so "
            "the two sides would differ after training; export the decoder without merging"
        )


def check_savable(model: Model, path: PathLike) -> None:
    document = document_of(model, PURPOSE)
    check_writable(path)
    _check_both_sides_learn(model, document)
    sizes = {name: t.nbytes for name, t in document.stored.items() if t.data is not None}
    has_data_file = any(tensor.external_data for tensor in protos.all_tensors(document.proto))
    if is_mount_point(path) and (has_data_file or _is_too_large(document.proto, sizes)):
        raise OutputError(
            f"cannot write {path}: it is mounted by itself, so its data file would not lie beside "
            "the original; mount its folder instead"
        )


def _file_parts(
    proto: ModelProto, inside: Mapping[bytes, memoryview], path: Path
) -> weight_data.Parts:
    with contextlib.suppress(protos.EncodeError, ValueError):
        parts = weight_data.with_weights(proto.SerializeToString(), inside)
        if sum(map(len, parts)) < MESSAGE_LIMIT_BYTES:
            return parts
    raise OutputError(f"cannot write {path}: an ONNX file holds at most 2 GiB")


def _is_marked(proto: ModelProto) -> bool:
    return any(each.key == TRAINED_BASE for each in proto.metadata_props)


def has_trained_base(model: Model) -> bool:
    """Whether training has changed anything but side branches."""
    assert model.source is not None
    if model.source.new_head or _is_marked(model.source.document.proto):
        return True
    factors = {factor for branch in find_branches(model.graph).values() for factor in branch}
    others = (t for t in model.graph.tensors if is_stored(t) and t not in factors)
    return any(has_moved(tensor) or _has_changed(tensor) for tensor in others)


def mark_trained_base(proto: ModelProto, model: Model) -> None:
    if not _is_marked(proto) and has_trained_base(model):
        proto.metadata_props.add(key=TRAINED_BASE, value="1")


def parts_to_save(model: Model) -> tuple[ModelProto, Apart]:
    proto, apart = trained_parts(model)
    store_card(proto, model, is_trained=any(map(_has_changed, model.parameters.values())))
    if find_branches(model.graph):
        mark_trained_base(proto, model)
    return proto, apart


def save(model: Model, path: PathLike) -> None:
    check_savable(model, path)
    write(*parts_to_save(model), Path(path))


def write(proto: ModelProto, apart: Apart, path: Path) -> None:
    inside, outside = _place_data(proto, apart, path)
    # Both files are on disk before either gets its name, and the data gets it first.
    with atomic_write(path) as file, weight_data.writing_out(outside, path):
        file.writelines(byte_blocks(*_file_parts(proto, inside, path)))
        sync(file)
