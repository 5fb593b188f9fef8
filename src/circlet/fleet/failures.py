"""All that a device can tell the server about a failure: one of these fixed sentences.

An exception's own text may quote cells, labels and paths, so it stays in the device's log."""

import contextlib
from collections.abc import Iterator
from enum import Enum

from circlet.errors import BudgetError, DataError, NumericalError


class Failure(Enum):
    STRANGER = "circlet.fleet.client_app takes messages only from circlet.fleet's server"
    NO_PARCEL = "it lacks the model"
    MODEL = "it cannot load the model"
    NO_DATA = 'its node config needs a path, as in data="/path/to/data"'
    READING = "it cannot read its data"
    CLASSES = (
        "its data has labels that the model does not name; list all classes in the run config, "
        'as in class-names="cat,dog"'
    )
    SETUP = "it cannot set up training with the run's settings and its own memory and threads"
    BUDGET = "a step does not fit its memory budget"
    MEMORY = "it ran out of memory"
    MISFIT = "its data does not fit the model"
    DIVERGED = "its loss or gradient was not finite; try a lower learning rate"
    OTHER = "it failed"


class Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


BY_TYPE = {
    BudgetError: Failure.BUDGET,
    MemoryError: Failure.MEMORY,
    NumericalError: Failure.DIVERGED,
}


@contextlib.contextmanager
def failing_as(failure: Failure, bad_data: Failure | None = None) -> Iterator[None]:
    """Sorts any exception by its type and by where it arose. Its text is never read."""
    try:
        yield
    except Failed:
        raise
    except Exception as error:
        kinds = {**BY_TYPE, DataError: bad_data or failure}
        fitting = (sort for kind, sort in kinds.items() if isinstance(error, kind))
        raise Failed(next(fitting, failure)) from error
