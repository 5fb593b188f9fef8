"""The front end of MLPerf Tiny's keyword model."""

from dataclasses import dataclass

import numpy as np

from circlet.data.front_ends import log_mel, parameters
from circlet.data.front_ends.base import FrontEnd, Misfit, clip_shape, long_axes
from circlet.ir import Array, Tensor

NAME = "mlperf-kws"
SPEC = "rate=16000,frame=480,hop=320,bands=40,low=20,high=4000,mfcc=10,first=time"


@dataclass(frozen=True)
class Keywords(FrontEnd):
    inner: FrontEnd

    def _compute(self, clips: Array) -> Array:
        peaks, largest = abs(clips.max(axis=1)), abs(clips).max(axis=1)
        peaks = np.where(peaks * 32768 < largest, largest, peaks)
        return self.inner.features(clips / np.where(peaks > 0, peaks, 1)[:, None])


def make(text: str, tensor: Tensor) -> FrontEnd:
    parameters.parsed(text, {})
    if long_axes(tensor) not in ((49, 10), (490,)):
        raise Misfit("it gives 49 frames of 10 values")
    return Keywords(NAME, 16000, 16000, clip_shape(tensor), log_mel.make(SPEC, tensor))
