"""What is given to the record, and what it gives back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aw_runtime.core.result import CODES

_REFUSALS = (
    "invalid_request",
    "agent_not_found",
    "rate_limited",
    "session_busy",
    "overloaded",
    "needs_force",
)
OUTCOMES = (*CODES, *_REFUSALS, "failed", "tool_failed", "waited")


class RecordUnavailable(Exception):
    """The database can't be used now. The message quotes no user and no password."""


class NeedsDatabase(Exception):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} needs a database: set AW_SERVE_DATABASE_URL")


class SchemaTooNew(RecordUnavailable):
    """A later release has migrated the database."""


@dataclass(frozen=True, slots=True)
class RunRow:
    columns: dict[str, Any]
    """Of the table `runs`, but for `journal`."""
    journal: bytes
    shared: set[bytes]
    """The parts of the journal that other runs have too."""
    labels: set[str]
    words: list[str]


class Turn(NamedTuple):
    id: str
    at: int
    """Orders the session's turns. In microseconds since the epoch."""
    position: str
    data: bytes


class Lasting(NamedTuple):
    """A dispatch whose duplicates must run nothing, with its run, and when that last ended or parked."""

    dispatch: str
    run: str
    at: float


class Memory(NamedTuple):
    """A session's notes, or an owner's facts with their positions, as they were at `at`."""

    owner: str
    kind: str
    at: int
    items: dict[str, str]


@dataclass(slots=True)
class SessionUpdate:
    """What the ledger had of a session after its forget at `forgotten`."""

    session: str
    forgotten: str
    runs: list[RunRow] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    history: list[Turn] = field(default_factory=list)
    """For a session that isn't in step: the turns that come before `turns`. The record may have some of them."""
    lasting: list[Lasting] = field(default_factory=list)
    memories: list[Memory] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class KeptSession:
    """What a session needs in order to go on."""

    forgotten: str = ""
    turns: list[bytes] = field(default_factory=list)
    earlier_turns: int = 0
    notes: dict[str, str] = field(default_factory=dict)
    lasting: dict[str, str] = field(default_factory=dict)


class Standing(NamedTuple):
    """How far the record knows that a session and one of its runs have got."""

    forgotten: str = ""
    progress: int = 0
    ended: bool = False
    erased_users: Mapping[str, str] = {}

    def is_ahead_of(self, progress: int) -> bool:
        return self.ended or self.progress > progress


class KeptRun(NamedTuple):
    id: str
    started: float
    position: str
    journal: bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Search:
    """Which runs are wanted. An empty field matches every run."""

    tenants: Collection[str] = ()
    env: str = ""
    session_id: str = ""
    session: str = ""
    """The session's name in the ledger."""
    user_id: str = ""
    agent: str = ""
    """Any agent that took part."""
    version: str = ""
    ended: bool | None = None
    since: float | None = None
    until: float | None = None
    outcome: str = ""
    """`ok`, `failed`, `tool_failed` or an error's code."""
    words: str = ""


@dataclass(frozen=True, slots=True)
class SessionRow:
    session: str
    session_id: str
    tenant: str
    env: str
    user_id: str | None
    agent: str
    title: str
    last_at: float
    turns: int
    cost_usd: float | None
    lacks_a_cost: bool


class Trouble(NamedTuple):
    """The runs of one day, counted from the epoch, that failed for one cause or that `waited`."""

    day: int
    outcome: str
    runs: int
    seconds: float


class Feedback(NamedTuple):
    run_id: str
    position: str
    score: float
    by: str | None
    comment: str | None


class VersionSums(NamedTuple):
    """The runs that began with one version of an agent. `turns` to `unpriced` count runs."""

    agent: str
    version: str
    first_at: float
    last_at: float
    turns: int
    failed: int
    tool_failed: int
    asked: int
    overruled: int
    transferred: int
    unpriced: int
    tokens_in: int
    tokens_out: int
    seconds: float
    cost_usd: float | None
    scores: int
    mean_score: float | None


class UserUsage(NamedTuple):
    tenant: str
    user_id: str | None
    turns: int
    tokens_in: int
    tokens_out: int
    cost_usd: float | None
    lacks_a_cost: bool


@dataclass(frozen=True, slots=True)
class Scope:
    """What a forget or an export covers. Sessions go by their names in the ledger."""

    whole: frozenset[str] = frozenset()
    user: str = ""
    shared: frozenset[str] = frozenset()
    """The sessions that the user shares with others. Only the user's own turns are covered."""
    named: str = ""
    """The session that was asked for by its id. The other `whole` ones are covered as the user's."""

    def covers(self, session: str, user: str | None) -> bool:
        if self.user and user and session != self.named:
            return user == self.user
        return session in self.whole
