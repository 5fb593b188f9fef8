"""A Flower strategy, with what it carries from round to round in a form that can be saved."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp.strategy import FedAvgM, Strategy
from flwr.serverapp.strategy.fedopt import FedOpt
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from circlet.fleet import protocol
from circlet.ir import Array
from circlet.runtime.arrays import as_float32

Weights = Mapping[str, Array]
LEAST_STRIDE = 1e-12
"""Until a weight has moved. At 0, an adaptive step would be 0 / 0."""


class Memory(NamedTuple):
    moments: Mapping[str, Weights]
    stride: float | None
    """How far the devices' average moved a weight in the first round: the root mean square."""


BLANK = Memory({}, None)


def _stride(weights: Weights, replies: Sequence[Message]) -> float | None:
    """Weights that no sample reached, as in most rows of an embedding, do not count."""
    mean = aggregate_arrayrecords([reply.content for reply in replies], protocol.EXAMPLES)
    squares, count = 0.0, 0
    for name, array in weights.items():
        move = np.abs(mean[name].numpy() - array)
        # Averaging equal values may change their last bits.
        moved = move[move > len(replies) * np.abs(np.spacing(array))]
        squares += float(np.square(moved, dtype=np.float64).sum())
        count += moved.size
    return (squares / count) ** 0.5 if count else None


class Aggregator:
    def __init__(
        self,
        strategy: Strategy,
        in_strides: Mapping[str, float] | None = None,
        selects_all_sound: bool = False,
    ) -> None:
        """`in_strides` has the strategy's options that are multiples of the stride.
        `selects_all_sound` makes MultiKrum drop only as many replies as may be malicious."""
        self.strategy = strategy
        self._in_strides, self._selects_all_sound = in_strides or {}, selects_all_sound
        self._stride: float | None = None
        self._core: Any = strategy
        while isinstance(inner := getattr(self._core, "strategy", None), Strategy):
            self._core = inner  # Flower's wrappers for differential privacy

    @property
    def name(self) -> str:
        return type(self._core).__name__

    def aggregate(
        self, number: int, weights: Weights, replies: Sequence[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._in_strides:
            self._stride = self._stride or _stride(weights, replies)
        for option, factor in self._in_strides.items():
            setattr(self._core, option, factor * (self._stride or LEAST_STRIDE))
        if self._selects_all_sound:
            self._core.num_nodes_to_select = max(1, len(replies) - self._core.num_malicious_nodes)
        return self.strategy.aggregate_train(number, replies)

    def memory(self, names: Sequence[str]) -> Memory:
        moments, core = {}, self._core
        if isinstance(core, FedOpt):
            moments = {"m": core.m_t, "v": core.v_t}
        elif isinstance(core, FedAvgM) and core.momentum_vector:
            moments = {"velocity": dict(zip(names, core.momentum_vector, strict=True))}
        arrays = {
            kind: {name: as_float32(np.asarray(moment[name])) for name in names}
            for kind, moment in moments.items()
            if moment
        }
        return Memory(arrays, self._stride)

    def restore(self, memory: Memory, names: Sequence[str]) -> None:
        moments = {
            kind: {name: moment[name] for name in names} for kind, moment in memory.moments.items()
        }
        self._stride, core = memory.stride, self._core
        if isinstance(core, FedOpt):
            core.m_t, core.v_t = moments.get("m"), moments.get("v")
        elif isinstance(core, FedAvgM):
            core.momentum_vector = list(moments.get("velocity", {}).values()) or None
            core.current_arrays = None  # it takes them from the next round
