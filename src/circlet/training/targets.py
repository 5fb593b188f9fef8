"""Checking labels and targets against an output and its loss."""

import math

import numpy as np

from circlet.errors import DataError, SettingsError
from circlet.ir import FLOAT32, Array, Shape
from circlet.runtime import arrays
from circlet.runtime.interface import as_batch

CROSS_ENTROPIES = ("cross_entropy", "binary_cross_entropy")


class Targets:
    """Takes the caller's targets for one output."""

    def __init__(
        self, label: str, sample: Shape, classes: int, class_axis: int | None, has_batch_axis: bool
    ) -> None:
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

    def class_counts(self, taken: Array) -> Array:
        """How often each class is marked. A single output has two: no and yes."""
        if taken.dtype.kind != "f":
            return np.bincount(taken.ravel(), minlength=self.classes)
        marked: Array = self.as_rows(taken).sum(0, np.float64)
        return marked if self.classes > 1 else np.array([taken.size - marked[0], marked[0]])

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

    def take(self, array: Array, loss: str) -> Array:
        """Contiguous int64 class indices [N, rows], or float32 in the output's shape."""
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
        self.check_range(indices)
        one_hot: Array = indices[..., None] == np.arange(self.classes)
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
        if loss in CROSS_ENTROPIES and values.size:
            outside = (values < 0) | (values > 1)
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
            return values
        return indices.astype(np.int64, copy=False).reshape(len(values), -1)

    def _take_indices(self, indices: Array) -> Array:
        if indices.dtype.kind == "f":
            arrays.check_finite(indices, self.label)
            self._refuse(indices, indices != np.rint(indices), "a class index is a whole number")
            self.check_range(indices)
        return np.require(indices, np.int64, ["C", "A"])

    def check_range(self, indices: Array) -> None:
        self._refuse(
            indices,
            (indices < 0) | (indices >= self.classes),
            f"the model has {self.classes} classes, 0 to {self.classes - 1}; for another number, "
            "replace its head (--classes, or circlet.replace_head)",
        )

    def _refuse(self, values: Array, is_wrong: Array, reason: str) -> None:
        if is_wrong.any():
            index = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
            raise arrays.wrong_value(self.label, values[index], int(index[0]), reason)
