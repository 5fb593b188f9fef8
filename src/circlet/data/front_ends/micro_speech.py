"""The front end of TFLite Micro's micro_speech, and the tables that its C needs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circlet.data.front_ends.base import FrontEnd, as_int16
from circlet.data.front_ends.in_c import BANDS, FFT, FRAME, RATE, FrontEndInC, sines
from circlet.ir import Array, Tensor

NAME = "micro-speech"
LOW_HZ, HIGH_HZ = 125, 7500
ONE = 1 << 12
"""In the window and the filters."""
GAIN_ONE, GAIN_STRENGTH, GAIN_OFFSET, NOISE_ONE = 1 << 21, 0.95, 80, 1 << 7
LOG_ONE, LOG_PIECES = 1 << 16, 128
INT8_STEP = 26 / 256
STEP_MISFIT = 0.01
"""A converter finds the step from data, so it is only near that."""


def _rounded(values: Array) -> Array:
    return np.asarray(np.floor(values + 0.5), np.int64)


def _mels(hertz: Array) -> Array:
    """In float32, as the original has them. The filters' weights depend on that rounding."""
    ratios = hertz.astype(np.float32) / np.float32(700)
    logs: Array = np.log1p(ratios, dtype=np.float64).astype(np.float32)
    return np.float32(1127) * logs


def _filters() -> dict[str, Array]:
    mels = _mels(np.arange(HIGH_HZ * FFT // RATE + 1) * RATE / FFT)
    low, high = _mels(np.array([LOW_HZ, HIGH_HZ]))
    edges = low + (high - low) / np.float32(BANDS + 1) * np.arange(BANDS + 2, dtype=np.float32)
    stretches = np.clip(np.searchsorted(edges, mels), 1, BANDS + 1)
    falling = np.clip((edges[stretches] - mels) / np.diff(edges)[stretches - 1], 0, 1)
    return {
        "falling": (falling * ONE).astype(np.int64),
        "rising": ((1 - falling) * ONE).astype(np.int64),
        "ends": np.searchsorted(mels, edges, side="right"),
    }


def _gains() -> Array:
    """Each parabola meets the gain at the start, the middle and the end of its octave."""
    starts = np.array([0, *2.0 ** np.arange(32)])
    widths = np.where(starts > 1, starts, 0)
    noise = starts + np.outer([0, 0.5, 1], widths)
    first, middle, last = _rounded(GAIN_ONE * (noise / NOISE_ONE + GAIN_OFFSET) ** -GAIN_STRENGTH)
    slope = 4 * middle - 3 * first - last
    return np.stack([first, slope, last - first - slope], axis=1)


@dataclass(frozen=True)
class MicroSpeech(FrontEndInC):
    name, width = NAME, BANDS
    step: float = 0.0
    """Of an input that takes the original's own codes. Any other takes real values."""

    def _tables(self) -> dict[str, Any]:
        phases = 2 * np.pi * (np.arange(FRAME // 2) + 0.5) / FRAME
        pieces = np.arange(LOG_PIECES + 1) / LOG_PIECES
        return _filters() | {
            "step": self.step,
            "window": _rounded(ONE * (0.5 - 0.5 * np.cos(phases))),
            "sines": _rounded(np.iinfo(np.int16).max * sines()),
            "gains": _gains(),
            "bulges": _rounded(LOG_ONE * (np.log2(1 + pieces) - pieces)),
        }

    def _compute(self, clips: Array) -> Array:
        return self._run(as_int16(clips))


def make(text: str, tensor: Tensor) -> FrontEnd:
    made, grid = MicroSpeech.fitted(text, tensor), tensor.quantization
    if grid is None or tensor.dtype.itemsize > 1:
        return made
    step, starts_at_zero = float(grid.scale[0]), grid.zero_point[0] == np.iinfo(tensor.dtype).min
    is_original = starts_at_zero and abs(step / INT8_STEP - 1) < STEP_MISFIT
    return replace(made, step=step) if is_original else made
