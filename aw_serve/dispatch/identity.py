"""Gives a request its identity, which says what it duplicates and which session it is in."""

import json
from dataclasses import dataclass

from aw_bridge.protocol.requests import MAX_ID, Request
from aw_bridge.protocol.sessions import session_tag
from aw_bridge.worker.delivery import Delivery
from aw_ledger.ledger import Ticket
from aw_serve.sessions.names import digest

CONTROL_OPERATIONS = ("aw.cancel", "aw.status", "aw.forget")
_ANONYMOUS = "agentic-dispatch:"
_MARGIN = 0.1


@dataclass(frozen=True, slots=True, eq=False)
class Dispatch:
    delivery: Delivery
    request: Request
    id: str
    """The same for all of its duplicates."""
    session_id: str
    """The request's, or one of its own if it has none."""
    session: str
    """The session's name in the ledger."""
    arrived: float
    cutoff: float
    """When work stops, so that the `timeout` arrives before the deadline."""

    @property
    def expired(self) -> bool:
        """It was delivered past its deadline."""
        return self.arrived >= self.delivery.deadline

    def time_to_answer(self, now: float) -> float:
        """How long a last call to the ledger may take, once work has stopped."""
        return 3 if self.expired else max(0.02, self.delivery.deadline - 0.03 - now)

    def ticket(self, token: str) -> Ticket:
        position = self.delivery.position
        run_id = f"{self.session}-{digest(position, 6)}"
        return Ticket(
            self.session,
            self.id,
            position,
            self.delivery.count,
            token,
            run_id,
            recalled=self.delivery.recalled,
        )


def identify(delivery: Delivery, dedup: str, now: float) -> Dispatch:
    request, position = delivery.request, delivery.position
    by_key = request.key and request.operation not in CONTROL_OPERATIONS
    if by_key and dedup == "key":
        identity = f"key {request.key}"
    elif request.dispatch_id:
        identity = f"id {request.dispatch_id}"
    elif by_key and dedup == "auto":
        identity = "body " + json.dumps(
            [request.key, request.target, request.operation, request.input], sort_keys=True
        )
    else:
        identity = f"position {position}"
    if not (session_id := request.session_id):
        own = request.dispatch_id or position
        session_id = _ANONYMOUS + (own if len(own.encode()) + len(_ANONYMOUS) <= MAX_ID else digest(own))
    session = session_tag(request.tenant, request.env, session_id)
    cutoff = delivery.deadline - min(_MARGIN, (request.deadline_ms or 0) / 5000)
    return Dispatch(delivery, request, digest(identity), session_id, session, now, cutoff)
