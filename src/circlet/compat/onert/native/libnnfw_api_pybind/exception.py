"""onert's errors. Each is also a CircletError, and its message names the cause."""

import contextlib
from collections.abc import Iterator

from circlet.support.errors import CircletError, DataError, SettingsError


class OnertError(CircletError, RuntimeError):
    """The base of all errors from this package."""


class OnertUnexpectedNullError(OnertError):
    """None was given in place of an array."""


class OnertInvalidStateError(OnertError):
    """The call came too early or too late."""


class OnertOutOfMemoryError(OnertError):
    """An allocation failed."""


class OnertInsufficientOutputError(OnertError):
    """An output buffer is too small."""


class OnertDeprecatedApiError(OnertError):
    """Never raised; it is here for the scripts that catch it."""


class OnertValueError(OnertError, ValueError):
    """Bad data or a bad setting, which scripts written for onert catch as ValueError."""


class OnertTypeError(OnertError, TypeError):
    """An object of the wrong kind, which scripts written for onert catch as TypeError."""


@contextlib.contextmanager
def as_onert_errors() -> Iterator[None]:
    """Re-raise Circlet's errors as onert's, with the original as `__cause__`. Also a decorator."""
    try:
        yield
    except OnertError:
        raise
    except (DataError, SettingsError) as error:
        raise OnertValueError(str(error)) from error
    except CircletError as error:
        raise OnertError(str(error)) from error
    except MemoryError as error:
        raise OnertOutOfMemoryError("out of memory; try a smaller batch or shape") from error
