"""Inputs that a model takes for a given class, by gradient ascent from the user's samples.

Any one way to start leaves a mark that training learns in the place of the class, so there are
several. Steps follow the spectrum of the data, which keeps the results from looking like noise.
"""

import numpy as np

from circlet.ir import FLOAT32, Array
from circlet.support.errors import DataError
from circlet.training.rehearsal.examples import Examples
from circlet.training.rehearsal.scorer import Scorer, margins, softmax

KINDS = ("own", "spliced", "reversed", "noise", "faded", "calm", "own", "spliced")
STEPS = 10
LONGEST_STEP = 0.3
"""As a share of the distance from a sample to the mean."""
DAMPING = 0.8
SHORTEST_AXIS = 5
"""A shorter one holds channels, not time or space."""
SAMPLES_FOR_STATISTICS = 64
LARGEST_VALUE = 1e12
"""A sum over a sample is squared, and must stay within float32."""


def _lengths(x: Array) -> Array:
    return np.asarray(np.linalg.norm(x.reshape(len(x), -1), axis=1))


def _scaled(x: Array, factors: Array) -> Array:
    return x * factors.astype(FLOAT32).reshape(-1, *[1] * (x.ndim - 1))


class Synthesizer:
    def __init__(self, scorer: Scorer, examples: Examples) -> None:
        self._scorer, self._examples = scorer, examples
        shape = examples.shape
        long_axes = [axis for axis, size in enumerate(shape) if size >= SHORTEST_AXIS]
        self._axes = tuple(axis - len(shape) for axis in long_axes or [int(np.argmax(shape))])
        self._sizes = [shape[axis] for axis in self._axes]
        rows = examples.some_rows(SAMPLES_FOR_STATISTICS)
        self._mean = np.zeros(shape, FLOAT32)
        self._low, self._high = np.inf, -np.inf
        for piece in examples.pieces(rows):
            if (largest := float(np.abs(piece).max())) > LARGEST_VALUE:
                raise DataError(
                    f"the inputs reach {largest:.3g}, which is too large to rehearse absent "
                    "classes with; scale them, or if that marks a missing value, remove its sample"
                )
            self._mean += piece.sum(0) / len(rows)
            self._low, self._high = min(self._low, piece.min()), max(self._high, piece.max())
        power, squares = np.zeros(1), 0.0
        for piece in examples.pieces(rows):
            spectra = np.fft.rfftn(piece - self._mean, axes=self._axes)
            power = power + np.square(np.abs(spectra)).sum(0)
            squares += float(np.square(_lengths(piece - self._mean)).sum())
        # Samples that are all alike say nothing of how others differ.
        self._spread = max((squares / len(rows)) ** 0.5, 0.1 * float(np.linalg.norm(self._mean)))
        self._spectrum = np.sqrt(power / (power.mean() or 1.0) + 1e-4).astype(FLOAT32)

    def _filtered(self, x: Array, again: Array | slice = slice(0)) -> Array:
        """Each of length 1, shaped by the data's spectrum; the rows in `again`, twice."""
        spectra = np.fft.rfftn(x, axes=self._axes) * self._spectrum
        spectra[again] *= self._spectrum
        x = np.fft.irfftn(spectra, self._sizes, self._axes).astype(FLOAT32)
        return _scaled(x, 1 / np.maximum(_lengths(x), 1e-20))

    def start(self, kind: str, rng: "np.random.Generator") -> Array:
        first, second = self._examples.read(rng.integers(len(self._examples), size=2))
        if kind == "own":  # a trace of another, so that no two starts are the same
            return np.asarray(first + rng.uniform(0, 0.05) * (second - first))
        if kind == "faded":
            return np.asarray(first * rng.uniform(0, 0.8))
        if kind == "noise":
            noise = self._filtered(rng.standard_normal((1, *first.shape), FLOAT32))[0]
            return np.asarray(np.clip(self._mean + self._spread * noise, self._low, self._high))
        axis = self._axes[np.argmax(self._sizes * rng.uniform(0.7, 1, len(self._axes)))]
        size = first.shape[axis]
        if kind == "reversed" or rng.random() < 0.5:
            second = np.flip(second, axis)
        second = np.roll(second, rng.integers(-(size // 6), size // 6 + 1), axis)
        if kind == "spliced":
            is_first = (np.arange(size) + rng.integers(size)) % size < size // 2
            is_first = is_first.reshape(-1, *[1] * (-1 - axis))
            return np.asarray(np.where(is_first, first, second))
        if kind == "calm":
            level = first.mean(self._axes, keepdims=True)
            motion = second - second.mean(self._axes, keepdims=True)
            return np.asarray(level + rng.random() ** 2 * motion)
        return np.asarray(second)

    def ascend(
        self, x: Array, logits: Array, labels: Array, goals: Array, is_smooth: Array
    ) -> Array:
        """Moves each sample, which has those logits, until its class leads by its goal."""
        is_own = np.arange(logits.shape[1]) == labels[:, None]
        for _ in range(STEPS):
            rivals = softmax(np.where(is_own, -np.inf, logits))
            logits, slopes = self._scorer.slopes(x, is_own - rivals)
            slopes = np.nan_to_num(slopes, nan=0, posinf=0, neginf=0)
            missing = np.nan_to_num(goals - margins(logits, labels))
            # At a bound of the data's range, a push outward would waste the step.
            pushes = _scaled(slopes, np.sign(missing))
            slopes[((x <= self._low) & (pushes < 0)) | ((x >= self._high) & (pushes > 0))] = 0
            direction = self._filtered(slopes, is_smooth)
            rates = (direction * slopes).reshape(len(x), -1).sum(1)
            longest = LONGEST_STEP * self._spread
            lengths = np.clip(DAMPING * missing / np.maximum(rates, 1e-20), -longest, longest)
            x = np.clip(x + _scaled(direction, lengths), self._low, self._high)
        return x
