"""Resizing. Circle's operators do the common cases, and weighted gathers the rest."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from circlet.formats.onnx.emitter import Emitter, along, axis_in, translates
from circlet.ir import FLOAT32, Array, Tensor
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
CIRCLE_TRANSFORMS = {
    "half_pixel": {"half_pixel_centers": True},
    "pytorch_half_pixel": {"half_pixel_centers": True},
    "align_corners": {"align_corners": True},
    "asymmetric": {},
}


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis."""

    axis: int
    old: int
    new: int
    scale: float
    crop: tuple[float, float] = (0.0, 1.0)

    def positions(self, transform: str, dtype: type[np.floating]) -> Array:
        """Where in the input each output lies."""
        limits.check_table(self.new)
        outputs, scale = np.arange(self.new, dtype=dtype), dtype(self.scale)
        centred: Array = (outputs + 0.5) / scale - 0.5
        if transform == "half_pixel" or (transform == "pytorch_half_pixel" and self.new > 1):
            return centred
        if transform == "half_pixel_symmetric":
            return np.asarray(centred + (self.old - self.new / self.scale) / 2)
        if transform in ("asymmetric", "pytorch_half_pixel"):
            return np.asarray(outputs / scale)
        if transform == "tf_half_pixel_for_nn":
            return np.asarray((outputs + 0.5) / scale)
        if transform == "align_corners":
            return outputs * (self.old - 1) / max(self.new - 1, 1)
        if transform == "tf_crop_and_resize":
            start, end = self.crop
            shares = outputs / (self.new - 1) if self.new > 1 else outputs + 0.5
            return (start + shares * (end - start)) * (self.old - 1)
        raise UnsupportedError(f"its coordinate transformation {transform} is not supported")


@dataclass(frozen=True)
class Filter:
    mode: str
    cubic_coefficient: float
    antialias: bool
    exclude_outside: bool

    def _weights(self, distances: Array) -> Array:
        if self.mode == "linear":
            return (1 - distances).clip(min=0)
        a = self.cubic_coefficient
        near = np.polyval([a + 2, -(a + 3), 0, 1], distances)
        far = np.polyval([a, -5 * a, 8 * a, -4 * a], distances)
        return np.select([distances <= 1, distances < 2], [near, far], 0)

    def taps(self, stretch: Stretch, positions: Array) -> list[tuple[Array, Array]]:
        """The indices and weights of each term of the interpolation."""
        squeeze = min(stretch.scale, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        limits.check_pieces(2 * reach, "taps")
        limits.check_table(2 * reach, positions.size)
        indices = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self._weights(np.abs(indices - positions) * squeeze)
        if self.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < stretch.old))
        totals = weights.sum(0)
        weights = weights / np.where(totals == 0, 1, totals)
        pairs = zip(indices.clip(0, stretch.old - 1), weights, strict=True)
        return [(index, weight) for index, weight in pairs if weight.any()]


def _interpolate(
    e: Emitter, x: Tensor, stretches: Sequence[Stretch], transform: str, kernel: Filter
) -> Tensor:
    is_plain = kernel.mode == "linear" and not kernel.antialias and transform in CIRCLE_TRANSFORMS
    if is_plain and x.rank == 4 and all(_is_exact_and_spatial(s) for s in stretches):
        return _circle_resize(e, "RESIZE_BILINEAR", x, stretches, **CIRCLE_TRANSFORMS[transform])
    for stretch in stretches:
        terms = []
        for indices, weights in kernel.taps(stretch, stretch.positions(transform, np.float64)):
            picked = e.op("GATHER", x, e.indices(indices), axis=stretch.axis)
            terms.append(e.mul(picked, e.constant(along(weights, stretch.axis, x.rank), FLOAT32)))
        x = functools.reduce(e.add, terms)
    return x


def _is_exact_and_spatial(stretch: Stretch) -> bool:
    is_exact = math.isclose(stretch.scale * stretch.old, stretch.new, rel_tol=1e-7)
    return is_exact and stretch.axis >= 2 and stretch.new > 1


def _circle_resize(
    e: Emitter, op: str, x: Tensor, stretches: Sequence[Stretch], **options: bool
) -> Tensor:
    sizes = dict(enumerate(x.shape)) | {stretch.axis: stretch.new for stretch in stretches}
    resized = e.op(op, e.move_axis(x, 1, -1), e.indices([sizes[2], sizes[3]]), **options)
    return e.move_axis(resized, -1, 1)


def _only_repeats(stretch: Stretch, indices: Array) -> bool:
    """Whether each pixel is repeated a power of two times, which no runtime rounds differently."""
    factor, rest = divmod(stretch.new, stretch.old)
    if rest or stretch.axis < 2 or factor.bit_count() != 1:
        return False
    return np.array_equal(indices, np.arange(stretch.new) // factor)


def _pick_nearest(
    e: Emitter, x: Tensor, stretches: Sequence[Stretch], transform: str, rounding: str | None
) -> Tensor:
    picks = {}
    for stretch in stretches:
        # Before opset 11 there was no choice; this is what onnxruntime does there.
        rounded = ROUNDINGS[rounding or ("ceil" if stretch.scale < 1 else "floor")]
        # In float32, so that ties fall as they do in the runtimes.
        positions = stretch.positions(transform, np.float32)
        picks[stretch] = rounded(positions).clip(0, stretch.old - 1)
    if x.rank == 4 and x.dtype == FLOAT32 and all(_only_repeats(*pick) for pick in picks.items()):
        return _circle_resize(e, "RESIZE_NEAREST_NEIGHBOR", x, stretches)
    for stretch, indices in picks.items():
        x = e.op("GATHER", x, e.indices(indices), axis=stretch.axis)
    return x


def _by_scales(old: Sequence[int], scales: Array) -> tuple[list[int], list[float]]:
    require(len(scales) == len(old) and (scales > 0).all(), f"scales {scales} do not fit {old}")
    with np.errstate(over="ignore"):
        sizes = np.floor(scales.astype(FLOAT32) * np.array(old, FLOAT32))
    require(np.isfinite(sizes).all(), f"scales {scales} are too large")
    return [int(size) for size in sizes], scales.tolist()


def _by_sizes(old: Sequence[int], sizes: list[int], policy: str) -> tuple[list[int], list[float]]:
    scales = [new / size for new, size in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return sizes, scales
    require(policy in ("not_larger", "not_smaller"), f"{policy!r} is not a policy")
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [math.floor(scale * size + 0.5) for size in old], [scale] * len(old)


def _resample(
    e: Emitter,
    x: Tensor,
    stretches: Sequence[Stretch],
    transform: str,
    kernel: Filter,
    rounding: str | None,
) -> Tensor:
    require(all(stretch.new > 0 for stretch in stretches), "its result is empty")
    stretches = [s for s in stretches if (s.new, s.scale, s.crop) != (s.old, 1, (0, 1))]
    if not stretches:
        return x
    if kernel.mode == "nearest":
        return _pick_nearest(e, x, stretches, transform, rounding)
    if kernel.mode not in ("linear", "cubic") or x.dtype != FLOAT32:
        raise UnsupportedError(f"its mode {kernel.mode} is not supported on {x.dtype}")
    return _interpolate(e, x, stretches, transform, kernel)


@translates("Upsample")
def upsample(
    e: Emitter,
    x: Tensor,
    given: Tensor | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Tensor:
    factors = e.known(given, "scales") if given else np.array(scales)
    stretches = list(map(Stretch, range(x.rank), x.shape, *_by_scales(x.shape, factors)))
    kernel = Filter("linear" if mode == "bilinear" else mode, 0, False, False)
    return _resample(e, x, stretches, "asymmetric", kernel, None)


@translates("Resize")
def resize(
    e: Emitter,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if e.opset < 11:
        return upsample(e, x, roi, mode=mode)  # the scales were the second input
    transform = coordinate_transformation_mode
    is_cropped = transform == "tf_crop_and_resize"
    chosen = [axis_in(axis, x.rank) for axis in axes or range(x.rank)]
    old = [x.shape[axis] for axis in chosen]
    if sizes and sizes.size:
        new, factors = _by_sizes(old, e.integers(sizes, "sizes"), keep_aspect_ratio_policy)
    elif is_cropped:
        raise UnsupportedError("it crops by scales, for which runtimes give different sizes")
    else:
        new, factors = _by_scales(old, e.known(scales, "scales") if scales else np.zeros(0))
    crops = [(0.0, 1.0)] * len(chosen)
    if is_cropped and roi:
        crops = [(start, end) for start, end in e.known(roi, "roi").reshape(2, -1).T.tolist()]
    stretches = [Stretch(*each) for each in zip(chosen, old, new, factors, crops, strict=True)]

    require(nearest_mode in ROUNDINGS, f"{nearest_mode!r} is not a way to round")
    kernel = Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    y = _resample(e, x, stretches, transform, kernel, nearest_mode)
    for stretch in stretches if is_cropped else ():
        positions = stretch.positions(transform, np.float32)
        inside = along((positions >= 0) & (positions <= stretch.old - 1), stretch.axis, x.rank)
        if not inside.all():
            y = e.select(e.constant(inside), y, extrapolation_value)
    return y
