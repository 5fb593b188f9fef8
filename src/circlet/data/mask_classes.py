"""Which class each number in a data set's masks stands for."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from circlet.data.dataset import IGNORED, Dataset, Split
from circlet.data.spool import chunks_of
from circlet.ir import Array
from circlet.support.errors import DataError, setting

VOID = 255
"""Marks pixels without a class; or in a mask of black and white, the object."""
FEWEST_GREYS, LEAST_CRISP, BAND = 8, 0.8, 32
"""Soft edges take so many greys, while this share of the pixels is so near to black or white."""

log = logging.getLogger("circlet")


def _masks(parts: Sequence[Split]) -> Iterator[Array]:
    for y in (part.y for part in parts if isinstance(part.y, np.ndarray)):
        for masks in chunks_of(y):
            yield from masks


def pixel_counts(parts: Sequence[Split], least: int = VOID + 1) -> Array:
    """Of each number from 0 up, and of at `least` so many."""
    total = np.zeros(least, np.int64)
    for mask in _masks(parts):
        counts = np.bincount(mask[mask >= 0], minlength=len(total))
        total = counts + np.pad(total, (0, len(counts) - len(total)))
    return total


def _have_soft_edges(counts: Array, classes: int) -> bool:
    if len(counts) > VOID + 1 or not counts[max(classes, VOID - BAND + 1) : VOID].any():
        return False
    is_crisp = counts[:BAND].sum() + counts[-BAND:].sum() >= LEAST_CRISP * counts.sum()
    return bool(is_crisp and np.count_nonzero(counts) >= FEWEST_GREYS)


def _are_black_and_white(data: Dataset, counts: Array, classes: int) -> bool:
    """Otherwise they hold indices."""
    used = set(np.flatnonzero(counts).tolist())
    is_two_toned = used - {0} == {VOID} or _have_soft_edges(counts, classes)
    if is_two_toned and classes > 2:
        raise DataError(
            f"the masks of {data.path} are black and white, which makes two classes, but the "
            f"model has {classes}; use {setting('classes', 2)}"
        )
    is_doubtful = classes == 2 and used - {0} == {1, VOID}
    if is_doubtful and not any(1 in mask and VOID in mask for mask in _masks(data.parts)):
        raise DataError(
            f"{data.origin_of('1')} marks its object with 1, and {data.origin_of(str(VOID))} may "
            f"do so with {VOID}; save all masks alike, or if {VOID} is to be left out, say "
            f"{setting('ignore_label', VOID)}"
        )
    return is_two_toned


def class_table(data: Dataset, counts: Array, classes: int, ignore_label: int | None) -> Array:
    """For each number its class, or IGNORED. `counts` are those of `pixel_counts`."""
    table = np.arange(len(counts))
    is_left_out = (table == ignore_label) & (table >= classes)
    counts = np.where(is_left_out, 0, counts)
    if ignore_label != VOID and _are_black_and_white(data, counts, classes):
        log.info("The masks are black and white, so black is class 0 and white is class 1")
        table = (table > VOID // 2).astype(np.int64)
    elif classes <= VOID:
        is_left_out[VOID] = True
    table[is_left_out] = IGNORED
    if beyond := np.flatnonzero((table >= classes) & (counts > 0)).tolist():
        raise DataError(
            f"the mask {data.origin_of(str(beyond[-1]))} has the class {beyond[-1]}, but the "
            f"model's classes are 0 to {classes - 1}; number the classes from 0, and give their "
            f"count with {setting('classes', ...)}, or leave that one out with "
            f"{setting('ignore_label', beyond[-1])}"
        )
    return table
