"""Cutting rows into windows, and grouping those so that no split divides an overlap."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from circlet.data.provenance import BETWEEN, Provenance
from circlet.data.readers.logs.frame import Frame
from circlet.data.readers.logs.rows import Stretch
from circlet.data.spool import CHUNK_BYTES, check_windows, read_rows, spooled
from circlet.ir import Array

FEWEST_RECORDINGS = 3
"""Of a class, for whole ones to be set aside."""
BLOCKS, FEWEST_BLOCKS = 25, 5
"""Of time, for each class. Fewer than the first are taken to keep them long."""
LONG_BLOCK = 4
"""In windows. Shorter blocks lose much to the windows that lie across their borders."""


@dataclass(frozen=True)
class Windows:
    stretches: Sequence[Stretch]
    frame: Frame
    hop: int

    def _starts(self, stretch: Stretch) -> range:
        return range(stretch.start, stretch.stop - self.frame.rows + 1, self.hop)

    @property
    def starts(self) -> Array:
        return np.concatenate([np.array(self._starts(each)) for each in self.stretches])

    def spread(self, values: Sequence[object]) -> Array:
        """From one for each stretch, to one for each window."""
        return np.repeat(np.array(values), [len(self._starts(each)) for each in self.stretches])

    def cut(self, values: Array) -> Array:
        """`values` is [row, channel]."""
        rows = self.frame.rows
        count = sum(len(self._starts(each)) for each in self.stretches)
        check_windows(count, rows * values[:1].nbytes, "the log")
        at_once = math.ceil(CHUNK_BYTES / (max(rows, self.hop) * values[:1].nbytes))

        def pieces() -> Iterator[Array]:
            for starts in map(self._starts, self.stretches):
                for index in range(0, len(starts), at_once):
                    some = np.array(starts[index : index + at_once])
                    near = read_rows(values, slice(some[0], some[-1] + rows))
                    yield self.frame.filled(near[np.add.outer(some - some[0], np.arange(rows))])

        return spooled(pieces())

    def _blocks(self) -> tuple[Array, Array]:
        """Each window's block of time, and whether it reaches into the next."""
        rows, totals = self.frame.rows, Counter[str | None]()
        for stretch in self.stretches:
            totals[stretch.key.label] += stretch.rows
        overlapping = math.ceil(rows / self.hop) - 1
        numbers, reaches, first = [], [], 0
        for stretch in self.stretches:
            total, count = totals[stretch.key.label], len(self._starts(stretch))
            length = max(total / BLOCKS, min(LONG_BLOCK * rows, total / FEWEST_BLOCKS), rows)
            hops = count + overlapping
            blocks = max(hops // math.ceil(length / self.hop), 1)
            own = first + np.arange(hops) * blocks // hops
            numbers.append(own[:count])
            reaches.append(own[:count] != own[overlapping:])
            first += blocks
        return np.concatenate(numbers), np.concatenate(reaches)

    def _scarce_labels(self, group_of: Callable[[Stretch], Hashable]) -> set[str | None]:
        groups = defaultdict(set)
        for stretch in self.stretches:
            groups[stretch.key.label].add(group_of(stretch))
        return {label for label, own in groups.items() if len(own) < FEWEST_RECORDINGS}

    def _numbered(self, group_of: Callable[[Stretch], Hashable]) -> Array:
        numbers: dict[Hashable, int] = {}
        return self.spread([numbers.setdefault(group_of(s), len(numbers)) for s in self.stretches])

    def provenance(self) -> Provenance:
        """A split goes by subject or by recording if a class has enough, and else by time."""
        blocks, reaches = self._blocks()
        if not self._scarce_labels(lambda stretch: stretch.key.subject):
            subjects = self._numbered(lambda stretch: stretch.key.subject)
            return Provenance(subjects, blocks=blocks)
        recordings = self._numbered(lambda stretch: stretch.key.recording)
        scarce = self._scarce_labels(lambda stretch: stretch.key.recording)
        by_time = self.spread([stretch.key.label in scarce for stretch in self.stretches])
        groups = np.where(by_time, recordings.max() + 1 + blocks, recordings)
        groups[by_time & reaches] = BETWEEN
        return Provenance(groups, blocks=blocks)

    def provenance_as_given(self) -> Provenance:
        """For a part that is never divided."""
        return Provenance(self._blocks()[0])
