"""What the server and the devices say to each other."""

import logging
from collections.abc import Mapping

from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord

from circlet.ir import Array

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


def to_record(arrays: Mapping[str, Array]) -> ArrayRecord:
    return ArrayRecord({name: FlowerArray(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> dict[str, Array]:
    return {name: array.numpy() for name, array in record.items()}
