"""The front end of MLPerf Tiny's keyword model, and the tables that its C needs."""

from typing import Any

import numpy as np

from circlet.data.front_ends import spectra
from circlet.data.front_ends.in_c import BANDS, FFT, FRAME, RATE, FrontEndInC, sines
from circlet.ir import Array
from circlet.kernels.library import lib

NAME = "mlperf-kws"
LOW_HZ, HIGH_HZ = 20, 4000


class MlperfKws(FrontEndInC):
    name, width = NAME, lib.CIRCLET_SOUND_MFCCS

    def _tables(self) -> dict[str, Any]:
        mels = spectra.to_mel(np.arange(0, HIGH_HZ, RATE / FFT), "htk")
        edges = spectra.mel_edges(LOW_HZ, HIGH_HZ, BANDS, "htk")
        return {
            "window": spectra.window("hann", FRAME)[: FRAME // 2 + 1],
            "sines": sines(),
            "rising": np.interp(mels, edges, np.arange(len(edges))) % 1,
            "cosines": spectra.cosines(BANDS, self.width, "tf").T,
            "ends": np.searchsorted(mels, edges),
        }

    def _compute(self, clips: Array) -> Array:
        return self._run(clips)


make = MlperfKws.fitted
