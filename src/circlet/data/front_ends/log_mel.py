"""Mel spectrograms and MFCCs, by the conventions of librosa, torchaudio or tf.signal."""

from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from circlet.data.front_ends import parameters, spectra
from circlet.data.front_ends.base import FrontEnd, clip_shape, require_reals
from circlet.data.front_ends.mel_settings import MelSettings, settings_for
from circlet.ir import Array, Tensor

NAME = "log-mel"
VALUES_AT_ONCE = 1 << 18
PADDINGS = {"zeros": "constant", "reflect": "reflect"}


@dataclass(frozen=True)
class LogMel(FrontEnd):
    settings: MelSettings

    @cached_property
    def _window(self) -> Array:
        settings = self.settings
        spare = settings.reach - settings.frame
        window = spectra.window(settings.window, settings.frame)
        return np.pad(window, (spare // 2, spare - spare // 2))

    @cached_property
    def _filters(self) -> Array:
        settings = self.settings
        hertz = np.fft.rfftfreq(settings.fft, 1 / settings.rate)
        mels = spectra.mel_edges(settings.low, settings.high, settings.bands, settings.mel)
        edges = spectra.to_hertz(mels, settings.mel)
        if settings.triangles == "mel":
            filters = spectra.triangles(spectra.to_mel(hertz, settings.mel), mels)
        else:
            filters = spectra.triangles(hertz, edges)
        return filters * 2 / (edges[2:] - edges[:-2]) if settings.norm == "slaney" else filters

    def _energies(self, clips: Array) -> Array:
        settings = self.settings
        if settings.peak == "yes":
            peaks = abs(clips).max(axis=1, keepdims=True)
            clips = clips / np.where(peaks > 0, peaks, 1)
        if margin := settings.margin:
            mode = PADDINGS[settings.center]
            clips = np.pad(clips, ((0, 0), (margin, margin)), mode)  # type: ignore[call-overload]
        frames = sliding_window_view(clips, settings.reach, axis=1)[:, :: settings.hop]
        magnitudes = abs(np.fft.rfft(frames * self._window, settings.fft))
        return magnitudes**settings.power @ self._filters

    def _compressed(self, energies: Array) -> Array:
        settings = self.settings
        if settings.log == "none":
            return energies
        logs = np.log(np.maximum(energies + settings.offset, settings.floor))
        factors = {"ln": 1, "log10": 1 / np.log(10), "db": 20 / settings.power / np.log(10)}
        logs *= factors[settings.log]
        highest = logs.max(axis=(1, 2), keepdims=True)
        if settings.range:
            logs = np.maximum(logs, highest - settings.range)
        return logs - highest if settings.ref == "max" else logs

    def _compute(self, clips: Array) -> Array:
        settings = self.settings
        result = np.empty((len(clips), settings.frames * settings.width), np.float32)
        step = max(VALUES_AT_ONCE // (settings.frames * settings.fft), 1)
        for start in range(0, len(clips), step):
            values = self._compressed(self._energies(clips[start : start + step]))
            if settings.mfcc:
                values = values @ spectra.cosines(settings.bands, settings.mfcc, settings.dct)
            if settings.first == "bands":
                values = values.swapaxes(1, 2)
            result[start : start + step] = values.reshape(len(values), -1)
        return result


def make(text: str, tensor: Tensor) -> FrontEnd:
    require_reals(tensor)
    settings = settings_for(text, tensor)
    spec = parameters.spelled(NAME, asdict(settings))
    return LogMel(spec, settings.rate, settings.samples, clip_shape(tensor), settings)
