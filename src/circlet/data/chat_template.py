"""Rendering a chat as Hugging Face's templates expect, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from circlet.support.errors import DataError

MOST_CHARACTERS = 1 << 22
TODAY = datetime(2025, 1, 1)
"""For templates that write the date. The real one would make other data of a file on each day."""

Message = Mapping[str, Any]


class _Generation(Extension):
    """Some templates mark answers with this block. They are found without it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes for HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, path: Path, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        known = {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        self.path = path
        try:
            self._template = environment.from_string(source, {**named_tokens, **known})
        except Exception as error:  # constants are computed here, and may raise anything
            raise DataError(f"the chat template in {path} cannot be read: {error}") from None

    def render(self, messages: Sequence[Message], asks: bool = False, tools: Any = None) -> str:
        """If it `asks`, the text ends where the assistant's next answer begins."""
        pieces, size = [], 0
        try:
            for piece in self._template.generate(
                messages=messages, add_generation_prompt=asks, tools=tools, documents=None
            ):
                pieces.append(piece)
                size += len(piece)
                if size > MOST_CHARACTERS:
                    _refuse(f"it gives more than {MOST_CHARACTERS:,} characters")
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(f"the chat template in {self.path} refuses it: {error}") from None
        return "".join(pieces)
