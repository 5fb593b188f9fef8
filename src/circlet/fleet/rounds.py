"""The server's side of a round: reaching the devices, and letting in only their sound replies."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from circlet.fleet import protocol
from circlet.fleet.protocol import (
    Expected,
    Payload,
    Scores,
    checked_classes,
    checked_content,
    checked_scores,
    from_record,
    keep_common_metrics,
    log,
    to_record,
)
from circlet.fleet.shared_model import SharedModel
from circlet.fleet.strategies import Aggregator
from circlet.fleet.verdict import gain_of_last, means, pooled
from circlet.ir import Array
from circlet.support.errors import CircletError, DataError, SettingsError
from circlet.support.text import format_metrics, printable

POLL_SECONDS = 1.0
REASON_CHARACTERS = 2000

MAX_IDLE_ROUNDS = 3
ROUND_MODELS = (protocol.LAST, protocol.START)
"""Those that a device scores before it trains."""


def _size(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())


class Transport(Grid):
    """A Grid that gets the model to each device that lacks it, and never waits without end.

    An exchange starts with `begin`, and its `send_and_receive` gives no replies with errors.
    """

    def __init__(self, grid: Grid, payload: Payload, timeout: float) -> None:
        self._grid, self._payload, self._timeout = grid, payload, timeout
        self._supplied: set[int] = set()
        self.begin()

    def begin(self) -> None:
        self._online: set[int] = set()
        self._deadline = time.monotonic() + self._timeout
        self.problems: list[str] = []
        self.bytes_out = self.bytes_back = 0

    def leave_out(self, node: int, reason: str) -> None:
        self.problems.append(f"device {node}: {printable(reason[:REASON_CHARACTERS])}")
        log.warning("Left out %s", self.problems[-1])

    def get_node_ids(self) -> list[int]:
        """It only grows within an exchange: a strategy counts the devices and then waits for that
        many, so one that left in between would stall it."""
        if time.monotonic() > self._deadline:
            raise CircletError(
                f"too few devices: {len(self._online)} connected within the timeout of "
                f"{self._timeout:g} s; start more, or lower min-devices or the strategy's minimum"
            )
        self._online.update(self._grid.get_node_ids())
        return sorted(self._online)

    def wait_for(self, devices: int) -> None:
        self.begin()
        log.info("Waiting for %d device(s)", devices)
        while len(self.get_node_ids()) < devices:
            time.sleep(min(POLL_SECONDS, self._timeout))

    def _exchange(self, orders: list[Message], timeout: float | None) -> dict[int, Message]:
        """The replies, by device."""
        if not orders:
            return {}
        messages = []
        for order in orders:
            node, content = order.metadata.dst_node_id, RecordDict(dict(order.content))
            if node not in self._supplied:
                log.info("Sending the model to device %d", node)
                self._payload.put_in(content)
                self._supplied.add(node)
            self.bytes_out += _size(content)
            messages.append(Message(content, node, order.metadata.message_type))
        replies = list(self._grid.send_and_receive(messages, timeout=timeout))
        self.bytes_back += sum(_size(reply.content) for reply in replies if reply.has_content())
        # The SuperLink answers for a dead device in its own name.
        asked = {each.metadata.message_id: each.metadata.dst_node_id for each in messages}
        return {
            asked.get(reply.metadata.reply_to_message_id, reply.metadata.src_node_id): reply
            for reply in replies
        }

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        orders = {message.metadata.dst_node_id: message for message in messages}
        replies = self._exchange(list(orders.values()), timeout)
        # A device that restarts may keep its ID, but not its state.
        restarted = [
            node
            for node, reply in replies.items()
            if reply.has_error() and reply.error.code == protocol.NEEDS_PAYLOAD
        ]
        self._supplied.difference_update(restarted)
        replies |= self._exchange([orders[node] for node in restarted], timeout)

        answers = []
        for node in orders:
            reply = replies.get(node)
            if reply is None:
                self.leave_out(node, f"no reply within the timeout of {self._timeout:g} s")
            elif reply.has_error():
                self.leave_out(node, reply.error.reason or f"error {reply.error.code}")
            else:
                answers.append(reply)
        return answers

    # The rest is the wrapped Grid's.

    @property
    def run(self) -> Any:
        return self._grid.run

    def set_run(self, run: Any) -> None:
        self._grid.set_run(run)

    def create_message(self, *args: Any, **keywords: Any) -> Message:
        return self._grid.create_message(*args, **keywords)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._grid.pull_messages(message_ids)


def _take_ranges(replies: list[Message]) -> Array:
    """They are measured, not learned, so a strategy's momentum or step size must not move them.
    Their median is never negative, and among three or more, no single device can blow it up."""
    records = [reply.content.array_records[protocol.RANGES] for reply in replies]
    for reply in replies:
        del reply.content[protocol.RANGES]
    stacked = np.array([record[protocol.RANGES].numpy() for record in records], np.float64)
    return np.asarray(np.median(stacked, axis=0), np.float32)


def _records(weights: Mapping[str, Array], ranges: Array | None, prefix: str = "") -> RecordDict:
    records = RecordDict({prefix + protocol.WEIGHTS: to_record(weights)})
    if ranges is not None:
        records[prefix + protocol.RANGES] = to_record({protocol.RANGES: ranges})
    return records


def _in_order(reports: Iterable[Scores]) -> list[Scores]:
    """Without the empty ones, and whatever the order of their arrival."""
    return sorted(filter(None, reports), key=repr)


class Supervisor(Strategy):
    """A wrapper for a Flower strategy: it lets in only sound replies, and saves each round.

    It numbers the rounds itself, since Flower's count knows nothing of an earlier server.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        shared: SharedModel,
        transport: Transport,
        payload: Payload,
        rounds: int,
        max_examples: int,
        after_round: Callable[[], None],
    ) -> None:
        self._aggregator, self._strategy = aggregator, aggregator.strategy
        self._shared, self._transport, self._after_round = shared, transport, after_round
        self._payload, self._rounds, self._max_examples = payload, rounds, max_examples
        self._idle_rounds = 0

    def summary(self) -> None:
        log.info("    Aggregating with %s", type(self._strategy).__name__)
        self._strategy.summary()

    def _ranges(self) -> dict[str, dict[str, Array]]:
        ranges = self._shared.ranges
        return {} if ranges is None else {protocol.RANGES: {protocol.RANGES: ranges}}

    def _order(self, number: int) -> ConfigRecord:
        order = ConfigRecord({protocol.ROUND: number, protocol.ROUNDS: self._rounds})
        order[protocol.DIGEST] = self._payload.digest
        return order

    def _orders(self, messages: Iterable[Message], number: int) -> list[Message]:
        """The strategy's messages, in the form that devices take."""
        common = RecordDict({key: to_record(arrays) for key, arrays in self._ranges().items()})
        order, orders = self._order(number), list(messages)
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

    def _sound(
        self, replies: Iterable[Message], expected: Expected
    ) -> tuple[list[Message], list[Scores]]:
        """With the scores that came with them."""
        sound, reports = [], []
        for reply in replies:
            try:
                scores = checked_scores(reply.content, ROUND_MODELS, self._max_examples)
                reply.content = checked_content(reply.content, expected, self._max_examples)
                sound.append(reply)
                reports.append(scores)
            except DataError as error:
                self._transport.leave_out(reply.metadata.src_node_id, str(error))
        keep_common_metrics(sound)
        # Neither the order of arrival nor the random node IDs may decide how sums round.
        return sorted(sound, key=lambda reply: reply.content.object_id), _in_order(reports)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._transport.begin()
        number = self._shared.rounds + 1
        return self._orders(self._strategy.configure_train(number, arrays, config, grid), number)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        shared, transport = self._shared, self._transport
        sound, reports = self._sound(replies, {protocol.WEIGHTS: shared.weights, **self._ranges()})
        weights = metrics = ranges = None
        if sound:
            ranges = None if shared.ranges is None else _take_ranges(sound)
            weights, metrics = self._aggregator.aggregate(shared.rounds + 1, shared.weights, sound)
        if not weights:
            self._note_idle_round(len(sound))
            return None, None
        self._idle_rounds = 0
        if reports:
            scores = format_metrics(means(pooled(reports, protocol.LAST)))
            log.info("Round %d scored on held-out samples: %s", shared.rounds, scores)
            shared.offer_as_best(gain_of_last(reports))
        shared.finish_round(from_record(weights), ranges)
        self._after_round()
        log.info(
            "Round %d is saved: %d device(s), %d bytes out, %d bytes back",
            *(shared.rounds, len(sound), transport.bytes_out, transport.bytes_back),
        )
        return to_record(shared.weights), metrics  # in float32, whatever the strategy made of it

    def _note_idle_round(self, replies: int) -> None:
        self._idle_rounds += 1
        outcome = f"round {self._shared.rounds + 1} got too few usable replies ({replies})"
        if self._idle_rounds == MAX_IDLE_ROUNDS:
            causes = "".join(f"; {problem}" for problem in self._transport.problems)
            raise CircletError(f"{outcome}, {MAX_IDLE_ROUNDS} times in a row{causes}")
        log.warning("Nothing changes: %s, and will be repeated", outcome)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self._idle_rounds:
            return []
        self._transport.begin()
        number = self._shared.rounds
        return self._orders(self._strategy.configure_evaluate(number, arrays, config, grid), number)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        sound, _ = self._sound(replies, expected={})
        return self._strategy.aggregate_evaluate(self._shared.rounds, sound) if sound else None

    def final_scores(self, timeout: float) -> tuple[list[Scores], list[list[int]]]:
        """Of all contenders from the same devices, and the classes that each device has."""
        shared, transport, models = self._shared, self._transport, list(ROUND_MODELS)
        content = _records(shared.weights, shared.ranges)
        content[protocol.ORDER] = self._order(shared.rounds)
        if shared.best:
            content.update(_records(*shared.best_arrays(), prefix=protocol.OF_BEST))
            models.append(protocol.BEST)
        if self._payload.has_original:
            models.append(protocol.ORIGINAL)
        kind = f"{MessageType.EVALUATE}.{protocol.JUDGE}"
        for _ in range(MAX_IDLE_ROUNDS):
            transport.wait_for(1)
            orders = [Message(content, node, kind) for node in transport.get_node_ids()]
            reports, classes = [], []
            for reply in transport.send_and_receive(orders, timeout=timeout):
                try:
                    scores = checked_scores(reply.content, models, self._max_examples)
                    classes.append(checked_classes(reply.content))
                    reports.append(scores)
                except DataError as error:
                    transport.leave_out(reply.metadata.src_node_id, str(error))
            if reports:
                return _in_order(reports), classes
        causes = "".join(f"; {problem}" for problem in transport.problems)
        raise CircletError(f"no device scored the result, {MAX_IDLE_ROUNDS} times in a row{causes}")
