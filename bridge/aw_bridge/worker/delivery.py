"""The seam between the bridge and whatever runs requests."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.requests import REQUEST_SUFFIX, Request
from aw_bridge.worker.slots import Slot


@dataclass(slots=True)
class Delivery:
    request: Request
    frame: Frame
    position: str
    """The message's time in nanoseconds, then its sequence. Positions sort as text."""
    count: int
    """1 for a first delivery."""
    in_stream: bool
    age: float
    """Seconds from the stream's storing it to its arrival here."""
    deadline: float
    """In loop time, and infinite if there is none."""
    slot: Slot
    ack_subject: bytes
    """Empty if there is no message in a stream to acknowledge."""
    sender: "Sender"
    recalled: bool = False
    """It was set aside, and has been taken back before it was due."""
    timer: bool = False
    """It comes from a timer, which fires again until it is dealt with, and has nobody to answer."""
    leaving: bool = False
    """It is being set aside."""
    lapsed: bool = False
    """The consumer may have missed its heartbeats, and given it to another replica meanwhile."""
    copies: int = 1
    """How many of its deliveries have come to this replica while it held the message."""
    head_start: int = 0
    """The milliseconds by which the message is older than the consumer, if it is."""
    early: "Early | None" = None

    @property
    def fence(self) -> int:
        """Higher for a later delivery, even under a new consumer, which counts from 1 again."""
        return self.head_start + self.count

    @property
    def redeliverable(self) -> bool:
        return self.timer or self.in_stream

    @property
    def again(self) -> bool:
        """Some replica may have had it before, or meanwhile."""
        return self.fence > 1 or self.recalled or self.timer or self.lapsed

    @property
    def shared_subject(self) -> bytes:
        """Where it is answered if it waits and names no subject of its own. Otherwise empty."""
        request, subject = self.request, self.frame.subject
        if request.reply_to or not request.awaited or not subject.endswith(REQUEST_SUFFIX):
            return b""
        return subject.removesuffix(REQUEST_SUFFIX) + b".response.v1"

    def emit(self, event: dict[str, Any]) -> None:
        """Send a live event."""
        if not self.early:
            self.sender.emit(self, event)

    def answer_early(self, body: bytes) -> None:
        """Respond now, and go on holding the message. Its outcome will then go only to the results stream."""
        self.early = self.early or Early(body, self.sender.respond_now(self, body))


@dataclass(frozen=True, slots=True)
class Early:
    body: bytes
    confirmed: Awaitable[bool] | None
    """None if there was no connection."""


class Sender(Protocol):
    def emit(self, delivery: Delivery, event: dict[str, Any]) -> None: ...

    def respond_now(self, delivery: Delivery, body: bytes) -> Awaitable[bool] | None: ...


@dataclass(slots=True)
class Reply:
    """The request's outcome. The bridge keeps it off the shared subject if nobody is waiting there."""

    body: bytes
    replayed: bool = False
    duplicate: bool = False
    """The results stream isn't to have it, as when it is another message's outcome."""
    letter: Letter | None = None
    silent: bool = False
    """Its requester isn't to hear it."""
    headers: Sequence[tuple[bytes, bytes]] = ()
    """Beyond the request's own."""
    before_ack: Callable[[], Awaitable[bool]] | None = None
    """What a redelivery would see to, were the replica to die first. If it gives false, there is no ack."""


@dataclass(slots=True)
class Redeliver:
    delay: float = 0
    letter: Letter | None = None


@dataclass(slots=True)
class Abandon:
    """Someone else has the request, or it is set aside: publish, ack and nak nothing."""


Outcome = Reply | Redeliver | Abandon


class Handler(Protocol):
    async def handle(self, delivery: Delivery) -> Outcome: ...
