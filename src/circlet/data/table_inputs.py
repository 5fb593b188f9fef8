"""Which of a table's columns fill which tensor, and in what order."""

import itertools
import logging
import math
import re
from collections import defaultdict

from circlet.data.table_layout import Table
from circlet.errors import DataError
from circlet.formats.class_names import name_key
from circlet.ir import Tensor

CONVERTERS_ADDITIONS = re.compile(r"^serving_default_|:\d+$")

log = logging.getLogger("circlet")


def sample_size(tensor: Tensor) -> int | None:
    return None if any(tensor.unknown_axes) else math.prod(tensor.shape[1:] or tensor.shape)


def total_size(tensors: list[Tensor]) -> int | None:
    sizes = list(map(sample_size, tensors))
    return sum(filter(None, sizes)) if sizes and all(sizes) else None


def _owner(title: str, tensors: list[Tensor]) -> Tensor | None:
    """The tensor with the longest name that starts the title: accel_x, accelX or accel (g)."""
    found = {}
    for tensor in tensors:
        name = CONVERTERS_ADDITIONS.sub("", name_key(tensor.name))
        ending = r"(?!\d)" if name[-1:].isdigit() else r"[a-z]?(?![a-z])"
        for spelling in filter(None, (name, name_key(tensor.name))):
            if re.match(re.escape(spelling) + ending, title):
                found[len(spelling)] = tensor
    return found[max(found)] if found else None


def _by_tensor(table: Table, columns: list[int], tensors: list[Tensor]) -> list[list[int]]:
    owners = {column: _owner(table.name(column), tensors) for column in columns}
    named = [[column for column in columns if owners[column] is each] for each in tensors]
    sizes = list(map(sample_size, tensors))
    if list(map(len, named)) == sizes:
        return named
    remaining = iter(columns)
    in_order = [list(itertools.islice(remaining, size)) for size in sizes]
    wanted = ", ".join(f"{size} for {t.name!r}" for size, t in zip(sizes, tensors, strict=True))
    for tensor, part in zip(tensors, in_order, strict=True):
        for column in part:
            if owners[column] not in (None, tensor):
                raise DataError(
                    f"{table.path}: {table.describe(column)} is named after one tensor, but lies "
                    f"in the place of another; the model needs {wanted}, by name or in that order"
                )
    log.info("Taking the columns in order: %s", wanted)
    return in_order


def _in_layout(table: Table, columns: list[int], tensor: Tensor) -> list[int]:
    """A header such as x0, x1, ..., y0, y1, ... shows which columns make up a channel."""
    sides = [size for size in tensor.shape[1:] if size > 1]
    channels = defaultdict(list)
    for column in columns:
        channels[re.sub(r"\d+", "", table.name(column))].append(column)
    lengths = set(map(len, channels.values()))
    if len(lengths) == 1 and sides == [*lengths, len(channels)]:
        return list(itertools.chain(*zip(*channels.values(), strict=True)))
    if len(lengths) == 1 and sides == [len(channels), *lengths]:
        return list(itertools.chain(*channels.values()))
    return columns


def columns_for(table: Table, columns: list[int], tensors: list[Tensor]) -> list[list[int]]:
    if total_size(tensors) != len(columns):
        return [columns]
    parts = _by_tensor(table, columns, tensors) if len(tensors) > 1 else [columns]
    return [_in_layout(table, *pair) for pair in zip(parts, tensors, strict=True)]
