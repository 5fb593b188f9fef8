"""Samples for a language model: which of their tokens it is to learn."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property

from circlet.data.chat_template import ChatTemplate, Message
from circlet.data.dataset import IGNORED
from circlet.data.readers.texts.chats import (
    ASSISTANT,
    Chats,
    Marked,
    answer_places,
    checked_messages,
    completed_chat,
    with_system,
)
from circlet.data.readers.texts.columns import CHAT_NAMES, Columns
from circlet.data.readers.texts.records import Record, checked_text
from circlet.data.readers.texts.rows import Limit, Rows, check_characters, digest
from circlet.data.readers.texts.windows import in_pieces, windows_of, with_one_last_newline
from circlet.data.tokenizer import Tokenizer
from circlet.formats.text_files import CHAT_TEMPLATE, TOKENIZER_CONFIG
from circlet.support.errors import DataError, setting

PLAIN, PAIRS, CHATS = "plain text", "a prompt and a completion", "a chat"
TELLING_KEYS = {**dict.fromkeys(CHAT_NAMES, CHATS), "completion": PAIRS, "text": PLAIN}

log = logging.getLogger("circlet")


def _kind_of(columns: Columns) -> str:
    if columns.target:
        return PAIRS
    return CHATS if columns.are_chats else PLAIN


def _system_of(record: Record, columns: Columns) -> str | None:
    value = record.fields.get(columns.system) if columns.system else None
    text = "" if value is None else checked_text(value, repr(columns.system), may_be_empty=True)
    return text if text.strip() else None


def _shared_start(ids: Sequence[int], others: Sequence[int]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(ids, others, strict=False)) if a != b)
    return next(differing, min(len(ids), len(others)))


class LanguageSamples:
    def __init__(self, tokenizer: Tokenizer, limit: Limit) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._kind: str | None = None
        self._pairs_are_chats: bool | None = None
        self._has_listed_pairs = False
        self.divided = 0
        """How many texts became several windows."""

    @cached_property
    def _chats(self) -> Chats | None:
        if (found := self._tokenizer.chat_template()) is None:
            return None
        return Chats(ChatTemplate(*found, self._tokenizer.named_tokens), self._tokenizer)

    @property
    def end_ids(self) -> tuple[int, ...]:
        are_chats = self._kind == CHATS or self._pairs_are_chats or self._has_listed_pairs
        chats = self._chats if are_chats else None
        closers = [self._tokenizer.special[chats.closer]] if chats and chats.closer else []
        return tuple(dict.fromkeys([*closers, *self._tokenizer.end_ids]))

    def _expect(self, kind: str) -> None:
        if self._kind not in (None, kind):
            raise DataError(f"it is {kind}, but the first sample is {self._kind}; use one kind")
        if self._kind is None and kind != CHATS and not self._tokenizer.end_ids:
            log.warning(
                "No %s beside %s names the end token, so the model does not learn to stop",
                *(TOKENIZER_CONFIG, self._tokenizer.path),
            )
        self._kind = kind

    def add_document(self, rows: Rows, pieces: Iterable[str]) -> None:
        """Each window stands alone, so that one file can be split."""
        self._add_windows(rows, with_one_last_newline(pieces), self._limit.window, None)

    def _add_windows(self, rows: Rows, pieces: Iterable[str], size: int, group: int | None) -> None:
        self._expect(PLAIN)
        if size < len(self._tokenizer.opening) + 2:
            raise DataError(f"a window of {size} tokens has no room for text")
        before = len(rows)
        for ids, unscored in windows_of(pieces, self._tokenizer, size):
            rows.add_window(ids, [IGNORED] * unscored + ids[unscored:], group)
        self.divided += len(rows) > before + 1

    def add(self, rows: Rows, record: Record, columns: Columns) -> bool:
        """Returns whether it was cut."""
        fields, kind = record.fields, _kind_of(columns)
        for name in filter(None, (columns.texts[0], columns.target)):
            if fields.get(name) is None:
                own = (kind for key, kind in TELLING_KEYS.items() if fields.get(key) is not None)
                self._expect(next(own, kind))
                raise DataError(f"it has no {name!r}")
        first = fields[columns.texts[0]]
        if kind == PLAIN:
            text = checked_text(first, repr(columns.texts[0]))
            self._add_windows(rows, in_pieces(text), self._limit.tokens, digest(text))
            return False
        self._expect(kind)
        system, tools = _system_of(record, columns), fields.get("tools")
        if columns.target is None:
            messages = checked_messages(first, columns.texts[0])
            return self._add_chat(rows, with_system(messages, system), tools)
        has_lists = isinstance(first, list) or isinstance(fields[columns.target], list)
        if has_lists and len(columns.texts) == 1:
            self._has_listed_pairs = True
            messages = completed_chat(fields, columns.texts[0], columns.target)
            return self._add_chat(rows, with_system(messages, system), tools)
        prompt = checked_text(first, f"the prompt {columns.texts[0]!r}")
        for name in columns.texts[1:]:
            if str(fields.get(name) or "").strip():
                prompt += "\n\n" + checked_text(fields[name], repr(name))
        answer = checked_text(fields[columns.target], f"the answer {columns.target!r}")
        if self._pairs_are_chats is None:
            self._pairs_are_chats = self._suits_template(prompt)
        if self._pairs_are_chats:
            messages = [{"role": "user", "content": prompt}, {"role": ASSISTANT, "content": answer}]
            return self._add_chat(rows, with_system(messages, system), None)
        if system:
            raise DataError(
                f"it has the system prompt {columns.system!r}, but without a chat template there "
                "is no place for one; make it part of the prompt, or leave it out with "
                f"{setting('skip', columns.system)}"
            )
        return self._add_pair(rows, prompt, " " + answer if record.is_row else answer)

    def _suits_template(self, prompt: str) -> bool:
        chats, stops = self._chats, self._tokenizer.stop_ids
        if chats is None:
            reason = "the model has no chat template"
        elif any(marker in prompt for marker in chats.markers):
            reason = "the prompts have the chat template's tokens already"
        elif chats.closer and stops and self._tokenizer.special[chats.closer] not in stops:
            reason = f"the model does not stop at {chats.closer}, so it is no chat model"
        else:
            log.info("Each prompt and completion becomes a chat, by the template in %s", chats.path)
            return True
        log.info("Each completion follows its prompt directly, as %s", reason)
        return False

    def _add_chat(self, rows: Rows, messages: Sequence[Message], tools: object) -> bool:
        if self._chats is None:
            raise DataError(
                f"it is a chat, but {self._tokenizer.path.parent} has no chat template, in "
                f"{CHAT_TEMPLATE} or {TOKENIZER_CONFIG}; give a prompt and a completion as "
                "texts instead"
            )
        prompt = messages[: answer_places(messages)[0]]
        group = digest([(message["role"], message["content"]) for message in prompt])
        were_cut = [
            self._add_marked(rows, marked, [], [], group)
            for marked in self._chats.marked(messages, tools)
        ]
        return any(were_cut)

    def _add_pair(self, rows: Rows, prompt: str, answer: str) -> bool:
        marked = Marked(prompt + answer, [(len(prompt), len(prompt + answer))])
        opening, ending = self._tokenizer.opening, self._tokenizer.end_ids[:1]
        return self._add_marked(rows, marked, opening, ending, digest(prompt))

    def _add_marked(
        self, rows: Rows, marked: Marked, opening: list[int], ending: list[int], group: int
    ) -> bool:
        """The text is divided whole. A token that reaches into an answer is part of that."""
        check_characters(len(checked_text(marked.text, "its text")))
        ids, limit = self._tokenizer.ids(marked.text), self._limit
        opening = [] if ids[: len(opening)] == opening else opening
        ending = [] if set(self._tokenizer.end_ids).intersection(ids[-2:]) else ending
        count = len(opening) + len(ids) + len(ending)
        if count > limit.tokens and not limit.truncates:
            raise limit.refusal(count)
        labels = [IGNORED] * len(ids)
        for answer in marked.answers:
            start, stop = (_shared_start(ids, self._tokenizer.ids(marked.text[:n])) for n in answer)
            labels[start:stop] = ids[start:stop]
            if stop >= limit.tokens:
                break
        labels = ([IGNORED] * len(opening) + labels + ending)[: limit.tokens]
        labels[0] = IGNORED
        if max(labels) == IGNORED:
            raise DataError(f"none of its answer is within the first {limit.tokens:,} tokens")
        rows.add((opening + ids + ending)[: limit.tokens], labels, group)
        return count > limit.tokens
