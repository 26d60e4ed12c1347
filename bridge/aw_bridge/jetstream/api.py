"""Calls to JetStream's API."""

import json
from typing import Any

from aw_bridge.connection.errors import NoResponders, Unavailable
from aw_bridge.connection.socket import Socket

Json = dict[str, Any]


class ApiError(Unavailable):
    """JetStream answered with an error."""

    def __init__(self, error: Json) -> None:
        super().__init__(f"JetStream refused: {error.get('description')}")
        self.code, self.number = error.get("code"), error.get("err_code")

    @property
    def too_large(self) -> bool:
        """Whether the message, or its header block, is too large for the stream."""
        return self.number in (10054, 10097)

    @property
    def passing(self) -> bool:
        """Whether a retry may succeed: JetStream is starting, electing a leader, shedding load or mid-write."""
        return self.number in (10008, 10009, 10118, 10158, 10164) or self.code == 429


async def checked(socket: Socket, subject: bytes, body: bytes, head: bytes = b"") -> Json:
    answer: Json = json.loads((await socket.request(subject, body, head)).body)
    if "error" in answer:
        raise ApiError(answer["error"])
    return answer


async def api(socket: Socket, call: str, body: Json | None = None) -> Json:
    try:
        return await checked(socket, f"$JS.API.{call}".encode(), json.dumps(body).encode() if body else b"")
    except NoResponders:
        raise Unavailable(
            "JetStream doesn't answer: start nats-server with -js, or set GREENTIC_AW_JETSTREAM=off"
        ) from None


async def consumer_info(socket: Socket, stream: str, name: str) -> Json | None:
    """Return the consumer's info, or None if it doesn't exist. One that is being deleted has no `config`."""
    found = await find(socket, f"CONSUMER.INFO.{stream}.{name}")
    return found if found and "config" in found else None


async def find(socket: Socket, call: str, body: Json | None = None) -> Json | None:
    try:
        return await api(socket, call, body)
    except ApiError as error:
        if error.code == 404:
            return None
        raise
