"""Front ends that are written in C, in kernels/c/sound. A host and a board run the same code."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from circlet.data.front_ends import parameters
from circlet.data.front_ends.base import FrontEnd, Misfit, clip_shape, long_axes, require_reals
from circlet.ir import Array, Tensor
from circlet.kernels.library import ffi, lib

RATE, CLIP, FRAMES = lib.CIRCLET_SOUND_RATE, lib.CIRCLET_SOUND_CLIP, lib.CIRCLET_SOUND_FRAMES
FRAME, FFT, BANDS = lib.CIRCLET_SOUND_FRAME, lib.CIRCLET_SOUND_FFT, lib.CIRCLET_SOUND_BANDS


def sines() -> Array:
    return np.asarray(np.sin(2 * np.pi * np.arange(FFT) / FFT))


@dataclass(frozen=True)
class FrontEndInC(FrontEnd):
    name: ClassVar[str]
    width: ClassVar[int]
    """The values of a frame."""

    @classmethod
    def fitted(cls, text: str, tensor: Tensor) -> Self:
        parameters.parsed(text, {})
        if long_axes(tensor) not in ((FRAMES, cls.width), (FRAMES * cls.width,)):
            raise Misfit(f"it gives {FRAMES} frames of {cls.width} values")
        require_reals(tensor)
        return cls(cls.name, RATE, CLIP, clip_shape(tensor))

    @property
    def c_name(self) -> str:
        return self.name.replace("-", "_")

    @property
    def tables_struct(self) -> str:
        return f"circlet_{self.c_name}_tables"

    @property
    def table_bytes(self) -> int:
        return int(ffi.sizeof(self.tables_struct))

    @property
    def state_bytes(self) -> int:
        return int(ffi.sizeof(f"circlet_{self.c_name}_state"))

    @abstractmethod
    def _tables(self) -> dict[str, Any]:
        """The fields of its struct in sound/records.h."""

    @cached_property
    def tables(self) -> dict[str, Any]:
        return {field: np.asarray(values).tolist() for field, values in self._tables().items()}

    def _run(self, clips: Array) -> Array:
        values = np.empty((len(clips), FRAMES, self.width), np.float32)
        tables = ffi.new(f"{self.tables_struct} *", self.tables)
        samples = ffi.from_buffer("int16_t[]" if clips.dtype == np.int16 else "float[]", clips)
        run = getattr(lib, f"circlet_{self.c_name}")
        run(tables, samples, len(clips), ffi.from_buffer("float[]", values))
        return values
