"""Where each sample came from: what a model never sees, but splits and augmentation need."""

import numpy as np

from circlet.data.spool import read_rows, spooled
from circlet.ir import Array

MADE_UP = -1
"""In the place of a recording, for a sample that nothing recorded."""
BETWEEN = -2
"""For a window that overlaps two stretches of time. It is scored, but never trains."""


class Provenance:
    """It follows the rows of its samples. Waveforms stay where they lie until asked for."""

    def __init__(
        self,
        recordings: Array,
        waveforms: Array | None = None,
        names: Array | None = None,
        blocks: Array | None = None,
        lengths: Array | None = None,
    ) -> None:
        """`waveforms` is [sample, ...], and may be spooled."""
        self.recordings = np.asarray(recordings, np.int64)
        """For each sample a number from 0 up, of the recording or stretch of time that it is of."""
        self.names = names
        """What a report calls each sample."""
        self.blocks = blocks
        """Stretches of time within long recordings, each of which is evidence of its own."""
        self.lengths = lengths
        """Of text, each sample's number of tokens. Padding follows them."""
        self._waveforms = waveforms
        self._places = None if waveforms is None else np.arange(len(waveforms))

    @property
    def has_waveforms(self) -> bool:
        return self._waveforms is not None

    @property
    def is_recorded(self) -> Array:
        """A mask of the samples that are not made up."""
        return np.asarray(self.recordings != MADE_UP)

    @property
    def waveforms(self) -> Array | None:
        """In memory, so `read` a few rows first. Those of made-up samples are silent."""
        if self._waveforms is None or self._places is None:
            return None
        found = read_rows(self._waveforms, self._places)
        found[~self.is_recorded] = 0
        return found

    def spooled_waveforms(self) -> Array:
        """All of them, in no memory."""
        rows = np.arange(len(self.recordings))
        pieces = (self.read(some).waveforms for some in np.array_split(rows, len(rows) // 16 + 1))
        return spooled(piece for piece in pieces if piece is not None)

    @property
    def groups(self) -> Array | None:
        """The recordings, if any of them has several samples, which then vouch for each other."""
        recorded = self.recordings[self.is_recorded]
        return self.recordings if len(np.unique(recorded)) < len(recorded) else None

    def read(self, rows: slice | Array) -> "Provenance":
        part = Provenance(
            self.recordings[rows], names=None if self.names is None else self.names[rows]
        )
        part.blocks = None if self.blocks is None else self.blocks[rows]
        part.lengths = None if self.lengths is None else self.lengths[rows]
        if self._places is not None:
            part._waveforms, part._places = self._waveforms, self._places[rows]
        return part

    def with_made_up(self, count: int) -> "Provenance":
        """For these samples, followed by so many that nothing recorded."""
        own = len(self.recordings)
        joined = self.read(np.concatenate([np.arange(own), np.zeros(count, np.int64)]))
        joined.recordings[own:] = MADE_UP
        return joined
