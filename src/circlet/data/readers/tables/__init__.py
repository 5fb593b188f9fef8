"""Data in CSV, TSV and Excel files, a sample in each row: from `cells`, by `layout` and `roles`."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from circlet.data.dataset import Dataset, Split
from circlet.data.labels import gives_probabilities
from circlet.data.names import Skipped
from circlet.data.readers.tables.cells import (
    PATTERNS,
    Row,
    Sheet,
    TableText,
    is_workbook,
    read_number,
)
from circlet.data.readers.tables.layout import MOST_LABEL_CHARACTERS, NO_LABELS, Table
from circlet.data.readers.tables.roles import (
    ModelSizes,
    Roles,
    columns_for,
    find_roles,
    sample_size,
    stored_label,
    stored_roles,
    total_size,
)
from circlet.data.spool import spooled
from circlet.formats.class_names import name_key
from circlet.ir import FLOAT32, Array, Card, InputCard, Model
from circlet.runtime.session import Session
from circlet.support.errors import CircletError, DataError, SettingsError, setting

ROWS_AT_ONCE = 256
FEWEST_PROBED = 30
TELLING_SHARE, TELLING_LEAD = 0.5, 0.3
LARGEST = float(np.finfo(FLOAT32).max)
PLAIN = re.compile(r"[0-9eE+.-]*")

log = logging.getLogger("circlet")


def numbers_in(table: Table, row: Row, columns: list[int], mark: str) -> list[float]:
    cells = [row.cells[column] for column in columns]
    try:
        is_plain = mark == "." and PLAIN.fullmatch("".join(cells))
        values = list(map(float, cells)) if is_plain else [read_number(c, mark) for c in cells]
    except ValueError:
        values = [read_number(cell, mark) for cell in cells]
    for column, cell, value in zip(columns, cells, values, strict=True):
        if not abs(value) <= LARGEST:
            problem = f"{cell!r} is not a finite number with the decimal mark {mark!r}"
            advice = (
                f"; {setting('skip', ...)} leaves a column out" if table.is_text(column) else ""
            )
            raise table.error(row, column, problem + advice if cell else "the cell is empty")
    return values


def _matrix(table: Table, columns: list[int], mark: str, dtype: type[np.generic]) -> Array:
    def pieces() -> Iterator[Array]:
        rows = table.rows()
        while some := list(itertools.islice(rows, ROWS_AT_ONCE)):
            yield np.array([numbers_in(table, row, columns, mark) for row in some], dtype)

    return spooled(pieces())


def label_in(table: Table, row: Row, column: int, is_needed: bool = True) -> str:
    if len(row.cells[column]) > MOST_LABEL_CHARACTERS:
        raise table.error(
            row, column, f"the label has more than {MOST_LABEL_CHARACTERS} characters"
        )
    if is_needed and row.cells[column].lower() in NO_LABELS:
        raise table.error(row, column, "the label is missing")
    return row.cells[column]


def _texts(table: Table, column: int) -> Array:
    return np.array([label_in(table, row, column) for row in table.rows()])


def _targets(
    table: Table, groups: list[list[int]], mark: str, model: Model | None
) -> Array | list[Array]:
    outputs, columns = model.outputs if model else [], list(itertools.chain(*groups))
    if len(columns) > 1:
        parts = [_matrix(table, each, mark, np.float32) for each in groups]
        return parts if len(parts) > 1 else parts[0]
    if table.is_text(columns[0]):
        return _texts(table, columns[0])
    values = _matrix(table, columns, mark, np.float64).ravel()
    # For a single score, whole numbers are quantities or yes and no, and floats serve for both.
    is_index = total_size(outputs) != 1 and (values == np.rint(values)).all()
    return values.astype(np.int64 if is_index and np.abs(values).max() < 2**53 else FLOAT32)


def _share_explained(table: Table, model: Model, roles: Roles, mark: str) -> float:
    """How much of the target's variance the model explains already, in the first rows."""
    x, y = (
        np.array([numbers_in(table, row, part, mark) for row in table.sample]) for part in roles
    )
    with contextlib.suppress(CircletError), np.errstate(all="ignore"):
        (answers,) = Session(model, threads=1).run(x.reshape(len(x), *model.inputs[0].shape[1:]))
        return float(np.nan_to_num(np.corrcoef(answers.ravel(), y.ravel())[0, 1])) ** 2
    return 0.0  # whatever takes the data will say why


def _check_guessed_target(table: Table, model: Model, roles: Roles, mark: str) -> None:
    """Nothing in a column of quantities says that it is the target, but the model's answers may."""
    (target,), columns = roles.targets, sorted([*roles.inputs, *roles.targets])
    if table.is_text(target) or len(table.sample) < FEWEST_PROBED:
        return
    own = _share_explained(table, model, roles, mark)
    for end in {columns[0], columns[-1]} - {target}:
        other = Roles([column for column in columns if column != end], [end])
        if _share_explained(table, model, other, mark) > max(TELLING_SHARE, own + TELLING_LEAD):
            raise DataError(
                f"{table.path}: {table.describe(target)} looks like the target, but the model's "
                f"answers fit {table.describe(end)} far better; name the target with "
                f"{setting('label', ...)}"
            )


def _in_groups(columns: list[int], sizes: Iterable[int]) -> list[list[int]]:
    remaining = iter(columns)
    return [list(itertools.islice(remaining, size)) for size in sizes]


def _target_groups(table: Table, columns: list[int], model: Model | None) -> list[list[int]]:
    """For each output."""
    if not model or len(columns) < 2:
        return [columns] if columns else []
    stored = list(map(name_key, model.card.input(0).label_columns or ()))
    if list(map(table.name, columns)) == stored and total_size(model.outputs) == len(columns):
        return _in_groups(columns, filter(None, map(sample_size, model.outputs)))
    return columns_for(table, columns, model.outputs)


def _card_of(table: Table, inputs: list[list[int]], targets: list[int]) -> Card:
    """Only headers that tell all columns apart are worth keeping."""
    header, card = table.header, Card()
    names = [table.name(column) for column in itertools.chain(*inputs, targets)]
    if not header:
        numbers = tuple(str(column + 1) for column in targets)
        return card.with_input(0, InputCard(label_columns=numbers or None))
    if not all(names) or len(set(names)) < len(names):
        return card
    for index, columns in enumerate(inputs):
        labels = tuple(header[column] for column in targets) if targets and not index else None
        titles = tuple(header[column] for column in columns)
        card = card.with_input(index, InputCard(columns=titles, label_columns=labels))
    return card


def open_table(path: Path, skip: Skipped, decimal: str | None, encoding: str | None) -> Table:
    if decimal is not None and decimal not in tuple(PATTERNS):
        raise SettingsError(f"the decimal mark is '.' or ',', not {decimal!r}")
    text = Sheet(path, decimal, skip) if is_workbook(path) else TableText(path, encoding, decimal)
    return Table(text)


def read_table(
    table: Table,
    model: Model | None,
    label: str | None,
    skip: Skipped,
    decimal: str | None,
    *,
    needs_labels: bool,
) -> Dataset:
    inputs = model.inputs if model else []
    if decimal is None:
        table.check_not_halved(total_size(inputs))
    outputs = total_size(model.outputs if model else [])
    are_probabilities = bool(model and gives_probabilities(model))
    sizes = ModelSizes(
        total_size(inputs), outputs, are_probabilities, bool(model and model.outputs[1:])
    )
    is_for_logs = bool(model and model.card.input(0).window)  # its columns are then channels
    card = model.card if model and not is_for_logs else Card()
    stored = [len(card.input(index).columns or ()) for index in range(len(inputs))]
    has_columns = bool(stored) and all(stored)
    if has_columns and table.header:
        roles = stored_roles(table, card, sizes, label, skip, needs_labels)
        groups = _in_groups(roles.inputs, stored)
    else:
        label = stored_label(table, card, sizes) if label is None else label
        roles = find_roles(table, sizes, label, skip)
        groups = columns_for(table, roles.inputs, inputs)
        if has_columns:
            log.info("The table has no header, so its columns are taken in the model's order")
    mark = decimal or table.decimal_mark([*roles.inputs, *roles.targets])
    is_regression = outputs == len(roles.targets) == len(inputs) == 1 and not are_probabilities
    is_guessed = label is None and not (has_columns and table.header)
    if model and is_regression and is_guessed:
        _check_guessed_target(table, model, roles, mark)
    # Large ids need more digits than a float32 has.
    is_real = all(tensor.dtype.kind == "f" or tensor.quantization for tensor in inputs)
    dtype = np.float32 if is_real else np.float64
    x = [_matrix(table, each, mark, dtype) for each in groups]
    targets = _target_groups(table, roles.targets, model)
    split = Split(
        x if len(x) > 1 else x[0], _targets(table, targets, mark, model) if targets else None
    )
    used = _card_of(table, groups, list(itertools.chain(*targets)))
    if is_for_logs or (has_columns and not table.header):  # the card's headers must stay
        used = Card()
    return Dataset(str(table.path), split, None, are_labels_typed=True, source="table", card=used)
