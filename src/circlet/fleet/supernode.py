"""`flower-supernode`, for a device whose clock may be wrong: python -m circlet.fleet.supernode ...

Each request is signed with the time. The SuperLink refuses one that is 5 s ahead of its own clock
or five minutes behind, and Flower's SuperNode then stops working without saying why. This one signs
with the time that the server states in its responses.
"""

import time
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import httpx
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode import fleet_http_connection, node_auth_http_interceptor
from flwr.supernode.cli.flower_supernode import flower_supernode

from circlet.fleet.protocol import log

NOTABLE_SECONDS = 5


class ServerClock:
    """It lags by a second or two, which is the safe side."""

    def __init__(self) -> None:
        self._reading = (datetime.now(UTC), time.monotonic())

    def now(self) -> datetime:
        date, when = self._reading
        return date + timedelta(seconds=time.monotonic() - when)

    def follow(self, response: httpx.Response) -> None:
        if "date" in response.headers:
            self._reading = (parsedate_to_datetime(response.headers["date"]), time.monotonic())


clock = ServerClock()


class Signer(node_auth_http_interceptor.NodeAuthHttpInterceptor):
    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        unsigned, signed_at = context.request.headers.copy(), clock.now()
        response = super().intercept(context, call_next)
        clock.follow(response)
        if response.status_code != HTTPStatus.UNAUTHORIZED:
            return response
        if abs(lead := (signed_at - clock.now()).total_seconds()) >= NOTABLE_SECONDS:
            log.warning("This device's clock is off by %+.0f s; going by the server's", lead)
        context.request.headers = unsigned
        return super().intercept(context, call_next)


def main() -> None:
    # Flower has no setting for either.
    vars(node_auth_http_interceptor)["now"] = clock.now
    vars(fleet_http_connection)["NodeAuthHttpInterceptor"] = Signer
    flower_supernode()


if __name__ == "__main__":
    main()
