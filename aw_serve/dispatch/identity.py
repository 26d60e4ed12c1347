"""Gives a request its identity, which says what it duplicates and which session it is in."""

import json
from dataclasses import dataclass
from typing import Final

from aw_bridge.protocol.requests import MAX_ID, Request
from aw_bridge.protocol.sessions import session_tag
from aw_bridge.worker.delivery import Delivery
from aw_ledger.records import Ticket
from aw_runtime.core.tokens import read_token
from aw_serve.sessions.names import RUN_ID, digest, tag_of

CONTROL_OPERATIONS = ("aw.cancel", "aw.status", "aw.forget", "aw.result", "aw.history")
TIMER = "aw.timer"
"""No request on the wire can have it."""
RESUMES = ("aw.resume", "aw.complete", TIMER)
_ANONYMOUS = "agentic-dispatch:"
_MARGIN = 0.1


@dataclass(slots=True)
class Dispatch:
    delivery: Final[Delivery]
    request: Final[Request]
    id: Final[str]
    """The same for all of its duplicates."""
    session_id: Final[str]
    """The request's, or one of its own if it has none."""
    session: Final[str]
    """The session's name in the ledger."""
    arrived: Final[float]
    cutoff: Final[float]
    """When work stops, so that the `timeout` arrives before the deadline."""
    resumes: Final[bool]
    """It is for a run that has parked, and never starts one."""
    needs_slot: Final[bool]

    @property
    def origin(self) -> str:
        return origin_of(self.delivery)

    @property
    def expired(self) -> bool:
        """It was delivered past its deadline."""
        return self.arrived >= self.delivery.deadline

    def time_to_answer(self, now: float) -> float:
        """How long a last call to the ledger may take, once work has stopped."""
        return 3 if self.expired else max(0.02, self.delivery.deadline - 0.03 - now)

    def ticket(self, token: str) -> Ticket:
        position = self.delivery.position
        run_id, delivery, request = f"{self.session}-{digest(position, 6)}", self.delivery, self.request
        ticket = Ticket(
            self.session, self.id, position, delivery.fence, token, run_id, recalled=delivery.recalled
        )
        ticket.scope = f"{request.tenant} {request.env}"
        if shared := delivery.shared_subject:
            ticket.route_key = digest(f"{shared!r} {request.correlation_id}", 8)
        return ticket


def origin_of(delivery: Delivery) -> str:
    """The position at which the request was first sent: its own, unless it is a dead letter's retry."""
    retry = delivery.request.retry
    return min(retry.origin, delivery.position) if retry else delivery.position


def names_a_conversation(key: str) -> bool:
    """Greentic's runner sends one such key with every message of a conversation."""
    return "::pack=" in key and "::flow=" in key


def named_run(delivery: Delivery) -> str | None:
    """The run that a timer or a cancel is for, or that a completion's token names in its own tenant and env."""
    request = delivery.request
    if delivery.timer:
        return str(request.input.run_id)
    given = request.input if isinstance(request.input, dict) else {}
    if request.operation == "aw.cancel":
        return run_id if isinstance(run_id := given.get("run_id"), str) and RUN_ID.fullmatch(run_id) else None
    named = read_token(given.get("token"))
    ours = named and request.operation == "aw.complete" and named[:2] == (request.tenant, request.env)
    return named.run_id if named and ours and RUN_ID.fullmatch(named.run_id) else None


def dispatch_id(request: Request, position: str, dedup: str) -> str:
    by_key = request.key and request.operation not in CONTROL_OPERATIONS
    if by_key and dedup == "key":
        return digest(f"key {request.key}")
    if request.dispatch_id:
        return digest(f"id {request.dispatch_id}")
    if by_key and dedup == "auto":
        return digest(
            "body "
            + json.dumps([request.key, request.target, request.operation, request.input], sort_keys=True)
        )
    return digest(f"position {position}")


def identify(delivery: Delivery, dedup: str, now: float) -> Dispatch:
    request = delivery.request
    return _identify(
        delivery, request.session_id, "message" if names_a_conversation(request.key) else dedup, now
    )


def as_known_before(dispatch: Dispatch, dedup: str) -> Dispatch | None:
    """The identity that releases before format 6 gave the request, if that differs and may be in the ledger.

    They let the runner's key make a duplicate, and ignored a `session_id` that is a number.
    """
    request = dispatch.request
    if not (request.numbered_session or (dispatch.delivery.again and names_a_conversation(request.key))):
        return None
    session_id = request.key if request.numbered_session else request.session_id
    before = _identify(dispatch.delivery, session_id, dedup, dispatch.arrived)
    return before if (before.id, before.session) != (dispatch.id, dispatch.session) else None


def _identify(delivery: Delivery, session_id: str, dedup: str, now: float) -> Dispatch:
    request, position = delivery.request, origin_of(delivery)
    id_ = dispatch_id(request, position, dedup)
    if not session_id:
        own = request.dispatch_id or position
        session_id = _ANONYMOUS + (own if len(own.encode()) + len(_ANONYMOUS) <= MAX_ID else digest(own))
    session = session_tag(request.tenant, request.env, session_id)
    resumes, needs_slot = request.operation in RESUMES, not delivery.timer or request.input.kind == "wait"
    if (resumes or request.operation == "aw.cancel") and (run_id := named_run(delivery)):
        session = tag_of(run_id)
    cutoff = delivery.deadline - min(_MARGIN, (request.deadline_ms or 0) / 5000)
    return Dispatch(delivery, request, id_, session_id, session, now, cutoff, resumes, needs_slot)
