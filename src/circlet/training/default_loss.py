"""The loss that targets call for, where neither the caller nor the model's end names one."""

from typing import NamedTuple

import numpy as np

from circlet.errors import DataError, SettingsError
from circlet.ir import Array
from circlet.runtime.logits import Ending
from circlet.training.targets import Targets

NAME_IT = "name the loss (--loss)"
SUM_TOLERANCE = 0.0201
"""Probabilities in a table may have been rounded to two digits."""
FEW_ROWS = 8
"""So few could add up to about 1 by chance, and have to do so more exactly."""
OTHER_YES_AND_NO = ({1.0, 2.0}, {0.0, 255.0})


class Evidence(NamedTuple):
    """What holds for all the targets of one output that were seen."""

    are_indices: bool = False
    values: frozenset[float] = frozenset()
    """The different ones, up to three."""
    are_shares: bool = True
    """From 0 to 1."""
    sum_error: float = 0.0
    """The furthest that a row of classes is from adding up to 1."""
    rows: int = 0

    def joined(self, other: "Evidence") -> "Evidence":
        return Evidence(
            self.are_indices or other.are_indices,
            frozenset(sorted(self.values | other.values)[:3]),
            self.are_shares and other.are_shares,
            max(self.sum_error, other.sum_error),
            self.rows + other.rows,
        )

    @property
    def are_marks(self) -> bool:
        return self.values <= {0.0, 1.0}

    @property
    def is_one_mark(self) -> bool:
        """All 0 or all 1, as labels and quantities alike may be."""
        return self.are_marks and len(self.values) == 1

    @property
    def is_final(self) -> bool:
        """Whether further targets could not change the loss."""
        are_quantities = not self.are_shares or self.sum_error > SUM_TOLERANCE
        return self.are_indices or (are_quantities and len(self.values) > 2)


def _few_values(array: Array) -> frozenset[float]:
    low, high = array.min(), array.max()
    is_between = (array != low) & (array != high)
    return frozenset(map(float, (low, high, array.flat[is_between.argmax()])))


def evidence_of(array: Array, targets: Targets) -> Evidence:
    """Targets that fit nothing give none; taking them says what is wrong."""
    if not targets.fits_output(array):
        is_whole = array.dtype.kind != "f" or bool((array == np.rint(array)).all())
        return Evidence(are_indices=is_whole or targets.fits_indices(array))
    if not array.size or not np.isfinite(array).all():
        return Evidence()
    values, rows = _few_values(array), array.size // targets.classes
    if min(values) < 0 or max(values) > 1:
        return Evidence(False, values, False, np.inf, rows)
    return Evidence(False, values, True, targets.sum_error(array), rows)


def default_loss(seen: Evidence, targets: Targets, ending: Ending) -> str:
    if seen.are_indices:
        return "cross_entropy"
    if not seen.rows or ending == "squashed":
        return "mse"
    tolerance = SUM_TOLERANCE if seen.rows >= FEW_ROWS else 1e-3
    if seen.are_shares and seen.sum_error <= tolerance:
        return "cross_entropy"
    if ending == "rectified":  # it could never say no with a logit
        return "mse"
    is_recoded = seen.values in OTHER_YES_AND_NO and seen.rows >= FEW_ROWS
    if is_recoded or (seen.is_one_mark and targets.classes == 1):
        held = " and ".join(f"{abs(value):g}" for value in sorted(seen.values))
        raise SettingsError(
            f"{targets.label} holds only {held}, which may be labels or quantities; {NAME_IT}: "
            "binary_cross_entropy for labels of 0 and 1, or mse for quantities"
        )
    return "binary_cross_entropy" if seen.are_marks and not seen.is_one_mark else "mse"


def checked_evidence(
    loss: str, earlier: Evidence, array: Array, targets: Targets, ending: Ending
) -> Evidence:
    """Refuse targets that would have changed the default loss. Gives what to check the next by."""
    is_safe = loss == "mse" and not (earlier.is_one_mark and ending == "linear")
    if is_safe or not targets.fits_output(array):
        return earlier
    seen = evidence_of(array, targets)
    both = earlier.joined(seen)
    if loss == "cross_entropy" and seen.sum_error > SUM_TOLERANCE:
        held, other = "one class or probabilities in each row", "binary_cross_entropy or mse"
    elif loss == "binary_cross_entropy" and not seen.are_marks:
        held, other = "only 0 and 1", "mse"
    elif loss == "mse" and both.are_marks and not both.is_one_mark:
        held, other = "a single value", "binary_cross_entropy"
    else:
        return both
    raise DataError(
        f"earlier targets held {held}, so the loss became {loss}, but {targets.label} does "
        f"not; {NAME_IT}: that one, or {other}"
    )
