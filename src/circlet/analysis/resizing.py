"""What another number of classes makes of a head's tensors, in any format.

Along a tensor's axis of classes lie one or more runs, each with a value for every class. A
classifier has one run and nothing else. A detector may have one for each anchor, between boxes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from circlet.analysis.head import Axes, ClassConstant
from circlet.ir import Array, Node, Shape, Tensor

Runs = dict[Tensor, tuple[int, ...]]
"""Where each run begins."""


@dataclass(frozen=True)
class Resizing:
    axes: Axes
    constants: Sequence[ClassConstant]
    old: int
    new: int
    """The lengths of a run."""
    keeps: bool
    first_values: Mapping[str, float | Array]
    """By the role of a constant, for a whole run."""
    runs: Runs = field(default_factory=dict)
    follows_first: bool = False
    """Whether a new class is its run's first, plus the first values."""
    turning: Sequence[Node] = ()
    """The reshapes that bring a single class to the front. Several need a transpose for that."""

    def _runs(self, tensor: Tensor) -> tuple[int, ...]:
        return self.runs.get(tensor, (0,))

    def moved(self, tensor: Tensor, bound: int) -> int:
        """Where a bound of a slice comes to lie. One that counts from the end still does."""
        size = tensor.shape[self.axes[tensor]]
        if bound < 0:
            return self.moved(tensor, max(bound + size, 0)) - self.size(tensor)
        passed = sum(start + self.old <= bound for start in self._runs(tensor))
        moved = bound + passed * (self.new - self.old)
        return bound if bound > size and bound >= self.size(tensor) else moved

    def size(self, tensor: Tensor) -> int:
        return tensor.shape[self.axes[tensor]] + len(self._runs(tensor)) * (self.new - self.old)

    def shape(self, tensor: Tensor) -> Shape:
        shape = list(tensor.shape)
        if tensor in self.axes:
            shape[self.axes[tensor]] = self.size(tensor)
        return tuple(shape)

    def parts(self, whole: Tensor, sizes: Sequence[int]) -> list[int]:
        """The new sizes of a split's parts."""
        bounds = [self.moved(whole, int(bound)) for bound in np.cumsum([0, *sizes])]
        return list(map(int, np.diff(bounds)))

    def _places(self, tensor: Tensor) -> tuple[Array, Array]:
        """For each new position, the old one that it takes after, and its class or -1."""
        classes = np.arange(self.new)
        models = np.where(classes < self.old, classes, 0 if self.follows_first else classes)
        sources, places, done = [], [], 0
        for start in self._runs(tensor):
            sources += [np.arange(done, start), start + models % self.old]
            places += [np.full(start - done, -1), classes]
            done = start + self.old
        rest = np.arange(done, tensor.shape[self.axes[tensor]])
        return np.concatenate([*sources, rest]), np.concatenate([*places, np.full(rest.size, -1)])

    def spread(self, tensor: Tensor, old: Array, axis: int = 0) -> Array:
        """For scales and the like: a new class gets those of an old one."""
        return old.take(self._places(tensor)[0], axis)

    def _along(self, tensor: Tensor, values: Array) -> Array:
        return values.reshape(-1, *[1] * (-self.axes[tensor] - 1))

    def is_kept(self, tensor: Tensor) -> Array:
        """Which new values come from old ones. It broadcasts against the resized tensor."""
        kept = self.new if self.follows_first else self.old if self.keeps else 0
        return self._along(tensor, self._places(tensor)[1] < kept)

    def values(self, tensor: Tensor, old: Array, role: str) -> Array:
        places = self._along(tensor, self._places(tensor)[1])
        is_new = places >= (self.old if self.keeps else 0)
        first = np.where(is_new, np.broadcast_to(self.first_values[role], self.new)[places], 0)
        kept = np.where(self.is_kept(tensor), self.spread(tensor, old, self.axes[tensor]), 0)
        return np.ascontiguousarray(kept + first.astype(old.dtype))
