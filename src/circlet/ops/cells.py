"""One step of an RNN, a GRU and an LSTM, for every format.

A format says how its weights apply and which functions its gates have. The steps work alike on
primitives and on whole operators.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from numpy.typing import ArrayLike, DTypeLike

from circlet.ir import Tensor

Function = Callable[[Tensor], Tensor]
Gate = Literal["input", "forget", "cell", "output"]


class Arithmetic(Protocol):
    def constant(self, values: ArrayLike, dtype: DTypeLike) -> Tensor: ...
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...
    def sub(self, a: Tensor, b: Tensor) -> Tensor: ...
    def mul(self, a: Tensor, b: Tensor) -> Tensor: ...
    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]: ...


class Cell(Protocol):
    def step(self, m: Arithmetic, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """The next states, from what the input adds to each gate. The first is the output."""


@dataclass(frozen=True)
class RnnCell:
    recur: Function
    """What the last output adds to the sum."""
    activate: Function

    def step(self, m: Arithmetic, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [self.activate(m.add(projected, self.recur(states[0])))]


@dataclass(frozen=True)
class GruCell:
    """The projected input holds the update gate, the reset gate and the candidate."""

    recur_to_gates: Function
    recur_to_candidate: Function
    activate_gates: Function
    activate_candidate: Function
    resets_after: bool
    """The reset gate scales what the recurrence gives, and not what it takes."""

    def step(self, m: Arithmetic, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (hidden,) = states
        units = hidden.shape[-1]
        to_gates, to_candidate = m.split(projected, [2 * units, units], 1)
        gates = self.activate_gates(m.add(to_gates, self.recur_to_gates(hidden)))
        update, reset = m.split(gates, [units, units], 1)
        if self.resets_after:
            recurred = m.mul(reset, self.recur_to_candidate(hidden))
        else:
            recurred = self.recur_to_candidate(m.mul(reset, hidden))
        candidate = self.activate_candidate(m.add(to_candidate, recurred))
        return [m.add(candidate, m.mul(update, m.sub(hidden, candidate)))]


def _unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class LstmCell:
    order: Sequence[Gate]
    """Of the gates in the sums."""
    recur: Function
    activations: Mapping[Gate, Function]
    """An input or forget gate without one is the complement of the other."""
    activate_memory: Function
    peepholes: Mapping[Gate, Tensor] = field(default_factory=dict)
    finish_memory: Function = _unchanged
    finish_output: Function = _unchanged

    def step(self, m: Arithmetic, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        hidden, memory = states
        total = m.add(projected, self.recur(hidden))
        parts = m.split(total, [memory.shape[-1]] * len(self.order), 1)
        sums = dict(zip(self.order, parts, strict=True))

        def gate(name: Gate, seen: Tensor) -> Tensor:
            if name in self.peepholes:
                sums[name] = m.add(sums[name], m.mul(self.peepholes[name], seen))
            return self.activations[name](sums[name])

        def complement(x: Tensor) -> Tensor:
            return m.sub(m.constant(1, x.dtype), x)

        if "input" in self.activations:
            admit = gate("input", memory)
            retain = gate("forget", memory) if "forget" in self.activations else complement(admit)
        else:
            retain = gate("forget", memory)
            admit = complement(retain)
        memory = m.add(m.mul(retain, memory), m.mul(admit, gate("cell", memory)))
        memory = self.finish_memory(memory)
        output = m.mul(gate("output", memory), self.activate_memory(memory))
        return [self.finish_output(output), memory]
