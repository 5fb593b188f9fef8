"""Which of a table's columns are the inputs, and which the label."""

import logging
import math
import re
from typing import NamedTuple

from circlet.data.table_header import LABEL_NAMES, TELLING_ROWS
from circlet.data.table_layout import Table
from circlet.data.table_numbers import read_number
from circlet.errors import DataError
from circlet.formats.class_names import name_key

INDEX_NAME = re.compile(r"|unnamed: ?\d+|index|id|row|#|no\.?|nr\.?")

log = logging.getLogger("circlet")


class Sizes(NamedTuple):
    """The values in one sample of the model's inputs and outputs; None if unknown."""

    inputs: int | None
    outputs: int | None
    are_probabilities: bool


class Roles(NamedTuple):
    inputs: list[int]
    targets: list[int]


def _counts_rows(table: Table, column: int) -> bool:
    cells = [row.cells[column] for row in table.sample]
    return any(cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1))


def _without_index(table: Table, sizes: Sizes, named: list[int]) -> list[int]:
    columns = table.columns
    while table.header and len(columns) > 1 and columns[0] not in named:
        name = table.name(columns[0])
        is_spare = sizes.inputs is None or len(columns) > sizes.inputs + 1
        is_plain = not name or "unnamed" in name or _counts_rows(table, columns[0])
        if not INDEX_NAME.fullmatch(name) or not (is_spare or is_plain):
            break
        columns = columns[1:]
    is_spare = sizes.inputs is not None and len(columns) - sizes.inputs - 1 in (1, sizes.outputs)
    is_index = is_spare and _counts_rows(table, columns[0]) and columns[0] not in named
    return columns[1:] if is_index else columns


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
        titles = set(map(table.name, columns))
        has_coordinates = "z" in titles or ("x" in titles and len(columns) > 2)
        for name in LABEL_NAMES:
            named = [column for column in columns if table.name(column) == name]
            if len(named) == 1 and not (name == "y" and has_coordinates):
                return named
        if len(texts := [column for column in columns if table.is_text(column)]) == 1:
            return texts
    first, last = columns[:count], columns[-count:]
    fitting = _could_be_labels(table, [first, last], sizes.outputs and max(sizes.outputs, 2))
    if fitting == [first] and sizes.outputs == count == 1 and not sizes.are_probabilities:
        fitting = [first, last]  # classes for logits, or a switch before a quantity
    if len(fitting) > 1 or (not fitting and sizes.outputs not in (None, count)):
        ends = table.describe(first[0]), table.describe(last[-1])
        problem = "both {} and {} could be" if fitting else "neither {} nor {} looks like"
        raise DataError(f"{table.path}: {problem.format(*ends)} the label; name it with --label")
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
        if not targets and count and sizes.inputs:  # it has labels all the same
            unwanted = _guessed(table, columns, count, sizes)
            columns = [column for column in columns if column not in unwanted]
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
    if len(inputs) > 1 and len(table.sample) >= TELLING_ROWS and _counts_rows(table, inputs[0]):
        log.warning("The model gets %s, which only counts the rows", table.describe(inputs[0]))
    return Roles(inputs, targets)
