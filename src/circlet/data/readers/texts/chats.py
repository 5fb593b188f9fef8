"""A chat as text, with the stretches that the assistant says."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from circlet.data.chat_template import ChatTemplate, Message
from circlet.data.names import listed
from circlet.data.readers.texts.records import checked_text, kind_of
from circlet.data.readers.texts.rows import check_characters
from circlet.data.tokenizer import Tokenizer
from circlet.support.errors import DataError, named_errors

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
ROLES = (SYSTEM, USER, ASSISTANT, "tool")
SHAREGPT_KEYS = {"from": "role", "value": "content"}
SHAREGPT_ROLES = {"human": USER, "gpt": ASSISTANT}
MOST_MESSAGES = 256
PROBE = ({"role": "user", "content": "Question"}, {"role": ASSISTANT, "content": "Probed"})


class Marked(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """Where each starts and stops. Its end token is part of it."""


def _checked_message(message: Any, number: int) -> Message:
    if not isinstance(message, dict):
        raise DataError(f"message {number} is {kind_of(message)}, not an object")
    keys = {} if "role" in message else SHAREGPT_KEYS
    message = {keys.get(key, key): value for key, value in message.items()}
    for key in ("role", "content"):
        if key not in message and not (key == "content" and message.get("tool_calls")):
            raise DataError(f"message {number} has no {key!r}")
    role = checked_text(message["role"], f"the role of message {number}").strip().lower()
    role = SHAREGPT_ROLES.get(role, role)
    if role not in ROLES:
        raise DataError(f"message {number} has the unknown role {role!r}; use {listed(ROLES)}")
    if message.get("tool_calls") and message.get("content") in (None, ""):
        return {**message, "role": role, "content": ""}
    what = f"the {'answer in' if role == ASSISTANT else 'content of'} message {number}"
    content = checked_text(message["content"], what, may_be_empty=role != ASSISTANT)
    return {**message, "role": role, "content": content}


def _listed_messages(value: Any, name: str) -> list[Message]:
    if isinstance(value, str):  # a table's cell
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise DataError(f"{name!r} is a text that is no JSON list") from None
    if not isinstance(value, list):
        raise DataError(f"{name!r} is {kind_of(value)}, not a list")
    if len(value) > MOST_MESSAGES:
        raise DataError(f"it has {len(value):,} messages, above the limit of {MOST_MESSAGES}")
    return [_checked_message(each, number) for number, each in enumerate(value, 1)]


def _turns(value: Any, name: str, role: str) -> list[Message]:
    if not isinstance(value, list):
        return [{"role": role, "content": checked_text(value, repr(name))}]
    if not value:
        raise DataError(f"{name!r} is empty")
    with named_errors(repr(name)):
        return _listed_messages(value, name)


def completed_chat(fields: Mapping[str, Any], prompt: str, completion: str) -> list[Message]:
    """Of two fields that may be lists of messages. Answers within the prompt are not learned."""
    asked = _turns(fields[prompt], prompt, USER)
    answered = _turns(fields[completion], completion, ASSISTANT)
    if answered[: len(asked)] == asked:  # sets of preferences repeat it
        answered = answered[len(asked) :]
    if asked[-1]["role"] == ASSISTANT:
        raise DataError(f"{prompt!r} ends with the assistant's turn, so nothing is left to answer")
    if not answered or answered[0]["role"] != ASSISTANT:
        raise DataError(f"{completion!r} does not start with an answer of the assistant")
    unscored = [{**each, "weight": 0} if each["role"] == ASSISTANT else each for each in asked]
    return checked_messages([*unscored, *answered], completion)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    if system is None:
        return messages
    if messages[0]["role"] != SYSTEM:
        # A greeting that opened the chat still answers nothing.
        first = {**messages[0], "weight": 0} if messages[0]["role"] == ASSISTANT else messages[0]
        return [{"role": SYSTEM, "content": system}, first, *messages[1:]]
    if messages[0]["content"].strip() != system.strip():
        raise DataError("it has a system prompt, and another in its first message")
    return messages


def checked_messages(value: Any, name: str) -> list[Message]:
    messages = _listed_messages(value, name)
    if not answer_places(messages):
        raise DataError("it has no answer of the assistant to learn")
    return messages


def answer_places(messages: Sequence[Message]) -> list[int]:
    """A greeting that opens the chat answers nothing, and the weight 0 marks a bad answer."""
    return [
        place
        for place, message in enumerate(messages)
        if place and message["role"] == ASSISTANT and message.get("weight") != 0
    ]


class Chats:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self.path = template, template.path
        try:
            probed = template.render(PROBE)
        except DataError:  # each chat will say why, if it is refused too
            probed = PROBE[0]["content"]
        if PROBE[0]["content"] not in probed:
            raise DataError(f"the chat template in {self.path} leaves out what the user says")
        after = probed.partition(PROBE[1]["content"])[2].lstrip()
        self.markers = [token for token in tokenizer.special if token in probed]
        """The special tokens with which the template divides turns."""
        self.closer = self._closer_in(after, list(map(tokenizer.token, tokenizer.end_ids)))
        """The one that ends an answer."""
        self._end = self.closer or next(map(tokenizer.token, tokenizer.end_ids), "") or ""

    @cached_property
    def _shows_system(self) -> bool:
        probe = {"role": SYSTEM, "content": "Instructed"}
        try:
            return probe["content"] in self._template.render([probe, PROBE[0]], asks=True)
        except DataError:  # the chat will say why, if it is refused too
            return True

    def _closer_in(self, after: str, ends: Sequence[str | None]) -> str | None:
        """Of the markers right after an answer, the one that the model stops at, or the first."""
        run = []
        while marker := max(filter(after.startswith, self.markers), key=len, default=None):
            run.append(marker)
            after = after.removeprefix(marker)
        return next((each for each in run if each in ends), run[0] if run else None)

    def _without_markers(self, message: Message, number: int) -> Message:
        """A marker in a message would be taken for the start or the end of a turn."""
        content = message["content"]
        if self._end and message["role"] == ASSISTANT and content.rstrip().endswith(self._end):
            content = checked_text(content.rstrip().removesuffix(self._end), "the answer")
        if marker := next((each for each in self.markers if each in content), None):
            raise DataError(
                f"message {number} holds {marker}, with which the chat template divides turns"
            )
        return {**message, "content": content}

    def _answers_in(self, whole: str, prompts: Sequence[str]) -> list[tuple[int, int]] | None:
        """None unless each answer follows just what the model would be given for it."""
        if not (self.closer and all(map(whole.startswith, prompts))):
            return None
        starts, answers = list(map(len, prompts)), []
        for start, later in zip(starts, [*starts[1:], len(whole)], strict=True):
            stop = whole.find(self.closer, start, later)
            if stop < 0 or not whole[start:stop].strip():
                return None
            answers.append((start, stop + len(self.closer)))
        return answers

    def marked(self, messages: Sequence[Message], tools: Any = None) -> Iterator[Marked]:
        """One, or one for each answer if the template writes earlier turns anew."""
        if messages[0]["role"] == SYSTEM and messages[0]["content"] and not self._shows_system:
            raise DataError(f"the chat template in {self.path} leaves out the system prompt")
        messages = [self._without_markers(each, n) for n, each in enumerate(messages, 1)]
        whole, places = self._template.render(messages, tools=tools), answer_places(messages)
        check_characters(len(whole))
        prompts = [self._template.render(messages[:n], asks=True, tools=tools) for n in places]
        if answers := self._answers_in(whole, prompts):
            yield Marked(whole, answers)
            return
        for place, prompt in zip(places, prompts, strict=True):
            upto = self._template.render(messages[: place + 1], tools=tools)
            if answers := self._answers_in(upto, [prompt]):
                yield Marked(upto, answers)
                continue
            if messages[place].get("tool_calls"):
                raise DataError(f"the chat template in {self.path} does not show its tool calls")
            text = prompt + messages[place]["content"] + self._end
            yield Marked(text, [(len(prompt), len(text))])
