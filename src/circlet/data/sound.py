"""What a data set of recordings knows beyond its samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from circlet.data.front_ends import FrontEnd
from circlet.data.names import TEST, TRAIN, VALIDATION
from circlet.data.preprocessing import applied, channel_axis_of
from circlet.data.provenance import Provenance
from circlet.ir import Array, Scaling


class Hearing(NamedTuple):
    """All that lies between a clip and the model."""

    front_end: FrontEnd
    scaling: Scaling | None

    def inputs(self, waveforms: Array) -> Array:
        values = self.front_end.features(waveforms)
        return applied(self.scaling, values, channel_axis_of(values)) if self.scaling else values


class Clips(NamedTuple):
    """Where the samples of one part were cut from."""

    files: Sequence[str]
    file_of: Array
    seconds: Array
    """At which each starts in its file. It is negative where silence was put before it."""
    recordings: Array
    """The number of each one's file, or of its stretch of a class's only file."""

    def provenance(self, waveforms: Array | None = None) -> Provenance:
        names = np.array(self.files, object)[self.file_of]
        for row in np.flatnonzero(np.bincount(self.file_of)[self.file_of] > 1):
            names[row] += f" at {self.seconds[row]:.1f} s"
        return Provenance(self.recordings, waveforms, names)


@dataclass(frozen=True)
class Sound:
    hearing: Hearing
    clips: Mapping[str, Clips]
    """By part."""
    background: Path | None
    """The data's own folder of noise."""

    @property
    def predicted(self) -> Clips:
        """Those of `Dataset.for_prediction`."""
        return next(self.clips[part] for part in (TEST, VALIDATION, TRAIN) if part in self.clips)
