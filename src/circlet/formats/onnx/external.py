"""Tensors whose data lies in files beside the model."""

import contextlib
import hashlib
import logging
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from circlet.errors import ModelError
from circlet.files import atomic_write
from circlet.formats.onnx.document import Apart
from circlet.formats.onnx.protos import TYPES, DecodeError, all_tensors, stored_tensors
from circlet.formats.onnx.wire import LARGE_BYTES
from circlet.ir import Array
from circlet.ir.mapped_file import read_or_map

log = logging.getLogger("circlet")

ALIGNMENT = 4096  # lets a runtime map each tensor
DIGEST_LENGTH = 12
OFFLINE_SUFFIX = ".offline"
"""Of the file that a skeleton names for its weights. It is never written."""


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _file_inside(folder: Path, location: object, subject: str) -> Path:
    if not isinstance(location, str) or not location or "\0" in location:
        raise ModelError(f"{subject} names no file for its external data")
    path = Path(os.path.realpath(folder / location))
    if Path(location).is_absolute() or not path.is_relative_to(os.path.realpath(folder)):
        raise ModelError(
            f"{subject} keeps its data in {location!r}, which is outside the model's folder; "
            "copy the file there"
        )
    return path


class _DataFiles:
    """Reads or maps each file once."""

    def __init__(self, folder: Path, mapped: bool | None) -> None:
        self._folder, self._mapped = folder, mapped
        self._contents: dict[Path, Array] = {}

    def data_of(self, tensor: TensorProto) -> Array | None:
        """None if the file is absent."""
        entries, subject = _entries(tensor), f"tensor {tensor.name!r}"
        try:
            path = _file_inside(self._folder, entries.get("location"), subject)
            if not path.is_file():
                return None
            if path not in self._contents:
                self._contents[path] = np.frombuffer(read_or_map(path, self._mapped), np.uint8)
            content = self._contents[path]
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", content.size - offset))
        except ValueError:
            raise ModelError(f"the offset or length of {subject} is not a number") from None
        except OSError as error:
            raise ModelError(f"cannot read the data of {subject}: {error.strerror}") from None
        if min(offset, length) < 0 or offset + length > content.size:
            raise ModelError(f"{path.name} is too short for {subject}")
        return content[offset : offset + length]


def bring_in(model: ModelProto, apart: Apart, folder: Path, mapped: bool | None) -> None:
    """Find all external data. Large weights, and those whose file is absent, are put `apart`.

    The `external_data` entries of what was found stay, to mark what goes out again.
    """
    files, absent = _DataFiles(folder, mapped), set()
    stored = stored_tensors(model.graph)
    names = {id(tensor): name for name, tensor in stored.items()}
    for tensor in all_tensors(model):
        if tensor.data_location != TensorProto.EXTERNAL:
            tensor.ClearField("external_data")
            continue
        data, name = files.data_of(tensor), names.get(id(tensor))
        tensor.ClearField("data_location")
        if data is None:
            location = _entries(tensor)["location"]
            if name is None or tensor.data_type not in TYPES:
                raise ModelError(
                    f"tensor {tensor.name!r} keeps its data in {location!r}, which is missing"
                )
            absent.add(location)
            tensor.ClearField("external_data")
            apart[name] = None
        elif name is not None and data.size >= LARGE_BYTES:
            apart[name] = data
        else:
            tensor.raw_data = data.tobytes()
    if unexpected := sorted(each for each in absent if not each.endswith(OFFLINE_SUFFIX)):
        log.warning("%s is missing, so the weights in it are offline", folder / unexpected[0])


def _point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def mark_offline(tensors: Sequence[TensorProto], path: Path) -> None:
    offset = 0
    for tensor in tensors:
        length = math.prod(tensor.dims) * TYPES[tensor.data_type].itemsize
        _point_at(tensor, path.name + OFFLINE_SUFFIX, offset, length)
        offset += length + -length % ALIGNMENT


def write_out(tensors: Sequence[tuple[TensorProto, Array]], path: Path) -> str | None:
    """Write these tensors' bytes to one file beside `path`, and give that file's name.

    The name follows from the content. So an older model at `path` keeps its own data until it is
    replaced, and no crash can pair one model with another's weights.
    """
    if not tensors:
        return None
    digest = hashlib.sha256()
    for _, data in tensors:
        digest.update(hashlib.sha256(data.data).digest())
    name = f"{path.name}.{digest.hexdigest()[:DIGEST_LENGTH]}.data"
    with atomic_write(path.with_name(name)) as file:
        for tensor, data in tensors:
            file.write(bytes(-file.tell() % ALIGNMENT))
            _point_at(tensor, name, file.tell(), data.size)
            file.write(data.data)
    return name


def written_before(path: Path) -> set[str]:
    """The data files that an earlier save made for the model that is now at `path`."""
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{DIGEST_LENGTH}}}\.data")
    with contextlib.suppress(OSError, DecodeError):
        if beside := {file.name for file in path.parent.iterdir() if pattern.fullmatch(file.name)}:
            tensors = all_tensors(ModelProto.FromString(path.read_bytes()))
            return beside & {_entries(tensor).get("location", "") for tensor in tensors}
    return set()
