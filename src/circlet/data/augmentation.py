"""Changing each batch at random before it is trained on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from circlet.analysis.detector import candidate_scores
from circlet.analysis.segmenter import map_size
from circlet.data.preprocessing import MOST_COLOURS, is_channels_first
from circlet.data.samples import Arrays, as_arrays
from circlet.ir import FLOAT32, Array
from circlet.ir.storage import widen
from circlet.runtime.interface import Interface
from circlet.support.arguments import finite_number, whole_number
from circlet.support.errors import DataError, SettingsError, named_errors, setting

# In quotes, since importing numpy.random would slow down every start.
Hook = Callable[[Any, Any, "np.random.Generator"], tuple[Any, Any]]
RESULT = "the result of augment"
LEAST_VISIBLE = 0.4
FLIPS = {None: (), "horizontal": (-1,), "vertical": (-2,), "both": (-2, -1)}


def _spatial_axes(x: Array) -> tuple[int, ...]:
    if x.ndim == 4:
        return (2, 3) if is_channels_first(x) else (1, 2)
    if x.ndim == 3:
        return (2,) if x.shape[1] < x.shape[2] and x.shape[1] <= MOST_COLOURS else (1,)
    raise SettingsError(f"name the axes to flip or shift for samples of the shape {x.shape[1:]}")


def _moved(array: Array, axes: tuple[int, ...], moves: "list[_Move]") -> Array:
    for axis, move in zip(axes, moves, strict=True):
        source = move.sources(array.shape[axis])
        shape = [len(array), *(-1 if each == axis else 1 for each in range(1, array.ndim))]
        array = np.take_along_axis(array, source.reshape(shape), axis)
    return array


class _Move(NamedTuple):
    """Along one axis, with a row for each sample."""

    size: int
    offsets: Array
    flips: Array

    def sources(self, size: int) -> Array:
        """Where each new value comes from, in a map that has `size` of them along the axis."""
        offsets = np.rint(self.offsets * size / self.size).astype(np.int64)
        places, last = np.arange(size) + offsets, size - 1
        return np.asarray(np.where(self.flips, last - places, places).clip(0, last))


def _moved_boxes(given: Array, moves: list[_Move]) -> Array:
    """A box that has mostly left the picture is no longer to be found, nor wrong to find."""
    if len(moves) != 2:
        raise SettingsError("boxes move only along both axes of their picture")
    boxes = np.zeros((*given.shape[:2], 6), FLOAT32)
    boxes[..., : given.shape[2]] = given
    shares = np.ones(given.shape[:2])
    for move, sides in zip(moves, (boxes[..., 2:5:2], boxes[..., 1:4:2]), strict=True):
        flipped = np.where(move.flips[..., None], 1 - sides[..., ::-1], sides)
        sides[:] = (flipped - move.offsets[..., None] / move.size).clip(0, 1)
        shares *= np.diff(sides)[..., 0] / np.diff(flipped)[..., 0].clip(min=1e-12)
    boxes[shares < LEAST_VISIBLE, 5] = 1
    boxes[(shares <= 0) | (given[..., 0] < 0)] = -1
    return boxes


def _axes_in_target(
    y: Array, x: Array, axes: tuple[int, ...], is_mask: bool
) -> tuple[int, ...] | None:
    """Where a map, such as a mask, has those axes of the input. None for a label or a vector."""
    if y.shape != x.shape and sum(size > 1 for size in y.shape[1:]) < 2:
        return None
    for moved in (axes, tuple(axis - 1 for axis in axes), tuple(axis + 1 for axis in axes)):
        is_inside = min(moved) > 0 and max(moved) < y.ndim
        if is_inside and [y.shape[axis] for axis in moved] == [x.shape[axis] for axis in axes]:
            return moved
    if is_mask and len(axes) == 2 and y.ndim == 3:  # on a coarser grid than the picture
        return 1, 2
    raise DataError(
        f"targets of the shape {y.shape[1:]} cannot be flipped or shifted along with the input; "
        "write an augment function of your own"
    )


@dataclass(frozen=True)
class Augment:
    """Flips, shifts and noise for the first input, drawn anew for each sample."""

    flip: str | None = None
    """"horizontal", "vertical" or "both"; each happens to half of the samples."""
    shift: int = 0
    """The most positions, either way along each axis. The edge is repeated."""
    noise: float = 0.0
    """The standard deviation."""
    axes: tuple[int, ...] | None = None
    """Of a batch. By default an image's height and width, or a sequence's time."""
    moves_boxes: bool = field(default=False, kw_only=True, repr=False)
    """Whether the targets are a detector's. Training sets it."""
    moves_masks: bool = field(default=False, kw_only=True, repr=False)
    """Or a segmenter's."""

    def __post_init__(self) -> None:
        if not isinstance(self.flip, str | None) or self.flip not in FLIPS:
            raise SettingsError(
                f"{setting('flip')} is horizontal, vertical or both, not {self.flip!r}"
            )
        whole_number("shift", self.shift, 0)
        finite_number("noise", self.noise)
        if not isinstance(self.axes, tuple | list | None):
            raise SettingsError(f"axes must be a list of axes, not {self.axes!r}")
        for axis in self.axes or ():
            whole_number("an axis to flip or shift", axis, 1)

    def _moves(self, x: Array, axes: tuple[int, ...], rng: "np.random.Generator") -> list[_Move]:
        if max(axes) >= x.ndim or min(FLIPS[self.flip], default=0) < -len(axes):
            raise SettingsError(f"samples of the shape {x.shape[1:]} lack an axis for {self}")
        moves = []
        for from_end, axis in enumerate(axes, -len(axes)):
            shift = min(self.shift, x.shape[axis] - 1)
            offsets, flips = rng.integers(-shift, shift + 1, (len(x), 1)), np.zeros((1, 1), bool)
            if from_end in FLIPS[self.flip]:
                flips = rng.random((len(x), 1)) < 0.5
            moves.append(_Move(x.shape[axis], offsets, flips))
        return moves

    def __call__(self, x: Any, y: Any, rng: "np.random.Generator") -> tuple[Any, Any]:
        first, *others = x if isinstance(x, list) else [x]
        if first.dtype.kind != "f":
            raise SettingsError("the built-in augmentation needs an input of real values")
        targets = list(y) if isinstance(y, list) else [y]
        if self.flip or self.shift:
            axes = tuple(self.axes or _spatial_axes(first))
            moves = self._moves(first, axes, rng)
            for index, target in enumerate(targets):
                if self.moves_boxes:
                    targets[index] = _moved_boxes(target, moves)
                elif found := _axes_in_target(target, first, axes, self.moves_masks):
                    targets[index] = _moved(target, found, moves)
            first = _moved(first, axes, moves)
        if self.noise:
            first = first + self.noise * rng.standard_normal(first.shape, FLOAT32)
        return [first, *others] if others else first, targets if isinstance(y, list) else targets[0]


def augmented(
    interface: Interface, hook: Hook, batch: Arrays, rng: "np.random.Generator"
) -> Arrays:
    """The hook gets copies, with the inputs in the model's layout and as real values."""
    pairs = zip(interface.convert_inputs(batch.inputs), interface.model.inputs, strict=True)
    inputs = [np.array(widen(x, t.quantization) if t.quantization else x) for x, t in pairs]
    targets = [np.array(array) for array in batch.targets]
    x, y = (arrays[0] if len(arrays) == 1 else arrays for arrays in (inputs, targets))
    if isinstance(hook, Augment) and candidate_scores(interface.model.graph):
        hook = replace(hook, moves_boxes=True)
    elif isinstance(hook, Augment) and map_size(interface.model.graph):
        hook = replace(hook, moves_masks=True)
    changed = hook(x, y, rng)
    with named_errors(RESULT):
        if not isinstance(changed, tuple | list) or len(changed) != 2:
            raise DataError("it must be a pair (x, y)")
        result = as_arrays(interface, *changed)
        if (count := len(result.inputs[0])) != len(inputs[0]):
            raise DataError(f"it has {count} samples, but was given {len(inputs[0])}")
    return result
