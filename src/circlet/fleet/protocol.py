"""What the server and the devices say to each other, and the checks on what comes back.

An exception's own text may quote cells, labels and paths, so it stays in the device's log.
"""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from circlet.ir import FLOAT32, Array
from circlet.support.errors import BudgetError, DataError, NumericalError

# The records of a message.
WEIGHTS = "arrays"
RANGES = "ranges"
"""An int8 model's activation ranges: the name of the record, and of its one array."""
ORDER = "order"
METRICS = "metrics"

# The entries of an order, and of the metrics.
DIGEST = "digest"
ROUND = "round"
EXAMPLES = "num-examples"

# Error codes, well clear of Flower's own.
NEEDS_PARCEL = 1000
FAILED = 1001

# As a child of Flower's logger, its lines show in `flwr run --stream`.
log = logging.getLogger("flwr.circlet")

Expected = Mapping[str, Mapping[str, Array]]
"""By record and by name, arrays like those that a reply must hold."""


def to_record(arrays: Mapping[str, Array]) -> ArrayRecord:
    return ArrayRecord({name: FlowerArray(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> dict[str, Array]:
    return {name: array.numpy() for name, array in record.items()}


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


def _checked_array(name: str, sent: FlowerArray, like: Array) -> Array:
    try:
        array = np.asarray(sent.numpy())
    except Exception:  # NumPy's reader has many ways to fail on damaged bytes
        raise DataError(f"{name!r} is not a readable array") from None
    if array.dtype != FLOAT32:
        raise DataError(f"{name!r} is {array.dtype}, not float32")
    if array.shape != like.shape:
        raise DataError(f"{name!r} has shape {array.shape}, not {like.shape}")
    if not np.isfinite(array).all():
        raise DataError(f"{name!r} holds values that are not finite")
    return array


def _checked_arrays(content: RecordDict, key: str, like: Mapping[str, Array]) -> dict[str, Array]:
    """In the server's order, since some strategies pair arrays by position."""
    sent = content.array_records.get(key) or ArrayRecord()
    if missing := [name for name in like if name not in sent]:
        raise DataError(f"it lacks {missing[0]!r}")
    if extra := [name for name in sent if name not in like]:
        raise DataError(f"it holds {extra[0]!r}, which is not in training")
    return {name: _checked_array(name, sent[name], like[name]) for name in like}


def _checked_metrics(content: RecordDict, max_examples: int) -> MetricRecord:
    metrics = content.metric_records.get(METRICS) or MetricRecord()
    if EXAMPLES not in metrics:
        raise DataError(f"it lacks {EXAMPLES}")
    count = metrics[EXAMPLES]
    if not isinstance(count, int) or not 1 <= count <= max_examples:
        raise DataError(
            f"its {EXAMPLES} is {count!r}, not a whole number from 1 to max-examples, "
            f"{max_examples}"
        )
    for name, value in metrics.items():
        if isinstance(value, list) or not math.isfinite(value):
            raise DataError(f"its metric {name!r} is not a finite number")
    return metrics


def checked_content(content: RecordDict, expected: Expected, max_examples: int) -> RecordDict:
    """Just the records that were asked for. A DataError says what is wrong with them."""
    checked = RecordDict({METRICS: _checked_metrics(content, max_examples)})
    for key, like in expected.items():
        arrays = _checked_arrays(content, key, like)
        if key == RANGES and (arrays[key] < 0).any():
            raise DataError("it holds a negative activation range")
        checked[key] = to_record(arrays)
    return checked


def keep_common_metrics(replies: Sequence[Message]) -> None:
    """Flower would end the run if one reply had a metric that another lacks."""
    records = [reply.content.metric_records[METRICS] for reply in replies]
    for record in records:
        for name in [name for name in record if not all(name in other for other in records)]:
            del record[name]
