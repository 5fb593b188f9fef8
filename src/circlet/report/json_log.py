"""A line of JSON per epoch, which any parser reads."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from circlet.support.errors import OutputError
from circlet.support.files import PathLike, check_writable
from circlet.support.text import strict_json
from circlet.training.fit.callbacks import Callback

LINE_START = b'{"epoch": '
LONGEST_LINE = 1 << 16


def writable_path(path: PathLike) -> Path:
    """Absolute, since the working folder may change during a run."""
    if not isinstance(path, str | os.PathLike):
        raise OutputError(f"expected the path of a file to write, not a {type(path).__name__}")
    check_writable(path)
    return Path(path).absolute()


class JsonLog(Callback):
    """Writes each epoch's metrics as they come. Epoch 1 starts the file; later ones append."""

    def __init__(self, path: PathLike) -> None:
        self._path = writable_path(path)
        self._since = time.perf_counter()

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        now = time.perf_counter()
        times = {"seconds": round(now - self._since, 6), "time": round(time.time(), 3)}
        self._since = now
        line = strict_json({"epoch": epoch, **metrics, **times}) + "\n"
        try:
            with self._path.open("w+b" if epoch == 1 else "a+b", buffering=0) as file:
                _end_last_line(file)
                _append_whole(file, line.encode())
        except OSError as error:
            raise OutputError(f"cannot write {self._path}: {error.strerror or error}") from error


def _end_last_line(file: BinaryIO) -> None:
    """Drop a line of ours that a power cut tore. Any other text stays."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - LONGEST_LINE, 0))
    rest = file.read().rpartition(b"\n")[2]
    if not rest:
        return
    if LINE_START.startswith(rest[: len(LINE_START)]) and not rest.endswith(b"}"):
        file.truncate(size - len(rest))
    else:
        file.write(b"\n")


def _append_whole(file: BinaryIO, line: bytes) -> None:
    size = file.seek(0, os.SEEK_END)
    try:
        while line:
            line = line[file.write(line) :]
    except OSError:
        file.truncate(size)
        raise
