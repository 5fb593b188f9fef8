"""The door: whatever the caller passes as data becomes `Samples` here, and nowhere else.

Its form and the shapes of its inputs are checked here. Values and targets are checked when a loss
takes them, since what is right depends on the loss.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circlet.data.dataset import Split
from circlet.data.provenance import Provenance
from circlet.data.spool import read_rows
from circlet.ir import FLOAT32, Array
from circlet.runtime.arrays import ONE_LENGTH, as_numbers, one_each
from circlet.runtime.caches import own_targets
from circlet.runtime.interface import Interface
from circlet.support.errors import DataError, named_errors

STREAMED_BYTES = 32 << 20
"""The size, as float32, from which a mapped array or one of another type is not taken whole."""
PREVIEWED_BATCHES = 64
NO_BATCHES = "there are no batches; an iterator can be used only once"


def is_large(array: Array) -> bool:
    if array.size * FLOAT32.itemsize < STREAMED_BYTES:
        return False
    return isinstance(array, np.memmap) or array.dtype != FLOAT32


@dataclass(frozen=True, eq=False)
class Arrays:
    """The caller's own memory or mapped files, in the caller's types."""

    inputs: list[Array]
    """[sample, ...] for each input of the model."""
    targets: list[Array]
    """One for each real output, or none at all, as for an autoencoder."""
    leading_target: int = 0
    """The one that the caller named first. A split keeps the shares of its classes."""
    provenance: Provenance | None = None

    @property
    def groups(self) -> Array | None:
        """Each sample's recording, if samples share any. A split keeps those together."""
        return self.provenance.groups if self.provenance else None

    @property
    def blocks(self) -> Array | None:
        """Samples of one block are so alike that together they are only one piece of evidence."""
        own = self.provenance.blocks if self.provenance else None
        return self.groups if own is None else own

    def first(self) -> "Arrays":
        return self

    def repeatable(self) -> "Arrays":
        return self

    @property
    def count(self) -> int:
        """It is an error to ask if the arrays disagree."""
        counts = [len(array) if array.ndim else 0 for array in (*self.inputs, *self.targets)]
        if len(set(counts)) > 1 or not counts[0]:
            raise DataError(f"the inputs and targets hold different numbers of samples: {counts}")
        return counts[0]

    @property
    def is_large(self) -> bool:
        """Whether it must be read a few rows at a time."""
        return any(map(is_large, (*self.inputs, *self.targets)))

    def as_pair(self) -> Split:
        x, y = (each[0] if len(each) == 1 else each for each in (self.inputs, self.targets))
        return Split(x, y if self.targets else None)

    def read_targets(self, rows: slice | Array) -> list[Array]:
        return [read_rows(array, rows) for array in self.targets]

    def read(self, rows: slice | Array) -> "Arrays":
        """Those rows, in memory."""
        inputs = [read_rows(array, rows) for array in self.inputs]
        provenance = self.provenance and self.provenance.read(rows)
        return replace(self, inputs=inputs, targets=self.read_targets(rows), provenance=provenance)


class Batches:
    """The caller's iterable. Each batch passes the door when it arrives."""

    def __init__(self, interface: Interface, source: Iterable[Any]) -> None:
        self._interface, self._source = interface, source
        self._started: Iterator[Any] | None = None
        """The pass that `first` began, if the source may not give that batch again."""
        try:
            self.total = len(source) if isinstance(source, Sized) else 0
            """The number of batches, or 0 if it is unknown."""
        except TypeError:  # a DataLoader over a stream
            self.total = 0

    def left_out(self) -> frozenset[str]:
        """The outputs for which the first batch has None."""
        batch = self._first_given()
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2
        return outputs_left_out(self._interface, None, batch[1] if is_pair else None)

    def use(self, interface: Interface) -> None:
        """For the same model, with other outputs left out."""
        self._interface = interface

    @property
    def is_repeatable(self) -> bool:
        return not isinstance(self._source, Iterator)

    def repeatable(self) -> "Batches":
        """What can be gone through only once is kept in a list."""
        return self if self.is_repeatable else Batches(self._interface, list(self._source))

    def _arrays(self, index: int, batch: Any) -> Arrays:
        """Inputs alone are an autoencoder's."""
        parts = batch if isinstance(batch, list | tuple) else [batch]
        try:
            if len(parts) not in (1, 2):
                raise DataError(
                    f"a batch must be a pair (x, y), but this one has {len(parts)} parts"
                )
            return as_arrays(self._interface, *parts)
        except DataError:
            with named_errors(f"batch {index}"):  # entering it would slow down every step
                raise

    def __iter__(self) -> Iterator[Arrays]:
        source, self._started = self._started or self._source, None
        return itertools.starmap(self._arrays, enumerate(source))

    def first(self) -> Arrays:
        """It is not used up."""
        return self._arrays(0, self._first_given())

    def _first_given(self) -> Any:
        iterator = iter(self._started or self._source)
        if (batch := next(iterator, None)) is None:
            raise DataError(NO_BATCHES)
        if iterator is self._source:
            self._source = itertools.chain([batch], iterator)
        elif not self.total:
            self._started = itertools.chain([batch], iterator)
        return batch

    def preview(self, may_start: bool) -> Iterator[Arrays]:
        """All of a list, the start of a loader, and one batch of what may not come again."""
        if isinstance(self._source, list | tuple):
            yield from self
        elif self.total:
            yield from itertools.islice(self, PREVIEWED_BATCHES)
        elif may_start:
            yield self.first()


Samples = Arrays | Batches
"""A data set for one model. The rows of `Arrays` can be read in any order."""


def outputs_left_out(interface: Interface, x: Any, y: Any) -> frozenset[str]:
    """The names of those whose target is None. What has passed the door leaves out no others."""
    offered = interface.offered_outputs
    if isinstance(x, Arrays):
        return interface.left_out
    if len(offered) < 2:
        return frozenset()
    if isinstance(x, Batches):
        return x.left_out()
    y = interface.stream.with_gaps(y, offered, interface.stream.handed_on)
    if not isinstance(y, list | tuple | Mapping) or len(y) != len(offered):
        return frozenset()
    pairs = zip(offered, one_each(y, offered, "output"), strict=True)
    names = frozenset(output.name for output, target in pairs if target is None)
    if len(names) == len(offered):
        raise DataError("every target is None, so there is no loss")
    return names


def _with_gaps(interface: Interface, targets: list[Array]) -> list[Array | None]:
    """As a caller gives them, with None for each output that is left out."""
    filled: list[Array | None] = list(targets)
    for index, output in enumerate(interface.offered_outputs):
        if output.name in interface.left_out:
            filled.insert(index, None)
    return filled


def _given_targets(interface: Interface, y: Any) -> list[Any]:
    """Without the None of each output that is left out."""
    offered = interface.offered_outputs
    y = interface.stream.with_gaps(y, offered, interface.stream.handed_on)
    y = own_targets(interface.model, [output.name for output in offered], y)
    given = one_each(y, offered, "output")
    if len(offered) == 1:
        return given
    for output, target in zip(offered, given, strict=True):
        if (target is None) != (output.name in interface.left_out):
            raise DataError(
                f"the target for {output.name!r} must be None in all of the data, or in none of it"
            )
    return [target for target in given if target is not None]


def as_arrays(interface: Interface, x: Any, y: Any = None, role: str | None = None) -> Arrays:
    """From a lone array, a list of them or a dict by name, for the inputs and for the targets.

    `role` names a `y` that holds something else than labels, and so cannot be left out.
    """
    if isinstance(x, Arrays):  # it may have been made for another model
        y = _with_gaps(interface, x.targets) if x.targets else None
        again = as_arrays(interface, x.inputs, y)
        return replace(again, leading_target=x.leading_target, provenance=x.provenance)
    inputs = interface.shape_inputs(x)
    if y is None and role is None:
        return Arrays(inputs, [])
    outputs = interface.real_outputs
    given = zip(_given_targets(interface, y), interface.target_labels, strict=True)
    targets = [as_numbers(value, role or label) for value, label in given]
    targets = [interface.shape_target(*pair, inputs) for pair in zip(outputs, targets, strict=True)]
    if len(outputs) > 1 and isinstance(y, Mapping):
        leading = next(name for name in y if name not in interface.left_out)
        return Arrays(inputs, targets, [output.name for output in outputs].index(leading))
    return Arrays(inputs, targets)


Part = tuple[Any, Any]
"""What `as_arrays` takes: a `Split`, or `Arrays` and None."""


def with_provenance(interface: Interface, split: Split, provenance: Provenance | None) -> Part:
    if provenance is None:
        return split
    return replace(as_arrays(interface, *split), provenance=provenance), None


def _as_labels(value: Any) -> Array:
    """Numbers, or class names as an array of text."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # `as_numbers` says why
        if np.asarray(value).dtype.kind in "OSTU":
            items = np.asarray(value, object)
            is_name = [isinstance(item, str | bytes) for item in items.flat]
            value = np.array(items.tolist())
            if all(is_name):
                return np.asarray(value)
            if any(is_name):  # NumPy would make a class of a missing label
                place = is_name.index(False)
                raise DataError(f"y holds class names, but label {place} is {items.flat[place]!r}")
    return as_numbers(value, "y")


def as_split(interface: Interface, x: Any, y: Any) -> Split:
    """From what `as_arrays` takes to what a file would give, so the labels may be class names."""
    inputs, outputs = interface.shape_inputs(x), interface.real_outputs
    targets: Any = None
    if y is not None and len(outputs) == 1:
        targets = _as_labels(*one_each(y, outputs, "output"))
    elif y is not None:
        targets = as_arrays(interface, inputs, y).targets
        if isinstance(y, Mapping):  # its order says which target leads
            by_name = dict(zip((output.name for output in outputs), targets, strict=True))
            targets = {name: by_name[name] for name in y}
    return Split(inputs if len(inputs) > 1 else inputs[0], targets)


def _is_batches(given: Any) -> bool:
    """As opposed to the arrays of an autoencoder."""
    if isinstance(given, Mapping | str) or hasattr(given, "shape"):
        return False
    if isinstance(given, list | tuple):
        is_pair = bool(given) and isinstance(given[0], list | tuple) and bool(given[0])
        return is_pair and not np.isscalar(given[0][0])
    return isinstance(given, Iterable)


def check_not_batches(interface: Interface, given: Any) -> None:
    """For what takes all of its data at once, as a pair (x, y)."""
    if isinstance(given, tuple | list) and len(given) == 2:
        are_pairs = all(isinstance(each, tuple | list) and len(each) == 2 for each in given)
        is_batches = are_pairs and not _are_inputs(interface, given[0])
        is_batches = is_batches and all(_are_inputs(interface, x) for x, _ in given)
    else:
        is_batches = _is_batches(given)
    if is_batches:
        raise DataError(
            "the data is batches, but all samples are needed at once: join them into one pair "
            f"(x, y), or give the batches to Trainer.fit. In a pair, {ONE_LENGTH}"
        )


def as_samples(interface: Interface, x: Any, y: Any = None) -> Samples:
    """From what `as_arrays` takes, or from an iterable of pairs (x, y)."""
    if isinstance(x, Batches):
        return x
    return Batches(interface, x) if y is None and _is_batches(x) else as_arrays(interface, x, y)


def as_samples_for(
    interface: Interface, x: Any, y: Any, leaving_out: Callable[[frozenset[str]], Interface]
) -> Samples:
    """As `as_samples`, for the interface that goes without the outputs whose target is None."""
    given = Batches(interface, x) if y is None and _is_batches(x) else x
    interface = leaving_out(outputs_left_out(interface, given, y))
    if isinstance(given, Batches) and given is not x:
        given.use(interface)
    return as_samples(interface, given, y)


def _are_inputs(interface: Interface, given: Any) -> bool:
    try:
        interface.shape_inputs(given)
    except DataError:
        return False
    return True


def _are_two_batches(interface: Interface, first: Any, second: Any) -> bool:
    """As opposed to x and y, which may be lists too. The model's shapes tell them apart."""
    if not (_is_batches([first]) and _is_batches([second])):
        return False
    # A batch holds an array each for x and y, where x would have one for each input.
    if isinstance(first, list) and len(first) == len(interface.model.inputs):
        return False
    if not _are_inputs(interface, first):
        return True
    if not all(len(each) <= 2 and _are_inputs(interface, each[0]) for each in (first, second)):
        return False
    if isinstance(first, list) and isinstance(first[0], list):
        raise DataError("validation could be a pair (x, y) or two batches; give NumPy arrays")
    return True


def as_validation(interface: Interface, given: Any) -> Samples:
    """From one argument, which is a pair (x, y) or batches."""
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if _are_two_batches(interface, *given) if is_pair else _is_batches(given):
        return Batches(interface, given)
    if not is_pair:
        raise DataError("validation must be a pair (x, y), batches, or a share such as 0.2")
    with named_errors("the validation data"):
        return as_samples(interface, *given)
