"""Whether a recording has a target for each chunk, or one for the output after its last."""

from collections.abc import Sequence

import numpy as np

from circlet.ir import Array
from circlet.runtime.arrays import describe_batch
from circlet.runtime.interface import Interface, Shapes
from circlet.runtime.stream import ScoredAtEnd
from circlet.support.errors import DataError
from circlet.training.step.targets import Targets


def _is_for_the_end(array: Array, whole: Targets) -> bool:
    chunk = whole.of_one_chunk()
    if not (chunk.fits_output(array) or chunk.fits_indices(array)):
        return False
    if not whole.fits_indices(array):
        return True
    # There are as many chunks as classes.
    if array.shape[1] == 1 or array.ndim > len(whole.sample):
        return bool(array.shape[1] == 1)
    if (array != np.rint(array)).any():
        return True
    raise DataError(
        f"{whole.label} has shape {array.shape}, which fits a class index for each chunk as well "
        f"as a row for each recording; give {describe_batch((*array.shape[1:], 1))} for the first, "
        f"or {describe_batch((1, *array.shape[1:]))} for the second"
    )


def scored_as(
    interface: Interface, samples: Shapes, wanted: Sequence[Targets], given: Sequence[Array]
) -> Shapes:
    """`wanted` takes a target for each chunk."""
    if not given or not interface.stream.has_state or interface.chunks_in(samples) == 1:
        return samples
    names = frozenset(
        output.name
        for output, whole, array in zip(interface.real_outputs, wanted, given, strict=True)
        if output not in interface.stream.handed_on and _is_for_the_end(array, whole)
    )
    return ScoredAtEnd(samples, names) if names else samples
