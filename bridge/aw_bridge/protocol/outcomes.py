"""What can become of one delivery of a request."""

from collections.abc import Sequence
from dataclasses import dataclass

from aw_bridge.protocol.letters import Letter


@dataclass(frozen=True, slots=True)
class Reply:
    """Answer the request, and then acknowledge it."""

    body: bytes
    replayed: bool = False
    """The body comes from the ledger."""
    to_results: bool = True
    """The results stream is to have the body. It isn't if the body is another message's outcome, for example."""
    silent: bool = False
    """The requester isn't to hear this, since it waits for its run's end."""
    headers: Sequence[tuple[bytes, bytes]] = ()
    """Headers to add to those that the request's response echoes."""
    session: str = ""
    user: str = ""
    """The digests by which a forget finds the body in the results stream."""
    letter: Letter | None = None


@dataclass(frozen=True, slots=True)
class Redeliver:
    """Have the request delivered again, after `delay` seconds."""

    delay: float = 0
    letter: Letter | None = None


@dataclass(frozen=True, slots=True)
class Abandon:
    """Send nothing: another replica has the request, or it is set aside."""


Outcome = Reply | Redeliver | Abandon
