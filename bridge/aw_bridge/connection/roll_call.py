"""Replicas report their health to each other, and to `aw-serve status`."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from aw_bridge.connection.socket import Socket
from aw_bridge.protocol.frames import Frame

_MAX_ASKERS = 1000


@dataclass(frozen=True, slots=True)
class Standing:
    """A replica's health: its faults with NATS, with Redis, and of its own."""

    replica: str
    nats: list[str]
    redis: list[str]
    own: list[str]
    packs: list[str] = field(default_factory=list)
    """Why the last reload was refused. The replica still counts as healthy."""
    broken: list[str] = field(default_factory=list)
    """Why some packs won't load. The replica still counts as healthy, unless those packs must be warm."""
    stores: list[str] = field(default_factory=list)
    """Which of the stores that are optional the replica has."""

    @property
    def healthy(self) -> bool:
        return not (self.nats or self.redis or self.own)


async def answer_roll_calls(
    socket: Socket, subject: str, standing: Callable[[], Awaitable[Standing]]
) -> None:
    """Answer health requests until cancelled. One check answers every request that arrived before it began."""
    askers: list[bytes] = []
    asked = asyncio.Event()

    def on_frame(frame: Frame) -> None:
        if frame.reply.startswith(b"_INBOX.") and len(frame.reply) < 256 and len(askers) < _MAX_ASKERS:
            askers.append(frame.reply)
            asked.set()

    await socket.subscribe(subject, on_frame)
    while await asked.wait():
        asked.clear()
        waiting, askers[:] = askers[:], []
        body = TypeAdapter(Standing).dump_json(await standing())
        for inbox in waiting:
            socket.send(inbox, body)
        await asyncio.sleep(0.05)


async def call_roll(socket: Socket, subject: str, seconds: float) -> AsyncGenerator[Standing]:
    """Yield the replicas' answers for `seconds`.

    It ends at once if there is no replica, or if NATS denies the request.
    """
    arrivals, adapter = asyncio.Queue[Frame | None](), TypeAdapter(Standing)
    inbox = socket.listen(arrivals.put_nowait, subject.encode())
    timer = asyncio.get_running_loop().call_later(seconds, arrivals.put_nowait, None)
    try:
        socket.send(subject.encode(), reply=inbox)
        while (frame := await arrivals.get()) and not frame.status:
            with suppress(ValidationError):
                yield adapter.validate_json(frame.body)
    finally:
        timer.cancel()
        socket.stop_listening(inbox)
