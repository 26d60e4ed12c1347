"""What a ledger does. Journals, turns and results are bytes to it.

A session has one lease, at most one open run, and a queue with one entry for each dispatch.
Every call is safe to repeat, and raises LedgerUnavailable if its outcome is unknown.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from aw_ledger.backlog import Backlog, Hint
from aw_ledger.timers import Timers
from aw_ledger.usage import UsageBook

FORMAT = 1
MAX_WAITING = 100
MAX_HISTORY = 1000
MAX_INDEXED = 100_000
MAX_INLINE = 2**16
"""Bytes of history that come with a claim."""
MAX_PASSED_SECONDS = 600
MAX_ASIDE_SECONDS = 595
ASIDE_GAP_MS = 300
"""Between the times at which a session's requests are due, so that they come back in order with no ledger."""

Index = Literal["runs", "parked"]


class LedgerUnavailable(Exception):
    """The call may or may not have taken effect. `partial` says that other calls may well work."""

    def __init__(self, message: str, *, partial: bool = False) -> None:
        super().__init__(message)
        self.partial = partial


class LedgerRefused(LedgerUnavailable):
    """Redis refuses our credentials, or we refuse its certificate."""


class LedgerDamaged(Exception):
    """One of the session's keys holds something else than it should. Trying again won't help."""


class LaterFormat(Exception):
    """A later release has written the session in a format that this one doesn't know. Nothing was changed."""


class LeaseLost(Exception):
    """Another holder has taken the session's lease."""


class JournalGap(Exception):
    """Redis has lost part of this journal. Write it again from the start."""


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
    taken_over: bool = False
    """Its commit found that the message which interrupted it is to be answered on its route, in its place."""

    @property
    def sent_at(self) -> float:
        """When its message was stored, in seconds since the epoch."""
        return int(self.position[:19]) / 1e9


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
    """An earlier delivery of the same message holds the lease, for this many more seconds."""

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
        return self.id.startswith("owed ")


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
    """The position of the latest forget."""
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


class Ledger(Protocol):
    durable: bool
    replicates: bool
    """What isn't plain waits for Redis's replicas."""
    backlog: Backlog
    usage: UsageBook
    timers: Timers

    async def begin(self, ticket: Ticket, mode: Mode, turns: int, ack_wait: float, behind: float) -> Begun:
        """Return the stored result, or join the queue and, at its head, take the lease.

        A claim comes with the last `turns` turns. What is ahead and has lapsed is waited for, for `ack_wait`
        and a lease, which must have passed when the replica last caught up, `behind` seconds ago. A lease
        that has lapsed goes at once to a redelivery, and to anyone else a lease after that was noticed.
        A request is set aside even if the queue is full.
        """

    async def next_aside(self, session: str, gone: str = "") -> Hint | None:
        """The first request that is set aside, if nothing is ahead of it. The one at position `gone` is dropped."""

    async def flush(self, ticket: Ticket, entries: Entries) -> bool:
        """Write to the journal. Returns whether the run has been asked to cancel."""

    async def commit(
        self,
        ticket: Ticket,
        entries: Entries,
        result: Result | None,
        turn: bytes,
        sequel: Sequel | None = None,
    ) -> bool:
        """Store it all, close the run unless it has a park, and release the lease.

        False if the run has been forgotten meanwhile: it is closed, and only a tombstone is stored.
        A requester that waits for a run which it closes is owed the result's body, or else the notice's outcome.
        """

    async def await_end(self, ticket: Ticket, route: Route) -> bytes:
        """Have a duplicate answered when its run ends. If it can't be, returns the body to answer it with now."""

    async def tell(self, session: str, run_id: str, body: bytes, heard: str = "") -> None:
        """Owe the run's requester this response, if it is still waiting, and leave the run as it is.

        The route with the key `heard` has had it already.
        """

    async def notices(self, session: str, token: str) -> list[Notice]:
        """Each becomes the token's for a lease, unless it is another's."""

    async def clear_notices(self, session: str, ids: Sequence[str]) -> None: ...

    async def renew(self, ticket: Ticket, heeded: bool = False) -> bool:
        """Extend the lease. Returns whether the run has been asked to cancel, and `heeded` says that we know."""

    async def release(self, ticket: Ticket, keep_place: bool) -> None:
        """Give up the lease, leaving the run as it is. It doesn't count as a crash."""

    async def leave(self, ticket: Ticket, result: Result) -> bool:
        """Leave the queue with a result. Does nothing, and returns False, if it has one or is at work."""

    async def cancel(self, ticket: Ticket, only: str = "", held: Ticket | None = None) -> Cancelled:
        """Ask the run to cancel, if it has the id `only` or, with none given, was requested before the ticket.

        From then on the ticket's dispatch means that run, and is told when it has ended. With no such run,
        the first request that is waiting is cancelled, and `held` is one that may not have joined the queue.
        """

    async def seize(self, ticket: Ticket, run_id: str, patient: bool) -> Claim | None:
        """Take the lease of a run that nobody is running, to close it. If `patient`, as `begin` would."""

    async def erase(
        self, ticket: Ticket, tombstone: bytes, notice: Notice | None = None
    ) -> bool | Literal["changed"] | None:
        """Erase the history, journals, results and attachments, and refuse all that was requested before the ticket.

        The tombstone stands in for each result. Returns whether there was anything, or None while such a
        run has a holder, which has been asked to cancel.
        A `notice` is for the run that it closes, and has the id "RUN PROGRESS". If that isn't so, nothing is done.
        """

    async def result(self, session: str, dispatch: str) -> Stored | None:
        """The dispatch's result, if that is final."""

    async def status(self, session: str) -> Status: ...

    async def journal(self, session: str, run_id: str) -> bytes: ...

    async def history(self, session: str, turns: int, size: int = 0) -> list[bytes]:
        """`size` is what the claim said of it."""

    async def history_page(self, session: str, before: int, count: int) -> tuple[int, list[bytes]]:
        """The last turns whose numbers are below `before`, and the number of the first. A session's first is 1."""

    async def attach(self, ticket: Ticket, digest: str, data: bytes) -> None:
        """Keep an attachment's bytes for the session, unless the ticket's request has been forgotten."""

    async def attachment(self, session: str, digest: str, size: int) -> bytes | None:
        """It is kept for a session's lifetime after it was last read."""

    async def pass_on(self, ticket: Ticket) -> float:
        """Note that the message is left for another replica. Returns the seconds since it first was."""

    async def add_tokens(self, counts: Mapping[str, int]) -> None:
        """Add to daily counts. This one is not safe to repeat."""

    async def tokens(self, counter: str) -> int: ...

    async def index(self, name: Index, labels: Mapping[str, float]) -> None:
        """List runs under labels, each with a time."""

    async def unindex(self, name: Index, labels: Sequence[str]) -> None: ...

    async def indexed(self, name: Index, skip: int, count: int) -> list[str]:
        """Labels, newest first."""

    async def ping(self) -> None:
        """Raises LedgerUnavailable, which is partial if some shard answers."""

    async def check(self) -> None:
        """Like `ping`, but it also raises if a turn's writes would be refused or held."""

    async def warnings(self) -> list[str]:
        """What about the store weakens the guarantees."""

    async def aclose(self) -> None: ...
