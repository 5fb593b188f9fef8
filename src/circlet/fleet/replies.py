"""Checking what a device sends back, before any strategy sees it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from circlet.errors import DataError
from circlet.fleet import protocol
from circlet.ir import FLOAT32, Array

Expected = Mapping[str, Mapping[str, Array]]
"""By record and by name, arrays like those that a reply must hold."""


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
    metrics = content.metric_records.get(protocol.METRICS) or MetricRecord()
    if protocol.EXAMPLES not in metrics:
        raise DataError(f"it lacks {protocol.EXAMPLES}")
    count = metrics[protocol.EXAMPLES]
    if not isinstance(count, int) or not 1 <= count <= max_examples:
        raise DataError(
            f"its {protocol.EXAMPLES} is {count!r}, not a whole number from 1 to max-examples, "
            f"{max_examples}"
        )
    for name, value in metrics.items():
        if isinstance(value, list) or not math.isfinite(value):
            raise DataError(f"its metric {name!r} is not a finite number")
    return metrics


def checked_content(content: RecordDict, expected: Expected, max_examples: int) -> RecordDict:
    """Just the records that were asked for. A DataError says what is wrong with them."""
    checked = RecordDict({protocol.METRICS: _checked_metrics(content, max_examples)})
    for key, like in expected.items():
        arrays = _checked_arrays(content, key, like)
        if key == protocol.RANGES and (arrays[key] < 0).any():
            raise DataError("it holds a negative activation range")
        checked[key] = protocol.to_record(arrays)
    return checked


def keep_common_metrics(replies: Sequence[Message]) -> None:
    """Flower would end the run if one reply had a metric that another lacks."""
    records = [reply.content.metric_records[protocol.METRICS] for reply in replies]
    for record in records:
        for name in [name for name in record if not all(name in other for other in records)]:
            del record[name]
