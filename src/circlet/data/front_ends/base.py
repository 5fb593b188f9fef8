"""What all front ends have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from circlet.ir import Array, Tensor
from circlet.support.errors import DataError, SettingsError

FULL_SCALE = 32768
"""The int16 sample that a waveform's 1 stands for."""
LONGEST_CLIP = 1 << 24
HIGHEST_RATE = 768_000


class Misfit(SettingsError):
    """Why a front end cannot be used. `front_end` completes the message."""


@dataclass(frozen=True)
class FrontEnd(ABC):
    spec: str
    """Canonical and complete, for the card."""
    rate: int
    samples: int
    """Of one clip."""
    shape: tuple[int, ...]
    """Of one clip's features."""

    def features(self, waveforms: Array) -> Array:
        """The input's real values, for mono clips [N, samples] in -1 to 1."""
        clips = np.ascontiguousarray(waveforms, np.float32)
        if clips.ndim != 2 or clips.shape[1] != self.samples:
            raise DataError(
                f"the front end {self.spec} takes clips of {self.samples} samples, "
                f"not an array of shape {clips.shape}"
            )
        if not -FULL_SCALE <= clips.min(initial=0) <= clips.max(initial=0) <= FULL_SCALE:
            raise DataError("a recording holds samples that are not finite, or far beyond -1 to 1")
        return self._compute(clips).reshape(len(clips), *self.shape)

    @abstractmethod
    def _compute(self, clips: Array) -> Array:
        """The values of each clip in the order of the input's, in any shape."""


def clip_shape(tensor: Tensor) -> tuple[int, ...]:
    """An input of one axis, as YAMNet's, has none for the batch."""
    return tensor.shape[1:] if tensor.rank > 1 else tensor.shape


def long_axes(tensor: Tensor) -> tuple[int, ...]:
    return tuple(size for size in clip_shape(tensor) if size != 1)


def require_reals(tensor: Tensor) -> None:
    if tensor.dtype.kind != "f" and tensor.quantization is None:
        raise Misfit(f"it gives real values, and that input takes plain {tensor.dtype}")


def as_int16(clips: Array) -> Array:
    scaled = np.clip(clips, -1, (FULL_SCALE - 1) / FULL_SCALE) * np.float32(FULL_SCALE)
    return np.asarray(np.rint(scaled), np.int16)
