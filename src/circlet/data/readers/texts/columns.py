"""Which fields of a sample hold its text, and which its label or answer."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from circlet.data.names import Skipped, is_bookkeeping, listed, words_of
from circlet.data.readers.tables.cells import is_number
from circlet.data.readers.tables.layout import LABEL_NAMES
from circlet.data.readers.texts.records import Record
from circlet.ir import InputCard
from circlet.support.errors import DataError, SettingsError, setting

CLASS_NAMES = (*LABEL_NAMES, "intent", "sentiment", "topic")
CHAT_NAMES = ("messages", "conversations", "conversation")
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
PROMPT_NAMES = ("prompt", "instruction", "question", "query", "input")
CONTEXT_NAMES = ("input", "context")
"""Beside an instruction, what it applies to. Many samples have none."""
ANSWER_NAMES = ("completion", "response", "answer", "output")
LATER_NAMES = ("target", "tgt", "reference", "ref", "summary", "translation", "reply")
"""Of two texts, these are the answer. Among more they may be anything."""
PLAIN_NAMES = ("text", "sentence", "content", "document", "message", "utterance", "review")
TEXT_NAMES = frozenset(
    (*PLAIN_NAMES, *PROMPT_NAMES, *ANSWER_NAMES, "messages", "premise", "hypothesis", "text_pair")
).union(f"{name}_{end}" for name in ("text", "sentence", "question") for end in "12ab")
KNOWN_NAMES = TEXT_NAMES.union(CLASS_NAMES)
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")

log = logging.getLogger("circlet")


def key_of(name: str) -> str:
    return "_".join(words_of(name))


class Columns(NamedTuple):
    texts: tuple[str, ...]
    """One, an encoder's pair, or an instruction and its context."""
    target: str | None = None
    """The label, or the answer to the text."""
    system: str | None = None
    are_chats: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.texts, self.target, self.system)))

    def extends(self, other: "Columns") -> bool:
        """Whether it adds no more than what any sample for a language model may lack."""
        has_same_ends = (self.texts[0], self.target) == (other.texts[0], other.target)
        return has_same_ends and set(other.names) <= set(self.names)


class Fields:
    """Those of a file's first samples."""

    def __init__(self, path: object, sample: Sequence[Record], skip: Skipped) -> None:
        self.path, self._sample, self._skip = path, sample, skip
        # JSON may leave out what is empty, also in its first sample.
        self.all = list(dict.fromkeys(name for record in sample for name in record.fields))
        numbered = enumerate(self.all, 1)
        self.names = [name for n, name in numbered if not (skip.has(name) or skip.has_number(n))]

    def with_record(self, record: Record) -> "Fields":
        return Fields(self.path, [*self._sample, record], self._skip)

    def chats(self) -> str | None:
        """The field that holds whole chats. A "conversation" may also be prose."""
        names = (name for name in self.names if key_of(name) in CHAT_NAMES)
        return self.first_of(CHAT_NAMES[:1]) or next(filter(self.holds_messages, names), None)

    def holds_messages(self, name: str) -> bool:
        """A list of objects, or in a table's cell its JSON."""
        values = (record.fields.get(name) for record in self._sample)
        return any(LIST_OF_OBJECTS.match(str(each)) for each in values)

    def _values(self, name: str) -> list[str]:
        values = (record.fields.get(name) for record in self._sample)
        return [str(each) for each in values if isinstance(each, str | int | float) and each != ""]

    def first_of(self, wanted: Iterable[str], besides: str | None = None) -> str | None:
        by_key = {key_of(name): name for name in reversed(self.names) if name != besides}
        return next((by_key[key] for key in map(key_of, wanted) if key in by_key), None)

    def _found(self, label: str) -> str | None:
        places = {str(number): name for number, name in enumerate(self.all, 1)}
        if self.all:
            places |= {"first": self.all[0], "last": self.all[-1]}
        return self.first_of([label]) or places.get(label)

    def has(self, label: str) -> bool:
        return self._found(label) is not None

    def named(self, label: str) -> str:
        if (found := self._found(label)) is None:
            raise SettingsError(f"{self.path} has no column {label!r}; it has {listed(self.all)}")
        return found

    def stored(self, names: Sequence[str] | None) -> tuple[str, ...]:
        """A card's columns as this file spells them, if it has them all."""
        found = tuple(filter(None, (self.first_of([name]) for name in names or ())))
        return found if len(found) == len(names or ()) else ()

    @property
    def has_empty_column(self) -> bool:
        named = (name for name in self.names if not (name.isdecimal() or is_bookkeeping(name)))
        return self._sample[0].is_row and not all(map(self._values, named))

    def variety(self, name: str) -> float:
        values = self._values(name)
        return len(set(values)) / max(len(values), 1)

    def is_prose(self, name: str) -> bool:
        values = self._values(name)
        is_named = key_of(name) in TEXT_NAMES
        return is_named or 2 * sum(len(each.split()) > 1 for each in values) > len(values)

    def with_content(self, besides: str | None = None) -> list[str]:
        """Not those that only number or date the samples."""

        def is_counter(name: str) -> bool:
            values = self._values(name)
            return len(values) > 2 and self.variety(name) == 1 and all(map(str.isdecimal, values))

        names = [name for name in self.names if name != besides and self._values(name)]
        names = [name for name in names if not is_counter(name)]
        return [name for name in names if not is_bookkeeping(name)] or names

    def with_words(self, besides: str | None = None) -> list[str]:
        names = self.with_content(besides)
        return [name for name in names if not all(map(is_number, self._values(name)))]

    def repeats_label(self, name: str, label: str | None) -> bool:
        """As label_text does. The model would learn to read the answer there."""
        if not set(CLASS_NAMES).isdisjoint(words_of(name)):
            return True
        if label is None or self.variety(name) == 1:
            return False
        pairs = {(str(r.fields.get(name)), str(r.fields.get(label))) for r in self._sample}
        return len(pairs) == len({own for own, _ in pairs}) == len({other for _, other in pairs})

    def unclear(self, what: str) -> DataError:
        own = f"the fields {listed(map(repr, self.all))}" if self.all else "no fields"
        return DataError(
            f"{self._sample[0].place} has {own}, but "
            f"needs {what}; {setting('label', ...)} names the label or answer, and "
            f"{setting('skip', ...)} leaves fields out"
        )

    def note(self, columns: Columns, is_language: bool) -> None:
        own, role = ("prompt", "answer") if is_language and columns.target else ("text", "label")
        own = "chat" if columns.are_chats else own
        system = f", {columns.system!r} as the system prompt" if columns.system else ""
        target = f", and {columns.target!r} as the {role}" if columns.target else ""
        others = [name for name in self.names if name not in columns.names]
        unused = f"; {listed(map(repr, others))} is left out" if others else ""
        texts = " and ".join(map(repr, columns.texts))
        log.info("Reading %s as the %s%s%s%s", texts, own, system, target, unused)


def _guessed_label(fields: Fields) -> str | None:
    """The one column that is no prose; or of two, the one whose values repeat."""
    names = fields.with_content()
    if len(names) < 2:
        return None
    short = [name for name in names if not fields.is_prose(name)]
    if len(short) == 1:
        return short[0]
    repeating = [name for name in short or names if fields.variety(name) <= 0.5]
    repeating = [name for name in repeating if key_of(name) not in TEXT_NAMES]
    return repeating[0] if len(repeating) == 1 and len(names) == 2 else None


def for_classes(fields: Fields, card: InputCard, label: str | None) -> Columns:
    texts = fields.stored(card.text_columns)
    if label in (None, "none"):
        target = fields.first_of([*(card.label_columns or ()), *CLASS_NAMES])
        target = target or _guessed_label(fields)
    else:
        target = fields.named(str(label))
    if texts and target not in texts:
        return Columns(texts, target)
    names = fields.with_words(besides=target)
    if len(names) > 1:
        names = [name for name in names if not fields.repeats_label(name, target)] or names
        names = list(filter(fields.is_prose, names)) or names
    known = [name for name in names if key_of(name) in TEXT_NAMES]
    names = known if len(names) > 2 else names
    names = names or list(filter(None, [fields.first_of(PLAIN_NAMES, besides=target)]))
    if len(names) not in (1, 2) or (len(names) == 2 and not all(map(fields.is_prose, names))):
        raise fields.unclear("one text or a pair, and a label")
    if card.text_columns and len(names) != len(card.text_columns):
        raise fields.unclear(f"those that the model learned from, {listed(card.text_columns)}")
    return Columns(tuple(names), target)


def for_language(fields: Fields, card: InputCard, label: str | None) -> Columns:
    answer = None if label in (None, "none") else fields.named(str(label))
    system = fields.first_of(SYSTEM_NAMES, besides=answer)
    columns = _language_texts(fields, card, answer, system)
    is_plain = not (columns.target or columns.are_chats)
    return columns if is_plain or system in columns.names else columns._replace(system=system)


def _language_texts(
    fields: Fields, card: InputCard, answer: str | None, system: str | None
) -> Columns:
    if answer is None:
        if chats := fields.chats():
            return Columns((chats,), are_chats=True)
        answer = fields.first_of([*(card.label_columns or ()), *ANSWER_NAMES])
    names = fields.with_words(besides=answer)
    if len(names) > 1:
        names = [name for name in names if name != system]
    if answer is None:
        if text := fields.first_of(["text"]):
            return Columns((text,))
        if len(names) == 1 and (fields.first_of(["prompt"]) or fields.has_empty_column):
            raise fields.unclear("a completion for each prompt")
        if len(names) in (1, 2):
            names.sort(
                key=lambda name: (key_of(name) in LATER_NAMES) - (key_of(name) in PROMPT_NAMES)
            )
            return Columns((names[0],), names[1] if len(names) == 2 else None)
        raise fields.unclear("text, or prompt and completion, or messages")
    task = fields.first_of(["instruction"], besides=answer)
    given = fields.first_of(CONTEXT_NAMES, besides=answer)
    if task and given and all(name in (task, given) for name in names if fields.is_prose(name)):
        return Columns((task, given), answer)
    prompt = fields.first_of([*(card.text_columns or ()), "prompt"], besides=answer)
    if prompt is None and len(names) > 1:  # leaving out a second text would lose what it asks
        names = list(filter(fields.is_prose, names))
    if prompt is None and len(names) != 1:
        raise fields.unclear("one prompt for each answer")
    return Columns((prompt or names[0],), answer)
