"""What replicas share so as to be fair: hints of the requests that are set aside, and each tenant's use of its limits.

A request that is set aside stays in its stream, and comes back by itself when it is due. So any of this may be lost.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol

NO_LIMIT = -1
RATE_WINDOW_SECONDS = 60
LAST_CALL_MS = 100
"""A request that is due sooner than this isn't recalled, so that two replicas don't get it."""


class Rank(IntEnum):
    """A tenant's requests are recalled by rank, then in stream order."""

    EXEMPT = 0
    """Not a new turn, so it is held to no rate."""
    HURRIED = 1
    """A resume waits behind it in its session."""
    ORDINARY = 2
    BLOCKED = 3
    """It waits for its session, and isn't recalled until it is listed again with another rank."""
    OVER = 4
    """It would run nothing, so it needs no slot and is recalled at once. The backlog never has this rank."""


@dataclass(frozen=True, slots=True)
class Hint:
    session: str
    position: str
    reference: str
    """What takes the message back from its stream."""
    due: int
    """When the stream gives it back unasked, in milliseconds by the ledger's clock."""
    rank: Rank
    seconds: float = 0
    """Until it is due. It is 0 if the stream has been told already."""


class Terms(NamedTuple):
    weight: float = 1
    max_concurrency: int = NO_LIMIT
    requests_per_minute: int = NO_LIMIT
    max_queued: int = NO_LIMIT

    @property
    def needs_leave_to_run(self) -> bool:
        return max(self.max_concurrency, self.requests_per_minute) != NO_LIMIT


@dataclass(frozen=True, slots=True)
class Table:
    """Every tenant's terms. Each replica is served by its own table, so they may differ while a change spreads."""

    digest: str = ""
    default: Terms = field(default_factory=Terms)
    named: Mapping[str, Terms] = field(default_factory=dict)

    def __getitem__(self, tenant: str) -> Terms:
        return self.named.get(tenant, self.default)


class Holding(NamedTuple):
    """What one replica has of a tenant that has limits."""

    running: int = 0
    waiting: int = 0
    asking_since: int = 0
    """When the oldest request that it has no leave to run was sent, in seconds. 0 if there is none."""


Leave = Literal["queue", "start", "continue"]
"""To wait; to run a new turn; to run anything else."""


class Ask(NamedTuple):
    tenant: str
    leave: Leave
    times: int


@dataclass(slots=True)
class Offer:
    """A replica's side of an exchange. It has one under way at a time."""

    replica: str
    table: Table = field(default_factory=Table)
    holdings: Mapping[str, Holding] = field(default_factory=dict)
    """They replace its last ones, and count for a lease."""
    ended: list[str] = field(default_factory=list)
    """Tenants of which it holds less than before."""
    hints: list[tuple[str, Hint]] = field(default_factory=list)
    """To list, each with its tenant."""
    received: list[tuple[str, Hint]] = field(default_factory=list)
    """Those that it was given and has dealt with. Any other is listed again after a lease."""
    unlisted: list[tuple[str, str]] = field(default_factory=list)
    """The tenant and position of each that it has recalled unasked."""
    refunds: list[str] = field(default_factory=list)
    """A tenant for each start that was counted against its rate, and never came."""
    asks: list[Ask] = field(default_factory=list)
    recalls: bool = True
    """It takes hints, so its new turns wait behind those of their tenant."""
    wanted: int = 0
    slots: int = 1
    in_slots: Mapping[str, int] = field(default_factory=dict)
    """How many of its slots each tenant has."""


@dataclass(slots=True)
class Answer:
    recalled: list[tuple[str, Hint]]
    """Each has leave to run, and is added to the replica's holdings."""
    granted: list[int]
    """For each ask. These are added too."""
    depths: dict[str, int]
    """How many are set aside, for each tenant that the offer had a hint of."""
    contenders: int
    """Tenants that have a request which could run now."""
    news: bool
    """There was no such tenant before, so other replicas should be told."""
    retry_seconds: float | None
    """Until a tenant that is at a limit may be past it."""


class Queued(NamedTuple):
    requests: int
    at_limit: bool = False


class Backlog(Protocol):
    async def exchange(self, offer: Offer) -> Answer:
        """Safe to repeat, though each grant counts against its tenant's rate."""

    async def queued(self) -> dict[str, Queued]:
        """For each tenant that has requests set aside."""

    def hand_back(self) -> list[Hint]:
        """The hints that would be lost with this process."""
