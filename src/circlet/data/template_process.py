"""The process that renders a chat template in Jinja's sandbox, as Hugging Face's expect.

The sandbox keeps a template from files and from Python, but not from loops and huge strings; the
limits of this process do. It is run as a script, and imports nothing of Circlet. Each line of JSON
that it reads is answered by one: first the template, and then the variables of each chat.
"""

import contextlib
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_CHARACTERS = 1 << 22
MOST_MEBIBYTES = 512
LONGEST_REASON = 500
TODAY = datetime(2025, 1, 1)
"""For templates that write the date. The real one would make other data of a file on each day."""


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


def _compiled(source: str, named_tokens: dict[str, str]) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    known = {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
    return environment.from_string(source, {**named_tokens, **known})


def _rendered(template: Template, variables: dict[str, Any]) -> str:
    pieces, size = [], 0
    for piece in template.generate(variables):
        pieces.append(piece)
        size += len(piece)
        if size > MOST_CHARACTERS:
            _refuse(f"it gives more than {MOST_CHARACTERS:,} characters")
    return "".join(pieces)


def serve(seconds: float) -> None:
    with contextlib.suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEBIBYTES << 20,) * 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even within C
    template = None
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            if template is None:
                template, answer = _compiled(**json.loads(line)), {"text": ""}
            else:
                answer = {"text": _rendered(template, json.loads(line))}
        except MemoryError:
            answer = {"refusal": f"it needs more than {MOST_MEBIBYTES} MiB of memory"}
        except Exception as error:  # a template is a program, and may raise anything
            answer = {"refusal": str(error)[:LONGEST_REASON]}
        sys.stdout.write(json.dumps(answer) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    serve(float(sys.argv[1]))
