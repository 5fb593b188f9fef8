"""Telling from a constant's values that a formula made them, and no training did.

Each test asks for a regularity that holds up to the rounding of the storage type, which learned
values do not keep. Only a few lines of a tensor are read, since it may lie in a mapped file.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from circlet.ir import Array, Tensor
from circlet.ir.blocks import release
from circlet.ir.storage import real_values

SINUSOIDS = "a Fourier, cosine or sinusoidal basis"
FILTERS = "a fixed filter or window"
BANDS = "a bank of frequency bands"
RAMP = "an index ramp"
SELECTOR = "an identity or a selector"
AVERAGE = "an average or an interpolation"
MASK = "a mask"
GRID = "a regular table, such as a grid"
INPUT_NORMALIZATION = "the input's normalization"
PLAIN_KINDS = (RAMP, SELECTOR, AVERAGE, INPUT_NORMALIZATION)
"""Patterns so plain that a layer may also have been initialized with them."""

LINES = 24
LONGEST_LINE = 1 << 16
MOST_READ_ACROSS = 1 << 20
"""Columns touch every page of a tensor, so only a small one's are read."""
FEW_ROWS = 64
FORMULA_ERROR = 3e-4
"""Relative. Exporters compute sines of large angles in float32."""
LOUD_STEPS = 12
"""Quantized values of fewer steps than this fit any pattern."""
MASKING = -1e4
MOST_HASHED = 1 << 14
"""Hashing this many values takes far less time than judging them."""
MOST_VERDICTS = 1024

_VERDICTS: dict[tuple[object, ...], str | None] = {}
"""Each rewrite of a model, and each load of it, asks about the same values again."""


@dataclass
class _Lines:
    values: Array
    """[line, position], in float64."""
    step: Array
    """[line, 1]: the distance between neighbouring values of the storage type."""

    @cached_property
    def peak(self) -> Array:
        return np.asarray(np.abs(self.values).max(1, keepdims=True))

    @cached_property
    def error(self) -> Array:
        """How far a value may be from its formula."""
        return np.asarray(self.step / 2 + FORMULA_ERROR * self.peak)


def _read(tensor: Tensor, pick: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The real values that `pick` takes from the tensor, and the rounding step of each."""
    assert tensor.data is not None
    with np.errstate(all="ignore"):
        scales = tensor.quantization
        if scales and tensor.dtype.kind != "f":
            shape = [-1 if axis == scales.axis else 1 for axis in range(tensor.rank)]
            steps, zeros = (
                pick(np.broadcast_to(p.reshape(shape if p.size > 1 else ()), tensor.shape))
                for p in (scales.scale, scales.zero_point)
            )
            steps = steps.astype(np.float64)  # a file's scales may be as large as float32 allows
            if tensor.master is None:
                return (pick(tensor.data).astype(np.float64) - zeros) * steps, np.abs(steps)
            return pick(tensor.master).astype(np.float64), np.abs(steps)
        is_as_stored = tensor.master is None and not tensor.blocks
        values = pick(tensor.data if is_as_stored else real_values(tensor)).astype(np.float64)
        # A float32 tensor may have been through float16.
        is_narrow = np.array_equal(values.astype(np.float16), values)
        return values, np.abs(values) * np.finfo(np.float16 if is_narrow else np.float32).eps


def _lines(tensor: Tensor, numbers: Array, is_across: bool) -> _Lines:
    """Slices along the first axis, or `is_across` the last; without those too faint to judge."""

    def pick(array: Array) -> Array:
        array = array.squeeze()
        if array.ndim < 2:
            return array.reshape(1, -1)
        return np.moveaxis(array, -1 if is_across else 0, 0)[numbers].reshape(len(numbers), -1)

    values, steps = _read(tensor, pick)
    release(tensor.data)
    if not (np.abs(values) <= np.finfo(np.float32).max).all():  # or their squares could overflow
        return _Lines(values[:0], values[:0, :1])
    # A channel of zeros may have any scale.
    lines = _Lines(values, np.where(values == 0, 0, steps).max(1, keepdims=True))
    # The sines of frequency zero are all rounding errors.
    is_loud = lines.peak > np.maximum(LOUD_STEPS * lines.step, 1e-5 * lines.peak.max())
    return _Lines(values[is_loud[:, 0]], lines.step[is_loud[:, 0]])


def _is_sinusoid(lines: _Lines) -> Array:
    """At any lag, a sinusoid's neighbours on both sides add up to a fixed multiple of it."""
    count, length = lines.values.shape
    if length < (6 if count > 1 else 12):
        return np.zeros(count, bool)
    # A basis often holds its sines after its cosines, and scales the ends of each half.
    x = lines.values[:, 1 : length // 2 - 1] if length >= 32 else lines.values
    # Even lags also suit sines and cosines that take turns.
    lags = (2, max(x.shape[1] // 10 * 2, 4)) if x.shape[1] >= 12 else (1, 2)
    fits = np.abs(x).max(1) > lines.peak[:, 0] / 4
    for lag in lags:
        middle, sides = x[:, lag:-lag], x[:, : -2 * lag] + x[:, 2 * lag :]
        factor = (middle * sides).sum(1) / np.maximum((middle**2).sum(1), 1e-300)
        fits &= (np.abs(sides - factor[:, None] * middle) <= 4 * lines.error).all(1)
    return np.asarray(fits & (np.ptp(x, axis=1) > 0))


def _is_position_code(lines: _Lines) -> Array:
    """Pairs of a sine and a cosine, whose squares have the mean 1/2."""
    is_half = np.abs((lines.values**2).mean(1, keepdims=True) - 0.5) <= lines.error
    is_bounded = lines.peak <= 1 + 2 * lines.error
    is_enough = len(lines.values) > 1 and lines.values.shape[1] >= 4
    return np.asarray(is_half & is_bounded & is_enough)[:, 0]


def _is_one_run(marks: Array) -> Array:
    return np.asarray(np.count_nonzero(np.diff(marks, prepend=False, append=False), axis=1) == 2)


def _passes_one_band(lines: _Lines) -> Array:
    """As a windowed sinusoid or sinc does. Away from its band, only rounding is left."""
    count, length = lines.values.shape
    if length < 32:
        return np.zeros(count, bool)
    taper = np.hanning(length) ** 2
    spectrum = np.abs(np.fft.rfft(lines.values * taper)) / np.linalg.norm(taper)
    peak = spectrum.max(1, keepdims=True)
    floor = np.sort(spectrum)[:, spectrum.shape[1] // 4, None]
    is_clean = (floor <= lines.error / 2) & (floor < peak / 50)
    return np.asarray(is_clean[:, 0] & _is_one_run(spectrum > peak / 8))


def _mirrors(taps: Array, allowed: float) -> bool:
    if abs(abs(taps[0]) - abs(taps[-1])) > allowed:
        return False
    return any(np.abs(taps - sign * taps[::-1]).max() <= allowed for sign in (1, -1))


def _is_symmetric(lines: _Lines) -> Array:
    """Even or odd, between the zeros at its ends: a filter of linear phase, or a window."""
    is_alone = len(lines.values) == 1
    found = []
    for line, step in zip(lines.values, lines.step[:, 0], strict=True):
        largest = np.abs(line).max()
        used = np.flatnonzero(np.abs(line) > 1e-6 * largest)
        taps = line[used[0] : used[-1] + 1]
        least = 8 if is_alone and step > 2e-3 * largest else 3
        # A periodic window is symmetric without its first value.
        parts = (taps, taps[1:], line[1:]) if len(taps) >= 7 else (taps,)
        allowed = 1e-5 * largest + (1.01 * step if len(used) >= 16 else 0)
        found.append(len(taps) >= least and any(_mirrors(part, allowed) for part in parts))
    return np.array(found, bool)


def _is_bump(lines: _Lines) -> Array:
    """Never negative, rising once and then falling."""
    x = lines.values
    slopes = np.diff(x)
    is_before_peak = np.arange(slopes.shape[1]) < x.argmax(1)[:, None]
    is_bump = np.where(is_before_peak, slopes >= 0, slopes <= 0).all(1) & (x >= 0).all(1)
    return np.asarray(is_bump & (x.shape[1] >= 8))


def _is_ramp(lines: _Lines) -> Array:
    x = lines.values
    slopes = np.diff(x)
    is_monotonic = (slopes > 0).all(1) | (slopes < 0).all(1)
    is_straight = (np.abs(np.diff(slopes)) <= 4 * lines.error).all(1)
    return np.asarray(is_monotonic & (x.shape[1] >= np.where(is_straight, 4, 12)))


def _is_selection(lines: _Lines) -> Array:
    is_marked = np.abs(lines.values - 1) <= lines.step
    is_blank = lines.values == 0
    return np.asarray((is_marked | is_blank).all(1) & is_blank.any(1))


def _sum_error(lines: _Lines) -> Array:
    count, length = lines.values.shape
    return np.asarray(lines.step[:, 0] * math.sqrt(length) + (2e-3 if count > 1 else 2e-4))


def _adds_up_to_one(lines: _Lines) -> Array:
    allowed = _sum_error(lines)
    return np.asarray((np.abs(lines.values.sum(1) - 1) <= allowed) & (allowed < 0.2))


def _has_one_value(lines: _Lines) -> Array:
    return np.asarray((np.count_nonzero(lines.values, axis=1) == 1) & (lines.values.shape[1] > 1))


def _is_bank(lines: _Lines) -> bool:
    moves = np.diff(lines.values.argmax(1))
    is_ordered = (moves >= 0).all() or (moves <= 0).all()
    return bool(is_ordered and np.count_nonzero(moves) >= 2)


def _is_diagonal(lines: _Lines) -> bool:
    places = np.abs(lines.values).argmax(1)
    is_square = len(places) >= min(lines.values.shape[1], LINES) >= 3
    return bool(is_square and (np.diff(places) > 0).all() and (lines.values >= 0).all())


def _are_few_signs(lines: _Lines) -> bool:
    """Adam's first step leaves only signs in a new head, and a few often fall into a pattern."""
    sizes = np.abs(lines.values)
    are_signs = sizes.min() > 0.9 * sizes.max() and lines.values.min() < 0
    return bool(are_signs and min(sizes.shape) < 4)


def _sums_are_no_accident(lines: _Lines) -> bool:
    signs = 0.5**lines.values.size if (lines.values >= 0).all() else 1
    return bool(_sum_error(lines).prod() * signs < 3e-5)


class _Pattern(NamedTuple):
    kind: str
    fits: Callable[[_Lines], Array]
    """For each line."""
    share: float = 1.0
    """Of the lines. The lowest and highest frequencies of a bank may not fit."""
    confirms: Callable[[_Lines], bool] = lambda lines: True


PATTERNS = (
    _Pattern(SELECTOR, _is_selection),
    _Pattern(RAMP, _is_ramp),
    _Pattern(SINUSOIDS, _is_sinusoid, 0.75),
    _Pattern(SINUSOIDS, _is_position_code, 0.9),
    _Pattern(BANDS, _is_bump, 1.0, _is_bank),
    _Pattern(FILTERS, _passes_one_band, 0.75),
    _Pattern(FILTERS, _is_symmetric, 1.0, lambda lines: bool(np.ptp(lines.values, axis=1).any())),
    _Pattern(AVERAGE, _adds_up_to_one, 1.0, _sums_are_no_accident),
)
FIRST_PATTERNS = (*PATTERNS, _Pattern(INPUT_NORMALIZATION, _has_one_value, 1.0, _is_diagonal))


def _directions(tensor: Tensor, is_first: bool) -> Iterator[tuple[bool, int]]:
    """Whether the lines run across the stored order, and how many there are."""
    sizes = [size for size in tensor.shape if size > 1]
    if len(sizes) < 2:
        yield False, 1
        return
    yield False, sizes[0]
    if tensor.size <= MOST_READ_ACROSS and (is_first or tensor.size <= FEW_ROWS * sizes[-1]):
        yield True, sizes[-1]


def _spread(count: int) -> Array:
    """An odd stride meets both kinds of lines where two take turns."""
    return np.arange(0, count, 1 if count <= LINES else (count // LINES) | 1)


def transform_kind(tensor: Tensor, is_first: bool = False) -> str | None:
    """What fixed transform a matrix, filter or table is, if its values show it to be one.

    `is_first` says that no learned layer comes before it.
    """
    if tensor.data is None or tensor.size < 2 or tensor.blocks:
        return None
    if tensor.size > MOST_HASHED:
        return _kind_by_patterns(tensor, is_first)
    key = (_identity(tensor), is_first)
    try:
        return _VERDICTS[key]
    except KeyError:
        if len(_VERDICTS) >= MOST_VERDICTS:
            _VERDICTS.clear()
    kind = _VERDICTS[key] = _kind_by_patterns(tensor, is_first)
    return kind


def _identity(tensor: Tensor) -> tuple[object, ...]:
    """All that `_read` looks at, without holding on to the values."""
    arrays, scales = [tensor.data, tensor.master], tensor.quantization
    if scales:
        arrays += [scales.scale, scales.zero_point]
    hashes = [None if a is None else (a.dtype, a.shape, hash(a.tobytes())) for a in arrays]
    release(tensor.data)
    return (tensor.shape, tensor.dtype, scales.axis if scales else None, *hashes)


def _kind_by_patterns(tensor: Tensor, is_first: bool) -> str | None:
    if tensor.size == 2:
        low, high = np.sort(_read(tensor, np.ravel)[0])
        is_pre_emphasis = is_first and high == 1 and -1 <= low <= -0.9
        return FILTERS if is_pre_emphasis else None
    for is_across, count in _directions(tensor, is_first):
        if tensor.size > count * LONGEST_LINE:
            continue
        patterns = list(FIRST_PATTERNS if is_first else PATTERNS)
        if count > 6:
            # Nearly every tensor is learned, and three neighbouring lines show that.
            probe = _lines(tensor, count // 3 + np.arange(3), is_across)
            if len(probe.values) > 1:
                patterns = [pattern for pattern in patterns if pattern.fits(probe).any()]
        if not patterns:
            continue
        numbers = _spread(count)
        lines = _lines(tensor, numbers, is_across)
        # A few lines among many dead ones prove nothing.
        if len(lines.values) < len(numbers) / 3 or _are_few_signs(lines):
            continue
        for kind, fits, share, confirms in patterns:
            if fits(lines).mean() >= share and confirms(lines):
                return kind
    return None


def _corner(tensor: Tensor) -> tuple[Array, Array]:
    ends = [slice(8)] * (tensor.rank - 1) + [slice(256)]
    return _read(tensor, lambda array: np.atleast_1d(array)[tuple(ends)])


def uniform_value(tensor: Tensor) -> float | None:
    """The one value that a table or a bias starts with throughout."""
    if tensor.data is None:
        return None
    values, _ = _corner(tensor)
    return float(values.flat[0]) if (values == values.flat[0]).all() else None


def is_mask(tensor: Tensor, multiplies: bool) -> bool:
    """Zeros and ones to multiply with; or something to add that silences a softmax."""
    if tensor.data is None or tensor.size > MOST_READ_ACROSS:
        return False
    values, steps = _read(tensor, np.asarray)
    if not np.isfinite(values).all():
        return True
    is_zero = values == 0
    others = np.abs(values - 1) <= steps if multiplies else values <= 0.99 * MASKING
    return bool(is_zero.any() and others.any() and (is_zero | others).all())


def is_level(tensor: Tensor) -> bool:
    """Near one value throughout, as a gain starts. Up to rounding, that fits a window's formula."""
    if tensor.data is None or tensor.size > LONGEST_LINE:
        return False
    values, _ = _read(tensor, np.asarray)
    return bool(np.isfinite(values).all() and np.ptp(values) <= np.abs(values).max() / 4)


def is_window(tensor: Tensor) -> bool:
    return tensor.size >= 16 and transform_kind(tensor) in (FILTERS, SINUSOIDS)


def table_kind(tensor: Tensor, multiplies: bool) -> str | None:
    """What a constant that meets the data element by element is, unless it may be learned."""
    if tensor.data is None or uniform_value(tensor) == 0:
        return MASK if is_mask(tensor, multiplies) else None
    values, steps = _corner(tensor)
    if is_mask(tensor, multiplies) or not np.isfinite(values).all():
        return MASK
    if kind := transform_kind(tensor, is_first=True):
        return MASK if kind == INPUT_NORMALIZATION else kind
    is_loud = np.abs(values) > LOUD_STEPS * steps
    allowed = 1e-5 * np.abs(values) + (0 if tensor.quantization else steps)
    for axis in (axis for axis, size in enumerate(values.shape) if size >= 3):
        inner = (*[slice(None)] * axis, slice(1, -1))
        is_straight = np.abs(np.diff(values, 2, axis)) <= allowed[inner]
        if (
            is_loud[inner].sum() >= (6 if tensor.quantization else 2)
            and is_straight[is_loud[inner]].mean() > 0.45
        ):
            return GRID
    return None


def has_one_sign(tensor: Tensor) -> bool:
    """As the mean of some data has, and a learned position table has not."""
    if tensor.data is None:
        return False
    values, _ = _corner(tensor)
    return bool(values.any() and ((values >= 0).all() or (values <= 0).all()))
