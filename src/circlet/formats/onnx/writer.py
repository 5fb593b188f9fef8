"""Saving: the trained values go into a copy of the file that the model came from."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from circlet.errors import OutputError
from circlet.files import PathLike, atomic_write, check_writable
from circlet.formats import class_names
from circlet.formats.onnx import external, protos
from circlet.formats.onnx.document import Apart, Document, current_tensors, document_of
from circlet.formats.onnx.qdq.patching import ScalePatch
from circlet.formats.onnx.qdq.scales import steps_of
from circlet.ir import Array, Model, Tensor
from circlet.ir.origin import Origin, is_made_by_importer
from circlet.ir.requantizing import rounded_graph
from circlet.ir.storage import bytes_of, real_values, rounded, same_bytes

PURPOSE = "saved as .onnx"
INLINE_LIMIT_BYTES = 2**31 - 2**26
"""For all weights together. A protobuf message holds 2 GiB, and the graph needs some of that."""


def _has_changed(tensor: Tensor) -> bool:
    origin = tensor.origin
    if not isinstance(origin, Origin):
        return False
    if origin.values is None or tensor.data is None:
        return True
    return not same_bytes(tensor.data, origin.values)


def _as_float(tensor: Tensor, document: Document) -> Tensor:
    """A quantized weight that its file holds in float32. Untrained, it keeps the file's values."""
    original = document.unrounded[tensor.name]
    if tensor.data is None:
        return tensor
    if original.data is not None and tensor.quantization:
        steps = steps_of(original.data, tensor.quantization, tensor.dtype)
        if np.array_equal(steps, tensor.data):
            return original
    return replace(original, data=real_values(tensor), is_offline=False)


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
    for name, tensor in patch.tensors.items():
        if tensor.quantization and messages[name].data_type == TensorProto.FLOAT:
            tensor = _as_float(tensor, document)
        if name in document.apart or _has_changed(tensor):
            protos.clear_data(messages[name])
            apart[name] = None if tensor.data is None else bytes_of(tensor.data)
    patch.apply(proto, apart)
    return proto, apart


def _place_data(proto: ModelProto, apart: Apart, path: Path) -> str | None:
    """Put the bytes into the messages or into a file, and give that file's name."""
    messages = protos.stored_tensors(proto.graph)
    names = {id(tensor): name for name, tensor in messages.items() if name in apart}
    inline = [data for name, data in apart.items() if not messages[name].external_data]
    is_too_large = sum(data.size for data in inline if data is not None) > INLINE_LIMIT_BYTES
    outside: list[tuple[TensorProto, Array]] = []
    offline = []
    for tensor in protos.all_tensors(proto):
        if id(tensor) not in names:
            if tensor.external_data:
                outside.append((tensor, np.frombuffer(tensor.raw_data, np.uint8)))
        elif (data := apart[names[id(tensor)]]) is None:
            offline.append(tensor)
        elif tensor.external_data or is_too_large:
            outside.append((tensor, data))
        else:
            tensor.raw_data = data.tobytes()
    external.mark_offline(offline, path)
    return external.write_out(outside, path)


def check_savable(model: Model, path: PathLike) -> None:
    document_of(model, PURPOSE)
    check_writable(path)


def stored_names(model: Model) -> str | None:
    properties = document_of(model, PURPOSE).proto.metadata_props
    return next((entry.value for entry in properties if entry.key == class_names.KEY), None)


def _store_names(proto: ModelProto, names: tuple[str, ...] | None) -> None:
    for index, entry in reversed(list(enumerate(proto.metadata_props))):
        if entry.key == class_names.KEY:
            del proto.metadata_props[index]
    if names:
        proto.metadata_props.add(key=class_names.KEY, value=class_names.encode(names))


def save(model: Model, path: PathLike) -> None:
    proto, apart = trained_parts(model)
    _store_names(proto, model.class_names)
    path = Path(path)
    check_writable(path)
    superseded = external.written_before(path)
    data_file = _place_data(proto, apart, path)
    try:
        content = proto.SerializeToString()
    except (protos.EncodeError, ValueError):
        raise OutputError(f"cannot write {path}: an ONNX file holds at most 2 GiB") from None
    with atomic_write(path) as file:
        file.write(content)
    for name in superseded - {data_file}:
        with contextlib.suppress(OSError):
            path.with_name(name).unlink()
