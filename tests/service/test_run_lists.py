"""No parked run is missing from the lists."""

import asyncio
import json
import time

import anyio
import pytest

from aw_ledger.ledger import Ledger
from aw_ledger.limits import Lifetimes
from aw_ledger.run_lists import TOP, Among, Entry
from aw_ledger.transport.access import RedisAccess
from aw_runtime.core.events import Started
from aw_runtime.core.spec import AgentSpec
from aw_serve.queries.inbox import Wanted, read_inbox
from aw_serve.queries.runs import list_parks
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.stores import Stores
from tests.harness.desk import agent, open_desk
from tests.harness.proxy import Proxy
from tests.harness.waiting import until


@pytest.fixture
async def ledger(world):
    yield (ledger := Ledger(RedisAccess(world.redis_url), Lifetimes(), world.name))
    await ledger.aclose()


async def parks_in_inbox(ledger):
    return [run.state.park.id[-2:] for run in (await read_inbox(Stores(ledger), Wanted(), 10)).runs]


@pytest.mark.parametrize("when", ["cut_on", "deaf_after"])
async def test_a_replica_is_killed_as_it_lists_a_park(world, ledger, when):
    open_desk(world, clerk=agent("find", 150))
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(redis=proxy.url)
        setattr(proxy, when, f"{world.name}:parked".encode())
        sent = await world.send("clerk")
        await until(lambda: proxy.cuts or proxy.deafened)
        replica.kill()
    await world.start()
    assert ((await world.answer(sent)).code, await parks_in_inbox(ledger)) == ("approval_required", ["p1"])


async def test_a_park_that_could_not_be_listed_is_listed_before_its_request_is_acked(own_world):
    world = own_world
    ledger = Ledger(RedisAccess(world.redis_url), Lifetimes(), world.name)
    open_desk(world, clerk=agent(150))
    async with world.redis() as redis:
        # As when only the lists' shard is away
        await redis.execute_command("ACL", "SETUSER", "default", "resetkeys", f"~{world.name}:{{*")
        replica = await world.start()
        assert (await world.ask("clerk")).code == "approval_required"
        replica.kill()
        await redis.execute_command("ACL", "SETUSER", "default", "allkeys")
    assert (await world.queued(), await parks_in_inbox(ledger)) == (1, [])
    await world.start()
    await world.drained()
    assert await parks_in_inbox(ledger) == ["p1"]
    await ledger.aclose()


async def test_each_park_has_its_own_entry_which_goes_however_it_ends(world, ledger):
    open_desk(world, clerk=agent(150, 200))
    await world.start_many(2)
    first = await asyncio.gather(*(world.ask("clerk", session=name) for name in ("a", "b", "c")))
    second = [await world.resume(parked, approve=True) for parked in first]

    async def only(count):
        return len(await list_parks(ledger, Among())) == count

    await until(lambda: only(3))
    assert await parks_in_inbox(ledger) == ["p2"] * 3
    await world.resume(second[0], approve=False)
    await world.operate("cancel", "b")
    await world.operate("forget", "c")
    await until(lambda: only(0))


async def test_an_earlier_releases_parks_are_listed(world, ledger, previous):
    replica = await world.start(**previous)
    old = await world.ask("thrifty", session="old")
    await replica.terminate()
    await world.start()
    new = await world.ask("thrifty", session="new")
    listed = json.loads((await world.cli("runs", "list", "--parked", "--json", "--agent", "thrifty"))[1])
    assert [row["run_id"] for row in listed] == [new.output["run_id"], old.output["run_id"]]


async def test_a_long_list_is_read_whole_whatever_its_ties(ledger):
    now = round(time.time())
    entries = [
        Entry(now + n // 7, f"run-{n:05}", f"t{n % 3}", "0000000a", f"a/ {n % 2}") for n in range(12_000)
    ]
    await ledger.lists.add("runs", entries)
    found, after, last = [], TOP, False
    while not last:
        stretch, after, last = await ledger.lists.read("runs", Among(["t1", "t"], "", "a/ 0"), after, 900)
        found += stretch
    assert found == [entry for entry in reversed(entries) if (entry.tenant, entry.agent) == ("t1", "a/ 0")]


async def test_a_store_that_stops_finishes_the_batch_that_it_is_writing(world, ledger):
    about = {"tenant": "t", "env": "e", "session_id": "s", "text": "", "first": True, "spec": AgentSpec()}
    async with Proxy(world.redis_url) as proxy, anyio.create_task_group() as group:
        stopping = Ledger(RedisAccess(proxy.url), Lifetimes(), world.name)
        store = SessionStore(Stores(stopping), LedgerRetry(wait=True))
        store.index.begin(Started(run_id="in-the-batch", **about))
        proxy.deaf_after = b"in-the-batch"
        group.start_soon(store.run)
        await until(lambda: proxy.deafened)
        proxy.deaf_after = None
        await store.finish()
        group.cancel_scope.cancel()
    await stopping.aclose()
    listed = await ledger.lists.read("running", Among(), TOP, 10)
    assert [entry.run_id for entry in listed.entries] == ["in-the-batch"]
