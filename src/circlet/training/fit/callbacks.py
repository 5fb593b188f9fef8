"""Watching a run of `Trainer.fit`, and the callback that saves it as it goes."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from types import FrameType
from typing import Any

from circlet.support.errors import CircletError, SettingsError, setting
from circlet.training.fit.run_folder import CheckpointFolder

DEFAULT_SECONDS = 30.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

log = logging.getLogger("circlet")


class Callback:
    """Override what you need. An exception raised here stops the run between two steps."""

    def on_step(self, done: int, total: int, loss: float) -> None:
        """After each update; `done` of the epoch's `total` samples have been used.

        With the caller's own batches these count batches, and `total` is 0 if it is unknown.
        """

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        """After each epoch, counted from 1 over the Trainer's life, and its validation."""


def check_callbacks(given: Any) -> None:
    if not isinstance(given, Sequence) or not all(isinstance(each, Callback) for each in given):
        raise SettingsError("callbacks must be a list of circlet.Callback objects")


def check_seconds(seconds: Any) -> None:
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if not is_number or not seconds >= 0:  # written so that NaN fails too
        raise SettingsError(
            f"{setting('checkpoint_seconds')} must be a number of at least 0, not {seconds!r}"
        )


class _AtEveryPause(Callback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_step(self, done: int, total: int, loss: float) -> None:
        self._action()

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        self._action()


class Checkpointer(Callback):
    def __init__(self, folder: CheckpointFolder, write: Callable[[Path], None], seconds: float):
        self._folder, self._write, self._seconds = folder, write, seconds
        self._saved_at = time.monotonic()
        self._is_saved = False
        self._handlers: dict[int, Any] = {}
        self._received: int | None = None

    @contextlib.contextmanager
    def around(self, callbacks: Sequence[Callback]) -> Iterator[list[Callback]]:
        """Saves before the callbacks, which may raise, and holds signals back until after them."""
        self._hold_signals()
        try:
            yield [self, *callbacks, _AtEveryPause(self._stop_if_asked)]
        finally:
            try:
                self._stop_if_asked()
            finally:
                self._release_signals()

    def on_step(self, done: int, total: int, loss: float) -> None:
        self._is_saved = False
        if time.monotonic() - self._saved_at >= self._seconds:
            self._save()

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        self._is_saved = False
        self._save()

    def _save(self) -> None:
        self._folder.add(self._write)
        self._saved_at, self._is_saved = time.monotonic(), True

    def _stop_if_asked(self) -> None:
        if not self._received:
            return
        path = self._folder.path
        try:
            if not self._is_saved:
                self._save()
            log.warning("Stopping; the run is saved in %s, and resumes from there", path)
        except CircletError as error:
            # The signal may end the process before anyone sees the exception.
            log.error("Stopping, but the latest steps could not be saved: %s", error)
            raise
        finally:
            self._release_signals()
        self._hold_signals()  # reached only if the program's own handler lets it go on

    def _hold_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._remember)

    def _remember(self, number: int, frame: FrameType | None) -> None:
        self._received = number

    def _release_signals(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self._received = self._received, None
        if number:
            signal.raise_signal(number)
