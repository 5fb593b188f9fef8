"""How far a Trainer has come."""

import zlib

import numpy as np

from circlet.kernels.library import ffi
from circlet.training.streaming import Data

TAGGED_ROWS = 64


def data_tag(data: Data, shuffle: bool) -> int:
    """Cheaply tells whether a position within an epoch refers to this data, in this order."""
    tag = zlib.crc32(f"{data.samples} {bool(shuffle)}".encode())
    batch, rows = data.pick(np.arange(0, data.samples, data.samples // TAGGED_ROWS + 1))
    for array in batch.arrays:
        for row in rows:
            tag = zlib.crc32(array[row : row + 1].tobytes(), tag)
    return tag


class Progress:
    """The native runner advances `counters` with the update itself, so that not even a
    KeyboardInterrupt can come between the two."""

    def __init__(
        self,
        seed: int,
        step: int = 0,
        epoch: int = 0,
        position: int = 0,
        epoch_data: int = 0,
        loss_sum: float = 0.0,
    ) -> None:
        self.seed = seed
        self.epoch = epoch
        """Epochs finished."""
        self.epoch_data = epoch_data
        self.counters = ffi.new("circlet_progress *", [step, position, loss_sum])

    def starting_epoch(self, epoch: int, data: int) -> "Progress":
        return Progress(self.seed, self.counters.step, epoch, epoch_data=data)
