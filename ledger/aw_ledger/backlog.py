"""What replicas share so as to be fair: hints of the requests that are set aside, and each tenant's use of its limits.

A request that is set aside stays in its stream, and comes back by itself when it is due. So any of this may be lost.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from aw_ledger.records import Hint, Rank
from aw_ledger.scripts import Scripts, fields_of

NO_LIMIT = -1


class Terms(NamedTuple):
    weight: float = 1
    max_concurrency: int = NO_LIMIT
    requests_per_minute: int = NO_LIMIT
    max_queued: int = NO_LIMIT

    @property
    def limits_running(self) -> bool:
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
    """How many requests one replica has of a tenant that has limits."""

    running: int = 0
    waiting: int = 0
    asking_since: int = 0
    """When the oldest request that has no permission to run was sent, in seconds. 0 if there is none."""


Permission = Literal["wait", "start", "continue"]
"""To wait; to run a new turn; to run anything else."""


@dataclass(frozen=True, slots=True)
class Ask:
    tenant: str
    permission: Permission
    times: int


@dataclass(slots=True)
class Offer:
    """A replica's side of an exchange. A replica has one exchange under way at a time."""

    replica: str
    table: Table = field(default_factory=Table)
    holdings: Mapping[str, Holding] = field(default_factory=dict)
    """The holdings replace the replica's last ones, and count for a lease."""
    ended: list[str] = field(default_factory=list)
    """The tenants of which the replica holds less than before."""
    hints: list[tuple[str, Hint]] = field(default_factory=list)
    """Hints to list, each with its tenant."""
    received: list[tuple[str, Hint]] = field(default_factory=list)
    """Hints that the replica was given and has dealt with. Any other is listed again after a lease."""
    unlisted: list[tuple[str, str]] = field(default_factory=list)
    """The tenant and position of each request that the replica has recalled unasked."""
    refunds: list[str] = field(default_factory=list)
    """A tenant for each start that was counted against its rate, and never came."""
    asks: list[Ask] = field(default_factory=list)
    recalls: bool = True
    """The replica takes hints, so its new turns wait behind those that their tenant has set aside."""
    wanted: int = 0
    """How many requests the replica would recall."""
    fair: bool = True
    """Requests are chosen by their tenants' weights, and not in stream order."""
    slots: int = 1
    slots_in_use: Mapping[str, int] = field(default_factory=dict)
    """By tenant."""


@dataclass(slots=True)
class Answer:
    recalled: list[tuple[str, Hint]]
    """Each of these has permission to run, and has been added to the replica's holdings."""
    granted: list[int]
    """How many of each ask are granted. Those have been added too."""
    depths: dict[str, int]
    """How many requests are set aside, for each tenant that the offer had a hint of."""
    contenders: int
    """How many tenants have a request that could run now."""
    backlog_began: bool
    """There was no such tenant before, so other replicas should be told."""
    retry_seconds: float | None
    """Until a tenant that is at a limit may be past it."""


class Queued(NamedTuple):
    requests: int
    at_limit: bool = False


class Backlog:
    def __init__(self, scripts: Scripts, queue: str) -> None:
        self._scripts, self._key = scripts, scripts.key(f"backlog.{queue}")
        self._last_digest = ""

    async def exchange(self, offer: Offer) -> Answer:
        """Safe to repeat, though each grant counts against its tenant's rate."""
        exchange = partial(
            self._scripts.run,
            "exchange",
            {"backlog": self._key},
            replica=offer.replica,
            holdings=offer.holdings,
            ended=offer.ended,
            refunds=offer.refunds,
            asks=offer.asks,
            recalls=offer.recalls,
            wanted=offer.wanted,
            fair=offer.fair,
            slots=offer.slots,
            slots_in_use=offer.slots_in_use,
            hints=[_written(*listed) for listed in offer.hints],
            received=[_written(*listed) for listed in offer.received],
            unlisted=[{"tenant": tenant, "position": position} for tenant, position in offer.unlisted],
            digest=offer.table.digest,
            terms_changed=offer.table.digest != self._last_digest,
            redis_healthy_ms=self._scripts.healthy_ms(self._key),
        )
        if "needs_terms" in (answer := await exchange()):
            answer = await exchange(terms={"": offer.table.default, **offer.table.named})
        self._last_digest = offer.table.digest
        return Answer(
            [*map(_read, answer["recalled"])],
            answer["granted"],
            fields_of(answer["depths"]),
            answer["contenders"],
            "backlog_began" in answer,
            max(0, answer["retry_ms"]) / 1000 if "retry_ms" in answer else None,
        )

    async def queued(self) -> dict[str, Queued]:
        """For each tenant that has requests set aside."""
        found = map(fields_of, (await self._scripts.run("queued", {"backlog": self._key}))["tenants"])
        return {each["tenant"].decode(): Queued(each["count"], "at_limit" in each) for each in found}


def _written(tenant: str, hint: Hint) -> str:
    return f"{tenant} {hint.rank:d}{hint.position} {hint.due} {hint.session} {hint.reference}"


def _read(written: bytes) -> tuple[str, Hint]:
    tenant, ranked, due, session, reference = written.decode().split(" ")
    return tenant, Hint(session, ranked[1:], reference, int(due), Rank(int(ranked[0])))
