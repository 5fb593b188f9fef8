"""Checking targets against an output and its loss, and finding the loss that they call for."""

import math
from typing import NamedTuple

import numpy as np

from circlet.analysis.logits import Ending
from circlet.analysis.segmenter import grid_of
from circlet.data.names import NAMES_SHOWN
from circlet.ir import FLOAT32, Array, Shape
from circlet.runtime import arrays
from circlet.runtime.interface import as_batch
from circlet.support.errors import DataError, SettingsError, setting
from circlet.training.step.ignoring import IGNORED, has_ignored, kept_count

CROSS_ENTROPIES = ("cross_entropy", "binary_cross_entropy")

SUM_TOLERANCE = 0.0201
"""Probabilities in a table may have been rounded to two digits."""
MOST_STRAY = 0.05
"""A smaller share of rows that are not one-hot may well be mistakes."""
FEW_ROWS = 8
"""So few could add up to about 1 by chance, and have to do so more exactly."""
OTHER_YES_AND_NO = ({1.0, 2.0}, {0.0, 255.0})


class Targets:
    """Takes the caller's targets for one output."""

    def __init__(
        self,
        label: str,
        sample: Shape,
        classes: int,
        class_axis: int | None,
        has_batch_axis: bool,
        ignore_label: int | None = None,
    ) -> None:
        self.ignore_label = ignore_label
        self.label = label
        self.sample = sample
        self.classes = classes
        self._has_batch_axis = has_batch_axis
        self._axis = class_axis or -1
        self._index_shape: Shape = (math.prod(sample) // max(classes, 1),)
        if sample and sample[self._axis] == classes:
            self._index_shape = tuple(np.delete(sample, self._axis).tolist())
        sizes = arrays.without_ones(sample)
        self._axis_is_assumed = class_axis is None and len(sizes) > 1
        self._indices_fit_either_end = sizes[1:] == sizes[:-1]

    def as_rows(self, values: Array) -> Array:
        """Samples of the output, or targets of their shape, as [row, class]."""
        samples = values.reshape(-1, *self.sample)
        return np.moveaxis(samples, self._axis, -1).reshape(-1, self.classes)

    @property
    def is_map(self) -> bool:
        """Whether a sample has scores for each place in a picture, as a segmenter's has."""
        return grid_of(self.sample, self._axis) is not None

    def answers(self, outputs: Array, is_squashed: bool) -> Array:
        """The class that each row of scores gives. A single score says yes or no."""
        rows = self.as_rows(outputs)
        found = rows.argmax(1) if self.classes > 1 else rows[:, 0] > (0.5 if is_squashed else 0)
        return np.asarray(found, np.int64)

    def true_classes(self, labels: Array) -> Array:
        """The same for targets, be they indices or marks. It is IGNORED where they are."""
        if self.classes == 1 or labels[0].size != math.prod(self.sample):
            return self.marked(np.rint(labels).astype(np.int64).ravel())
        rows = self.as_rows(labels)
        return self.marked(np.where(rows[:, 0] == IGNORED, IGNORED, rows.argmax(1)))

    def class_counts(self, taken: Array) -> Array:
        """How often each class is marked. A single output has two: no and yes."""
        if taken.dtype.kind != "f":
            kept = taken[taken != IGNORED] if has_ignored(taken) else taken.ravel()
            return np.bincount(kept, minlength=self.classes)
        count = taken.size
        if has_ignored(taken):
            count, taken = kept_count(taken), taken.clip(min=0)
        marked: Array = self.as_rows(taken).sum(0, np.float64)
        return marked if self.classes > 1 else np.array([count - marked[0], marked[0]])

    @property
    def ignored_class(self) -> int | None:
        """The label to ignore, if the model could also give it as an answer."""
        return self.ignore_label if self.ignore_label in range(max(self.classes, 2)) else None

    def marked(self, labels: Array) -> Array:
        """With IGNORED in the place of the caller's own label for that."""
        if self.ignore_label in (None, IGNORED):
            return labels
        return np.where(labels == self.ignore_label, np.int8(IGNORED), labels)

    def of_one_chunk(self) -> "Targets":
        """For an output that has a recording's chunks along its first axis."""
        axis = None if self._axis_is_assumed or len(self.sample) < 2 else self._axis
        classes = self.classes if len(self.sample) > 1 else 1
        return Targets(self.label, self.sample[1:], classes, axis, True, self.ignore_label)

    def fits_output(self, array: Array) -> bool:
        return as_batch(array, self.sample, self._has_batch_axis) is not None

    def fits_indices(self, array: Array) -> bool:
        return as_batch(array, self._index_shape, self._has_batch_axis) is not None

    def sum_error(self, values: Array) -> float:
        """The furthest that a row of classes is from adding up to 1, in targets that fit."""
        if self.classes < 2:
            return math.inf
        samples = values.reshape(-1, *self.sample)
        # Where the model does not show its class axis, rows along the first are labels too.
        axes = (self._axis, 1) if self._axis_is_assumed and self.sample[0] > 1 else (self._axis,)
        return min(float(np.abs(samples.sum(axis, FLOAT32) - 1).max()) for axis in axes)

    def unlike_one_hot(self, marks: Array) -> int:
        """How many rows of classes hold no 1, or several."""
        return int(np.count_nonzero(marks.reshape(-1, *self.sample).sum(self._axis) != 1))

    def take(self, array: Array, loss: str) -> Array:
        """Contiguous int64 class indices [N, rows], or float32 in the output's shape.

        For a cross-entropy, either may hold IGNORED.
        """
        if loss == "cross_entropy" and self.classes < 2:
            raise SettingsError(
                "cross-entropy needs at least two classes, but the output has one value; name the "
                "loss: binary_cross_entropy for yes or no, or mse for a quantity"
            )
        whole = as_batch(array, self.sample, self._has_batch_axis)
        if whole is not None:
            return self._take_values(arrays.as_float32(whole), loss)
        indices = as_batch(array, self._index_shape, self._has_batch_axis)
        takes_indices = loss in CROSS_ENTROPIES or array.dtype.kind != "f"
        if indices is None or not takes_indices:
            raise DataError(self._describe_mismatch(array.shape, loss))
        if self._axis_is_assumed and self._indices_fit_either_end:
            self._refuse_to_guess("fits classes along the first axis as well as the last")
        indices = self._take_indices(indices.reshape(len(indices), math.prod(self._index_shape)))
        if loss == "cross_entropy":
            return indices
        self.check_range(indices, may_ignore=loss in CROSS_ENTROPIES)
        one_hot: Array = indices[..., None] == np.arange(self.classes)
        if has_ignored(indices):
            one_hot = np.where(indices[..., None] == IGNORED, np.int8(IGNORED), one_hot)
        if self._axis != -1:
            one_hot = one_hot.reshape(len(indices), *self._index_shape, self.classes)
            one_hot = np.moveaxis(one_hot, -1, self._axis)
        return np.ascontiguousarray(one_hot, FLOAT32).reshape(len(indices), *self.sample)

    def _refuse_to_guess(self, reason: str) -> None:
        raise DataError(
            f"the model does not show which axis of {arrays.describe_batch(self.sample)} holds "
            f"the classes, and {self.label} {reason}; end the model in a softmax over the classes"
        )

    def _describe_mismatch(self, shape: Shape, loss: str) -> str:
        expected = arrays.describe_batch(self.sample)
        if loss == "cross_entropy":
            indices = arrays.describe_batch(self._index_shape)
            expected = f"class indices {indices} or one-hot rows {expected}"
        return f"{self.label} has shape {shape}, but {loss} on this output takes {expected}"

    def _take_values(self, values: Array, loss: str) -> Array:
        is_binary = loss == "binary_cross_entropy"
        if is_binary:
            self._refuse_to_ignore_a_class()
            values = self.marked(values)
        if loss in CROSS_ENTROPIES and values.size:
            outside = (values < 0) | (values > 1)
            if is_binary and outside.any():
                outside &= values != IGNORED
            self._refuse(
                values,
                outside,
                f"{loss} takes probabilities, from 0 to 1; for quantities, name the loss mse",
            )
        needs_proof = self._axis_is_assumed and loss == "cross_entropy"
        if needs_proof and not np.allclose(values.sum(-1), 1, atol=1e-2):
            self._refuse_to_guess("does not add up to 1 along the last")
        return self._as_indices(values) if loss == "cross_entropy" and values.size else values

    def _as_indices(self, values: Array) -> Array:
        """One-hot rows become the class indices that the plan was made for."""
        rows = self.as_rows(values)
        indices: Array = rows.argmax(1)
        if np.count_nonzero(rows) > len(rows) or (rows[np.arange(len(rows)), indices] != 1).any():
            self._refuse_to_ignore_a_class()
            return values
        return self.marked(indices.astype(np.int64, copy=False).reshape(len(values), -1))

    def _refuse_to_ignore_a_class(self) -> None:
        if self.ignored_class is not None:
            raise DataError(
                f"{setting('ignore_label', self.ignore_label)} is one of the model's classes, "
                f"which only class indices can leave out, and {self.label} holds probabilities"
            )

    def _take_indices(self, indices: Array) -> Array:
        if indices.dtype.kind == "f":
            arrays.check_finite(indices, self.label)
            self._refuse(indices, indices != np.rint(indices), "a class index is a whole number")
            self.check_range(self.marked(indices))
        return self.marked(np.require(indices, np.int64, ["C", "A"]))

    def check_range(self, indices: Array, may_ignore: bool = True) -> None:
        outside = (indices < 0) | (indices >= self.classes)
        if may_ignore and outside.any():
            outside &= indices != IGNORED
        if outside.any():
            self._refuse(
                indices,
                outside,
                f"the model has {self.classes} classes, 0 to {self.classes - 1}; "
                f"{self._advice_for(indices)}; if the label marks what to leave out, say so "
                f"({setting('ignore_label', ...)})",
            )

    def _advice_for(self, indices: Array) -> str:
        """For labels out of range. A new head does not help those that are numbers of their own."""
        found = [str(int(label)) for label in np.unique(indices) if label != IGNORED]
        new_head = setting("classes", ..., python="circlet.replace_head, or finetune's classes=...")
        resize = f"for another number, replace its head ({new_head})"
        if len(found) > self.classes or self.classes < 2:
            return resize
        is_whole = len(found) == self.classes
        shown = ",".join(found) if is_whole and len(found) <= NAMES_SHOWN else ...
        names = setting("class_names", shown, python="finetune's class_names=...")
        rename = f"if the labels name those classes, list them in the model's order ({names})"
        return f"{rename}; {resize}"

    def _refuse(self, values: Array, is_wrong: Array, reason: str) -> None:
        if is_wrong.any():
            index = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
            raise arrays.wrong_value(self.label, values[index], int(index[0]), reason)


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
    stray_rows: int = 0
    """Where all values are 0 or 1, the rows that are not one-hot."""

    def joined(self, other: "Evidence") -> "Evidence":
        return Evidence(
            self.are_indices or other.are_indices,
            frozenset(sorted(self.values | other.values)[:3]),
            self.are_shares and other.are_shares,
            max(self.sum_error, other.sum_error),
            self.rows + other.rows,
            self.stray_rows + other.stray_rows,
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


def _without_ignored(array: Array, targets: Targets) -> Array:
    """A kept value stands in for each ignored one. Among quantities, -100 is just a number."""
    if targets.ignore_label is None and not has_ignored(array):
        return array
    is_kept = targets.marked(array) != IGNORED
    kept = array[is_kept]
    if targets.ignore_label is None and not np.isin(kept, (0, 1)).all():
        return array
    return np.where(is_kept, array, kept.max()) if kept.size else kept


def evidence_of(array: Array, targets: Targets) -> Evidence:
    """Targets that fit nothing give none; taking them says what is wrong."""
    if not targets.fits_output(array):
        is_whole = array.dtype.kind != "f" or bool((array == np.rint(array)).all())
        return Evidence(are_indices=is_whole or targets.fits_indices(array))
    if targets.ignored_class is None:
        array = _without_ignored(array, targets)
    if not array.size or not np.isfinite(array).all():
        return Evidence()
    values, rows = _few_values(array), array.size // targets.classes
    if min(values) < 0 or max(values) > 1:
        return Evidence(False, values, False, np.inf, rows)
    strays = targets.unlike_one_hot(array) if values <= {0.0, 1.0} else 0
    return Evidence(False, values, True, targets.sum_error(array), rows, strays)


def default_loss(seen: Evidence, targets: Targets, ending: Ending) -> str:
    if seen.are_indices:
        return "cross_entropy"
    if not seen.rows or ending == "squashed":
        return "mse"
    tolerance = SUM_TOLERANCE if seen.rows >= FEW_ROWS else 1e-3
    if seen.are_shares and seen.sum_error <= tolerance:
        return "cross_entropy"
    if seen.are_marks and targets.classes > 1 and seen.stray_rows <= MOST_STRAY * seen.rows:
        raise SettingsError(
            f"{targets.label} is one-hot, but for {seen.stray_rows} of {seen.rows} rows with no 1 "
            "or several; mend those, or if a sample may have any number of labels, name the loss "
            f"({setting('loss', ...)}): binary_cross_entropy"
        )
    if ending == "rectified":  # it could never say no with a logit
        return "mse"
    is_recoded = seen.values in OTHER_YES_AND_NO and seen.rows >= FEW_ROWS
    if is_recoded or (seen.is_one_mark and targets.classes == 1):
        held = " and ".join(f"{abs(value):g}" for value in sorted(seen.values))
        raise SettingsError(
            f"{targets.label} holds only {held}, which may be labels or quantities; name the loss "
            f"({setting('loss', ...)}): binary_cross_entropy for labels of 0 and 1, or mse for "
            "quantities"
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
        f"not; name the loss ({setting('loss', ...)}): that one, or {other}"
    )
