"""What is given to the ledger, and what it gives back."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal


def time_of(position: str) -> float:
    """When the message at that position was stored, in seconds since the epoch."""
    return int(position[:19]) / 1e9


@dataclass(frozen=True, slots=True)
class Ticket:
    """Names one delivery's attempt to get a session's lease."""

    session: str
    dispatch: str
    position: str
    """The message's place in the stream. Positions sort as text."""
    delivery: int
    """Higher for a later delivery of the same message."""
    token: str
    """Made by the replica, and good for one lease."""
    run_id: str = ""
    """The id for the run, should the dispatch open a new one."""
    scope: str = ""
    """The dispatch's tenant and env."""
    route_key: str = ""
    """Names the shared subject and correlation id under which the dispatch will be answered, if it will be."""
    role: Literal["", "interrupts", "resumes", "staff"] = ""
    user: str = ""
    """A digest of whose message the dispatch is, if it says."""
    origin: str = ""
    """For a dead letter's retry, the position at which the request was first sent."""


@dataclass(frozen=True, slots=True)
class Run:
    """A session's open run. With no progress, it has no journal yet."""

    id: str
    dispatch: str
    position: str
    park: str = ""
    progress: int = 0
    cancel: str | None = None
    """Set if the run is to be cancelled, to any words on who asked."""
    origin: str = ""
    """The position at which the run was first requested, if a resume or a dead letter's retry has it now."""

    @property
    def requested(self) -> str:
        """A forget covers the run if it comes after this position, even if a later message has overtaken it."""
        return self.origin or self.position


@dataclass(frozen=True, slots=True)
class Signals:
    """What a lease's holder has been asked to do."""

    cancel: str | None = None
    """As in `Run`."""
    interrupted: bool = False
    """A later message has asked that the turn end."""


@dataclass(frozen=True, slots=True)
class Status:
    run: Run | None
    leased: bool
    forgotten: str = ""
    """The position of the session's latest forget, which is known for at least RETRY_SECONDS."""
    scope: str = field(default="", compare=False)


# Asking for the lease


@dataclass(frozen=True, slots=True)
class Aside:
    """Asks the ledger to keep a request's place while no replica holds its message."""

    reference: str
    """What takes the message back from its stream."""
    seconds: float
    """About when the stream should deliver the message again unasked."""
    latest: float
    """The latest that this may be, also in seconds from now."""
    kind: Literal["turn", "exempt", "resume"] = "turn"


Mode = Literal["take", "queue", "own_run_only"] | Aside
"""At the head of the queue: take the lease; only say so; take it only to close the dispatch's own unfinished run."""


@dataclass(frozen=True, slots=True)
class StreamView:
    """How a replica finds the stream. The ledger needs this to tell whether a dead replica's message may yet return."""

    ack_wait: float
    behind: float
    """Seconds since the replica last saw that no redelivery was waiting."""


Hold = Literal["", "once", "held", "told"]
"""For a requester that waits for its run's end.

`once`: the run never parked, so the stored response was sent as any other is.
`held`: the run is parked, and the response is still to come.
`told`: the response has been owed since then, and goes out as a notice.
"""


@dataclass(frozen=True, slots=True)
class Stored:
    """The dispatch has a result, made for the message at `position`."""

    body: bytes
    position: str
    hold: Hold = ""
    at: float = field(default=0, compare=False)
    """When it was stored, in seconds since the epoch."""
    route_key: str = ""
    """Where a waiting requester's one response has gone, or is to go."""
    origin: str = ""
    """As in `Result`."""


@dataclass(frozen=True, slots=True)
class Claim:
    """The ticket holds the lease. The run may be another dispatch's, if that one is parked or orphaned."""

    run: Run
    crashes: int
    history: list[bytes] | int
    """The last turns, or their size if that is over MAX_INLINE."""
    interrupted: bool = False
    in_step: bool = False
    """The session has all that the record has of it."""
    earlier_run: str = ""
    """The run that the dispatch has had, if the dispatch is a lasting one: see `CommitOptions`."""
    users_due: tuple[str, ...] = ()
    """The session's users whose lists of sessions are to get it again."""


@dataclass(frozen=True, slots=True)
class Wait:
    """The dispatch is in its session's queue."""

    ready: bool
    """The lease would have been given, had it been asked for."""
    ahead: int
    since: int = field(default=0, compare=False)
    """When the message first had to wait, by the ledger's clock. Give this back to the next `begin`."""
    joined: bool = field(default=False, compare=False)
    """No copy of the dispatch was waiting before."""
    behind_aside: bool = field(default=False, compare=False)
    """A request that it waits for is set aside."""
    recovers: bool = field(default=False, compare=False)
    """The dispatch has had the lease before."""
    interrupted: str = field(default="", compare=False)
    """The id of a run at work that this message has just interrupted."""


@dataclass(frozen=True, slots=True)
class Held:
    """An earlier delivery of the same message holds the lease, for this many more seconds.

    With 0, that lease has run out, but perhaps only because Redis was away.
    """

    seconds: float


class Rank(IntEnum):
    """A tenant's requests are recalled by rank, and then in stream order."""

    EXEMPT = 0
    """Not a new turn, so no rate applies."""
    HURRIED = 1
    """A resume waits behind this request in its session."""
    ORDINARY = 2
    BLOCKED = 3
    """The request waits for its session, and isn't recalled until it is listed again with another rank."""
    OVER = 4
    """The request would run nothing, so it needs no slot and is recalled at once. The backlog never has this rank."""


@dataclass(frozen=True, slots=True)
class Hint:
    """Lets any replica recall a request that is set aside."""

    session: str
    position: str
    reference: str
    due: int
    """When the stream delivers the message again unasked, in milliseconds by the ledger's clock."""
    rank: Rank
    seconds: float = 0
    """The delay to give the stream, or 0 if the stream knows already."""


@dataclass(frozen=True, slots=True)
class SetAside:
    hints: list[Hint]
    """The request's own, and then those of its session's others whose rank or time has changed."""


Refusal = Literal["stale", "full", "nothing", "forgotten"]
"""A later delivery has the message; the queue is full; `own_run_only` found no such run; a forget came after it."""

Begun = Stored | Claim | Wait | Held | SetAside | Refusal


# Writing under the lease


@dataclass(frozen=True, slots=True)
class Entries:
    """Bytes to write to a run's journal at `offset`, with the run as they leave it."""

    run: Run
    offset: int
    data: bytes
    replicate: bool = False
    """Something depends on them that a failover must not make us repeat, or go back on."""
    side: bool = False
    """The run is a side turn's, and the session's open run stays the parked one."""
    shared: Collection[bytes] | None = None
    """Set once the run has ended: `data` is its whole journal, and these are the parts that other runs have too."""


@dataclass(frozen=True, slots=True)
class Result:
    """A dispatch's response, to be stored for its duplicates."""

    dispatch: str
    position: str
    delivery: int
    body: bytes
    final: bool
    """If not, only messages up to `position` get it, and duplicates that are waiting already."""
    effects: bool = False
    """To run the dispatch again would repeat something, so not even a forget allows it."""
    plain: bool = True
    """The response tells of no effect, park or takeover, so it may be sent before Redis has replicated it."""
    origin: str = ""
    """If the response tells of a run that was requested before `position`, that earlier position."""


@dataclass(frozen=True, slots=True)
class ReplyRoute:
    """Where a requester waits for its run's end."""

    key: str
    data: bytes
    """The subject and headers, on one line."""


@dataclass(frozen=True, slots=True)
class Notice:
    """Something to send, kept until it has been. A forget replaces its `outcome` with the tombstone."""

    id: str
    data: bytes
    outcome: bytes = b""
    ours: bool = True
    """False while another replica is sending it."""

    @property
    def owed(self) -> bool:
        """Whether the notice is a requester's one response. Then `data` has a line for each route."""
        return self.id.startswith("owed ")


@dataclass(frozen=True, slots=True)
class CommitOptions:
    park_seconds: float = 0
    """A parked run's keys last this long, and then a session's lifetime."""
    hold: Hold | Literal["interrupted"] = ""
    """`interrupted` is `once`, or `told` if the message that interrupted the run has the same route."""
    route: ReplyRoute | None = None
    notice: Notice | None = None
    outcome: bytes = b""
    """The run's response, for the notice, and for a waiting requester if the commit has no result."""
    lasting: str = ""
    """The run's first dispatch, if its duplicates must run nothing even once its result has expired."""


@dataclass(frozen=True, slots=True)
class Committed:
    erased: bool
    """The session was forgotten meanwhile, so the run is closed, and only a tombstone is stored."""
    cancel_requested: bool
    taken_over: bool
    """The message that interrupted the run is to be answered on the run's route, in its place."""
    has_set_aside: bool
    has_notices: bool


# Cancelling


@dataclass(frozen=True, slots=True)
class CancelRequested:
    """The run has been asked to cancel, and has yet to end."""

    run: Run
    leased: bool
    holder_knows: bool
    first_park: str
    """The park that the run was in when this cancel first found it."""


Cancelled = CancelRequested | Literal["ended", "nothing"]
Erased = Literal["erased", "nothing", "at work", "changed", "shared"]
"""Done, with something found or nothing; a holder has been asked to stop first; the run is no longer the notice's;
the session isn't the user's alone."""
