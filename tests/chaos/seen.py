"""All that the checker knows: what callers sent and were told, and what the tools logged."""

import json
import time
from dataclasses import dataclass, field
from typing import NamedTuple


class Session(NamedTuple):
    tenant: str
    id: str


@dataclass
class Request:
    """With its duplicates. Times are by the machine's monotonic clock."""

    id: str
    """Its correlation id, and as a rule its dispatch id."""
    session: Session
    what: str
    """An agent or an operation."""
    input: dict = field(default_factory=dict)
    waits: bool = False
    """It is to hear only its run's end."""
    timer: bool = False
    """Nothing but a timer will end its run."""
    original: str | None = None
    """The request whose dispatch id this one borrows. The results stream may have only that request's outcome."""
    attaches: bool = False
    """It brings a text file, which holds a secret of its own."""
    unawaited: bool = False
    """Its mode is `fire_and_forget`."""
    deadline_ms: int | None = None
    copies: int = 0
    sent_at: float = field(default_factory=time.monotonic)
    answered_at: float = 0
    last_answered_at: float = 0
    answers: list[dict] = field(default_factory=list)
    outcomes: list[dict] = field(default_factory=list)
    """From the results stream, under its correlation id."""
    letter: object = None
    """Its dead letter, once that has been seen."""

    @property
    def dispatch(self):
        return self.original or self.id

    @property
    def secrets(self):
        return {f"secret-{self.dispatch}", *[f"secret-{self.dispatch}_file"] * self.attaches}

    def erases(self, other):
        """For a forget. One that names another session covers only its user's requests in this one."""
        by_user = "session_id" in self.input
        return other.sent_at < self.sent_at and (
            not by_user or other.input.get("user_id") == self.input["user_id"]
        )

    @property
    def is_turn(self):
        return not self.what.startswith("aw.")

    @property
    def only_reads(self):
        return self.what in ("aw.status", "aw.history", "aw.result")


@dataclass
class Seen:
    requests: dict[str, Request] = field(default_factory=dict)
    effects: list[dict] = field(default_factory=list)
    streamed: dict[Session, list[dict]] = field(default_factory=dict)
    """The live events that each session's listener got, over all of its connections."""
    codes: dict[Session, set[str]] = field(default_factory=dict)
    """Those that each session's requests may be answered with."""
    unfinished: set[Session] = field(default_factory=set)
    """Those that have yet to be found idle, and to answer one more message."""
    failovers: list[tuple[float, float]] = field(default_factory=list)
    """When each of Redis's began and ended."""
    unrecorded: list[list[float]] = field(default_factory=list)
    """Under `proceed`: from when until when a replica may have served without the ledger."""
    upgraded_at: float = 0
    """When the last replica of an earlier release had gone."""
    skew: float = 0
    has_database: bool = False


def code_of(body):
    return "ok" if body["ok"] else body["error"]["code"]


def output_of(body):
    return body.get("output") or {}


def write_of(call):
    """The name under which a call, as a park or a trail shows it, is logged."""
    return f"pay{call['args']['step']}" if call["name"] == "pay" else call["name"]


def doubt_in(body):
    """The output of a response that has a write in doubt."""
    return body["output"] if code_of(body) == "needs_reconciliation" else None


def is_complete(body):
    """Whether it is an agent's `ok`, with no write blocked for want of the ledger."""
    return body["ok"] and not is_with_human(body) and "the ledger is away" not in json.dumps(body)


def is_with_human(body):
    return output_of(body).get("terminated_by") == "with_human"


def is_end(event):
    """Whether a live event is the response that ends its run."""
    return event["type"] == "response" and "parked" not in event["body"]["output"]
