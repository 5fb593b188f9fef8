"""Rendering chats with a model's template. That is a program, so it runs in `template_process`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from circlet.support.errors import DataError

MOST_SECONDS = 5.0
"""Of CPU time, for one chat."""

Message = Mapping[str, Any]


def _started() -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("template_process.py")
    return subprocess.Popen(
        [sys.executable, "-S", "-P", script, str(MOST_SECONDS)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
    process.wait()


class ChatTemplate:
    def __init__(self, source: str, path: Path, named_tokens: Mapping[str, str]) -> None:
        self.path, self._process = path, _started()
        weakref.finalize(self, _stop, self._process)
        self._ask({"source": source, "named_tokens": named_tokens}, "cannot be read")

    def _answer(self, request: Mapping[str, Any]) -> dict[str, str]:
        process = self._process
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return dict(json.loads(line))
        if (status := process.wait()) == -signal.SIGPROF:
            return {"refusal": f"it takes more than {MOST_SECONDS:g} seconds"}
        return {"refusal": f"its process, {sys.executable}, ended with the status {status}"}

    def _ask(self, request: Mapping[str, Any], failure: str) -> str:
        try:
            answer = self._answer(request)
        except RecursionError:
            answer = {"refusal": "it is nested too deeply"}
        if "refusal" in answer:
            raise DataError(f"the chat template in {self.path} {failure}: {answer['refusal']}")
        return answer["text"]

    def render(self, messages: Sequence[Message], asks: bool = False, tools: Any = None) -> str:
        """If it `asks`, the text ends where the assistant's next answer begins."""
        chat = {"messages": messages, "tools": tools, "documents": None}
        return self._ask(chat | {"add_generation_prompt": asks}, "refuses it")
