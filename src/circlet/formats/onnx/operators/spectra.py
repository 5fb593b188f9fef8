"""Fourier transforms and mel filters. ONNX keeps a complex number as a last axis of size 2.

Every transform is built from the one that Circle has, which takes real values and gives the lower
half of their spectrum.
"""

import numpy as np

from circlet.formats.onnx import protos
from circlet.formats.onnx.emitter import Emitter, axis_in, translates
from circlet.ir import FLOAT32, Array, Tensor
from circlet.ops.registry import require
from circlet.ops.spectra import Parts
from circlet.support import limits
from circlet.support.errors import UnsupportedError

AXIS_IS_INPUT_FROM = 20


def _count(e: Emitter, tensor: Tensor, meaning: str) -> int:
    values = e.integers(tensor, meaning)
    require(len(values) == 1 and values[0] > 0, f"its {meaning} {values} is not one positive size")
    return values[0]


def _components(e: Emitter, x: Tensor) -> list[Tensor]:
    """The real part, and the imaginary one if there is any."""
    fits = x.rank >= 2 and x.shape[-1] in (1, 2)
    require(fits, f"the last axis of {x.shape} holds neither real nor complex numbers")
    return [e.reshape(part, x.shape[:-1]) for part in e.split_evenly(x, x.shape[-1], x.rank - 1)]


def _real_transform(e: Emitter, x: Tensor, length: int, is_whole: bool) -> Parts:
    """Along the last axis, which is first cut or padded to `length`."""
    rows, last = x.shape[:-1], x.rank - 1
    spectrum = e.op("RFFT2D", e.unsqueeze(x, last), e.indices([1, length]))
    real, imaginary = (
        e.reshape(e.op(part, spectrum), (*rows, length // 2 + 1)) for part in ("REAL", "IMAG")
    )
    mirrored = {last: range((length - 1) // 2, 0, -1)}
    if not is_whole or not mirrored[last]:
        return Parts(real, imaginary)
    # The upper half is the conjugate of the lower one, backwards.
    return Parts(
        e.concatenate([real, e.take(real, mirrored)], last),
        e.concatenate([imaginary, e.op("NEG", e.take(imaginary, mirrored))], last),
    )


def _transform(e: Emitter, components: list[Tensor], length: int, is_whole: bool) -> Parts:
    require(is_whole or len(components) == 1, "a complex signal has no one-sided transform")
    first, *others = (_real_transform(e, part, length, is_whole) for part in components)
    for second in others:
        first = Parts(e.sub(first.real, second.imaginary), e.add(first.imaginary, second.real))
    return first


def _inverse(e: Emitter, components: list[Tensor], length: int) -> Parts:
    """The conjugate of the transform of the conjugate, over the length."""
    conjugate = [components[0], *(e.op("NEG", part) for part in components[1:])]
    real, imaginary = _transform(e, conjugate, length, is_whole=True)
    return Parts(e.scaled(real, 1 / length), e.scaled(imaginary, -1 / length))


def _real_inverse(e: Emitter, components: list[Tensor], length: int) -> Tensor:
    """From the lower half of a spectrum. A bin counts twice if it stands for its mirror too."""
    require(len(components) == 2, "its one-sided spectrum is not complex")
    bins = np.arange(min(components[0].shape[-1], length // 2 + 1))
    counts = e.constant(np.where((bins == 0) | (2 * bins == length), 1, 2), FLOAT32)
    halves = [e.take(part, {part.rank - 1: range(len(bins))}) for part in components]
    return _inverse(e, [e.mul(part, counts) for part in halves], length).real


@translates("DFT")
def dft(
    e: Emitter,
    x: Tensor,
    dft_length: Tensor | None = None,
    listed_axis: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if e.opset >= AXIS_IS_INPUT_FROM:
        (axis,) = e.integers(listed_axis, "axis") if listed_axis else (-2,)
    axis = axis_in(axis, x.rank)
    require(axis < x.rank - 1, "its last axis holds the parts of a number, and no signal")
    components = [e.move_axis(part, axis, -1) for part in _components(e, x)]
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = _count(e, dft_length, "length") if dft_length else length
    if inverse and onesided:
        results = [_real_inverse(e, components, length)]
    elif inverse:
        results = list(_inverse(e, components, length))
    else:
        results = list(_transform(e, components, length, is_whole=not onesided))
    return e.stack([e.move_axis(part, -1, axis) for part in results], x.rank - 1)


@translates("STFT")
def stft(
    e: Emitter,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    require(signal.rank in (2, 3), f"{signal.shape} is not a batch of signals")
    components = _components(e, signal) if signal.rank == 3 else [signal]
    samples, step = signal.shape[1], _count(e, frame_step, "frame step")
    length = window.size if window else samples
    length = _count(e, frame_length, "frame length") if frame_length else length
    require(0 < length <= samples, f"no frame of {length} fits into {samples} samples")
    starts = range(0, samples - length + 1, step)
    limits.check_table(len(starts), length)
    positions = e.indices(np.add.outer(starts, np.arange(length)))
    frames = [e.op("GATHER", part, positions, axis=1) for part in components]
    if window:
        require(window.shape == (length,), f"its window {window.shape} is not of length {length}")
        e.mark(window, "fixed")
        frames = [e.mul(part, window) for part in frames]
    return e.stack(_transform(e, frames, length, is_whole=not onesided), 3)


def _mel(hertz: float) -> float:
    return float(2595 * np.log10(1 + hertz / 700))


def _triangle(bins: Array, low: int, centre: int, high: int) -> Array:
    rising = (bins - low) / (centre - low) if centre > low else bins == centre
    falling = (high - bins) / max(high - centre, 1)
    return np.asarray(np.maximum(np.where(bins <= centre, rising, falling), 0))


@translates("MelWeightMatrix")
def mel_weight_matrix(
    e: Emitter,
    mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge: Tensor,
    upper_edge: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    if protos.TYPES.get(output_datatype) != FLOAT32:
        raise UnsupportedError("only its float32 form is supported")
    bands, length = _count(e, mel_bins, "number of bins"), _count(e, dft_length, "length")
    rate, bins = _count(e, sample_rate, "sample rate"), length // 2 + 1
    limits.check_table(bins, bands)
    low, high = (float(e.known(edge, "edge").item()) for edge in (lower_edge, upper_edge))
    fits = 0 <= low <= high and (length + 1) * high / rate < bins
    require(fits, f"{low} to {high} Hz is not a band of a signal at {rate} Hz")
    # The standard divides by the number of corners, so the last one lies below the upper edge.
    mels = np.linspace(_mel(low), _mel(high), bands + 2, endpoint=False)
    corners = ((length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate).astype(int).tolist()
    columns = [_triangle(np.arange(bins), *corners[band : band + 3]) for band in range(bands)]
    return e.constant(np.stack(columns, 1), FLOAT32)
