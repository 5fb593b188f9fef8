"""Standard streams that outlast their reader."""

import io
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from circlet.support.errors import OutputError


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
                    raise OutputError(f"cannot write the results: {error.strerror}") from None
        return len(data)


def _outlasting(stream: TextIO | None) -> TextIO:
    if stream is None:  # closed before the program began
        return Path(os.devnull).open("w", encoding="utf-8")
    if stream.isatty():
        return stream
    outlet = io.BufferedWriter(_Outlet(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(outlet, stream.encoding, stream.errors, line_buffering=True)


def outlast_readers() -> None:
    """Streams that the caller has replaced stay as they are."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _outlasting(sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _outlasting(sys.stderr)
