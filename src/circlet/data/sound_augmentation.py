"""Changing recordings at random, before the front end hears them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from circlet.data.augmentation import Hook
from circlet.data.names import Skipped
from circlet.data.readers import recordings
from circlet.data.readers.folder_layout import FolderLayout
from circlet.data.samples import Arrays
from circlet.data.sound import Hearing
from circlet.data.spool import read_rows, rows_per_chunk, spooled
from circlet.ir import FLOAT32, Array
from circlet.support.errors import DataError

SYNTHETIC, NO_BACKGROUND = "synthetic", "none"
MOVED_OUT = 0.01
"""The share of a clip's energy that a shift may move past an end of the window."""
NOISY_SHARE, SNR_SPREAD = 0.7, 40
"""That share of the clips get noise, at levels that span so many decibels."""
SILENT_POWER = 1e-3
"""What the noise in a clip of zeros is measured against."""
SLOPES, SYNTHETIC_SAMPLES = (0, 0.5, 1), 1 << 16
"""Of white, pink and brown noise: the power of the frequency by which the amplitude falls."""
LOWEST_HERTZ = 100


def synthetic_noise(rate: int) -> Array:
    rng, hertz = np.random.default_rng(0), np.fft.rfftfreq(SYNTHETIC_SAMPLES, 1 / rate)
    kinds = []
    for slope in SLOPES:
        spectrum = np.fft.rfft(rng.standard_normal(SYNTHETIC_SAMPLES))
        noise = np.fft.irfft(spectrum / np.maximum(hertz, LOWEST_HERTZ) ** slope)
        kinds.append(noise / noise.std())
    return np.concatenate(kinds, dtype=FLOAT32)


def recorded_noise(path: Path, rate: int) -> Array:
    """That of a file, or of all in a folder, end to end."""
    layout = FolderLayout(path, (), Skipped(None), recordings.RECORDINGS)

    def pieces() -> Iterator[Array]:
        for file in layout.files(path):
            try:
                if file != path and recordings.is_stray(file):
                    continue
                samples = recordings.read_recording(file, rate).samples
            except recordings.DAMAGE as error:
                cause = getattr(error, "strerror", None) or error
                raise DataError(f"cannot read the background {file}: {cause}") from None
            stride = rows_per_chunk(samples)
            for start in range(0, len(samples), stride):
                yield read_rows(samples, slice(start, start + stride))

    if not len(noise := spooled(pieces())):
        raise DataError(f"the background {path} holds no recordings")
    return noise


def _shifted(clips: Array, most: int, rng: "np.random.Generator") -> Array:
    """What leaves at one end comes back at the other, so no silence is made up."""
    energy = np.cumsum(np.square(clips - clips.mean(1, keepdims=True)), axis=1)
    spare = MOVED_OUT * energy[:, -1:]
    earlier = np.minimum((energy <= spare).sum(1), most)
    later = np.minimum((energy >= energy[:, -1:] - spare).sum(1), most)
    shifts = rng.integers(-earlier, later + 1)
    return np.stack([np.roll(clip, shift) for clip, shift in zip(clips, shifts, strict=True)])


def _with_gain(clips: Array, decibels: float, rng: "np.random.Generator") -> Array:
    """No clip is made louder than full scale."""
    factors = 10 ** (rng.uniform(-decibels, decibels, len(clips)) / 20)
    peaks = np.abs(clips).max(1)
    factors /= np.maximum(factors * peaks, 1)
    return np.asarray(clips * factors[:, None], FLOAT32)


def _with_background(clips: Array, noise: Array, snr: float, rng: "np.random.Generator") -> Array:
    mixed, length = clips.copy(), clips.shape[1]
    for clip in mixed:
        if rng.random() < NOISY_SHARE:
            start = int(rng.integers(max(len(noise) - length, 0) + 1))
            some = np.resize(read_rows(noise, slice(start, start + length)), length)
            heard = clip[clip != 0]  # padding would make a short clip seem quiet
            power = heard.var() if len(heard) else SILENT_POWER
            wanted = power / 10 ** (rng.uniform(snr, snr + SNR_SPREAD) / 10)
            if own := some.var():
                clip += (some - some.mean()) * np.sqrt(wanted / own)
    return mixed


@dataclass(frozen=True)
class ClipChanges:
    """How far clips are changed; the flags of the same names say how."""

    shift: int = 0
    """In milliseconds."""
    gain: float = 0.0
    background: str = NO_BACKGROUND
    snr: float | None = None
    noise: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.shift or self.gain or self.noise or self.background != NO_BACKGROUND)


@dataclass(frozen=True)
class ClipAugment:
    """It works on the waveforms in a batch's provenance, and computes its inputs anew."""

    changes: ClipChanges
    hearing: Hearing = field(repr=False)
    background: Array | None = field(repr=False)

    @classmethod
    def of(cls, changes: ClipChanges, hearing: Hearing) -> "ClipAugment":
        name, rate = changes.background, hearing.front_end.rate
        if name == NO_BACKGROUND:
            return cls(changes, hearing, None)
        noise = synthetic_noise(rate) if name == SYNTHETIC else recorded_noise(Path(name), rate)
        return cls(changes, hearing, noise)

    def waveforms(self, clips: Array, rng: "np.random.Generator") -> Array:
        changes = self.changes
        if changes.shift:
            most = min(changes.shift * self.hearing.front_end.rate // 1000, clips.shape[1])
            clips = _shifted(clips, most, rng)
        if self.background is not None:
            clips = _with_background(clips, self.background, changes.snr or 0.0, rng)
        if changes.gain:
            clips = _with_gain(clips, changes.gain, rng)
        if changes.noise:
            clips = clips + changes.noise * rng.standard_normal(clips.shape, FLOAT32)
        return clips.clip(-1, 1)

    def changed(self, batch: Arrays, rng: "np.random.Generator") -> Arrays:
        """Samples that were made up for a rehearsal have no sound, and stay as they are."""
        provenance = batch.provenance
        assert provenance
        clips, is_recorded = provenance.waveforms, provenance.is_recorded
        assert clips is not None
        x = np.array(batch.inputs[0])
        if is_recorded.any():
            inputs = self.hearing.inputs(self.waveforms(clips[is_recorded], rng))
            x[is_recorded] = inputs.reshape(-1, *x.shape[1:])
        return replace(batch, inputs=[x])


Augmentation = Hook | ClipAugment
