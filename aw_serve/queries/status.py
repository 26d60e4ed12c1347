"""Reports the health of the servers and replicas, and the backlog."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.roll_call import Standing, call_roll
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import topology as jetstream
from aw_bridge.jetstream.dead_letters import DeadLetters
from aw_ledger.errors import LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_serve.queries.letters import list_letters
from aw_serve.queries.runs import count_parked
from aw_serve.record.values import RecordUnavailable
from aw_serve.sessions.stores import Stores
from aw_serve.settings import Settings, SettingsError
from aw_serve.tenants.tenants import Tenants
from aw_serve.wiring import topology

Connect = Callable[[], Awaitable[Socket]]
_ROLL_CALL_SECONDS = 0.75


async def read_status(
    settings: Settings, connect: Connect, stores: Stores, tenants: Collection[str] = ()
) -> dict[str, Any]:
    """Return the status. If `tenants` isn't empty, it has only their figures and whether the servers work."""
    ledger = stores.ledger if stores.ledger.durable else None
    nats, redis, database = await asyncio.gather(
        _nats_status(settings, connect, tenants), _redis_status(ledger, tenants), _database_status(stores)
    )
    found = nats | redis | database
    if ledger and "waiting" in found and found["redis"] == "ok":
        await _add_tenants(settings, connect, ledger, found)
    for replica in found.get("replicas", ()):  # A server that we can reach may be failing for a replica.
        for server in ("nats", "redis"):
            if replica[server] and found[server] in ("ok", "not set"):
                found[server] = f"on {replica['replica']}: {replica[server][0]}"
    return _restrict_to(tenants, found) if tenants else found


async def ask_replicas(settings: Settings, socket: Socket) -> list[Standing]:
    return [one async for one in call_roll(socket, topology(settings).roll_call, _ROLL_CALL_SECONDS)]


def _restrict_to(tenants: Collection[str], found: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {name: "ok" if found[name] == "ok" else "failing" for name in ("nats", "redis")}
    own |= {name: found[name] for name in ("parked", "dead_letters") if name in found}
    for name in {"tenants", "at_limit"} & found.keys():
        own[name] = {tenant: value for tenant, value in found[name].items() if tenant in tenants}
    return own


async def _nats_status(settings: Settings, connect: Connect, tenants: Collection[str]) -> dict[str, Any]:
    names = topology(settings)
    try:
        socket = await connect()
        replicas = [*map(asdict, await ask_replicas(settings, socket))]
        if not names.jetstream:
            return {"nats": "ok", "replicas": replicas}
        backlog = await jetstream.backlog(socket, names)
        if backlog is None:
            return {"nats": f"there is no consumer {names.consumer} on {names.stream}; run `aw-serve setup`"}
        letters = DeadLetters(socket, names)
        lacking = f"there is no stream {names.dead}, so dead letters are only logged; run `aw-serve setup`"
        return {
            "nats": backlog.fault or ("ok" if await letters.exist() else lacking),
            "replicas": replicas,
            "waiting": backlog.waiting,
            "in_progress": backlog.in_progress,
            "oldest_seconds": backlog.oldest_seconds,
            "pulls": backlog.pulls,
            "dead_letters": Counter(dead.letter.reason for dead in await list_letters(letters, 1000, tenants))
            if tenants
            else await letters.counts(),
        }
    except Unavailable as error:
        return {"nats": str(error)}


async def _redis_status(ledger: Ledger | None, tenants: Collection[str]) -> dict[str, Any]:
    if not ledger:
        return {"redis": "not set"}
    try:
        await ledger.health.ping()
        await ledger.health.check()
        parked = await count_parked(ledger, tenants)
        return {"redis": "ok", "parked": parked, "warnings": await ledger.health.warnings()}
    except (LedgerUnavailable, LedgerDamaged) as error:
        return {"redis": f"can't use Redis: {error}"}


async def _database_status(stores: Stores) -> dict[str, Any]:
    if not stores.record:
        return {}
    found: dict[str, Any] = {"database": "ok"}
    try:
        await stores.record.check()
    except RecordUnavailable as error:
        found["database"] = f"can't use the database: {error}"
    with suppress(LedgerUnavailable, LedgerDamaged):
        owing = await stores.ledger.unrecorded.exchange()
        found |= {"record_owed": owing.sessions, "record_lag_seconds": owing.lag_seconds}
    return found


async def _add_tenants(settings: Settings, connect: Connect, ledger: Ledger, found: dict[str, Any]) -> None:
    """Add the backlog by tenant to `found`.

    NATS counts a request that is set aside as in progress, so it is moved to `waiting`. NATS and Redis are asked at
    the same time, so that their counts agree.
    """
    try:
        backlog, queued = await asyncio.gather(
            jetstream.backlog(await connect(), topology(settings)), ledger.backlog.queued()
        )
    except (Unavailable, LedgerUnavailable, LedgerDamaged) as error:
        found["warnings"].append(f"can't read the backlog by tenant: {error}")
        return
    longest_first = sorted(queued.items(), key=lambda item: -item[1].requests)
    found["tenants"] = {tenant: waiting.requests for tenant, waiting in longest_first}
    found["at_limit"] = {tenant: "" for tenant, waiting in longest_first if waiting.at_limit}
    if backlog:
        aside = min(sum(found["tenants"].values()), backlog.in_progress)
        found["waiting"], found["in_progress"] = backlog.waiting + aside, backlog.in_progress - aside
    try:
        if settings.tenants:
            tenants = Tenants(settings.tenants)
            found["at_limit"] = {tenant: tenants.describe(tenant) for tenant in found["at_limit"]}
    except SettingsError as error:
        found["warnings"].append(f"{error}. No replica can start with it")
