"""Putting off work that many runs never need. Importing is most of the wait for a first step."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_LOCK = threading.RLock()
_was_frozen = False


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Threads take turns: two that enter one package by different modules can fail each other."""
    with _LOCK, _no_collection():
        yield


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """An import makes objects that all stay, and the collector would scan them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not _has_frozen_objects():
            gc.freeze()  # the two move everything into the oldest generation, unscanned
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def _has_frozen_objects() -> bool:
    """Counting them visits each, so a yes is remembered. That at worst forgoes a shortcut."""
    global _was_frozen
    _was_frozen = _was_frozen or gc.get_freeze_count() > 0
    return _was_frozen


def freeze_objects() -> None:
    """The collector never again scans what exists now, not even at exit."""
    global _was_frozen
    gc.freeze()
    _was_frozen = True


class LazyMapping(Mapping[Key, Value]):
    """It is filled when it is first read."""

    def __init__(self, make: Callable[[], Mapping[Key, Value]]) -> None:
        self._filled = functools.cache(make)

    def __getitem__(self, key: Key) -> Value:
        return self._filled()[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._filled())

    def __len__(self) -> int:
        return len(self._filled())
