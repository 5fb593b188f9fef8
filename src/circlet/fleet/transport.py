"""A Grid that gets the model to each device that lacks it, and never waits without end."""

import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from circlet.fleet import protocol
from circlet.fleet.payload import Parcel
from circlet.fleet.protocol import log
from circlet.support.errors import CircletError
from circlet.support.text import printable

POLL_SECONDS = 1.0
REASON_CHARACTERS = 2000


def _size(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())


class Courier(Grid):
    """An exchange starts with `begin`, and its `send_and_receive` gives no replies with errors."""

    def __init__(self, grid: Grid, parcel: Parcel, timeout: float) -> None:
        self._grid, self._parcel, self._timeout = grid, parcel, timeout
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
                self._parcel.put_in(content)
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
            if reply.has_error() and reply.error.code == protocol.NEEDS_PARCEL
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
