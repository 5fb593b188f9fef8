"""Files of arrays, mapped where they can be: NumPy, safetensors, HDF5, and ONE's raw files."""

import importlib
import io
import itertools
import math
import os
import tokenize
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.names import TEST, TRAIN, VALIDATION, Skipped, listed
from circlet.data.readers.named_arrays import Entry, from_archive
from circlet.data.spool import check_room, converted, spooled
from circlet.formats.weights import safetensors_file
from circlet.ir import FLOAT32, Array, Model, Shape
from circlet.ir.blocks import open_unchanging, private_copy, read_or_map, release
from circlet.runtime.arrays import ONE_LENGTH
from circlet.support.errors import DataError, ModelError, UnsupportedError, setting
from circlet.support.files import PathLike
from circlet.support.limits import MAX_TENSOR_BYTES, check_memory, extent

MAPPED_BYTES = 8 << 20

ZIP, NPY = b"PK\x03\x04", b"\x93NUMPY"

HDF5 = b"\x89HDF"
LONGEST_PREAMBLE = 4096
ONE_GROUP, ONE_NAMES = "value", "name"
MOST_NAMES, DEEPEST_GROUP = 100_000, 16
"""Links to links can multiply them without bound."""
SMALL_ARRAY_BYTES, MOST_PACKING = 16 << 20, 10_000
"""A larger array of HDF5 may be so many times its stored size. What is not written takes none."""
TEXT_BYTES = 64
"""About what Python takes for each text, besides its characters."""
HDF5_DAMAGE = (OSError, KeyError, RuntimeError, TypeError, ValueError)
"""h5py reports a damaged file as any of these."""

RAW_SUFFIXES = (".bin", ".raw")
RAW_PREFIXES = {"train": TRAIN, "val": VALIDATION, "test": TEST}


class _HoldsObjects(ValueError):
    """They are pickled, and are never opened to see what they are."""


class _Header(NamedTuple):
    shape: Shape
    order: Literal["F", "C"]
    dtype: np.dtype[Any]


def shape_in(file: IO[bytes], size: int) -> Shape | None:
    """Of the array in that .npy content, or None if it is no plain one."""
    try:
        return _read_header(file, size).shape
    except ValueError:
        return None


def _read_header(file: IO[bytes], end: int) -> _Header:
    """Of an array whose values must lie before `end`. Raises ValueError."""
    layout = np.lib.format
    is_first = layout.read_magic(file) == (1, 0)
    read_header = layout.read_array_header_1_0 if is_first else layout.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read_header(file)
    except (tokenize.TokenError, SyntaxError, TypeError, IndexError, RecursionError):
        raise ValueError("the header of an array is not valid") from None
    if dtype.hasobject:
        raise _HoldsObjects("it holds Python objects")
    is_possible = min(shape, default=0) >= 0 and extent(shape) <= MAX_TENSOR_BYTES
    if not is_possible or not dtype.itemsize:
        raise ValueError(f"an array of {dtype} has the shape {shape}")
    if file.tell() + math.prod(shape) * dtype.itemsize > end:
        raise ValueError("an array is shorter than its shape")
    return _Header(shape, "F" if is_fortran else "C", dtype)


def map_copy(source: IO[bytes], size: int, path: PathLike) -> Array:
    """The array of the .npy content that comes next."""
    with private_copy(source, size, path) as copy:
        shape, order, dtype = _read_header(copy, size)
        return np.memmap(copy, dtype, "r", copy.tell(), shape, order)


def _read_member(opened: Callable[[], IO[bytes]], size: int, path: PathLike) -> Array:
    with opened() as content:
        if size >= MAPPED_BYTES:
            return map_copy(content, size, path)
        whole = io.BytesIO(content.read(size))
        _read_header(whole, size)
        whole.seek(0)
        return np.lib.format.read_array(whole, allow_pickle=False)


def map_bytes(path: PathLike) -> Array:
    """Raises OSError."""
    with open_unchanging(path) as (file, size):
        if not size:  # empty, or a pipe
            return np.frombuffer(file.read(), np.uint8)
        with private_copy(file, size, path) as copy:
            return np.memmap(copy, np.uint8, "r")


def _read_npy(path: Path) -> Array:
    with open_unchanging(path) as (file, size):
        return map_copy(file, size or 0, path)


def _npy_entry(path: Path) -> Entry:
    with path.open("rb") as file:
        return Entry(shape_in(file, path.stat().st_size), partial(_read_npy, path))


def npy_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.npy"))


def _read_npz(path: Path, model: Model | None, label: str | None, skip: Skipped) -> Dataset:
    import zipfile  # it would slow down every start

    from circlet.support.archives import open_member

    with zipfile.ZipFile(path) as archive:
        entries = {}
        for member in archive.infolist():
            opened = partial(open_member, archive, member)
            with opened() as content:
                shape = shape_in(content, member.file_size)
            read = partial(_read_member, opened, member.file_size, path)
            entries[member.filename.removesuffix(".npy")] = Entry(shape, read)
        if entries and not any(name.endswith(".npy") for name in archive.namelist()):
            raise DataError(f"{path} holds no arrays; unpack it, or save it as CSV or .xlsx")
        return from_archive(entries, str(path), model, label, skip)


def read_numpy(path: Path, model: Model | None, label: str | None, skip: Skipped) -> Dataset:
    """A folder of .npy files counts as an archive."""
    from circlet.support.archives import ZIP_ERRORS

    try:
        if path.is_dir():
            entries = {each.stem: _npy_entry(each) for each in npy_files(path)}
            return from_archive(entries, str(path), model, label, skip)
        with path.open("rb") as file:
            start = file.read(len(NPY))
        if start.startswith(ZIP):
            return _read_npz(path, model, label, skip)
        if start != NPY:
            raise DataError(f"{path} is not a NumPy .npz or .npy file")
        if label not in (None, "none"):
            raise DataError(f"{path} holds only inputs; name its folder, with {label}.npy in it")
        return Dataset(str(path), Split(_read_npy(path), None), None)
    except _HoldsObjects:
        raise DataError(
            f"{path} holds Python objects, not plain arrays. If they are sequences: {ONE_LENGTH}. "
            "If they are texts, save them with .astype(str)"
        ) from None
    except ZIP_ERRORS as error:
        raise DataError(f"{path} is damaged, or holds more than plain arrays: {error}") from error


def _released(rows: Array) -> Array:
    copy = np.array(rows)
    release(rows)
    return copy


def read_safetensors(path: Path, model: Model | None, label: str | None, skip: Skipped) -> Dataset:
    try:
        arrays = safetensors_file.read(read_or_map(path))
    except ModelError as error:
        raise DataError(f"cannot read {path} as safetensors: {error}") from error
    entries = {
        key: Entry(array.shape, partial(converted, np.atleast_1d(array), _released))
        for key, array in arrays.items()
    }
    return from_archive(entries, str(path), model, label, skip)


def is_hdf5(start: bytes) -> bool:
    """MATLAB, for one, puts a block of its own first."""
    return any(start.startswith(HDF5, at) for at in (0, 512, 1024, 2048, LONGEST_PREAMBLE))


def require_h5py(alternative: str = "") -> ModuleType:
    try:
        return importlib.import_module("h5py")
    except ImportError:
        raise UnsupportedError(
            f"HDF5 files need h5py: pip install 'circlet[data]'{alternative}"
        ) from None


def _check_sources(dataset: Any, folder: Path) -> None:
    """An array may take its values from other files, but only from those in the data's folder."""
    own = Path(dataset.file.filename)
    sources = [own, *(Path(name) for name, _, _ in dataset.external or ())]
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        places = own.parent / source.file_name, Path(source.file_name)
        if not (found := next(filter(Path.exists, places), None)):  # h5py would give zeros
            raise ValueError(f"{dataset.name} takes values from {source.file_name}, which is gone")
        sources.append(found)
    for source in sources:
        if not Path(os.path.realpath(source.parent), source.name).is_relative_to(folder):
            raise ValueError(
                f"{dataset.name} takes values from {source}, which lies outside {folder}"
            )


def _check_size(dataset: Any) -> None:
    shape, itemsize = dataset.shape or (), dataset.dtype.itemsize
    subject, size = f"{dataset.name} in {dataset.file.filename}", math.prod(shape) * itemsize
    most = max(SMALL_ARRAY_BYTES, MOST_PACKING * dataset.id.get_storage_size())
    if size > most and not dataset.is_virtual:
        raise ValueError(f"{dataset.name} has the shape {shape}, but hardly any values")
    if dataset.dtype.kind in "fiub" and not require_h5py().check_enum_dtype(dataset.dtype):
        check_room(size, subject)
        check_memory(math.prod(shape[1:]) * itemsize, f"a row of {subject}", DataError)
    else:  # texts are read whole, and NumPy gives each character four bytes
        check_memory(math.prod(shape) * TEXT_BYTES + 4 * size, subject, DataError)


def _hdf5_array(dataset: Any, folder: Path) -> Array:
    _check_sources(dataset, folder)
    _check_size(dataset)
    if require_h5py().check_string_dtype(dataset.dtype):
        return np.array(dataset.asstr(errors="replace")[()], str)
    if members := require_h5py().check_enum_dtype(dataset.dtype):
        names = {value: name for name, value in members.items()}
        return np.asarray(np.vectorize(names.__getitem__, [str])(dataset[()]))
    if dataset.dtype.kind in "fiub" and dataset.shape == ():  # such as a sample rate
        return np.array(dataset[()])
    if dataset.dtype.kind not in "fiub" or not dataset.shape:
        raise ValueError(f"{dataset.name} is not an array of numbers or texts")
    return converted(dataset)


def _one_inputs(group: Any, folder: Path) -> list[Array]:
    """value/INPUT is one batch, for onert_run; value/RECORD/INPUT is several, for calibration."""
    records = [group[str(index)] for index in range(len(group))]
    if hasattr(group["0"], "shape"):
        return [_hdf5_array(record, folder) for record in records]
    inputs = []
    for key in map(str, range(len(records[0]))):
        if len({(record[key].shape, record[key].dtype) for record in records}) > 1:
            raise ValueError(f"the records differ in the shape or type of input {key}")
        inputs.append(spooled(_hdf5_array(record[key], folder) for record in records))
    if not inputs:
        raise ValueError("its first record holds no inputs")
    return inputs


def _walk(group: Any, skip: Skipped, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every name of every array and group. h5py's visitor passes over links and second names."""
    h5py = require_h5py()
    if len(above) > DEEPEST_GROUP:
        raise ValueError(f"it has groups within groups beyond the limit of {DEEPEST_GROUP} levels")
    for name in group:
        item = group.get(name)
        if isinstance(item, h5py.Dataset):
            yield name, item
        elif skip.has(name):
            continue
        elif item is None:
            link = group.get(name, getlink=True)
            target = f"{getattr(link, 'filename', '')} {getattr(link, 'path', 'something')}".strip()
            raise ValueError(
                f"{name!r} links to {target}, which is missing; mend it, or leave it out with "
                f"{setting('skip', ...)}"
            )
        elif isinstance(item, h5py.Group) and item not in (*above, group):
            yield name, item
            for inner, member in _walk(item, skip, (*above, group)):
                yield f"{name}/{inner}", member


def read_hdf5(path: Path, model: Model | None, label: str | None, skip: Skipped) -> Dataset:
    """Arrays named as in an .npz, or ONE's group "value"."""
    h5py, folder = require_h5py(), path.parent.resolve()
    try:
        with h5py.File(path, "r") as file:
            is_alone = all(name in (ONE_GROUP, ONE_NAMES) or skip.has(name) for name in file)
            if isinstance(file.get(ONE_GROUP), h5py.Group) and is_alone and label in (None, "none"):
                return Dataset(str(path), Split(_one_inputs(file[ONE_GROUP], folder), None), None)
            items = dict(itertools.islice(_walk(file, skip), MOST_NAMES))
            if len(items) == MOST_NAMES:
                raise ValueError("it has too many arrays; stack the samples into one")
            entries = {
                name: Entry(item.shape, partial(_hdf5_array, item, folder), item.id)
                for name, item in items.items()
                if isinstance(item, h5py.Dataset)
            }
            return from_archive(entries, str(path), model, label, skip)
    except HDF5_DAMAGE as error:
        raise DataError(f"cannot read {path} as HDF5: {error}") from error


def raw_inputs(folder: Path, part: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"{part}.input*") if path.suffix in RAW_SUFFIXES)


def raw_targets(path: Path) -> Path:
    return path.with_name(path.name.replace("input", "output"))


def _raw_samples(path: Path, dtype: np.dtype[np.generic], shape: Shape) -> Array:
    content = map_bytes(path)
    size, each = content.size, math.prod(shape) * dtype.itemsize
    if not size or not each or size % each:
        raise DataError(f"{path} has {size:,} bytes, which are not {dtype} samples of {shape}")
    return content.view(dtype).reshape(size // each, *shape)


def _raw_split(path: Path, model: Model | None) -> Split:
    if model is None or len(model.inputs) != 1:
        raise DataError(f"{path} is raw, so its shape has to come from a model with one input")
    x = _raw_samples(path, model.inputs[0].dtype, model.inputs[0].shape[1:])
    expected = raw_targets(path)
    if expected == path or not expected.exists():
        return Split(x, None)
    y = _raw_samples(expected, FLOAT32, model.outputs[0].shape[1:])
    if len(y) != len(x):
        raise DataError(f"{path} holds {len(x):,} samples, but {expected.name} holds {len(y):,}")
    return Split(x, y)


def _check_all_used(folder: Path, inputs: list[Path], skip: Skipped) -> None:
    names = {name for path in inputs for name in (path.name, raw_targets(path).name)}
    files = (path.name for path in folder.glob("[!.]*") if path.suffix in RAW_SUFFIXES)
    if spare := sorted(name for name in files if name not in names and not skip.has(name)):
        raise DataError(
            f"{folder} also holds {listed(spare)}; name outputs like their inputs, or leave "
            f"files out with {setting('skip', ...)}"
        )


def read_raw(path: Path, model: Model | None, skip: Skipped) -> Dataset:
    """Bare samples in the model's own types, as in train.input.1000.bin."""
    if not path.is_dir():
        return Dataset(str(path), _raw_split(path, model), None)
    found = {
        part: [file for file in raw_inputs(path, prefix) if not skip.has(file.name)]
        for prefix, part in RAW_PREFIXES.items()
    }
    if several := next((files for files in found.values() if len(files) > 1), None):
        raise DataError(f"{path} holds {' and '.join(file.name for file in several)}; name one")
    inputs = {part: files[0] for part, files in found.items() if files}
    if not inputs:
        raise DataError(f"{path} holds no inputs besides those that are skipped")
    _check_all_used(path, list(inputs.values()), skip)
    return Dataset.of(str(path), {part: _raw_split(file, model) for part, file in inputs.items()})
