"""The messages that a replica holds, and what it tells the stream about them."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import find
from aw_bridge.jetstream.topology import Topology, find_consumer
from aw_bridge.protocol.frames import Frame

ACK = b"+ACK"
_TRUST_SECONDS = 0.5
_LAST_ACKS = 512
_NO_MESSAGE = b".1.%d.0.0.0" % 10**18
"""The end of an ack subject for a message that doesn't exist. The number 0 would get no answer."""


def nak(delay: float) -> bytes:
    return b'-NAK {"delay":%d}' % (delay * 1e9) if delay > 0 else b"-NAK"


@dataclass(slots=True)
class HeldMessage:
    """A message in this replica's hands."""

    position: str
    """The message's time in nanoseconds, and then its number. Positions sort as text."""
    ack_subject: bytes
    """Empty once the stream is to hear no more of the message from us, and always in core mode."""
    size: int
    deliveries: int = 1
    """By the consumer's count."""
    deliveries_here: int = 1
    """How many of those have come to this replica while it held the message."""
    exposed: bool = False
    """Another replica may have been given the message too: its heartbeats were missed, or we began to set it aside."""
    leaving: bool = False
    """The message is being set aside."""


class Acks:
    """A stream that is made again numbers its messages from 1, so an old ack would delete a stranger.

    Acks are therefore sent only just after the stream has been seen to be the same one.
    """

    def __init__(self, link: Link, topology: Topology) -> None:
        self.held: dict[str, HeldMessage] = {}
        self.ack_wait = topology.ack_wait
        self.last_subject = b""
        """The ack subject of the latest message to arrive."""
        self._link, self._topology = link, topology
        self._withdrawn = 0
        self._clock = asyncio.get_running_loop().time
        self._created: str | None = None
        self._born = ""
        self._seen_on: Socket | None = None
        self._seen_at = 0.0
        self._looking: asyncio.Event | None = None
        self._heard_at = 0.0
        self._just_acked: deque[bytes] = deque(maxlen=_LAST_ACKS)
        """Subjects whose acks may not have left the process yet."""

    @property
    def unheard(self) -> bool:
        """Whether the consumer may give what we hold to others before the next round of heartbeats reaches it."""
        return not self._link.socket or self._clock() >= self._heard_at + self.ack_wait * 3 / 4

    def saw_stream(self, socket: Socket, created: str | None) -> None:
        if created != self._created:
            born = f"{int(datetime.fromisoformat(created).timestamp() * 1e9):019}" if created else "never"
            self._born = born if self._created else ""
            for message in self.held.values():
                if message.position < born:
                    message.ack_subject = b""
        self._created, self._seen_on, self._seen_at = created, socket, self._clock()

    def pull_withdrawn(self) -> None:
        """nats-server 2.9 can spend a redelivery on a withdrawn pull, and the message then waits out `ack_wait`.

        Asking after the consumer makes it drop such pulls, so no nak is sent before that.
        """
        self._withdrawn += 1

    async def denied(self, socket: Socket) -> str | None:
        """Says what to grant if NATS denies acks. It finds out by a heartbeat for no message."""
        for prefix in (prefixes := self._prefixes()):
            if await socket.may_publish(prefix + _NO_MESSAGE, b"+WPI"):
                return None
        return f"NATS denies acks: let this user publish to {prefixes[0].decode()}.>"

    def _prefixes(self) -> list[bytes]:
        """How our ack subjects start. Until a message has arrived, that may be in either of two forms."""
        if tokens := self.last_subject and self.last_subject.split(b"."):
            return [b".".join(tokens[: 4 if len(tokens) == 9 else 6])]
        names = f"{self._topology.stream}.{self._topology.consumer}".encode()
        return [b"$JS.ACK." + names, b"$JS.ACK._.account." + names]

    async def heartbeat(self, socket: Socket) -> None:
        self._mark_exposed()  # A server that has restarted may have forgotten that they are ours.
        self._heard_at = self._clock()
        while True:
            self._beat(socket)
            if self._topology.jetstream:
                self._ask_if_heard(socket)
            await asyncio.sleep(self._period)

    async def stand_in(self, socket: Socket) -> None:
        """Heartbeat from another thread, for as long as that thread's socket lasts."""
        while not socket.closed.is_set():
            self._beat(socket)
            for subject in [*self._just_acked]:
                socket.send(subject, b"+WPI")
            await asyncio.sleep(self._period)

    @property
    def _period(self) -> float:
        return min(self.ack_wait / 4, 1 + len(self.held) / 1000)

    def _beat(self, socket: Socket) -> None:
        for message in [*self.held.values()]:
            if subject := message.ack_subject:
                socket.send(subject, b"+WPI")

    def _ask_if_heard(self, socket: Socket) -> None:
        """Send a heartbeat for no message. Only the consumer answers it, so an answer proves that it heard the rest."""
        subject = self._prefixes()[0] + _NO_MESSAGE
        inbox = socket.listen(partial(self._on_answer, self._clock()), subject)
        socket.send(subject, b"+WPI", reply=inbox)
        asyncio.get_running_loop().call_later(self.ack_wait, socket.stop_listening, inbox)

    def _on_answer(self, asked_at: float, answer: Frame) -> None:
        """A status says that there is no consumer, or that we may not reach it."""
        if answer.status or self.unheard:
            self._mark_exposed()
        if not answer.status:
            self._heard_at = max(self._heard_at, asked_at)

    def _mark_exposed(self) -> None:
        for message in self.held.values():
            message.exposed = True

    async def send(self, message: HeldMessage, word: bytes) -> None:
        while message.ack_subject:
            if socket := self._trusted():
                socket.send(message.ack_subject, word)
                if word == ACK:
                    self._just_acked.append(message.ack_subject)
                message.ack_subject = b""  # A heartbeat after a nak would undo its delay.
            else:
                await self.look()

    async def send_all(self, words: Callable[[], Iterable[tuple[str, bytes, bytes]]]) -> None:
        """Send words about messages that aren't held. Each comes with its message's position and ack subject."""
        while not (socket := self._trusted()):
            await self.look()
        for position, subject, word in words():
            if position >= self._born:
                socket.send(subject, word)

    def _trusted(self) -> Socket | None:
        socket = self._link.socket
        fresh = socket is self._seen_on and self._clock() < self._seen_at + _TRUST_SECONDS
        return socket if fresh and not self._withdrawn else None

    async def look(self) -> None:
        """Make sure that the stream is the same. Callers share one request, or a busy replica's acks would pile up."""
        while not self._trusted():
            if self._looking:
                await self._looking.wait()
                continue
            looked = self._looking = asyncio.Event()
            try:
                await self._ask(await self._link.connected())
            finally:
                self._looking = None
                looked.set()

    async def _ask(self, socket: Socket) -> None:
        try:
            if withdrawn := self._withdrawn:
                await find_consumer(socket, self._topology)
                self._withdrawn -= withdrawn
            stream = await find(socket, f"STREAM.INFO.{self._topology.stream}")
            self.saw_stream(socket, stream["created"] if stream else None)
        except Unavailable:
            await asyncio.sleep(0.1)
