"""Finding the inputs and targets among named arrays, as .npz, HDF5 and safetensors hold them."""

import logging
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from circlet.analysis.state import state_of
from circlet.data.dataset import Dataset, Split
from circlet.data.names import (
    TEST,
    TRAIN,
    VALIDATION,
    Name,
    Skipped,
    is_bookkeeping,
    listed,
    parsed,
)
from circlet.formats.class_names import name_key
from circlet.ir import Array, Model, Shape, Tensor
from circlet.support.errors import DataError, setting

INPUT_NAME = re.compile(r"(xs|input|image|img|feature|sample|data|signal|pixel_value)s?|x_data")
TARGET_NAME = re.compile(r"(label|target|output)s?|ys|y_(true|data|labels?)|gt|ground_truth")
CLASSES_NAME = re.compile(r"(list_)?classes|(class|label|target)_names|categories")
STEERING_NAME = re.compile(r"(sample_)?weights?|splits?|folds?|subset")
"""Such an array says how the samples are to be used."""
POSITIONAL_NAME = re.compile(r"arr_\d+")

log = logging.getLogger("circlet")


class Entry(NamedTuple):
    shape: Shape | None
    """None if it is no plain array, in which case `read` says why."""
    read: Callable[[], Array]
    identity: Hashable = None
    """Is the same for two names of one array."""


class Keys(NamedTuple):
    x: list[str]
    y: list[str]


def as_text(array: Array) -> Array:
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _names(keys: Sequence[str]) -> dict[str, Name]:
    """A group that holds everything tells nothing apart."""
    tops = {key.partition("/")[0] for key in keys}
    if len(tops) == 1 and all("/" in key for key in keys) and not parsed(*tops).part:
        inner = _names([key.partition("/")[2] for key in keys])
        return dict(zip(keys, inner.values(), strict=True))
    return {key: parsed(key) for key in keys}


class _Archive:
    def __init__(self, entries: Mapping[str, Entry], path: str, model: Model | None) -> None:
        self._entries, self._path, self._names = entries, path, _names(list(entries))
        self._inputs, self._outputs = (model.inputs, model.outputs) if model else ([], [])
        state = state_of(model.graph) if model else ()
        self._state = {tensor for each in state for tensor in (each.before, each.after)}

    def _error(self, problem: str) -> DataError:
        return DataError(f"{self._path} holds {listed(self._entries) or 'nothing'}; {problem}")

    def _shape(self, key: str) -> Shape:
        return self._entries[key].shape or ()

    def _rows(self, key: str) -> Shape:
        return self._shape(key)[:1]

    def _fits_an_input(self, key: str) -> bool:
        size = math.prod(self._shape(key)[1:])
        return any(any(t.unknown_axes) or size == math.prod(t.shape[1:]) for t in self._inputs)

    def _only(self, keys: list[str], role: str) -> list[str]:
        if len(keys) > 1:
            raise self._error(
                f"each of {listed(keys)} could be the {role}; name the labels with "
                f"{setting('label', ...)}, and leave out others with {setting('skip', ...)}"
            )
        return keys

    def _called(self, keys: list[str], stem: str) -> list[str]:
        return self._only([key for key in keys if self._names[key].stem == stem], repr(stem))

    def _by_convention(self, keys: list[str], letter: str, tensors: list[Tensor]) -> list[str]:
        """Those called x, or after the tensors, or x0, x1 and so on."""
        named = [self._called(keys, parsed(tensor.name).stem) for tensor in tensors]
        by_name = [key for (key,) in named] if all(named) else []
        if len(set(by_name)) == len(by_name) > 1:
            return by_name
        if single := self._called(keys, letter) or (by_name if len(by_name) == 1 else []):
            return single
        for stem in (letter, "input" if letter == "x" else "output"):
            start = 0 if self._called(keys, f"{stem}_0") else 1
            numbered: list[str] = []
            while found := self._called(keys, f"{stem}_{start + len(numbered)}"):
                numbered += found
            if numbered:
                return numbered
        return []

    def _inputs_among(self, keys: list[str]) -> list[str]:
        """By convention, or after the inputs other than state. x may stand for one of those."""
        usual = self._by_convention(keys, "x", self._inputs)
        stems = {tensor: parsed(tensor.name).stem for tensor in self._inputs}
        if len(usual) == len(stems) or not 1 < len(stems) == len(set(stems.values())):
            return usual
        named = {t: key for t, stem in stems.items() for key in self._called(keys, stem)}
        unnamed = [key for key in usual if key not in named.values()]
        if not named or (unnamed and len(usual) > 1):  # x0, x1 and so on
            return usual
        gives_state = not self._state.isdisjoint(named)
        wanted = [tensor for tensor in self._inputs if gives_state or tensor not in self._state]
        missing = [tensor for tensor in wanted if tensor not in named]
        spare = [key for key in keys if key not in named.values()]
        unnamed = unnamed or self._matching(spare, INPUT_NAME)
        if len(missing) == len(unnamed) == 1 and missing[0] not in self._state:
            named[missing.pop()] = unnamed[0]
        if missing:
            shown = listed(f"{t.name!r} {list(t.shape)}" for t in missing)
            hint = "; give all of its state, or none" if self._state.intersection(missing) else ""
            raise self._error(f"it has no array for the model's input {shown}{hint}")
        return [named[tensor] for tensor in wanted]

    def _matching(self, keys: list[str], pattern: re.Pattern[str]) -> list[str]:
        return [key for key in keys if pattern.fullmatch(self._names[key].stem)]

    def _labelled(self, label: str) -> list[str]:
        """In every part, and in the order given."""
        found = []
        for name in label.split(","):
            stems = [
                self._names[key].stem for key in self._names if name_key(key) == name_key(name)
            ]
            stem = stems[0] if stems else parsed(name).stem
            keys = [key for key in self._names if self._names[key].stem == stem]
            if not keys:
                raise self._error(f"none of them is the label {name!r}")
            found += keys
        return found

    def _in_part(self, keys: list[str], labels: list[str] | None) -> Keys:
        y = [key for key in labels or () if key in keys]
        others = [key for key in keys if key not in y]
        x = self._inputs_among(others)
        others = [key for key in others if key not in x]
        x = x or self._only(self._matching(others, INPUT_NAME), "inputs")
        if labels is None:
            others = [key for key in others if key not in x]
            y = self._by_convention(others, "y", self._outputs)
            results = [tensor for tensor in self._outputs if tensor not in self._state]
            y = y or self._by_convention(others, "y", results)
            named = self._matching(others, TARGET_NAME)
            alike = [key for key in named if x and self._rows(key) == self._rows(self._leading(x))]
            y = y or self._only(alike or named, "labels")
        return Keys(x or self._remaining([key for key in others if key not in y], y), y)

    def _remaining(self, keys: list[str], y: list[str]) -> list[str]:
        """The inputs under any name, if nothing else could be them."""
        roles = (TARGET_NAME, CLASSES_NAME, STEERING_NAME)
        taken = [key for pattern in roles for key in self._matching(keys, pattern)]
        keys = [key for key in keys if key not in taken and self._names[key].stem != "y"]
        keys = [key for key in keys if not is_bookkeeping(self._names[key].stem or "x")]
        keys = [key for key in keys if self._rows(key) == self._rows(y[0] if y else key) != ()]
        fitting = list(filter(self._fits_an_input, keys))
        return self._only(fitting or keys, "inputs")

    def _by_position(self, keys: list[str]) -> dict[str, Keys]:
        """As np.savez numbers arrays that it gets without names."""
        count = max(len(self._inputs), 1)
        if len(keys) == 2 and list(map(self._fits_an_input, keys)) == [False, True] and count == 1:
            keys = keys[::-1]
        if len(keys) in (count, count + max(len(self._outputs), 1)):
            readings = [{TRAIN: Keys(keys[:count], keys[count:])}]
        elif len(keys) == 4 and count == 1:
            a, b, c, d = ([key] for key in keys)
            as_keras, as_sklearn = (Keys(a, b), Keys(c, d)), (Keys(a, c), Keys(b, d))
            readings = [
                {TRAIN: train, TEST: test}
                for train, test in (as_keras, as_sklearn)
                if self._shape(*train.x)[1:] == self._shape(*test.x)[1:]
            ]
        else:
            readings = []
        readings = [each for each in readings if all(map(self._is_aligned, each.values()))]
        if len(readings) != 1:
            raise self._error("their order does not tell what they are; save them as x=..., y=...")
        return readings[0]

    def _is_aligned(self, keys: Keys) -> bool:
        return len(set(map(self._rows, keys.x + keys.y))) == 1

    def _shared_with(self, part: list[str], plain: list[str]) -> list[str]:
        """An input that is one number, such as a sample rate, holds for every part."""
        own = {self._names[key].stem for key in part}
        inputs = {parsed(tensor.name).stem for tensor in self._inputs}
        numbers = [key for key in plain if self._entries[key].shape == ()]
        if own.isdisjoint(inputs | {"x"}):
            return []
        return [key for key in numbers if self._names[key].stem in inputs - own]

    def _leading(self, keys: list[str]) -> str:
        """The first input that has samples."""
        return next(filter(self._shape, keys), keys[0])

    def parts(self, label: str | None) -> dict[str, Keys]:
        keys = list(self._entries)
        if label in (None, "none") and keys and self._matching(keys, POSITIONAL_NAME) == keys:
            return self._by_position(sorted(keys, key=lambda key: (len(key), key)))
        labels = None if label in (None, "none") else self._labelled(str(label))
        groups = {
            part: [key for key in keys if self._names[key].part == part]
            for part in (TRAIN, VALIDATION, TEST, None)
        }
        for part in (TRAIN, VALIDATION, TEST):
            groups[part] += self._shared_with(groups[part], groups[None])
        found = {part: self._in_part(groups[part], labels) for part in (TRAIN, VALIDATION, TEST)}
        if not (found[TRAIN].x and found[TRAIN].y):  # such as x with y_train
            stems = {self._names[key].stem for key in groups[TRAIN]}
            plain = [key for key in groups[None] if self._names[key].stem not in stems]
            found[TRAIN] = self._in_part(groups[TRAIN] + plain, labels)
        parts = {part: each for part, each in found.items() if each.x}
        if not parts:
            names = [tensor.name for tensor in self._inputs]
            by_name = f"; or the inputs by name: {names}" if names else ""
            raise self._error(f"expected x and y, or x_train, y_train, x_test and y_test{by_name}")
        first = self._leading(next(iter(parts.values())).x)
        return {
            part: each
            for part, each in parts.items()
            if self._is_like(self._leading(each.x), first)
        }

    def _is_like(self, key: str, other: str) -> bool:
        """As val_loss is not like x_train."""
        is_named = self._names[key].stem in (self._names[other].stem, "x")
        return is_named or self._shape(key)[1:] == self._shape(other)[1:]

    def class_names(self, used: list[str]) -> dict[str, tuple[str, ...]]:
        """Under their key, if there are any."""
        spare = [key for key in self._entries if key not in used and not self._names[key].part]
        lists = [key for key in self._matching(spare, TARGET_NAME) if len(self._shape(key)) == 1]
        lists = [key for key in lists if self._rows(key) != self._rows(used[0])]
        for key in self._matching(spare, CLASSES_NAME) + lists:
            names = self._entries[key].read()
            if names.dtype.kind in "US" and names.shape == (len(np.unique(names)),):
                return {key: tuple(as_text(names).tolist())}
        return {}

    def check_spare(self, parts: dict[str, Keys], used: list[str], needs_labels: bool) -> None:
        identities = {self._entries[key].identity for key in used} - {None}
        spare = [
            key
            for key, entry in self._entries.items()
            if key not in used and entry.identity not in identities
        ]
        for key in spare:
            if doubt := self._doubt(key, parts, needs_labels):
                raise self._error(f"{key!r} {doubt}, or leave it out with {setting('skip', key)}")
        if spare:
            log.info("Left out of %s, as neither inputs nor labels: %s", self._path, listed(spare))

    def _doubt(self, key: str, parts: dict[str, Keys], needs_labels: bool) -> str | None:
        (part, stem), shape = self._names[key], self._shape(key)
        if part is not None and part not in parts:
            return f"is about {part} data, which has no inputs of its own; add x_{part}"
        x, y = parts.get(part or TRAIN) or next(iter(parts.values()))
        rows = math.prod(self._rows(self._leading(x)))
        is_large = self._entries[key].shape is None or math.prod(shape) >= rows
        is_statistic = stem.rpartition("_")[2] in ("mean", "std", "min", "max")
        if not y and needs_labels and is_large and not is_bookkeeping(stem) and not is_statistic:
            return f"could be the labels; say so with {setting('label', key)}"
        if STEERING_NAME.fullmatch(stem) and shape[:1] == (rows,):
            return "seems to weigh or divide the samples, which a data file cannot; apply it first"
        is_like_x = (
            len(shape) > 1 and shape[0] > 1 and shape[1:] == self._shape(self._leading(x))[1:]
        )
        if is_like_x and not is_statistic:
            return "could be more samples; join it to the others, call it x_val or x_test"
        return None


def from_archive(
    entries: Mapping[str, Entry], path: str, model: Model | None, label: str | None, skip: Skipped
) -> Dataset:
    whole = set(map(name_key, entries))

    def spellings(key: str) -> list[str]:
        """`speaker` stands for speaker_train too, unless it is an array of its own."""
        shorter = parsed(key).stem, *key.split("/")
        return [key, *(each for each in shorter if name_key(each) not in whole)]

    entries = {key: entry for key, entry in entries.items() if not skip.has(*spellings(key))}
    skip.check_all_met(path)
    archive = _Archive(entries, path, model)
    parts = archive.parts(label)
    used = [key for x, y in parts.values() for key in x + y]
    if any(parsed(key).stem not in ("x", "y") for key in used):
        for part, (x, y) in parts.items():
            log.info("The %s inputs are %s, with labels: %s", part, listed(x), listed(y) or "none")

    def read(keys: list[str]) -> Array | list[Array]:
        arrays = [entries[key].read() for key in keys]
        for index, key in enumerate(keys):
            if entries[key].shape == () and len(keys) > 1:  # a reader may have given it an axis
                arrays[index] = arrays[index].reshape(())
        return arrays if len(arrays) > 1 else arrays[0]

    splits = {
        part: Split(read(x), read(y) if y and label != "none" else None)
        for part, (x, y) in parts.items()
    }
    names = archive.class_names(used)
    archive.check_spare(parts, [*used, *names], needs_labels=label != "none")
    return Dataset.of(path, splits, class_names=next(iter(names.values()), None))
