"""Taking a model's weights offline, and writing them to a file."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from circlet.errors import OutputError
from circlet.files import PathLike, atomic_write, check_spares, sync
from circlet.formats.circle.document import address
from circlet.formats.offline import safetensors_file, wof
from circlet.formats.offline.inventory import SCALE, ZERO_POINT, Inventory
from circlet.ir import Array, Model, Tensor
from circlet.ir.model import check_is_model, files_of
from circlet.ir.offline import require_weights, taken_offline
from circlet.ir.requantizing import rounded_model
from circlet.ir.storage import stored_values

MODEL_SUFFIXES = (".tflite", ".circle", ".onnx")
STORED_ONCE_FROM_BYTES = 1 << 20
"""Smaller weights that share a buffer are repeated, so that any reader finds them by name."""


class Stripped:
    """A model's skeleton, and the weights that it lacks."""

    def __init__(self, model: Model) -> None:
        check_is_model(model)
        self._whole = rounded_model(model)
        self._inventory = Inventory(self._whole)
        self.weights = self._inventory.removable()
        changes = {tensor: taken_offline(tensor) for tensor in self.weights.values()}
        self.skeleton = self._inventory.model_with(changes)

    @contextlib.contextmanager
    def writing_weights(self, path: PathLike, skeleton_format: str | None = None) -> Iterator[None]:
        """The file is on disk when the block starts, and gets its name if the block succeeds."""
        if not isinstance(path, str | os.PathLike):
            raise OutputError(f"expected a path for the weights, not a {type(path).__name__}")
        suffix = Path(path).suffix.lower()
        if suffix in MODEL_SUFFIXES:
            raise OutputError(f"cannot write weights to {path}: use .safetensors or .wof")
        check_spares(path, files_of(self._whole))
        require_weights(self._whole)
        with atomic_write(path) as file:
            if suffix == wof.SUFFIX:
                self._write_wof(file, skeleton_format)
            else:
                safetensors_file.write(file, *self._arrays_and_aliases())
            sync(file)
            yield

    def _write_wof(self, file: BinaryIO, skeleton_format: str | None) -> None:
        table = wof.tensors_by_index(self.skeleton, skeleton_format)
        arrays = {
            index: stored_values(self.weights[tensor.name])
            for index, tensor in enumerate(table)
            if tensor.is_offline and tensor.name in self.weights
        }
        wof.write(file, arrays, len(table))

    def _arrays_and_aliases(self) -> tuple[dict[str, Array], dict[str, str]]:
        arrays, aliases = {}, {}
        first_names: dict[tuple[int, int, str], str] = {}
        for name, tensor in self.weights.items():
            arrays[name] = values = stored_values(tensor)
            # Signatures follow each other's training through the buffers that they share.
            if self._inventory.has_other_subgraphs or values.nbytes >= STORED_ONCE_FROM_BYTES:
                key = (address(values), values.nbytes, values.dtype.name)
                if first_names.setdefault(key, name) != name:
                    aliases[name] = first_names[key]
            arrays.update(_quantization_arrays(name, tensor))
        return arrays, aliases


def _quantization_arrays(name: str, tensor: Tensor) -> Mapping[str, Array]:
    """Training fits new scales, so they belong with the values."""
    if tensor.quantization is None:
        return {}
    return {
        name + SCALE: np.asarray(tensor.quantization.scale, np.float32),
        name + ZERO_POINT: np.asarray(tensor.quantization.zero_point, np.int64),
    }


def strip(model: Model, weights_path: PathLike | None = None) -> Model:
    """The model's skeleton. The weights go to `weights_path`: safetensors, or a `.wof`."""
    stripped = Stripped(model)
    if weights_path is None:
        return stripped.skeleton
    with stripped.writing_weights(weights_path):
        return stripped.skeleton
