"""A wrapper for a Flower strategy: it lets in only sound replies, and saves each round."""

from collections.abc import Callable, Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from circlet.fleet import protocol
from circlet.fleet.protocol import (
    Expected,
    checked_content,
    from_record,
    keep_common_metrics,
    log,
    to_record,
)
from circlet.fleet.shared_model import SharedModel
from circlet.fleet.strategies import Aggregator
from circlet.fleet.transport import Courier
from circlet.ir import Array
from circlet.support.errors import CircletError, DataError, SettingsError

MAX_IDLE_ROUNDS = 3


def _take_ranges(replies: list[Message]) -> Array:
    """They are measured, not learned, so a strategy's momentum or step size must not move them.
    Their median is never negative, and among three or more, no single device can blow it up."""
    records = [reply.content.array_records[protocol.RANGES] for reply in replies]
    for reply in replies:
        del reply.content[protocol.RANGES]
    stacked = np.array([record[protocol.RANGES].numpy() for record in records], np.float64)
    return np.asarray(np.median(stacked, axis=0), np.float32)


class Supervisor(Strategy):
    """It numbers the rounds itself, since Flower's count knows nothing of an earlier server."""

    def __init__(
        self,
        aggregator: Aggregator,
        shared: SharedModel,
        courier: Courier,
        digest: str,
        max_examples: int,
        after_round: Callable[[], None],
    ) -> None:
        self._aggregator, self._strategy = aggregator, aggregator.strategy
        self._shared, self._courier, self._after_round = shared, courier, after_round
        self._digest, self._max_examples = digest, max_examples
        self._idle_rounds = 0

    def summary(self) -> None:
        log.info("\tAggregating with %s", type(self._strategy).__name__)
        self._strategy.summary()

    def _ranges(self) -> dict[str, dict[str, Array]]:
        ranges = self._shared.ranges
        return {} if ranges is None else {protocol.RANGES: {protocol.RANGES: ranges}}

    def _orders(self, messages: Iterable[Message], number: int) -> list[Message]:
        """The strategy's messages, in the form that devices take."""
        common = RecordDict({key: to_record(arrays) for key, arrays in self._ranges().items()})
        order = ConfigRecord({protocol.DIGEST: self._digest, protocol.ROUND: number})
        orders = list(messages)
        for message in orders:
            configs = message.content.config_records.values()
            if wishes := [key for config in configs for key in config if key != "server-round"]:
                raise SettingsError(
                    f"{type(self._strategy).__name__} needs devices to apply {wishes[0]!r}, which "
                    "Circlet's do not; choose another strategy"
                )
            (weights,) = message.content.array_records.values()
            message.content = RecordDict(
                {protocol.WEIGHTS: weights, protocol.ORDER: order, **common}
            )
        return orders

    def _sound(self, replies: Iterable[Message], expected: Expected) -> list[Message]:
        sound = []
        for reply in replies:
            try:
                reply.content = checked_content(reply.content, expected, self._max_examples)
                sound.append(reply)
            except DataError as error:
                self._courier.leave_out(reply.metadata.src_node_id, str(error))
        keep_common_metrics(sound)
        # Neither the order of arrival nor the random node IDs may decide how sums round.
        return sorted(sound, key=lambda reply: reply.content.object_id)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._courier.begin()
        number = self._shared.rounds + 1
        return self._orders(self._strategy.configure_train(number, arrays, config, grid), number)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        shared, courier = self._shared, self._courier
        sound = self._sound(replies, {protocol.WEIGHTS: shared.weights, **self._ranges()})
        weights = metrics = ranges = None
        if sound:
            ranges = None if shared.ranges is None else _take_ranges(sound)
            weights, metrics = self._aggregator.aggregate(shared.rounds + 1, shared.weights, sound)
        if not weights:
            self._note_idle_round(len(sound))
            return None, None
        self._idle_rounds = 0
        shared.finish_round(from_record(weights), ranges)
        self._after_round()
        log.info(
            "Round %d is saved: %d device(s), %d bytes out, %d bytes back",
            *(shared.rounds, len(sound), courier.bytes_out, courier.bytes_back),
        )
        return to_record(shared.weights), metrics  # in float32, whatever the strategy made of it

    def _note_idle_round(self, replies: int) -> None:
        self._idle_rounds += 1
        outcome = f"round {self._shared.rounds + 1} got too few usable replies ({replies})"
        if self._idle_rounds == MAX_IDLE_ROUNDS:
            causes = "".join(f"; {problem}" for problem in self._courier.problems)
            raise CircletError(f"{outcome}, {MAX_IDLE_ROUNDS} times in a row{causes}")
        log.warning("Nothing changes: %s, and will be repeated", outcome)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self._idle_rounds:
            return []
        self._courier.begin()
        number = self._shared.rounds
        return self._orders(self._strategy.configure_evaluate(number, arrays, config, grid), number)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        sound = self._sound(replies, expected={})
        return self._strategy.aggregate_evaluate(self._shared.rounds, sound) if sound else None
