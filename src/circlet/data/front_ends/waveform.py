"""For a model that holds its own front end, and takes the samples themselves."""

from dataclasses import dataclass

import numpy as np

from circlet.data.front_ends import parameters
from circlet.data.front_ends.base import (
    HIGHEST_RATE,
    FrontEnd,
    Misfit,
    as_int16,
    clip_shape,
    long_axes,
    require_reals,
)
from circlet.ir import Array, Tensor

NAME = "waveform"
PARSERS = {"rate": parameters.whole(1, HIGHEST_RATE), "scale": parameters.amount}


@dataclass(frozen=True)
class Waveform(FrontEnd):
    scale: float
    gives_int16: bool

    def _compute(self, clips: Array) -> Array:
        return as_int16(clips) if self.gives_int16 else clips * np.float32(self.scale)


def make(text: str, tensor: Tensor) -> FrontEnd:
    given = parameters.parsed(text, PARSERS)
    if len(axes := long_axes(tensor)) != 1:
        raise Misfit("it gives one row of mono samples")
    if "rate" not in given:
        raise Misfit(f"it needs the samples a second that the model expects, as {NAME}:rate=16000")
    scale = given.get("scale", 1.0)
    if scale == 0:
        raise Misfit("scale must be more than 0")
    gives_int16 = tensor.dtype == np.int16 and tensor.quantization is None and "scale" not in given
    if not gives_int16:
        require_reals(tensor)
    stated = {"rate": given["rate"]} | ({} if scale == 1 else {"scale": scale})
    spec = parameters.spelled(NAME, stated)
    return Waveform(spec, given["rate"], axes[0], clip_shape(tensor), scale, gives_int16)
