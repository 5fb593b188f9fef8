"""Printing. Results go to standard output, and everything else to standard error."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO, cast

import circlet
from circlet.support.text import (
    note,
    printable,
    show,
    strict_json,
)

UNLIMITED_WIDTH = 1 << 20
"""A row is one line, whatever the terminal, so that no name is cut or folded."""


def show_json(value: Any) -> None:
    print(strict_json(value, indent=2), flush=True)


def show_table(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> None:
    """The columns numbered in `right` are aligned to that side."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2, 0, 0))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # as a str, it would be markup
    for index, column in enumerate(table.columns):
        column.justify = "right" if index in right else "left"
    for line in Console(width=UNLIMITED_WIDTH, height=1).render_lines(table, pad=False):
        show("".join(segment.text for segment in line).rstrip())


def type_of(tensor: dict[str, Any]) -> str:
    sizes = ("?" if size < 0 else str(size) for size in tensor["shape"])
    blocks = " in blocks of {}x{}".format(*tensor["block"]) if "block" in tensor else ""
    return f"{tensor['dtype']}[{','.join(sizes)}]{blocks}"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextlib.contextmanager
def showing_notes() -> Iterator[None]:
    """Shows what the library logs."""
    log, handler = logging.getLogger("circlet"), _Notes()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class _Outlet(io.FileIO):
    """Drops what nobody reads any more, so that `| head` cannot cost a trained model."""

    _is_lost = False

    def write(self, data: Any, /) -> int:
        if not self._is_lost:
            try:
                return super().write(data)
            except OSError as error:
                self._is_lost = True
                # A failure of standard error has nowhere to be told.
                if not isinstance(error, BrokenPipeError) and self.fileno() == 1:
                    raise circlet.OutputError(
                        f"cannot write the results: {error.strerror}"
                    ) from None
        return len(data)


def _outlasting(stream: TextIO | None) -> TextIO:
    if stream is None:  # closed before the program began
        return Path(os.devnull).open("w", encoding="utf-8")
    if stream.isatty():
        return stream
    outlet = io.BufferedWriter(_Outlet(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(outlet, stream.encoding, stream.errors, line_buffering=True)


def prepare_streams() -> None:
    """Neither a lost reader nor a name outside the encoding may stop a command.

    Streams that the caller has replaced stay as they are.
    """
    if sys.stdout is sys.__stdout__:
        sys.stdout = _outlasting(sys.stdout)
        cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    if sys.stderr is sys.__stderr__:
        sys.stderr = _outlasting(sys.stderr)
