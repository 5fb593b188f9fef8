"""Windows, mel filters and cosines, in float64."""

import numpy as np

from circlet.ir import Array

SLANEY_KNEE_HZ, SLANEY_KNEE_MEL = 1000, 15
SLANEY_STEP = np.log(6.4) / 27
WINDOW_MEANS = {"hann": 0.5, "hamming": 0.54}


def window(name: str, length: int) -> Array:
    kind, _, symmetric = name.partition("-")
    mean, period = WINDOW_MEANS[kind], length - bool(symmetric)
    return mean - (1 - mean) * np.cos(2 * np.pi * np.arange(length) / period)


def to_mel(hertz: Array, scale: str) -> Array:
    if scale == "htk":
        return 1127 * np.log1p(hertz / 700)
    above = np.log(np.maximum(hertz / SLANEY_KNEE_HZ, 1)) / SLANEY_STEP
    return np.asarray(np.minimum(hertz / SLANEY_KNEE_HZ, 1) * SLANEY_KNEE_MEL + above)


def to_hertz(mels: Array, scale: str) -> Array:
    if scale == "htk":
        return 700 * np.expm1(mels / 1127)
    above = np.exp(np.maximum(mels - SLANEY_KNEE_MEL, 0) * SLANEY_STEP)
    return np.asarray(np.minimum(mels / SLANEY_KNEE_MEL, 1) * SLANEY_KNEE_HZ * above)


def mel_edges(low: float, high: float, bands: int, scale: str) -> Array:
    """Band b rises from edge b, peaks at the next, and ends at the one after."""
    first, last = to_mel(np.array([low, high], float), scale)
    return np.linspace(first, last, bands + 2)


def triangles(places: Array, edges: Array) -> Array:
    """[places, bands]"""
    widths = np.diff(edges)
    rising = (places[:, None] - edges[:-2]) / widths[:-1]
    falling = (edges[2:] - places[:, None]) / widths[1:]
    return np.asarray(np.minimum(rising, falling).clip(min=0))


def cosines(bands: int, count: int, kind: str) -> Array:
    """The DCT-II, [bands, count]. That of tf.signal leaves the first column larger by √2."""
    angles = np.pi * np.outer(np.arange(bands) + 0.5, np.arange(count)) / bands
    matrix: Array = np.sqrt(2 / bands) * np.cos(angles)
    if kind == "ortho":
        matrix[:, 0] /= np.sqrt(2)
    return matrix
