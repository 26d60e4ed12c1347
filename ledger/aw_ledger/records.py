"""What is given to a ledger, and what it gives back."""

from dataclasses import dataclass, field
from typing import Literal

from aw_ledger.backlog import Hint

FORMAT = 2
"""The format of sessions and results. Format 2 only adds fields, but some requests have another identity in it."""
MAX_WAITING = 100
MAX_HISTORY = 1000
MAX_INLINE = 2**16
"""Bytes of history that come with a claim."""
MAX_PASSED_SECONDS = 600
RETRY_SECONDS = 30 * 86_400
"""How long a session's forget and a watched dispatch's end are remembered, for the retry of a dead letter."""
MAX_ASIDE_SECONDS = 595
ASIDE_GAP_MS = 300
"""Between the times at which a session's requests are due, so that they come back in order with no ledger."""

OWED = "owed "
"""Starts the id of a notice that is a requester's one response, as in `lua/notices.lua`."""


def time_of(position: str) -> float:
    """When the message at that position was stored, in seconds since the epoch."""
    return int(position[:19]) / 1e9


@dataclass(frozen=True, slots=True)
class Lifetimes:
    """In seconds. `results` covers finished journals too, and `sessions` covers open and parked runs."""

    lease: float = 15
    results: float = 86_400
    sessions: float = 604_800


@dataclass(slots=True)
class Ticket:
    """One delivery's attempt at a session."""

    session: str
    dispatch: str
    position: str
    """The message's place in the stream. Positions sort as text."""
    delivery: int
    token: str
    """Made by the replica, and good for one lease."""
    run_id: str = ""
    """For the run, should it be a new one."""
    since: int = 0
    """When the ledger first made it wait, by the ledger's clock."""
    scope: str = ""
    """Its tenant and env."""
    route_key: str = ""
    """Where it is to be answered. A parked run's requester that waits there is no longer answered there."""
    role: Literal["", "interrupts", "resumes"] = ""
    recalled: bool = False
    """It was taken back by a hint. The next `begin` checks that it is still set aside."""
    followed: bool | None = None
    """Whether its commit left requests set aside in the session. None if it has made none."""
    interrupted: bool = False
    """A later message has asked that its turn end. Set by each call that is made with the lease."""
    cancelled: bool = False
    """Its commit found that the session's run had been asked to cancel."""
    why_cancelled: str = ""
    """Who asked its run to cancel, as the last flush or renewal found."""
    taken_over: bool = False
    """Its commit found that the message which interrupted it is to be answered on its route, in its place."""

    @property
    def sent_at(self) -> float:
        """When its message was stored, in seconds since the epoch."""
        return time_of(self.position)


Hold = Literal["", "once", "held", "told"]
"""For a requester that waits for a run's end: it came with no park; it is still to come; it has been owed since."""


@dataclass(slots=True)
class Stored:
    """The dispatch has a result, made for the message at `position`."""

    body: bytes
    position: str
    hold: Hold = ""
    at: float = field(default=0, compare=False)
    """In seconds since the epoch."""
    route_key: str = ""
    """Where the one response has gone, or is to go."""


@dataclass(slots=True)
class Run:
    """A session's open run. With no progress, it has no journal yet."""

    id: str
    dispatch: str
    position: str
    park: str = ""
    progress: int = 0
    cancel: bool = False
    why_cancelled: str = ""


@dataclass(slots=True)
class Claim:
    """The ticket holds the lease. The run may be another dispatch's, if that is parked or orphaned."""

    run: Run
    crashes: int
    history: list[bytes] | int
    """The last turns, or their size if that is over MAX_INLINE."""


@dataclass(slots=True)
class Wait:
    """`ready` says that the lease would have been given if asked for."""

    ready: bool
    ahead: int
    joined: bool = field(default=False, compare=False)
    """The dispatch wasn't waiting before."""
    behind_aside: bool = field(default=False, compare=False)
    """A request that it waits for is set aside."""
    recovers: bool = field(default=False, compare=False)
    """It has had the lease before."""
    interrupted: str = field(default="", compare=False)
    """The id of the run whose holder it has just interrupted."""


@dataclass(frozen=True, slots=True)
class Aside:
    """Keep its place while nobody holds its message, which is due in about `seconds`, and within `latest`."""

    reference: str
    seconds: float
    latest: float
    kind: Literal["turn", "exempt", "resume"] = "turn"


@dataclass(slots=True)
class SetAside:
    """Its own hint comes first. Then those of its session whose rank or time this has changed."""

    hints: list[Hint]


@dataclass(slots=True)
class Held:
    """An earlier delivery of the same message holds the lease, for this many more seconds.

    With none, that has run out, but perhaps only because Redis was away.
    """

    seconds: float


Refusal = Literal["stale", "full", "nothing", "forgotten"]
"""Another delivery has it; the queue is full; `own_run_only` found no such run; a forget came after it."""

Begun = Stored | Claim | Wait | Held | SetAside | Refusal
Mode = Literal["take", "queue", "own_run_only"] | Aside


@dataclass(slots=True)
class Entries:
    """Bytes to write to a run's journal at `offset`."""

    run: Run
    offset: int
    data: bytes
    replicate: bool = False
    """Something depends on them that a failover must not make us repeat, or go back on."""
    side: bool = False
    """They are a side turn's, and the session's run stays the parked one."""


@dataclass(frozen=True, slots=True)
class Route:
    """Where a requester waits."""

    key: str
    data: bytes
    """One line."""


@dataclass(frozen=True, slots=True)
class Notice:
    """Something to tell, kept until it has been. A forget replaces its `outcome` with the tombstone."""

    id: str
    data: bytes
    outcome: bytes = b""
    ours: bool = True
    """False while another replica is sending it."""

    @property
    def owed(self) -> bool:
        """It is a requester's one response, and `data` has a line for each route."""
        return self.id.startswith(OWED)


@dataclass(frozen=True, slots=True)
class Sequel:
    """What a commit does beyond storing a turn."""

    park_seconds: float = 0
    """The keys last that long, and then a session's lifetime."""
    hold: Hold | Literal["interrupted"] = ""
    """`interrupted` is `once`, or `told` if the message that interrupted it has the same route."""
    route: Route | None = None
    notice: Notice | None = None
    """With no id, it only gives the outcome for a requester that waits."""


@dataclass(slots=True)
class Result:
    """One that isn't `final` is only for messages up to `position`, and for duplicates already waiting."""

    dispatch: str
    position: str
    delivery: int
    body: bytes
    final: bool
    effects: bool = False
    """Running the dispatch again would repeat something, so not even `erase` allows it."""
    plain: bool = True
    """It tells of no effect and no park, so it may be sent before Redis's replicas have it."""


@dataclass(slots=True)
class Status:
    run: Run | None
    leased: bool
    forgotten: str = ""
    """The position of the latest forget, which is known for at least RETRY_SECONDS."""
    scope: str = field(default="", compare=False)


@dataclass(slots=True)
class Asked:
    """The run has been asked to cancel. `heeded` says that its holder knows."""

    run: Run
    leased: bool
    heeded: bool
    first_park: str
    """The park that it was in when this cancel first found it."""


Cancelled = Asked | Literal["ended", "nothing"]
