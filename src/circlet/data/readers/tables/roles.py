"""Which columns of a table are labels, and which go to each input."""

import contextlib
import itertools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from circlet.data.names import PARTS, Skipped, is_bookkeeping, listed
from circlet.data.readers.tables.cells import is_number, read_number
from circlet.data.readers.tables.layout import LABEL_NAMES, TELLING_ROWS, Table
from circlet.formats.class_names import name_key
from circlet.ir import Card, Tensor
from circlet.support.errors import DataError, setting

CONVERTERS_ADDITIONS = re.compile(r"^serving_default_|:\d+$")

INDEX_NAME = re.compile(r"|unnamed: ?\d+|index|id|row|#|no\.?|nr\.?")
MONTH = r"(\d{1,2}|[^\W\d]{3,9}\.?)"
MOMENT = re.compile(
    rf"(\d{{1,4}}[-/. ]{MONTH}[-/. ]\d{{1,4}}|{MONTH} \d\d?, \d{{4}}|\d{{4}}-\d\d)([ T,].*)?"
    r"|(.* )?\d\d?:\d\d.*"
)
"""A date or a time of day."""
TOTAL = re.compile(r"(grand |sub)?totals?:?|(sum|summe|gesamt|mean|average):?", re.IGNORECASE)
QUANTITY = re.compile(r"[$€£] ?[-+]?[\d.,]+|[-+]?[\d.,]+ ?[^\d.,]{1,4}|true|false", re.IGNORECASE)
"""Text that stands for a number, such as 12 kg."""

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


class ModelSizes(NamedTuple):
    """The values in one sample of the model's inputs and outputs; None if unknown."""

    inputs: int | None
    outputs: int | None
    are_probabilities: bool
    has_several_outputs: bool


class Roles(NamedTuple):
    inputs: list[int]
    targets: list[int]


def _counts_rows(table: Table, column: int) -> bool:
    cells = table.cells(column)
    return any(cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1))


def _values(table: Table, column: int) -> set[float]:
    return {read_number(cell.replace(",", "."), ".") for cell in table.cells(column)}


def _is_unique(table: Table, column: int) -> bool:
    return len(set(table.cells(column))) == len(table.sample)


def _is_named_for_bookkeeping(table: Table, column: int) -> bool:
    return bool(table.header and is_bookkeeping(table.header[column]))


def _is_remark(table: Table, column: int) -> bool:
    """Text that no input could take, and that does not divide the samples into parts."""
    cells = list(filter(None, table.cells(column)))
    if table.name(column) in LABEL_NAMES or (cells and set(map(name_key, cells)) <= PARTS.keys()):
        return False
    numbers = [cell for cell in cells if is_number(cell) or QUANTITY.fullmatch(cell)]
    return not numbers or 2 * len(numbers) < len(cells)


def _tells_samples_apart(table: Table, column: int, sizes: ModelSizes) -> bool:
    """Dates, times and texts such as file names, which are neither inputs nor classes."""
    if not table.is_text(column) or not _is_remark(table, column):
        return False
    cells = table.cells(column)
    if 2 * sum(MOMENT.fullmatch(cell) is not None for cell in cells) > len(cells):
        return True
    return len(cells) > max(TELLING_ROWS, sizes.outputs or math.inf) and _is_unique(table, column)


def _without_index(
    table: Table, columns: list[int], sizes: ModelSizes, named: list[int]
) -> list[int]:
    while table.header and len(columns) > 1 and columns[0] not in named:
        name = table.name(columns[0])
        is_spare = sizes.inputs is None or len(columns) > sizes.inputs + max(len(named), 1)
        is_plain = not name or "unnamed" in name or _counts_rows(table, columns[0])
        if not INDEX_NAME.fullmatch(name) or not (is_spare or is_plain):
            break
        columns = columns[1:]
    spare = len(columns) - (sizes.inputs or len(columns))
    is_spare = spare == len(named) + 1 if named else spare - 1 in (1, sizes.outputs)
    is_index = is_spare and _counts_rows(table, columns[0]) and columns[0] not in named
    return columns[1:] if is_index else columns


def _without_spare(
    table: Table, columns: list[int], sizes: ModelSizes, named: list[int]
) -> list[int]:
    """Leaves out remarks, ids and times, but only if just the model's columns then remain."""
    others = [column for column in columns if column not in named]
    remarks = [column for column in others if _is_remark(table, column)]
    records = [column for column in others if _is_named_for_bookkeeping(table, column)]
    if not named:  # one of the texts may be the label, and the last number a time to predict
        remarks, records = [], [c for c in records if c != columns[-1] or c in remarks]
    if sizes.inputs is None:
        spare = [c for c in records if named and table.is_text(c)]
        return [column for column in columns if column not in spare]
    has_text_label = any(table.is_text(column) for column in others if column not in records)
    counts = [len(named) or 1] if named or has_text_label else [1, sizes.outputs, 0]
    for spare in (remarks, remarks + records):
        kept = [column for column in columns if column not in spare]
        if len(kept) - sizes.inputs in counts:
            return kept
    return columns


def named_columns(table: Table, label: str) -> list[int]:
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
            names = f"; it has {listed(table.header)}" if table.header else ""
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


def _titled(table: Table, columns: list[int]) -> list[int]:
    """The column whose title says that it is the label."""
    titles = set(map(table.name, columns))
    has_coordinates = "z" in titles or ("x" in titles and len(columns) > 2)
    for name in LABEL_NAMES:
        named = [column for column in columns if table.name(column) == name]
        if len(named) == 1 and not (name == "y" and has_coordinates):
            return named
    return []


def _doubt(table: Table, first: int, second: int) -> DataError:
    ends = f"{table.describe(first)} and {table.describe(second)}"
    return DataError(
        f"{table.path}: both {ends} could be the label; name it with {setting('label', ...)}"
    )


def _check_text_is_label(table: Table, text: int, columns: list[int], sizes: ModelSizes) -> None:
    """It could be an input that was never turned into numbers."""
    classes = sizes.outputs and max(sizes.outputs, 2)
    if text == columns[-1] or not classes or len(set(table.cells(text))) == classes > 2:
        return
    is_quantity = sizes.outputs == 1 and not sizes.are_probabilities
    values = _values(table, columns[-1])
    if is_quantity or (len(values) > 1 and all(value in range(classes) for value in values)):
        raise _doubt(table, text, columns[-1])


def _check_one_target(table: Table, chosen: list[int], end: int, is_asked_for: bool) -> None:
    """Several columns may also be one label, and inputs that a spare column has pushed along."""
    if len(chosen) < 2:
        return
    values = {column: _values(table, column) for column in chosen}
    is_multi_hot = all(each <= {0, 1} for each in values.values())
    if is_multi_hot and (is_asked_for or len(chosen) > 2):
        return
    is_index = all(value in range(len(chosen) + 1) for value in values[end])
    are_few = len(values[end]) <= len(chosen) and len(table.sample) >= TELLING_ROWS * len(chosen)
    if is_index or are_few or table.is_text(end):
        raise DataError(
            f"{table.path}: {table.describe(end)} could be the label, with {len(chosen) - 1} "
            f"column(s) too many, or one of {len(chosen)} targets; leave columns out with "
            f"{setting('skip', ...)}, or list all the targets with {setting('label', ...)}"
        )


def _guessed(table: Table, columns: list[int], count: int, sizes: ModelSizes) -> list[int]:
    if count == 1 and len(texts := [column for column in columns if table.is_text(column)]) == 1:
        _check_text_is_label(table, texts[0], columns, sizes)
        return texts
    first, last = columns[:count], columns[-count:]
    fitting = _could_be_labels(table, [first, last], sizes.outputs and max(sizes.outputs, 2))
    if fitting == [first] and sizes.outputs == count == 1 and not sizes.are_probabilities:
        fitting = [first, last]  # classes for logits, or a switch before a quantity
    if len(fitting) > 1 or (not fitting and sizes.outputs not in (None, count)):
        ends = table.describe(first[0]), table.describe(last[-1])
        problem = "both {} and {} could be" if fitting else "neither {} nor {} looks like"
        advice = f"name it with {setting('label', ...)}"
        if not fitting:
            advice += f", or leave a column out with {setting('skip', ...)}"
        raise DataError(f"{table.path}: {problem.format(*ends)} the label; {advice}")
    chosen = fitting[0] if fitting else last
    if not fitting:
        _check_one_target(table, last, last[-1], is_asked_for=False)
        _check_one_target(table, first, first[0], is_asked_for=False)
    records = [c for c in columns if c not in chosen and _is_named_for_bookkeeping(table, c)]
    if records and len(columns) - count > 1 and _is_unique(table, records[0]):
        raise DataError(
            f"{table.path}: {table.describe(records[0])} could be an input, or a spare column in "
            f"the place of a label; name the label with {setting('label', ...)}, or leave the "
            f"column out with {setting('skip', ...)}"
        )
    span = " to ".join(map(table.describe, dict.fromkeys([chosen[0], chosen[-1]])))
    role = "label" if fitting else f"target; {setting('label', ...)} names another"
    log.info("Taking %s for the %s", span, role)
    return chosen


def _too_many(table: Table, columns: list[int], targets: list[int], sizes: ModelSizes) -> DataError:
    wanted = f"{len(targets)} targets" if len(targets) > 1 else "a label"
    problem = (
        f"{table.path} has {len(columns)} columns of data, but the model takes {sizes.inputs} "
        f"values and {wanted}"
    )
    if 2 * len(columns) <= (sizes.inputs or 0):
        rows = f"give the rows of a sample with {setting('window', ...)}"
        return DataError(f"{problem}; if it is a sensor's log, {rows}")
    if len(columns) <= (sizes.inputs or 0):
        return DataError(problem)
    titles = [table.header[c] for c in columns if c not in targets] if table.header else []
    among = f" among {listed(titles)}" if titles else " by their numbers"
    return DataError(
        f"{problem}; name the spare ones{among} with {setting('skip', ...)}, or targets with "
        f"{setting('label', ...)}"
    )


def _check_no_totals(table: Table, unused: list[int]) -> None:
    """In a column that is left out, nothing else would notice such a row."""
    # Among remarks, average may be just one more value.
    unused = [c for c in unused if sum(bool(TOTAL.fullmatch(cell)) for cell in table.cells(c)) < 3]
    for row in table.rows() if unused else ():
        for column in unused:
            if TOTAL.fullmatch(row.cells[column]):
                problem = f"{row.cells[column]!r} marks a row that is no sample; remove it"
                raise table.error(row, column, problem)


def offered_columns(table: Table, named: list[int], skip: Skipped) -> list[int]:
    titles = set(map(table.name, table.columns))
    offered = []
    for column in table.columns:
        by_number = str(column + 1) not in titles and skip.has_number(column + 1)
        if not (skip.has(table.name(column)) or by_number) or column in named:
            offered.append(column)
    skip.check_all_met(table.path)
    return offered


def _note_left_out(table: Table, offered: list[int], used: list[int]) -> None:
    if spare := [table.describe(column) for column in offered if column not in used]:
        log.info("Left out, as neither inputs nor labels: %s", listed(spare))
    _check_no_totals(table, [c for c in table.columns if c not in used])


def _in_use(table: Table, sizes: ModelSizes, label: str | None, skip: Skipped) -> Roles:
    """The columns that are not spare, and those of them that are named as targets."""
    named = named_columns(table, label) if label is not None else []
    offered = offered_columns(table, named, skip)
    columns = [c for c in offered if c in named or not _tells_samples_apart(table, c, sizes)]
    if not columns:
        raise DataError(f"{table.path} has no columns of data")
    if not named and name_key(label or "none") == "none" and not sizes.has_several_outputs:
        named = _titled(table, _without_index(table, columns, sizes, []))
    columns = _without_spare(table, _without_index(table, columns, sizes, named), sizes, named)
    _note_left_out(table, offered, columns)
    return Roles(columns, named)


def by_header(table: Table, titles: Sequence[str], offered: list[int]) -> list[int]:
    by_name = defaultdict(list)
    for column in offered:
        by_name[table.name(column)].append(column)
    found = [by_name.get(name_key(title), []) for title in titles]
    if missing := [repr(title) for title, each in zip(titles, found, strict=True) if not each]:
        others = [table.describe(c) for c in offered if [c] not in found]
        raise DataError(
            f"{table.path} lacks the column(s) {listed(missing)}, which the model takes"
            + (f"; if they are among {listed(others)}, give them those headers" if others else "")
        )
    if repeated := next((each for each in found if len(each) > 1), None):
        raise DataError(
            f"{table.path}: {listed(map(table.describe, repeated))} have the same header; leave "
            f"out by number with {setting('skip', ...)} what the model does not take"
        )
    return [column for (column,) in found]


def stored_targets(table: Table, stored: Sequence[str]) -> list[int]:
    """Empty unless the table has them all."""
    titles = [table.name(column) for column in table.columns]
    if any(titles.count(name_key(title)) != 1 for title in stored):
        return []
    return [table.columns[titles.index(name_key(title))] for title in stored]


def _targets_among(table: Table, others: list[int], sizes: ModelSizes, card: Card) -> list[int]:
    """For a table that lacks the card's label. It has none, or under another name."""
    others = [column for column in others if not _is_named_for_bookkeeping(table, column)]
    others = [column for column in others if not _tells_samples_apart(table, column, sizes)]
    if not others or (titled := _titled(table, others)):
        return titled if others else []
    stored = card.input(0).label_columns
    is_classifier = sizes.are_probabilities or (sizes.outputs or 0) > len(stored or [None])
    if len(others) == 1 and is_classifier:
        classes = sizes.outputs and max(sizes.outputs, 2)
        if table.is_text(others[0]) or _could_be_labels(table, [others], classes):
            log.info("Taking %s for the label", table.describe(others[0]))
            return others
    lack = f"lacks the model's label, {listed(map(repr, stored))}" if stored else "names no label"
    raise DataError(
        f"{table.path} {lack}; say with {setting('label', ...)} which of "
        f"{listed(map(table.describe, others))} it is, or that there is none"
    )


def stored_roles(
    table: Table, card: Card, sizes: ModelSizes, label: str | None, skip: Skipped, is_needed: bool
) -> Roles:
    """By the headers on a model's card. `is_needed` is false if any label may be left out."""
    stored = stored_targets(table, card.input(0).label_columns or ())
    targets = named_columns(table, label) if label is not None else []
    offered = offered_columns(table, targets, skip)
    inputs = by_header(
        table, [name for each in card.inputs for name in each.columns or ()], offered
    )
    others = [column for column in offered if column not in inputs]
    if label is None and stored and set(stored) <= set(others):
        targets = stored
    elif label is None:
        with contextlib.suppress(*([] if is_needed else [DataError])):
            targets = _targets_among(table, others, sizes, card)
    elif not targets and name_key(label) != "none":
        count = len(card.input(0).label_columns or [None])
        targets = others[:count] if name_key(label) == "first" else others[-count:]
    if taken := [column for column in targets if column in inputs]:
        raise DataError(
            f"{table.path}: {table.describe(taken[0])} is one of the model's inputs, so it cannot "
            "be the label"
        )
    if sorted(targets) == sorted(stored) and not named_columns(table, label or "none"):
        targets = stored
    elif stored and targets and targets != stored:
        log.warning(
            "Taking %s for the label, although the model's card says %s",
            *(listed(map(table.describe, each)) for each in (targets, stored)),
        )
    _note_left_out(table, offered, inputs + targets)
    return Roles(inputs, targets)


def stored_label(table: Table, card: Card, sizes: ModelSizes) -> str | None:
    """As `label` would name it, for a table that is read by position."""
    stored = card.input(0).label_columns or ()
    if table.header:
        numbers = [str(column + 1) for column in stored_targets(table, stored)]
        return ",".join(numbers) or None
    is_alike = len(table.columns) == (sizes.inputs or 0) + len(stored)
    are_numbers = set(stored) <= {str(column + 1) for column in table.columns}
    return ",".join(stored) if stored and is_alike and are_numbers else None


def find_roles(table: Table, sizes: ModelSizes, label: str | None, skip: Skipped) -> Roles:
    columns, targets = _in_use(table, sizes, label, skip)
    end = None if label is None or named_columns(table, label) else name_key(label)
    count = max(len(targets), 1) if sizes.inputs is None else len(columns) - sizes.inputs
    if count == 0 and (label is None or end == "none"):
        is_label = [table.name(column) in LABEL_NAMES[:-1] for column in columns]
        targets = [] if end else list(itertools.compress(columns, is_label))
    elif count not in ((len(targets),) if targets else (0, 1, sizes.outputs)):
        raise _too_many(table, columns, targets, sizes)
    elif end in ("first", "last"):
        targets = columns[: count or 1] if end == "first" else columns[-(count or 1) :]
        _check_one_target(table, targets, targets[0 if end == "first" else -1], is_asked_for=True)
    elif not targets and (sizes.inputs or not end):
        titled = _titled(table, columns) if count == 1 else []
        targets = titled or _guessed(table, columns, count, sizes)
    inputs = [column for column in columns if column not in targets]
    if len(inputs) != (sizes.inputs or len(inputs)) or not inputs:
        raise DataError(
            f"{table.path} has {len(inputs)} columns besides any label, but the model takes "
            f"{sizes.inputs or 'at least one'}"
        )
    is_telling = len(inputs) > 1 and len(table.sample) >= TELLING_ROWS
    if is_telling and _counts_rows(table, inputs[0]):
        counter = f"{table.describe(inputs[0])}, which only counts the rows"
        if label is None:
            raise DataError(
                f"the model takes {len(inputs)} columns, so from {table.path} it would get "
                f"{counter}. Is a column missing? If not, confirm the labels with "
                f"{setting('label', ...)}"
            )
        log.warning("The model gets %s", counter)
    return Roles(inputs, [] if end == "none" else targets)
