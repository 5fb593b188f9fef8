"""Which scaling the first input gets: the flags', the card's, or none if it has had it already."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.data.dataset import Dataset
from circlet.data.pixels import (
    LEAST_SPAN,
    WHITE,
    Layout,
    black_and_white,
    evident_range,
    is_same_range,
    picture_layout,
    range_name,
)
from circlet.data.preprocessing import (
    applied,
    as_flags,
    channel_axis_of,
    first_input,
    scaled,
    scaling_of,
    spelled,
)
from circlet.data.spool import read_rows, rows_per_chunk
from circlet.ir import Array, InputCard, Model, Scaling, Tensor, has_grid
from circlet.ir.dtypes import integer_bounds
from circlet.support.errors import DataError, SettingsError, setting

CHUNKS_LOOKED_AT = 4
SMALLEST_PICTURE, DIMMEST_PICTURE = 8, 32
"""A side and a peak. Below them, whole numbers are taken for something else than pixels."""
CLEAR_LEAD = 1.0
"""In nats for each value."""
FARTHEST = 2.0
"""In standard deviations."""
FITTING_SHARE = 0.99
"""Calibration may have missed the most extreme values."""

log = logging.getLogger("circlet")


class Given(NamedTuple):
    """By the flags."""

    scaling: Scaling
    is_pixel_range: bool
    has_scale: bool = False
    """Rather than only a mean or a standard deviation."""


def _sample(array: Array) -> Array:
    """Finite rows from all over the array, with the channels last."""
    count = min(len(array), CHUNKS_LOOKED_AT * rows_per_chunk(array))
    rows = np.sort(np.random.default_rng(0).choice(len(array), count, replace=False))
    values = np.moveaxis(read_rows(array, rows), channel_axis_of(array), -1)
    values = values.reshape(-1, values.shape[-1] if array.ndim > 1 else 1)
    return np.asarray(values[np.isfinite(values).all(1)])


def _moments(values: Array, scaling: Scaling) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Their mean and standard deviation, by channel if the scaling is."""
    axis = 0 if max(map(len, vars(scaling).values())) > 1 else None
    mean, std = values.mean(axis, np.float64), values.std(axis, np.float64)
    return tuple(np.ravel(mean).tolist()), tuple(np.ravel(std).tolist())


def _is_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((values == np.rint(values)).all())


def _compared(values: Array, card: InputCard, scaling: Scaling) -> tuple[float, float]:
    """How much likelier they are as the card's raw data than as that data after the scaling, and
    their mean square distance from the latter."""
    scale, shift, divisor = map(np.array, vars(scaling).values())
    gain = np.abs(scale / divisor)
    if card.raw_mean is None or card.raw_std is None:  # scalings aim at about 0 and 1
        mean, std = shift / scale, 1 / gain
    else:
        mean, std = np.array(card.raw_mean), np.array(card.raw_std)
    if {gain.size, shift.size, mean.size, std.size} - {1, values.shape[1]}:
        return np.inf, np.inf  # scaling it will say what does not fit
    std = np.maximum(std, 1e-3 * np.abs(mean) + 1e-6 / gain)  # of a constant column
    as_raw = np.mean(np.square((values - mean) / std))
    as_scaled = np.mean(np.square(((values * divisor + shift) / scale - mean) / std))
    return float((as_scaled - as_raw) / 2 + np.mean(np.log(gain))), float(as_scaled)


def _is_raw(values: Array, card: InputCard) -> bool | None:
    """Rather than scaled as the card says; None if that is unclear."""
    assert card.scaling
    lead, distance = _compared(values, card, card.scaling)
    if lead >= 0:
        return True
    are_counts = _is_whole(values) and not np.isin(values, (-1, 0, 1)).all()
    if are_counts and not _is_whole(applied(card.scaling, values)):
        return True
    return False if lead < -CLEAR_LEAD and distance < FARTHEST**2 else None


def _are_codes(values: Array, card: InputCard, tensor: Tensor) -> bool:
    """Bytes of the input's own type are, unless they are more like the card's raw data."""
    if not has_grid(tensor) or not tensor.quantization or values.dtype != tensor.dtype:
        return False
    if not card.scaling or card.raw_mean is None:
        return True
    step = np.multiply(card.scaling.std, tensor.quantization.scale[0])
    mean = card.scaling.mean - step * tensor.quantization.zero_point[0]
    return _compared(values, card, scaling_of(card.scaling.scale, mean, step))[0] < 0


def _are_counts(array: Array, tensor: Tensor) -> bool:
    """Whether integers are real values for a quantized input: some are no code, and they fit it."""
    is_other = (
        array.dtype.kind in "iu" and array.dtype != tensor.dtype and array.ndim and array.size
    )
    if not (is_other and has_grid(tensor) and tensor.quantization):
        return False
    values, codes = _sample(array), np.array(integer_bounds(tensor.dtype))
    low, high = (codes - tensor.quantization.zero_point[0]) * tensor.quantization.scale[0]
    share = np.mean((values >= low - 1) & (values <= high + 1))
    return bool(share >= FITTING_SHARE and (values.min() < codes[0] or values.max() > codes[1]))


def with_pixels(card: InputCard, pixels: Scaling) -> InputCard:
    """Another range of pixels outdates the scaling of arrays."""
    if card.pixels and is_same_range(card.pixels, pixels):
        return replace(card, pixels=pixels)
    if card.pixels:
        log.warning(
            "Reading pixels as %s, although the model's card says %s",
            *map(range_name, (pixels, card.pixels)),
        )
    return replace(card, pixels=pixels, scaling=None, raw_mean=None, raw_std=None)


def _with_scaling(card: InputCard, values: Array, scaling: Scaling) -> InputCard:
    if card.scaling and not card.scaling.is_like(scaling):
        if scaling == Scaling() and not _is_raw(values, card):
            return card  # this data has had the card's scaling, which still holds for raw data
        log.warning(
            "Scaling by %s, although the model's card says %s",
            *map(spelled, (scaling, card.scaling)),
        )
    mean, std = _moments(values, scaling)
    return replace(card, scaling=scaling, raw_mean=mean, raw_std=std)


def _by_stored_scaling(values: Array, card: InputCard, path: str, is_table: bool) -> Scaling | None:
    assert card.scaling
    if card.scaling == Scaling():
        return None
    is_raw, formula = _is_raw(values, card), spelled(card.scaling)
    # A quiet recording can look like scaled data, and tables are seldom scaled before saving.
    if is_raw is None or (not is_raw and is_table):
        raise DataError(
            f"{path} runs from {values.min():.4g} to {values.max():.4g}, which does not tell "
            f"whether it has had the model's scaling, {formula}; if it has, give "
            f"{setting('scale', 1)}, and if not, {as_flags(card.scaling)}"
        )
    if is_raw:
        log.info("Scaling by %s, as the model's card says", formula)
    else:
        log.info("The data has had the card's scaling already, so it is taken as it is")
    return card.scaling if is_raw else None


def _are_bright(values: Array, ends: Array) -> bool:
    """Whether they are whole levels in the upper part of a range around zero, such as -1..1."""
    levels = (values - ends.min()) / np.ptp(ends) * WHITE
    return bool(ends.min() < 0 and np.allclose(levels, np.rint(levels), rtol=0, atol=1e-3))


def _needs_range(values: Array, pixels: Scaling, path: str) -> bool:
    """For pictures in an array that need not hold levels from 0 to 255."""
    ends, low, high = black_and_white(pixels), values.min(), values.max()
    slack = np.ptp(ends) / 4  # resampling overshoots
    is_within = ends.min() - slack <= low and high <= ends.max() + slack
    could_be_levels = low >= 0 and high <= WHITE
    if could_be_levels and (not is_within or (high > 1 and _is_whole(values))):
        return True
    is_unit = 0 <= low < high <= 1 and (ends.min() < -slack or ends.max() > 1 + slack)
    if not is_within or (is_unit and not _are_bright(values, ends)):
        raise DataError(
            f"{path} runs from {low:.4g} to {high:.4g}, which is neither 0..255 nor the pixel "
            f"range {range_name(pixels)}; say how to scale it with {setting('scale')}, "
            f"{setting('mean')} and {setting('std')}, or give the range that your application "
            f"uses with {setting('pixels', ...)}; {setting('scale', 1)} takes it as it is"
        )
    return False


def _holds_levels(values: Array, layout: Layout | None, model: Model | None) -> bool:
    """Whether it looks like pictures whose pixels run from 0 to 255."""
    if not layout or not model or values.min() < 0 or not DIMMEST_PICTURE <= values.max() <= WHITE:
        return False
    is_open = any(model.inputs[0].unknown_axes)
    return is_open or min(layout.height, layout.width) >= SMALLEST_PICTURE


def _for_pictures(data: Dataset, model: Model, layout: Layout) -> tuple[Scaling, InputCard]:
    found = evident_range(data, model, layout)
    found.announce()
    return found.scaling, replace(model.card.input(0), pixels=found.scaling)


def _chosen(
    data: Dataset, model: Model | None, given: Given | None
) -> tuple[Scaling | None, InputCard]:
    """What to scale by, and the card that is then true."""
    card = model.card.input(0) if model else InputCard()
    layout = picture_layout(model.inputs[0]) if model and data.source != "log" else None
    array = first_input(data.for_evidence())
    if not (given or layout or card.scaling):
        return None, card
    if model and layout and data.holds_pictures:
        return _for_pictures(data, model, layout)
    is_numeric = array.dtype.kind in "fiub" and array.ndim and array.size
    if not is_numeric or not (values := _sample(array)).size:
        return given and given.scaling, card
    holds_levels = _holds_levels(values, layout, model)
    if given and not given.is_pixel_range:
        applied(given.scaling, values[:1])  # refuses another number of channels
        stored = _with_scaling(card, values, given.scaling)
        if holds_levels and stored is not card:
            stored = replace(stored, pixels=with_pixels(card, given.scaling).pixels)
        return given.scaling, stored
    if given:
        needs_it = _needs_range(values, given.scaling, data.path)
        return given.scaling if needs_it else None, with_pixels(card, given.scaling)
    assert model
    if _are_codes(values, card, model.inputs[0]):
        return None, card
    is_stored_so = data.source == "table" or array.dtype.kind != "f"
    are_pictures = holds_levels and is_stored_so and _is_whole(values)
    if card.scaling and not (are_pictures and card.pixels):
        return _by_stored_scaling(values, card, data.path, data.source == "table"), card
    if layout and card.pixels and not are_pictures:
        are_pictures = _needs_range(values, card.pixels, data.path)
    return _for_pictures(data, model, layout) if layout and are_pictures else (None, card)


def scaling_for_rows(
    rows: Array, card: InputCard, given: Given | None, path: str
) -> tuple[Scaling | None, InputCard]:
    """For a log's [row, channel], before they take the input's shape; and the card then true."""
    if given is None:
        return card.scaling and _by_stored_scaling(_sample(rows), card, path, is_table=True), card
    if given.is_pixel_range:
        raise SettingsError(f"{setting('pixels')} is for pictures, and {path} is a log")
    values = _sample(rows)
    applied(given.scaling, values[:1])  # refuses another number of channels
    return given.scaling, _with_scaling(card, values, given.scaling)


def card_for(model: Model, given: Given) -> InputCard:
    """The first input's, where no data is at hand to show what the flags scale."""
    card, layout = model.card.input(0), picture_layout(model.inputs[0])
    span = np.abs(np.diff(black_and_white(given.scaling), axis=0)).max()
    if given.is_pixel_range or (layout and 1 / 2 < span < LEAST_SPAN):
        return with_pixels(card, given.scaling)
    return replace(card, scaling=given.scaling, raw_mean=None, raw_std=None)


def with_scaling(data: Dataset, model: Model | None, given: Given | None) -> Dataset:
    """With the first input as the model takes it. The labels must be indices by now."""
    if data.is_scaled:
        return data
    scaling, card = _chosen(data, model, given)
    if scaling and (given or scaling != Scaling()):
        layout = picture_layout(model.inputs[0]) if model and data.holds_pictures else None
        axis = layout and (-3 if layout.is_channels_first else -1)
        data = data.mapped(lambda split: scaled(split, scaling, axis))
    elif model and _are_counts(first_input(data.for_evidence()), model.inputs[0]):
        log.info("The integers cannot be the quantized input's codes, so they are its real values")
        data = data.mapped(lambda split: scaled(split, Scaling(), None))
    return data.scaled_as(card) if scaling or given else data
