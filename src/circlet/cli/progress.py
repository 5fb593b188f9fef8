"""The progress bar and the table of epochs."""

import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from circlet.cli.output import format_metric
from circlet.support.text import show
from circlet.tools.finetune import Observer
from circlet.training.fit.callbacks import Callback

COLUMN_WIDTH = 9
SECONDS_PER_FRAME = 0.1


class EpochTable(Observer):
    """Prints a row as each epoch ends."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._has_header = False

    def on_start(self, *setup: object) -> None:
        self._started = time.perf_counter()

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        now = time.perf_counter()
        cells = {name: format_metric(name, value) for name, value in metrics.items()}
        cells = {"epoch": str(epoch), **cells, "seconds": f"{now - self._started:.2f}"}
        widths = [max(len(name), COLUMN_WIDTH) for name in cells]
        if not self._has_header:
            show("  ".join(map(str.rjust, cells, widths)))
        show("  ".join(map(str.rjust, cells.values(), widths)))
        self._started, self._has_header = now, True


class ProgressBar(Callback):
    """A bar for the current epoch, if standard error is a terminal."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._next_frame = 0.0 if sys.stderr.isatty() else float("inf")

    def on_step(self, done: int, total: int, loss: float) -> None:
        if time.monotonic() < self._next_frame:
            return
        self._next_frame = time.monotonic() + SECONDS_PER_FRAME
        if self._bar is None:
            from rich.console import Console
            from rich.progress import Progress

            # No refresh thread: it would take a core from the kernels.
            self._bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
            self._bar.add_task("", total=total)
            self._bar.start()
        task = self._bar.task_ids[0]
        self._bar.update(task, completed=done, description=f"loss {loss:9.4g}", refresh=True)

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        self._clear()

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._clear()
