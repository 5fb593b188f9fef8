"""Every failure that a user can cause, and how a message names a setting."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Spelling = Callable[[str, object], str | None]
"""A keyword and its value as the user would type them, or None if that has no other form."""


class CircletError(Exception):
    """The base of all of Circlet's errors. The message names the cause and what to do."""


class ModelError(CircletError):
    """A model file is missing, damaged or inconsistent."""


class UnsupportedError(ModelError):
    """A valid model needs something that Circlet cannot do."""


class DataError(CircletError):
    """Inputs, labels or weights do not fit the model."""


class RowError(DataError):
    """A value is wrong, in a row that is known."""

    _describe: Callable[[int], str]
    _row: int

    @classmethod
    def at(cls, row: int, describe: Callable[[int], str]) -> "RowError":
        error = cls(describe(row))
        error._describe, error._row = describe, row
        return error

    def moved(self, rows: int) -> "RowError":
        """The same error, for data that has that many more rows before it."""
        return self.at(self._row + rows, self._describe)

    def __reduce__(self) -> tuple[type[DataError], tuple[str]]:
        return DataError, (str(self),)


class SettingsError(CircletError):
    """A setting is invalid, or does not fit the model."""


class BudgetError(SettingsError):
    """A step does not fit the budget of memory or flash."""

    smallest_bytes: int
    """The smallest budget that it would fit."""
    advice = ""
    """The sentence of the message that names other settings."""


class NumericalError(CircletError):
    """A loss or gradient was not finite. The step was not applied, unless its update is fused."""


class ComparisonError(CircletError):
    """A rewritten model gave other results than the original, and was discarded."""


class OutputError(CircletError):
    """A result cannot be written."""


class CheckpointError(CircletError):
    """A checkpoint cannot be read, does not fit the trainer, or cannot hold its state."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is truncated or corrupt, as opposed to sound but unfitting."""


@contextlib.contextmanager
def named_errors(subject: object) -> Iterator[None]:
    """Says in any DataError which data it is about."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{subject}: {error}") from None


_spelling: ContextVar[Spelling | None] = ContextVar("spelling", default=None)


def setting(name: str, value: object = None, python: str | None = None) -> str:
    """A keyword for a message: `batch_size=8` in Python, and `--batch-size 8` in a command.

    A value of `...` asks the user for one. `python` is what a Python caller writes, if that is no
    plain keyword. Call this as the message is made, never at import. Nothing is replaced in a
    finished message, so users' text in it stays as it is.
    """
    spelling = _spelling.get()
    if spelled := (spelling and spelling(name, value)) or python:
        return spelled
    if value is None:
        return name
    return f"{name}=..." if value is ... else f"{name}={value!r}"


@contextlib.contextmanager
def spelling_settings(spelling: Spelling) -> Iterator[None]:
    """Within it, messages name settings in that way."""
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)
