"""Text as a model's tokens: from JSON Lines, tables and plain files."""

import contextlib
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from circlet.analysis.language import TextInputs, scores_last_token, scores_tokens, text_inputs
from circlet.analysis.logits import score_count
from circlet.analysis.vocabulary import position_rows, token_inputs
from circlet.data.dataset import IGNORED, Dataset, Split
from circlet.data.names import TABLE_SUFFIXES, TEST, TRAIN, VALIDATION, Skipped, listed
from circlet.data.readers.tables.cells import is_workbook
from circlet.data.readers.texts.classes import EncoderSamples, Labels
from circlet.data.readers.texts.columns import (
    PLAIN_NAMES,
    Columns,
    Fields,
    for_classes,
    for_language,
)
from circlet.data.readers.texts.files import class_folder, files_by_part, is_plain, text_files_in
from circlet.data.readers.texts.language import LanguageSamples
from circlet.data.readers.texts.late_fields import LateFields
from circlet.data.readers.texts.records import (
    Record,
    first_records,
    is_json,
    json_records,
    lines_of,
    pieces_of,
    whole_text,
)
from circlet.data.readers.texts.rows import FEWEST_TOKENS, Limit, Rows, padded_length
from circlet.data.readers.texts.table import TextTable, are_mostly_numbers
from circlet.data.spool import spooling
from circlet.data.tokenizer import Text, Tokenizer, find_tokenizer
from circlet.ir import FLOAT32, INT32, Array, Card, InputCard, Model
from circlet.support.arguments import check_switches, whole_number
from circlet.support.errors import DataError, UnsupportedError, named_errors, setting
from circlet.support.files import PathLike

log = logging.getLogger("circlet")


@dataclass(frozen=True)
class TextOptions:
    tokenizer: PathLike | None
    max_tokens: int | None
    truncate: bool | None
    label: str | None
    encoding: str | None


class _Part(NamedTuple):
    rows: Rows
    labels: Labels


def holds_text(path: Path, skip: Skipped, encoding: str | None) -> bool:
    """For what may be a table, or a folder of them, of tokens' numbers instead."""
    first = next(text_files_in(path, skip), None) if path.is_dir() else path
    if first is None:
        return False
    if not is_workbook(first) and is_json(first, encoding):
        return True
    try:
        if is_plain(first):  # it may be one endless line
            return not are_mostly_numbers(
                re.split(r"[\s,;|]+", next(pieces_of(first, encoding), ""))
            )
        return not TextTable(first, encoding, skip).holds_ids
    except DataError:  # reading it will say why
        return True


def _positions(model: Model, inputs: TextInputs, tokenizer: Tokenizer) -> int | None:
    if inputs.length:
        return inputs.length
    length = model.inputs[inputs.ids].shape[1]
    sizes = [tokenizer.positions, position_rows(model.graph, length)]
    if inputs.positions is not None:
        rows = token_inputs(model.graph).get(model.inputs[inputs.positions], 0)
        sizes.append(rows if rows > length else None)  # or else it grows with the inputs
    return min(filter(None, sizes), default=None)


def _no_language_model(model: Model, path: object, content: str, advice: str = "") -> Exception:
    output = model.outputs[0]
    if scores_last_token(model.graph):
        return UnsupportedError(
            f"{model.label} scores only the last position ({output.name!r} is "
            f"{list(output.shape)}), but text needs scores at every position; build it again "
            "without prune_lm_head=true in onnxruntime-genai's builder, or export it with "
            "logits_to_keep=0 from transformers"
        )
    return DataError(
        f"{path} holds {content}, but {model.label} is no language model: its output "
        f"{output.name!r} does not score the next token. It can learn classes from a text and a "
        f"label in each sample{advice}"
    )


class TextReader:
    def __init__(self, model: Model, options: TextOptions, skip: Skipped, use: str) -> None:
        """`use` is what becomes of the labels."""
        inputs = text_inputs(model.graph)
        assert inputs is not None
        # Without an axis of positions, it may be a classifier with as many classes as tokens.
        if scores_last_token(model.graph) and model.outputs[0].rank == 3:
            raise _no_language_model(model, "the data", "text")
        self._model, self._inputs, self._options = model, inputs, options
        self._skip, self._use, self._card = skip, use, model.card.input(0)
        if options.max_tokens is not None:
            whole_number("max_tokens", options.max_tokens, FEWEST_TOKENS)
        check_switches(truncate=options.truncate)
        self._tokenizer = Tokenizer(find_tokenizer(model, options.tokenizer), model)
        self._tokenizer.check_belongs(model, inputs.vocabulary)
        truncates = self._card.truncate if options.truncate is None else options.truncate
        positions = _positions(model, inputs, self._tokenizer)
        self._sees_padding = inputs.mask is None and not (
            inputs.length or scores_tokens(model.graph)
        )
        asked = options.max_tokens or (self._card.max_tokens if self._sees_padding else None)
        self._limit = Limit.of(positions, asked, self._card.max_tokens, bool(truncates))
        self._samples = (LanguageSamples if scores_tokens(model.graph) else EncoderSamples)(
            self._tokenizer, self._limit
        )
        self._columns: Columns | None = None
        self._has_names = False
        self._noted: set[str] = set()
        self._first_cut, self._cut_count = "", 0

    def _records(self, path: Path, folder: str | None) -> tuple[Iterator[Record], bool]:
        """With whether their fields have names. A plain file in a class's `folder` is one."""
        encoding, card = self._options.encoding, self._card
        if folder and is_plain(path):
            text = whole_text(path, encoding).strip()
            return iter([Record(str(path), {"text": text, "label": folder})]), False
        if not is_workbook(path) and is_json(path, encoding):
            return json_records(path, encoding), True
        if is_plain(path) and self._use == "unused" and not self._has_header(path):
            lines = lines_of(path, encoding)
            return (Record(place, {"text": line}) for place, line in lines), False
        table = TextTable(path, encoding, self._skip, self._expected_names(card))
        return table.records(), table.has_header

    def _expected_names(self, card: InputCard) -> list[str]:
        label = self._options.label
        names = [*(card.text_columns or ()), *(card.label_columns or ())]
        is_name = label not in (None, "none", "first", "last") and not str(label).isdecimal()
        return [*names, str(label)] if is_name else names

    def _has_header(self, path: Path) -> bool:
        """For a .txt file, whose lines may be samples or the rows of a table."""
        first = next(lines_of(path, self._options.encoding), ("", ""))[1]
        return "\t" in first or first.lower() == "text"

    @property
    def _is_language(self) -> bool:
        return isinstance(self._samples, LanguageSamples)

    def _chooser(self, fields: Fields) -> Callable[[Fields], Columns]:
        """Later files are read as the first was."""
        card, label = self._card, self._options.label
        if self._columns and self._has_names:
            targets = tuple(filter(None, [self._columns.target]))
            card = InputCard(text_columns=self._columns.texts, label_columns=targets)
        if self._is_language:
            return partial(for_language, card=card, label=label)
        has_messages = any(map(fields.holds_messages, fields.names))
        has_texts = fields.first_of(PLAIN_NAMES) or fields.stored(card.text_columns)
        is_listed_pair = fields.first_of(["completion"]) is not None
        if has_messages and (fields.chats() or is_listed_pair) and not has_texts:
            raise _no_language_model(self._model, fields.path, "chats")
        if self._columns and label and not fields.has(label):
            label = None  # a test file may have no labels
        return partial(for_classes, card=card, label=label)

    def _without_labels(self, fields: Fields) -> Exception:
        if scores_last_token(self._model.graph) or fields.first_of(["completion"]):
            advice = f"; {setting('label', ...)} names the label"
            return _no_language_model(self._model, fields.path, "prompts and completions", advice)
        return fields.unclear("a label for each text")

    def _accept(self, fields: Fields, columns: Columns, has_names: bool) -> None:
        if self._columns is None:
            needs_label = self._use in ("needed", "sorted") and self._options.label != "none"
            if needs_label and not (self._is_language or columns.target):
                raise self._without_labels(fields)
            self._columns, self._has_names = columns, has_names
            fields.note(columns, self._is_language)
        elif len(columns.texts) != len(self._columns.texts) and not self._is_language:
            raise fields.unclear(f"{len(self._columns.texts)} text(s), as the first file has")
        elif has_names and (new := set(fields.names).difference(self._noted, columns.names)):
            log.info("Leaving out %s of %s", listed(map(repr, sorted(new))), fields.path)
        self._noted.update(fields.names)

    def _read_file(self, path: Path, folder: str | None, part: _Part) -> None:
        samples, encoding = self._samples, self._options.encoding
        is_document = path.suffix.lower() not in TABLE_SUFFIXES and not is_json(path, encoding)
        if isinstance(samples, LanguageSamples) and is_document:
            if any(piece.strip() for piece in pieces_of(path, encoding)):
                with named_errors(path):
                    samples.add_document(part.rows, pieces_of(path, encoding))
            return
        records, has_names = self._records(path, folder)
        sample = first_records(records)
        if not sample:
            raise DataError(f"{path} has no samples")
        fields = Fields(path, sample, self._skip)
        choose = self._chooser(fields)
        columns = choose(fields)
        self._accept(fields, columns, has_names)
        late = LateFields(fields, choose, self._skip, may_grow=self._is_language)
        for record in itertools.chain(sample, records):
            with named_errors(record.place):
                columns = late.columns_for(record, columns)
                if samples.add(part.rows, record, columns):
                    self._first_cut = self._first_cut or record.place
                    self._cut_count += 1
                if isinstance(samples, EncoderSamples) and self._use != "unused":
                    part.labels.add(record, columns.target)
        late.note()

    def _all_inputs(self, rows: Rows, length: int, has_segments: bool) -> Array | list[Array]:
        inputs, arrays = self._inputs, []
        for place, tensor in enumerate(self._model.inputs):
            dtype = np.dtype(FLOAT32 if tensor.quantization else tensor.dtype)
            if place == inputs.ids:
                arrays.append(rows.ids(length, self._padding_id, dtype))
            elif place == inputs.mask:
                arrays.append(rows.mask(length, dtype))
            elif place == inputs.positions:
                arrays.append(rows.positions(length, dtype))
            elif has_segments:
                arrays.append(rows.companions(length, 0, dtype))
            else:
                arrays.append(np.broadcast_to(np.zeros((), dtype), (len(rows), length)))
        return arrays if len(arrays) > 1 else arrays[0]

    @property
    def _padding_id(self) -> int:
        own = self._tokenizer.padding_id
        return own if own < self._inputs.vocabulary else 0

    def _length_for(self, longest: int) -> int:
        if not self._sees_padding:
            return padded_length(longest, self._inputs, self._limit)
        if not (self._options.max_tokens or self._card.max_tokens):
            raise DataError(
                f"{self._model.label} takes any length and no mask, so its answers may depend on "
                "the padding; give the length to which your application pads with "
                f"{setting('max_tokens', ...)}. The longest text has {longest:,} tokens"
            )
        return self._limit.tokens

    def _split(self, part: _Part, length: int) -> Split:
        rows = part.rows
        if isinstance(self._samples, EncoderSamples):
            labels = part.labels.as_array(is_one_score=score_count(self._model.graph) == 1)
            return Split(self._all_inputs(rows, length, has_segments=True), labels)
        labels = None if self._use == "unused" else rows.companions(length, IGNORED, INT32)
        if self._use in ("unused", "optional"):  # it is to run, and not only through the loss
            return Split(self._all_inputs(rows, length, has_segments=False), labels)
        ids = rows.ids(length, self._padding_id, self._model.inputs[self._inputs.ids].dtype)
        return Split(ids, labels)

    def _used_card(self) -> Card:
        columns = self._columns if self._has_names else None
        used = InputCard(
            tokenizer=self._tokenizer.fingerprint,
            text_columns=columns.texts if columns else None,
            label_columns=(columns.target,) if columns and columns.target else None,
            max_tokens=self._options.max_tokens,
            truncate=self._limit.truncates or None,
        )
        return Card().with_input(0, used)

    def _note_changes(self) -> None:
        if self._cut_count:
            log.warning(
                "%s sample(s) were cut to %s tokens, as %s asks; the first is %s",
                *(f"{self._cut_count:,}", f"{self._limit.tokens:,}"),
                *(setting("truncate", True), self._first_cut),
            )
        if isinstance(self._samples, LanguageSamples) and self._samples.divided:
            log.info("%s long text(s) were divided into windows", f"{self._samples.divided:,}")

    def read(self, path: Path) -> Dataset:
        parts: dict[str, _Part] = {}
        with contextlib.ExitStack() as stack:
            for name, files in files_by_part(path, self._skip).items():
                rows = Rows(stack.enter_context(spooling()), self._inputs.vocabulary)
                parts[name] = _Part(rows, Labels())
                for file in files:
                    self._read_file(file, class_folder(file, path), parts[name])
                if not rows:
                    raise DataError(f"{files[0]} has no samples")
            longest = max(part.rows.longest for part in parts.values())
            length = self._length_for(longest)
            splits = {name: self._split(part, length) for name, part in parts.items()}
        self._note_changes()
        sources = {name: part.rows.provenance() for name, part in parts.items()}
        origins = (part.labels.origins for part in reversed(parts.values()))
        end_ids = self._samples.end_ids if isinstance(self._samples, LanguageSamples) else ()
        return Dataset.of(
            str(path),
            splits,
            source="text",
            are_labels_typed=not self._is_language,
            card=self._used_card(),
            provenance=sources.get(TRAIN),
            validation_provenance=sources.get(VALIDATION),
            test_provenance=sources.get(TEST, sources.get(VALIDATION)),
            label_origins={label: place for each in origins for label, place in each.items()},
            text=Text(self._tokenizer.path, end_ids),
        )
