"""Taking a model's weights offline, and giving them their values again by name."""

import contextlib
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from circlet.analysis.layers import model_of
from circlet.formats.circle.document import address
from circlet.formats.one import wof
from circlet.formats.weights import safetensors_file
from circlet.formats.weights.inventory import SCALE, ZERO_POINT, Inventory
from circlet.ir import FLOAT32, Array, Model, Shape, Tensor
from circlet.ir.blocks import check_mapped_setting, read_or_map
from circlet.ir.model import (
    check_is_model,
    files_of,
    missing_weights,
    require_weights,
    taken_offline,
)
from circlet.ir.storage import holds_reals, stored_values
from circlet.ir.tensor import is_made_by_importer
from circlet.quant.rounding import rounded_model
from circlet.support.errors import DataError, ModelError, OutputError, named_errors
from circlet.support.files import PathLike, atomic_write, check_spares, sync

Weights = PathLike | Mapping[str, Any] | Iterable[tuple[str, Any]]

MODEL_SUFFIXES = (".tflite", ".circle", ".onnx")
STORED_ONCE_FROM_BYTES = 1 << 20
"""Smaller weights that share a buffer are repeated, so that any reader finds them by name."""


def bind(model: Model, weights: Weights, *, mapped: bool | None = None) -> Model:
    """The model with these weights: a file, arrays by name, or pairs of a name and an array.

    Weights that are not given stay as they are, so they can arrive one at a time.
    """
    check_is_model(model)
    check_mapped_setting(mapped)
    if not isinstance(weights, str | os.PathLike):
        return _bound(model, _pairs(weights))
    with named_errors(f"cannot bind {weights} to {model.label}"):
        return _bound(model, _read_file(weights, model, mapped).items())


def _read_file(path: PathLike, model: Model, mapped: bool | None) -> dict[str, Array]:
    try:
        content = read_or_map(path, mapped)
        if safetensors_file.is_safetensors(content):
            return safetensors_file.read(content)
        if wof.is_wof(content):
            return wof.read(content, wof.tensors_by_index(model))
        raise ModelError("it is neither a safetensors nor a .wof file")
    except OSError as error:
        raise ModelError(f"cannot read the weights {path}: {error.strerror}") from error
    except ModelError as error:
        raise type(error)(f"cannot read the weights {path}: {error}") from None


def _pairs(weights: object) -> Iterator[tuple[str, Array]]:
    expected = "weights must be a path, arrays by name, or pairs of a name and an array"
    if not isinstance(weights, Iterable):
        raise DataError(f"{expected}, not a {type(weights).__name__}")
    seen = set()
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise DataError(f"{expected}; one item is a {type(pair).__name__} of another form")
        name, values = pair
        if name in seen:
            raise DataError(f"the weight {name!r} is given twice")
        seen.add(name)
        yield name, _unchanging(name, values)


def _unchanging(name: str, values: object) -> Array:
    """A model never changes, so it needs a copy of whatever its caller could still write to."""
    if not isinstance(values, np.ndarray | np.generic):
        raise DataError(f"{name!r} must be a NumPy array, not a {type(values).__name__}")
    array = owner = np.asarray(values)
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner.flags.writeable or not array.flags.c_contiguous:
        array = array.copy()
        array.flags.writeable = False
    return array


def _bound(model: Model, pairs: Iterable[tuple[str, Array]]) -> Model:
    inventory = Inventory(model)
    changes: dict[Tensor, Tensor] = {}
    for name, values in pairs:
        tensor, part = _target(inventory, name)
        changes[tensor] = _with_part(changes.get(tensor, tensor), part, name, values)
    bound = inventory.model_with(changes)
    if missing_weights(model.graph) and not missing_weights(bound.graph):
        # Another tool's skeleton may have lacked the values that show a transform to be fixed.
        return replace(bound, parameters=model_of(bound.graph).parameters)
    return bound


def _target(inventory: Inventory, name: str) -> tuple[Tensor, str]:
    """The tensor that a name refers to, and which part of it; "" is the values."""
    for part in ("", SCALE, ZERO_POINT):
        tensor = inventory.find(name.removesuffix(part)) if name.endswith(part) else None
        if tensor is None:
            continue
        is_structural = (
            not holds_reals(tensor)
            or tensor.blocks
            or is_made_by_importer(tensor)
            or tensor.name in inventory.structural
        )
        if is_structural and not tensor.is_offline:
            raise DataError(f"{name!r} is part of the model's structure, not a weight")
        return tensor, part
    close = difflib.get_close_matches(name, inventory.own, n=1)
    advice = f"; did you mean {close[0]!r}?" if close else ""
    raise DataError(f"the model has no weight {name!r}{advice}")


def _with_part(tensor: Tensor, part: str, name: str, values: Array) -> Tensor:
    if not part:
        _check_fits(name, values, tensor.shape, tensor.dtype)
        return replace(tensor, data=values, master=None, is_offline=False)
    old = tensor.quantization
    if old is None:
        raise DataError(f"{name!r} is given, but the model's {tensor.name!r} is not quantized")
    _check_fits(name, values, old.scale.shape, FLOAT32 if part == SCALE else np.dtype(np.int64))
    new = replace(old, scale=values) if part == SCALE else replace(old, zero_point=values)
    return replace(tensor, quantization=new)


def _check_fits(name: str, values: Array, shape: Shape, dtype: np.dtype[Any]) -> None:
    if values.shape != shape:
        raise DataError(f"{name!r} has the shape {values.shape}, but the model's is {shape}")
    if values.dtype != dtype:
        raise DataError(f"{name!r} is {values.dtype}, but the model's is {dtype}")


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
