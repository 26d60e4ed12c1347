"""A request with its identity, on its way through one replica."""

import asyncio
from dataclasses import dataclass, field

from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.protocol import responses
from aw_bridge.protocol.requests import Request
from aw_bridge.worker.delivery import Delivery, Reply
from aw_ledger.ledger import Result, Ticket
from aw_runtime.engine.turn import Watcher


@dataclass(slots=True, eq=False)
class Dispatch:
    delivery: Delivery
    request: Request
    ticket: Ticket
    arrived: float
    cutoff: float
    """When work stops, so that the `timeout` arrives before the deadline."""
    expired: bool
    """It was delivered past its deadline."""
    watchers: list[Watcher] = field(default_factory=list)
    crashes: int | None = None
    """Known once it has had the lease."""
    woken: asyncio.Event | None = None

    # For the log line, the metrics and the span.
    outcome: str = "abandoned"
    agent: str = ""
    run_id: str = ""
    digest: str = ""
    detail: str = ""

    def wake(self) -> None:
        if self.woken:
            self.woken.set()

    def result(self, body: bytes, *, final: bool, effects: bool = False) -> Result:
        return Result(self.ticket.dispatch, self.ticket.position, self.ticket.delivery, body, final, effects)

    def refusal(
        self, code: str, message: str, *, retryable: bool = False, letter: Letter | None = None
    ) -> Reply:
        """The reply where no turn ran."""
        self.outcome = code
        return Reply(responses.failure(code, message, retryable=retryable), letter=letter)

    def replay(self, body: bytes, position: str) -> Reply:
        self.outcome = "replayed"
        return Reply(body, replayed=True, duplicate=position != self.ticket.position)
