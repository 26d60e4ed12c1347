"""A dispatch: a request with its identity, which says what the request duplicates and which session it is in."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from aw_bridge.protocol.requests import MAX_ID, OPERATIONS, RESUMES, STAFF_ACTS, Request
from aw_bridge.protocol.sessions import session_tag
from aw_ledger.records import Ticket
from aw_runtime.core.history import StaffAct
from aw_runtime.core.keys import user_of
from aw_runtime.core.staff import read_act
from aw_runtime.core.tokens import read_token
from aw_serve.sessions.names import RUN_ID, digest, named_dispatch, tag_of
from aw_serve.sessions.timers import RunTimer

_ANONYMOUS = "agentic-dispatch:"
_MARGIN = 0.1


@dataclass(frozen=True, slots=True)
class Source:
    """What the source of a piece of work can do for it."""

    redelivers: bool
    """The work comes again until it is finished, so it can be put back."""
    sets_aside: bool
    """The work can wait in the source, and be recalled from there."""
    has_sender: bool
    """Somebody sent the work, and may be told no. Work with no sender is put back instead, as often as it takes."""


STREAM = Source(redelivers=True, sets_aside=True, has_sender=True)
CORE = Source(redelivers=False, sets_aside=False, has_sender=True)
TIMERS = Source(redelivers=True, sets_aside=False, has_sender=False)


@dataclass(frozen=True, kw_only=True)
class Dispatch:
    """The times are in loop time."""

    request: Request
    source: Source
    position: str
    """The message's time in nanoseconds, and then its number. Positions sort as text."""
    dedup: str = "auto"
    """What makes two requests duplicates, as in AW_SERVE_DEDUP."""
    named_session: str = ""
    stored_at: float = 0
    arrived: float = 0
    deadline: float = math.inf
    fence: int = 1
    """Higher for a later delivery of the same message."""
    recalled: bool = False
    lost_deliveries: int = 0
    """Earlier deliveries that went to another process, and so are unknown to a ledger in memory."""
    shared_subject: bytes = b""
    timer: RunTimer | None = None

    @cached_property
    def id(self) -> str:
        """The same for all of the request's duplicates."""
        request, by_key = self.request, self.request.key and not (self.is_operation or self.is_staff_act)
        if by_key and self.dedup == "key":
            return digest(f"key {request.key}")
        if request.dispatch_id:
            return named_dispatch(request.dispatch_id)
        if by_key and self.dedup == "auto":
            body = [request.key, request.target, request.operation, request.input]
            return digest(f"body {json.dumps(body, sort_keys=True)}")
        return digest(f"position {self.origin}")

    @cached_property
    def session_id(self) -> str:
        """A request that names no session has one to itself."""
        own = self.request.dispatch_id or self.origin
        fits = len(own.encode()) + len(_ANONYMOUS) <= MAX_ID
        return self.named_session or _ANONYMOUS + (own if fits else digest(own))

    @cached_property
    def session(self) -> str:
        """The session's name in the ledger."""
        if self.named_run:
            return tag_of(self.named_run)
        return session_tag(self.request.tenant, self.request.env, self.session_id)

    @cached_property
    def named_run(self) -> str | None:
        """The run of a timer, a cancel or feedback, or that a completion's token names in its own tenant and env."""
        request, run_id = self.request, self.timer and self.timer.run_id
        if request.operation in ("aw.cancel", "aw.feedback"):
            run_id = self.given.get("run_id")
        elif request.operation == "aw.complete" and (token := read_token(self.given.get("token"))):
            run_id = token.run_id if token[:2] == (request.tenant, request.env) else None
        return run_id if isinstance(run_id, str) and RUN_ID.fullmatch(run_id) else None

    @cached_property
    def user(self) -> str:
        """A digest of `input.user_id`. A resume or a person's act has none, since its session has a user already."""
        request = self.request
        return (
            ""
            if self.resumes or self.is_staff_act
            else user_of(request.tenant, request.env, request.input) or ""
        )

    @property
    def given(self) -> dict[str, Any]:
        """The request's input, if that is an object."""
        return given if isinstance(given := self.request.input, dict) else {}

    @property
    def origin(self) -> str:
        """The position at which the request was first sent: its own, unless it is a dead letter's retry."""
        return min(self.request.retry.origin, self.position) if self.request.retry else self.position

    @property
    def resumes(self) -> bool:
        """Whether the dispatch is for a run that has parked, and so never starts one."""
        return bool(self.timer) or self.request.operation in RESUMES

    @property
    def is_operation(self) -> bool:
        """Whether the dispatch runs no turn, and waits for none."""
        return self.request.operation in OPERATIONS and not (self.resumes or self.is_staff_act)

    @property
    def is_staff_act(self) -> bool:
        return self.request.operation in STAFF_ACTS

    def staff_act(self) -> StaffAct:
        """Raises ValueError."""
        return read_act(
            self.request.operation.removeprefix("aw."), self.given.get("by"), self.given.get("text")
        )

    @property
    def is_new_for_certain(self) -> bool:
        """Whether no earlier request can have had its session or its id."""
        return not (self.named_session or self.named_run or self.request.dispatch_id)

    @property
    def needs_slot(self) -> bool:
        return not self.timer or self.timer.runs_a_turn

    @property
    def expired(self) -> bool:
        """Whether the request was delivered past its deadline."""
        return self.arrived >= self.deadline

    @property
    def cutoff(self) -> float:
        """When work stops, so that the `timeout` arrives before the deadline."""
        return self.deadline - min(_MARGIN, (self.request.deadline_ms or 0) / 5000)

    def is_late(self, now: float) -> bool:
        return now >= self.cutoff - 0.002  # An event loop's timers may be a little early.

    def time_to_answer(self, now: float) -> float:
        """How long a last call to the ledger may take, once work has stopped."""
        return 3 if self.expired else max(0.02, self.deadline - 0.03 - now)

    @property
    def route_key(self) -> str:
        return (
            digest(f"{self.shared_subject!r} {self.request.correlation_id}", 8) if self.shared_subject else ""
        )

    def ticket(self, token: str, *, interrupts: bool = False) -> Ticket:
        return Ticket(
            self.session,
            self.id,
            self.position,
            self.fence,
            token,
            run_id=f"{self.session}-{digest(self.position, 6)}",
            scope=f"{self.request.tenant} {self.request.env}",
            route_key=self.route_key,
            origin=self.origin if self.request.retry else "",
            role="resumes"
            if self.resumes
            else "staff"
            if self.is_staff_act
            else "interrupts"
            if interrupts
            else "",
            user=self.user,
        )


def dedup_for(request: Request, setting: str) -> str:
    """Greentic's runner sends one key with every message of a conversation, so such a key makes no duplicate."""
    return "message" if "::pack=" in request.key and "::flow=" in request.key else setting


def as_stored_before(dispatch: Dispatch, setting: str, *, repeated: bool) -> Dispatch | None:
    """The identity under which a release before format 6 would have stored the request, if that differs.

    Those releases let the runner's key make a duplicate, and ignored a `session_id` that is a number.
    """
    request = dispatch.request
    if not (request.numbered_session or (repeated and dispatch.dedup != setting)):
        return None
    before = replace(
        dispatch, dedup=setting, named_session=request.key if request.numbered_session else request.session_id
    )
    return before if (before.id, before.session) != (dispatch.id, dispatch.session) else None
