"""Which of a table's columns are the inputs, and which the label."""

import logging
import math
import re
from typing import NamedTuple

from circlet.data.table_layout import LABEL_NAMES, Table
from circlet.data.table_numbers import read_number
from circlet.errors import DataError
from circlet.formats.class_names import name_key

INDEX_NAME = re.compile(r"|unnamed: ?\d+|index|id|row|#|no\.?|nr\.?")

log = logging.getLogger("circlet")


class Sizes(NamedTuple):
    """The values in one sample of the model's inputs and outputs; None if unknown."""

    inputs: int | None
    outputs: int | None


class Roles(NamedTuple):
    inputs: list[int]
    targets: list[int]


def _without_index(table: Table, sizes: Sizes, named: list[int]) -> list[int]:
    columns = table.columns
    while table.header and len(columns) > 1 and columns[0] not in named:
        name = table.name(columns[0])
        is_spare = sizes.inputs is None or len(columns) > sizes.inputs + 1
        if not INDEX_NAME.fullmatch(name) or not (is_spare or not name or "unnamed" in name):
            break
        columns = columns[1:]
    is_spare = sizes.inputs is not None and len(columns) - sizes.inputs - 1 in (1, sizes.outputs)
    firsts = [row.cells[columns[0]] for row in table.sample]
    counts = any(firsts == list(map(str, range(start, start + len(firsts)))) for start in (0, 1))
    return columns[1:] if is_spare and counts and columns[0] not in named else columns


def _named(table: Table, label: str) -> list[int]:
    """Empty for first, last and none, which depend on the index."""
    found = []
    parts = [label] if name_key(label) in map(table.name, table.columns) else label.split(",")
    for part in map(name_key, parts):
        matches = [column for column in table.columns if part and table.name(column) == part]
        if not matches and part.isascii() and part.isdecimal() and len(part) < 10:
            matches = [column for column in table.columns if column + 1 == int(part)]
        if not matches and part in ("first", "last", "none") and len(parts) == 1:
            return []
        if len(matches) != 1:
            names = f"; it has {', '.join(table.header[:12])}" if table.header else ""
            raise DataError(f"{table.path} has {len(matches) or 'no'} columns {part!r}{names}")
        found += matches
    return found


def _could_be_labels(table: Table, ends: list[list[int]], classes: int | None) -> list[list[int]]:
    """Those ends of the rows that hold class indices or one-hot rows, and not always the same."""
    seen: list[set[tuple[float, ...]] | None] = [set() for _ in ends]
    for row in table.rows():
        for index, end in enumerate(ends):
            if (found := seen[index]) is not None:
                values = tuple(read_number(row.cells[c].replace(",", "."), ".") for c in end)
                found.add(values)
                is_whole = all(value.is_integer() and value >= 0 for value in values)
                if not is_whole or (len(end) > 1 and sum(values) != 1):
                    seen[index] = None
    whole = [(end, found) for end, found in zip(ends, seen, strict=True) if found]
    varied = [(end, found) for end, found in whole if len(found) > 1] or whole
    in_range = [end for end, found in varied if max(map(max, found)) < (classes or math.inf)]
    return in_range or [end for end, _ in varied if classes and classes > 2]


def _guessed(table: Table, columns: list[int], count: int, sizes: Sizes) -> list[int]:
    if count == 1:
        for name in LABEL_NAMES:
            named = [column for column in columns if table.name(column) == name]
            is_coordinate = name == "y" and "z" in map(table.name, columns)
            if len(named) == 1 and not is_coordinate:
                return named
        if len(texts := [column for column in columns if table.is_text(column)]) == 1:
            return texts
    first, last = columns[:count], columns[-count:]
    fitting = _could_be_labels(table, [first, last], sizes.outputs and max(sizes.outputs, 2))
    if len(fitting) > 1 or (not fitting and sizes.outputs not in (None, count)):
        raise DataError(
            f"{table.path}: {'both' if fitting else 'neither'} {table.describe(first[0])} "
            f"{'and' if fitting else 'nor'} {table.describe(last[-1])} could be the label, by "
            f"{'holding' if fitting else 'not holding'} whole numbers only; name it with --label"
        )
    chosen = fitting[0] if fitting else last
    span = " to ".join(map(table.describe, dict.fromkeys([chosen[0], chosen[-1]])))
    log.info("Taking %s for the %s", span, "label" if fitting else "target; --label names another")
    return chosen


def find_roles(table: Table, sizes: Sizes, label: str | None) -> Roles:
    targets = _named(table, label) if label is not None else []
    columns = _without_index(table, sizes, targets)
    count = 1 if sizes.inputs is None else len(columns) - sizes.inputs
    if count not in (0, 1, sizes.outputs) or (targets and sizes.inputs and count != len(targets)):
        raise DataError(
            f"{table.path} has {len(columns)} columns of data, but the model takes {sizes.inputs} "
            "values and a label; remove any other columns"
        )
    if label is not None and not targets:
        ends = {"first": columns[: count or 1], "last": columns[-(count or 1) :], "none": []}
        targets = ends[name_key(label)]
    elif label is None and count:
        targets = _guessed(table, columns, count, sizes)
    elif label is None:
        targets = [column for column in columns if table.name(column) in LABEL_NAMES[:-1]]
    inputs = [column for column in columns if column not in targets]
    if len(inputs) != (sizes.inputs or len(inputs)) or not inputs:
        raise DataError(
            f"{table.path} has {len(inputs)} columns besides any label, but the model takes "
            f"{sizes.inputs or 'at least one'}"
        )
    return Roles(inputs, targets)
