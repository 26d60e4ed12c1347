"""A database that is away, slow, read-only or too new."""

import asyncio
import json

import psycopg
import pytest

from aw_serve.settings import Settings, SettingsError
from tests.harness.databases import new_database
from tests.harness.proxy import Proxy
from tests.harness.shop import Shop, asked
from tests.harness.waiting import until


@pytest.fixture
async def proxy(postgres_url):
    async with Proxy(postgres_url.rpartition("/")[0]) as proxy:
        yield proxy


@pytest.fixture
def shop(world, postgres_url, proxy):
    shop = Shop(world, url := new_database(postgres_url))
    world.configure(database_url=f"{proxy.url}/{url.rpartition('/')[2]}".replace("//", "//aw:hush-hush@"))
    return shop


def set_read_only(shop, postgres_url, on):
    name = shop.url.rpartition("/")[2]
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {on}")
        admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])


@pytest.mark.parametrize("fault", ["away", "silent", "read-only"])
async def test_an_open_conversation_goes_on_and_nothing_is_lost(shop, world, proxy, postgres_url, fault):
    world.configure(result_ttl_seconds=1)
    replica = await world.start()
    await world.ask("talk", "one", session="s")
    await shop.recorded()
    proxy.silent = fault == "silent"
    if fault == "away":
        proxy.close()
    set_read_only(shop, postgres_url, fault == "read-only")

    assert asked(await world.ask("payer", "two", session="s")) == ["one", "two"]
    await replica.reaches("aw_record_owed", 1)

    async def results_have_expired():
        async with world.redis() as redis:
            return not await redis.keys(f"{world.name}:*:result:*")

    await until(results_have_expired)
    if fault != "silent":
        code, said = await world.cli("status")
        assert (code, "1 session to write" in said, "hush" in said) == (fault == "away", True, False)
        await until(lambda: "the database can't be written" in replica.text)
    replica.kill()
    proxy.cut()
    proxy.open, proxy.silent = True, False
    set_read_only(shop, postgres_url, False)
    await world.start()
    await shop.recorded()
    assert (shop.rows("SELECT count(*) FROM runs"), "hush" in replica.text) == ([(2,)], False)

    async def journals_have_expired():
        async with world.redis() as redis:
            return not await redis.keys(f"{world.name}:*:journal:*")

    await until(journals_have_expired)


@pytest.mark.parametrize(
    ("setup", "fault"),
    [({}, "slow"), ({"redis": ""}, "slow"), ({"redis": ""}, "away")],
    ids=["slow", "slow, with no redis", "away, with no redis"],
)
async def test_a_replica_that_stops_waits_for_the_runs_that_it_is_writing(shop, world, proxy, setup, fault):
    world.configure(**setup)
    replica = await world.start()
    await world.ask("talk", "one", session="s")
    await until(lambda: shop.rows("SELECT count(*) FROM runs") == [(1,)])
    proxy.silent = True
    await world.ask("talk", "two", session="s")
    await replica.reaches("aw_record_owed", 1)
    if fault == "away":
        proxy.close()
    stopping = asyncio.create_task(replica.terminate())
    await until(lambda: replica.logged("finishing the record") or stopping.done())
    proxy.open, proxy.silent = True, False
    assert (await stopping, shop.rows("SELECT count(*) FROM runs")) == (0, [(2,)])


async def test_a_replica_with_no_redis_says_how_much_it_couldnt_record_before_it_stopped(shop, world, proxy):
    replica = await world.start(redis="")
    for session in "abc":
        await world.ask("talk", session=session)
    await until(lambda: shop.rows("SELECT count(*) FROM runs") == [(3,)])

    async def owes_nothing():
        return await replica.metric("aw_record_owed") == 0

    await until(owes_nothing)
    proxy.silent = True
    await world.ask("talk", session="a")
    await replica.reaches("aw_record_owed", 1)
    await world.ask("talk", session="b")
    assert await replica.terminate() == 0
    assert replica.logged("runs are lost: the database lacks them, and the ledger is in memory", sessions=2)


async def test_a_replica_with_no_redis_records_a_turn_that_still_waits_for_nats_when_it_stops(shop, world):
    async with Proxy(world.nats_url) as nats:
        replica = await world.start(redis="", nats=nats.url, drain_seconds=1)
        await world.send("lead", session="s", find="gate")
        await world.running("find")
        nats.close()
        await until(lambda: replica.logged("the connection to NATS was lost"))
        world.open_gate()
        await until(lambda: replica.logged("dispatch", outcome="ok"))
        assert await replica.terminate() == 0
    assert shop.rows("SELECT count(*) FROM runs") == [(1,)]


async def test_a_new_session_a_resume_and_a_forget_wait_for_the_database(shop, world, proxy):
    replica = await world.start(concurrency=1)
    await world.ask("talk", "one", session="dropped")
    await shop.flush()
    park = (await world.ask("clerk", session="parked")).output["parked"]
    await world.ask("talk", "a secret", session="forgotten")
    await world.ask("talk", session="open")
    await shop.recorded()
    proxy.close()
    waiting = [
        await world.send("talk", "two", session="dropped"),
        await world.send(
            "any", session="parked", fields={"operation": "aw.resume"}, park_id=park["id"], approve=True
        ),
        await world.send("any", session="forgotten", fields={"operation": "aw.forget"}),
    ]
    for sent in waiting:
        await until(lambda: replica.logged("dispatch", correlation_id=sent, outcome="put_back"))
    assert (await world.ask("talk", session="open")).code == "ok"
    error = (await world.ask("payer", session="hasty", fields={"deadline_ms": 2500})).body["error"]
    assert (error["code"], [*map(world.answers_to, waiting)], world.effects("refund")) == (
        "timeout",
        [[]] * 3,
        [],
    )
    proxy.open = True
    second, paid, forgotten = [await world.answer(sent) for sent in waiting]
    assert (asked(second), paid.code, forgotten.output["erased"]["runs"]) == (["one", "two"], "ok", 1)
    assert await world.dead_letters() == []


async def test_under_proceed_a_new_session_is_served_with_no_write_and_no_gap_in_its_history(
    shop, world, proxy
):
    await world.start(on_ledger_error="proceed")
    await world.ask("talk", "one", session="s")
    await shop.flush()
    proxy.close()
    assert (asked(await world.ask("payer", "two", session="s")), world.effects("refund")) == (["two"], [])
    proxy.open = True

    async def has_its_history():
        return asked(await world.ask("talk", "three", session="s")) == ["one", "three"]

    await until(has_its_history)


async def test_a_turn_that_a_crash_cut_off_is_carried_on_without_the_database(shop, world, proxy):
    await world.start_many(2)
    sent = await world.send("lead", session="s", find="gate")
    holder = await world.running("find")
    proxy.close()
    holder.kill()
    world.open_gate()
    assert (await world.answer(sent)).code == "ok"


async def test_a_fact_that_is_saved_while_the_database_is_away_joins_the_others(shop, world, proxy):
    await world.start()
    await world.ask("saver", session="earlier", user_id="ann")
    await shop.flush()
    await world.ask("talk", session="open")
    proxy.close()
    assert (await world.ask("adder", session="open", user_id="ann")).code == "ok"
    proxy.open = True
    await shop.flush()
    shown = (await world.ask("recaller", session="later", user_id="ann")).output["reply"]
    assert ("Likes tea." in shown, "Lives in Oslo." in shown) == (True, True)


async def test_a_replica_starts_while_the_database_is_away_and_makes_its_schema_later(shop, world, proxy):
    proxy.close()
    replica = await world.start()
    sent = await world.send("talk", session="s")
    await until(lambda: "waiting for the database" in replica.text)
    proxy.open = True
    assert (await world.answer(sent)).code == "ok"


async def test_a_newer_schema_is_refused_and_a_missing_one_says_what_to_run(world, database_url):
    shop = Shop(world, database_url)
    code, said = await world.cli("runs", "list")
    assert (code, "run `aw-serve setup`" in said, (await world.cli("setup", "--restored"))[0]) == (1, True, 1)
    assert "The database is ready." in (await world.cli("setup"))[1]
    shop.rows("UPDATE alembic_version SET version_num = '99'")
    replica = world.spawn()
    await replica.exited()
    for said in (
        replica.text,
        (await world.cli("setup"))[1],
        json.loads((await world.cli("status", "--json"))[1])["database"],
    ):
        assert "the database has schema 99" in said


async def test_replicas_that_start_together_make_one_schema(world, database_url):
    shop = Shop(world, database_url)
    replicas = await world.start_many(3)
    assert [replica.logged("waiting for the database") for replica in replicas] == [[]] * 3
    assert shop.rows("SELECT version_num FROM alembic_version") == [("1",)]


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("mysql://aw:hush@127.0.0.1/aw", "must be like postgresql://"),
        ("sqlite:///:memory:", "must be like postgresql://"),
        ("postgresql://aw:a@hush@127.0.0.1/aw", "as %40"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, said):
    with pytest.raises(SettingsError, match=said) as refusal:
        Settings(database_url=url)
    assert "hush" not in str(refusal.value)
