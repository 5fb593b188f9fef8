"""Which buffer holds each result of a schedule and for how long, and the buffers' offsets."""

import bisect
import functools
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np

from circlet.compiler.schedule.ops import Op
from circlet.ir import Array, Tensor, run_time_bytes

GOOD_ENOUGH = 1.02
"""Times the lower bound."""
MAX_PLACINGS = 12_000
"""How many single buffers the search may place, once every order has been tried."""
MAX_ROUNDS = 400
ROUNDS_PER_START = 8
FEW_BUFFERS = 600
"""Up to here, a plain loop over the placed buffers is quicker than NumPy's calls."""


Kind = Literal["gradients", "activations", "scratch"]


@dataclass(eq=False)
class Buffer:
    size: int
    first: int
    last: int
    """The times between which it holds something, both included."""
    offset: int = 0


@dataclass(eq=False)
class _Result:
    tensor: Tensor
    last_read: int


class Lifetimes:
    """`given` hold values before the first op, and `kept` after the last.
    `placed` outputs have an address already."""

    def __init__(
        self,
        ops: Sequence[Op],
        given: Iterable[Tensor],
        kept: Iterable[Tensor],
        placed: Collection[Tensor] = (),
    ) -> None:
        self.ops = ops
        self.given: dict[Tensor, Buffer] = {}
        self.outputs: dict[int, dict[Tensor, Buffer]] = {}
        """By time, as is the scratch."""
        self.scratch: dict[int, Buffer] = {}
        self.contents: dict[Buffer, Tensor | None] = {}
        """Every buffer, with the last tensor that it holds."""

        latest = {tensor: _Result(tensor, -1) for tensor in given}
        inputs = list(latest.values())
        results: list[list[_Result]] = []
        for time, op in enumerate(ops):
            for tensor in op.reads:
                if tensor in latest:
                    latest[tensor].last_read = time
            results.append([_Result(tensor, time) for tensor in op.outputs if tensor not in placed])
            latest.update({result.tensor: result for result in results[time]})
        for tensor in kept:
            if tensor in latest:
                latest[tensor].last_read = len(ops)

        for result in inputs:
            self.given[result.tensor] = buffer = Buffer(
                run_time_bytes(result.tensor), -1, result.last_read
            )
            self.contents[buffer] = result.tensor
        self._assign(results)

    def _assign(self, results: Sequence[Sequence[_Result]]) -> None:
        holder = dict(self.given)
        for time, op in enumerate(self.ops):
            if op.scratch_bytes:
                self.scratch[time] = Buffer(op.scratch_bytes, time, time)
                self.contents[self.scratch[time]] = None
            self.outputs[time] = {}
            for result in results[time]:
                allowed = op.may_overwrite if result.tensor is op.output else ()
                inputs = (holder[tensor] for tensor in allowed if tensor in holder)
                spent = next((buffer for buffer in inputs if buffer.last == time), None)
                buffer = spent or Buffer(run_time_bytes(result.tensor), time, time)
                buffer.last = result.last_read
                self.outputs[time][result.tensor] = holder[result.tensor] = buffer
                self.contents[buffer] = result.tensor

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.contents)


def live_bytes(buffers: Sequence[Buffer]) -> Array:
    """The sum of the sizes at each time, from -1 on. Its maximum bounds any placement."""
    changes = np.zeros(max((buffer.last for buffer in buffers), default=0) + 3, np.int64)
    sizes = np.array([buffer.size for buffer in buffers], np.int64)
    np.add.at(changes, [buffer.first + 1 for buffer in buffers], sizes)
    np.subtract.at(changes, [buffer.last + 2 for buffer in buffers], sizes)
    return np.cumsum(changes)


def _stack(ordered: Sequence[Buffer], alignment: int, pinned: Sequence[Buffer] = ()) -> Array:
    """Where each buffer ends, if each in turn goes as low as it fits."""
    stack = _stack_few if len(ordered) + len(pinned) <= FEW_BUFFERS else _stack_many
    return stack(ordered, alignment, pinned)


def _alignment_of(buffer: Buffer, alignment: int) -> int:
    """Rows that are not whole vectors gain nothing from starting on a whole one."""
    return min(buffer.size & -buffer.size, alignment) or 1


def _stack_few(ordered: Sequence[Buffer], alignment: int, pinned: Sequence[Buffer]) -> Array:
    ends, by_start = [], itemgetter(0)
    placed = sorted(((b.offset, b.offset + b.size, b.first, b.last) for b in pinned), key=by_start)
    for buffer in ordered:
        size, first, last = buffer.size, buffer.first, buffer.last
        opening, step = 0, _alignment_of(buffer, alignment)
        for start, end, rival_first, rival_last in placed:
            if rival_first <= last and rival_last >= first:
                if start - opening >= size:
                    break
                if end > opening:
                    opening = end + -end % step
        bisect.insort(placed, (opening, opening + size, first, last), key=by_start)
        ends.append(opening + size)
    return np.array(ends, np.int64)


def _stack_many(ordered: Sequence[Buffer], alignment: int, pinned: Sequence[Buffer]) -> Array:
    first, last, start, end = np.zeros((4, len(pinned) + len(ordered)), np.int64)
    for count, buffer in enumerate(pinned):
        first[count], last[count] = buffer.first, buffer.last
        start[count], end[count] = buffer.offset, buffer.offset + buffer.size
    for count, buffer in enumerate(ordered, len(pinned)):
        rivals = np.flatnonzero((first[:count] <= buffer.last) & (last[:count] >= buffer.first))
        rivals = rivals[np.argsort(start[rivals], kind="stable")]
        # A gap opens at the highest end so far, and closes at the next rival's start.
        openings = np.concatenate([[0], np.maximum.accumulate(end[rivals])])
        openings += -openings % _alignment_of(buffer, alignment)
        fits = np.append(start[rivals] - openings[:-1] >= buffer.size, True)
        first[count], last[count] = buffer.first, buffer.last
        start[count] = openings[fits.argmax()]
        end[count] = start[count] + buffer.size
    return end[len(pinned) :]


def _orders(live: Array) -> list[Callable[[Buffer], tuple[int, ...]]]:
    def crowding(buffer: Buffer) -> int:
        return int(live[buffer.first + 1 : buffer.last + 2].max())

    return [
        lambda b: (-b.size, b.first),
        lambda b: (b.first - b.last, -b.size),
        lambda b: (-crowding(b), b.first - b.last, -b.size),
        lambda b: (-b.size * (b.last - b.first + 1), b.first),
        lambda b: (-crowding(b), -b.size, b.first),
    ]


def place(buffers: Sequence[Buffer], alignment: int) -> int:
    """Set the offsets and return the total size."""
    if not buffers:
        return 0
    spans = np.array([(buffer.size, buffer.first, buffer.last) for buffer in buffers], np.int64)
    offsets = _offsets(spans.tobytes(), alignment)
    for buffer, offset in zip(buffers, offsets.tolist(), strict=True):
        buffer.offset = offset
    return int((offsets + spans[:, 0]).max())


@functools.lru_cache(maxsize=16)
def _offsets(spans: bytes, alignment: int) -> Array:
    """Remembered, since a plan, a search for a budget and each round of a fleet ask again."""
    buffers = [Buffer(*span) for span in np.frombuffer(spans, np.int64).reshape(-1, 3).tolist()]
    live = live_bytes(buffers)
    goal = GOOD_ENOUGH * live.max()
    tried = []
    for key in _orders(live):
        ordered = sorted(buffers, key=key)
        tried.append((ordered, _stack(ordered, alignment)))
        if tried[-1][1].max() <= goal:
            break
    ordered, ends = best = min(tried, key=lambda attempt: attempt[1].max())
    chance = random.Random(0)
    for attempt in range(min(MAX_PLACINGS // len(buffers), MAX_ROUNDS)):
        if best[1].max() <= goal:
            break
        noise = np.array([chance.random() for _ in ordered])
        if attempt % ROUNDS_PER_START == ROUNDS_PER_START - 1:
            ranks = -noise * [b.size**0.5 * (b.last - b.first + 1) for b in ordered]
        else:  # whatever sticks out chooses earlier
            ranks = np.arange(len(ordered)) * np.where(ends > goal, noise, 1) - (ends > goal)
        ordered = [ordered[index] for index in np.argsort(ranks, kind="stable")]
        ends = _stack(ordered, alignment)
        if ends.max() < best[1].max():
            best = ordered, ends
    for buffer, end in zip(*best, strict=True):
        buffer.offset = int(end) - buffer.size
    return np.array([buffer.offset for buffer in buffers], np.int64)


def place_around(buffers: Sequence[Buffer], pinned: Sequence[Buffer], alignment: int) -> int:
    """As `place`, among buffers whose offsets are given. Those that live longest choose first."""
    ordered = sorted(buffers, key=lambda buffer: (buffer.first - buffer.last, -buffer.size))
    for buffer, end in zip(ordered, _stack(ordered, alignment, pinned), strict=True):
        buffer.offset = int(end) - buffer.size
    return max(buffer.offset + buffer.size for buffer in (*buffers, *pinned))


class Block(NamedTuple):
    kind: Kind
    layer: str
    buffer: Buffer


@dataclass(frozen=True)
class Footprint:
    gradient_bytes: int
    """The accumulated gradients, with which the workspace starts."""
    first_worker: int
    """Before it lie the weights prepared for the step, which count as scratch."""
    workers: int
    worker_stride: int
    blocks: Sequence[Block]
    """Of one worker."""

    def fullest(self) -> list[Block]:
        """The blocks in use when most bytes are."""
        peak = int(live_bytes([block.buffer for block in self.blocks]).argmax()) - 1
        return [block for block in self.blocks if block.buffer.first <= peak <= block.buffer.last]

    def at_peak(self) -> dict[Kind, int]:
        """No placement of these buffers could take fewer bytes."""
        sums: dict[Kind, int] = {
            "gradients": self.gradient_bytes,
            "activations": 0,
            "scratch": self.first_worker - self.gradient_bytes,
        }
        for kind, _, buffer in self.fullest():
            sums[kind] += self.workers * buffer.size
        return sums
