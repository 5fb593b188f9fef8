"""Where a model's windows lie in a recording of any length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circlet.data.spool import read_rows
from circlet.ir import Array

BLOCKS_PER_SECOND, BLOCKS_AT_ONCE = 20, 256
FLOOR_PERCENTILE = 10
LOUDEST_PAUSE = 1e-3
"""A power: 30 dB below full scale. A recording that is never quieter has no pauses."""
DEEPEST_FLOOR = 1e-5
"""As a share of the highest power. Digital silence would make a sound of every breath."""
ABOVE_FLOOR, CLEAR_CONTRAST = 4, 20
"""Factors on the floor's power: for a block to be part of a sound, and for any sound to count."""
LONGEST_GAP = 0.35
"""In seconds. A shorter pause lies within a word."""
FAINT = 1 / 30
"""A sound with this share of the others' energy is a click or a breath."""
TAP_BLOCKS, TAP_DECAY = 2, 1 / 30
"""A tap, however loud, has more than that share of its highest power in so few blocks."""
NEAR_END = 0.5
"""In seconds. That near to an end lie the taps that start and stop a recording."""


class Span(NamedTuple):
    start: int
    stop: int


def _without_taps(sounds: list[Span], powers: Array) -> list[Span]:
    """In blocks. Where most sounds are brief, as claps or knocks are, those are what is meant."""

    def is_brief(sound: Span) -> bool:
        own = powers[slice(*sound)]
        return bool(np.count_nonzero(own > TAP_DECAY * own.max()) <= TAP_BLOCKS)

    reach = NEAR_END * BLOCKS_PER_SECOND
    longer = [sound for sound in sounds if not is_brief(sound)]
    inner = [s for s in sounds if is_brief(s) and reach < s.start < len(powers) - reach]
    return longer if len(longer) > len(inner) else sounds


class Cutter(NamedTuple):
    """All lengths are in samples."""

    rate: int
    window: int
    hop: int | None
    """If it is given, recordings are cut evenly, whatever they hold."""
    keeps_pauses: bool
    """An anomaly detector has to know them, or it would take them for anomalies."""

    @property
    def _block(self) -> int:
        return max(self.rate // BLOCKS_PER_SECOND, 1)

    def _powers(self, samples: Array) -> Array:
        """Of each whole block, without any offset from zero."""
        stride, found = self._block * BLOCKS_AT_ONCE, [np.empty(0)]
        end = len(samples) - len(samples) % self._block
        for start in range(0, end, stride):
            some = read_rows(samples, slice(start, min(start + stride, end)))
            found.append(some.reshape(-1, self._block).var(1))
        return np.concatenate(found)

    def _sounds(self, powers: Array) -> list[Span]:
        """In blocks. There are none if the recording has no clear pauses."""
        floor = max(np.percentile(powers, FLOOR_PERCENTILE), DEEPEST_FLOOR * powers.max())
        if floor > LOUDEST_PAUSE or powers.max() <= CLEAR_CONTRAST * floor:
            return []
        active = np.flatnonzero(powers > ABOVE_FLOOR * floor)
        breaks = np.flatnonzero(np.diff(active) > LONGEST_GAP * BLOCKS_PER_SECOND) + 1
        spans = [Span(int(run[0]), int(run[-1]) + 1) for run in np.split(active, breaks)]
        spans = [span for span in spans if powers[slice(*span)].max() > CLEAR_CONTRAST * floor]
        spans = _without_taps(spans, powers)
        per_window = max(self.window // self._block, 1)
        energies = [
            powers[start:stop].mean() * min(stop - start, per_window) for start, stop in spans
        ]
        usual = np.percentile(energies, 75, method="higher")
        return [span for span, own in zip(spans, energies, strict=True) if own >= FAINT * usual]

    def _gathered(self, sounds: list[Span]) -> list[Span]:
        """In samples. Sounds that fit one window together share it."""
        found: list[Span] = []
        for start, stop in (np.multiply(sound, self._block).tolist() for sound in sounds):
            if found and stop - found[-1].start <= self.window:
                start = found.pop().start
            found.append(Span(start, stop))
        return found

    def _covering(self, span: Span, powers: Array) -> list[int]:
        """Windows that overlap by about half. A little excess is not worth a second one."""
        spare = span.stop - span.start - self.window
        if spare <= 0:
            return [span.start + spare // 2]
        if steps := round(2 * spare / self.window):
            return [span.start + spare * step // steps for step in range(steps + 1)]
        places = np.arange(len(powers) + 1) * self._block
        energy = np.concatenate([[0], np.cumsum(powers)])
        starts = span.start + np.linspace(0, spare, 9).astype(int)
        held = np.interp(starts + self.window, places, energy) - np.interp(starts, places, energy)
        return [int(starts[held.argmax()])]

    def starts(self, samples: Array, skips_pauses: bool) -> Sequence[int]:
        """A recording that is shorter than a window lies in its middle, so that starts below 0."""
        spare = len(samples) - self.window
        if spare <= 0:
            return [-(-spare // 2)]
        if self.hop:
            return range(0, spare + 1, self.hop)
        powers = self._powers(samples)
        seeks_sounds = skips_pauses and not self.keeps_pauses and len(powers)
        sounds = self._gathered(self._sounds(powers)) if seeks_sounds else []
        spans = sounds or [Span(0, len(samples))]
        starts = (start for span in spans for start in self._covering(span, powers))
        return sorted({min(max(start, 0), spare) for start in starts})

    def cut(self, samples: Array, start: int) -> Array:
        window, padding = np.zeros(self.window, np.float32), max(-start, 0)
        heard = read_rows(samples, slice(max(start, 0), start + self.window))
        window[padding : padding + len(heard)] = heard
        return window

    def left_out(self, length: int, starts: Sequence[int]) -> int:
        covered = self.window + np.minimum(np.diff(starts), self.window).sum()
        return max(length - int(covered), 0)
