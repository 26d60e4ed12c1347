"""A user's export and forget, which cover every place that has their text, with a database and with none."""

import asyncio
import json
import re
from base64 import b64decode, b64encode
from contextlib import aclosing
from unittest.mock import AsyncMock

import pytest

from aw_bridge.protocol.sessions import session_tag
from aw_ledger.packing import expand
from aw_runtime.core.keys import user_of
from aw_serve.sessions.users import scope_of
from aw_serve.settings import Settings
from aw_serve.wiring import open_stores
from tests.harness import desk
from tests.harness.console import Console
from tests.harness.previous import previous_release
from tests.harness.proxy import Proxy
from tests.harness.shop import Shop, asked
from tests.harness.waiting import until

FILE = {"name": "a.txt", "media_type": "text/plain", "data": b64encode(b"ann-file").decode()}
SUMMARY = re.compile(r'"summary":|"kind":"compaction"')
SUMMER = {
    "llm": {"provider": "mock", "script": ["Noted.", "They spoke."]},
    "limits": {"compact_at_tokens": 1000, "max_history_turns": 2},
}


@pytest.fixture(params=["a database", "no database"])
def shop(request, world):
    url = f"sqlite:///{world.folder}/record.db" if request.param == "a database" else ""
    return Shop(
        world,
        url,
        summer=SUMMER,
        reader=desk.agent(attachments=True),
        waiter=desk.agent(150, "find"),
        strict=desk.agent(50, on_text_while_parked="cancel"),
    )


async def everything(shop):
    """The text in Redis, the database and the streams."""
    await shop.recorded()
    texts = [await shop.world.stored_text()]
    for table in ("runs", "turns", "memories", "run_words") if shop.url else ():
        values = (value for row in shop.rows(f"SELECT * FROM {table}") for value in row)
        texts += [str(expand(value) if isinstance(value, bytes) else value) for value in values]
    for stream in ("results", "audit", "dead"):
        texts += [str(message.data) for message in await desk.stored(shop.world, stream)]
    return " ".join(texts)


async def export(world, *args):
    code, output = await world.cli("export", *args)
    assert code == 0, output
    return [json.loads(line) for line in output.splitlines()]


async def leave_traces(world):
    parked = await world.ask("clerk", "ann-refund", session="one", user_id="ann")
    await world.resume(parked, approve=True, by="Bea", reason="ann-reason")
    await world.ask("saver", "ann-fact", session="two", user_id="ann")
    await world.ask("noter", "ann-anonymous", session="two")
    await world.ask("reader", "ann-photo", session="three", user_id="ann", attachments=[FILE])
    await world.ask("clerk", "ann-waiting", session="four", user_id="ann")
    await world.ask(None, "ann-invalid", session="five", user_id="ann")
    await world.ask("payer", "bob-pays", session="six", user_id="bob")
    await world.ask("payer", "acme-pays", session="one", user_id="ann", tenant="acme")
    await world.drained()


async def test_a_user_is_exported_and_forgotten_with_no_list_of_sessions(shop):
    await (world := shop.world).start()
    await leave_traces(world)
    await shop.recorded()
    lines = await export(world, "--user", "ann")
    assert {line["kind"] for line in lines} == {
        "run",
        "attachment",
        "note",
        "fact",
        "dead_letter",
        "result",
        "audit",
    }
    said = {line["items"][0]["text"] for line in lines if line["kind"] == "run"}
    assert said - {"ann-invalid"} == {"ann-refund", "ann-fact", "ann-anonymous", "ann-photo", "ann-waiting"}
    assert [b64decode(line["data"]) for line in lines if line["kind"] == "attachment"] == [b"ann-file"]
    code, said = await world.cli("export", "--user", "ann", audit_stream="")
    assert (code, "Not exported: AW_SERVE_AUDIT_STREAM, since the replicas have it set" in said) == (1, True)
    assert not any(word in json.dumps(lines) for word in ("bob-", "acme-", '"secret"'))

    output = (await world.operate("forget", None, user_id="ann", by="Dee")).output
    assert output["erased"] | {"results": 0, "audit": 0} == {
        "sessions": 4 + bool(shop.url),
        "runs": 5 + bool(shop.url),
        "facts": 1,
        "dead_letters": 1,
        "results": 0,
        "audit": 0,
    }
    left = await everything(shop)
    assert ("ann-" in left, "Likes tea" in left, "bob-pays" in left, "acme-pays" in left) == (
        False,
        False,
        True,
        True,
    )
    assert (await world.cli("export", "--user", "ann"))[0] == 1
    assert (await world.operate("forget", None, user_id="ann")).output["forgotten"] is False

    (record,) = [record for record in await desk.audit(world) if record["kind"] == "forgotten"]
    assert (record["by"], len(record["records"])) == ("Dee", output["erased"]["audit"])
    assert [
        {k: v for k, v in each.items() if k not in ("at", "run_id")} for each in record["records"][:3]
    ] == [
        {"kind": "parked", "tool": "refund", "outcome": "approval_required"},
        {"kind": "resumed", "tool": "refund", "by": "Bea", "outcome": "approved"},
        {"kind": "write", "tool": "refund", "by": "Bea", "outcome": "ok"},
    ]


async def test_in_a_shared_session_only_the_users_own_turns_and_the_summary_go(shop):
    await (world := shop.world).start()
    paid = await world.ask("payer", "ann-pays", session="s", id="order-1", user_id="ann")
    for text in ("bob-one", "bob-two", "bob-three"):
        last = await world.ask("summer", text, session="s", user_id="bob")
    await world.ask("clerk", "ann-waiting", session="s", user_id="ann")
    await world.ask("summer", "bob-beside", session="s", user_id="bob", id="beside")
    assert SUMMARY.search(await everything(shop))
    own = json.dumps(await export(world, "--user", "ann"))
    assert ("ann-pays" in own, "bob-" in own) == (True, False)

    erased = (await world.operate("forget", None, user_id="ann")).output["erased"]
    assert (erased["sessions"], erased["runs"], (await world.operate("status", "s")).output["state"]) == (
        0,
        2,
        "idle",
    )
    assert (await world.ask("payer", "again", session="s", id="order-1", user_id="ann")).code == "cancelled"
    assert (await world.operate("result", None, run_id=paid.output["run_id"])).code == "not_found"
    assert (await world.operate("result", None, run_id=last.output["run_id"])).output["state"] == "ended"
    left = await everything(shop)
    assert (SUMMARY.search(left), "ann-" in left) == (None, False)
    assert asked(await world.ask("talk", "bob-again", session="s", user_id="bob")) == [
        "bob-one",
        "bob-two",
        "bob-three",
        "bob-beside",
        "bob-again",
    ]
    assert len(world.effects("refund")) == 1

    assert (await world.operate("forget", None, user_id="bob")).output["erased"]["sessions"] == 1
    left = await everything(shop)
    assert ("ann-" in left, "bob-" in left) == (False, False)


async def test_a_forget_in_a_shared_session_stops_the_users_turn_and_spares_the_next_users(shop):
    await (world := shop.world).start()
    await world.ask("talk", "bob-one", session="s", user_id="bob")
    running = await world.send("clerk", "ann-running", session="s", user_id="ann", find="gate")
    await world.running("find")
    queued = [
        await world.send("talk", f"{user}-queued", session="s", user_id=user) for user in ("ann", "bob")
    ]
    await world.operate("forget", None, user_id="ann")
    assert [(await world.answer(each)).code for each in (running, *queued)] == [
        "cancelled",
        "cancelled",
        "ok",
    ]
    assert "ann-" not in await everything(shop)


@pytest.mark.parametrize("setup", [{}, {"fair": "off"}], ids=["fair", "in stream order"])
async def test_a_request_that_was_still_in_the_stream_leaves_nothing(shop, setup):
    assert (await (world := shop.world).cli("setup"))[0] == 0
    sent = [
        await world.send(agent, "ann-early", session=agent, user_id="ann")
        for agent in ("payer", "nobody", None)
    ]
    forget = await world.send("-", fields={"operation": "aw.forget"}, user_id="ann")
    await world.start(**setup)
    for each in (*sent, forget):
        await world.answer(each)
    assert "ann-" not in await everything(shop)


async def delayed_forget(world, **whom):
    """Send a forget that no replica gets until the function that this returns is called."""
    await world.drained()
    await world.replicas[-1].terminate()
    forget = await world.send("-", fields={"operation": "aw.forget"}, **whom)
    consumer = await world.js.pull_subscribe_bind("agentic-workers", world.stream)
    (held,) = await consumer.fetch(1, 10)
    await consumer.unsubscribe()
    await held.nak(600)
    await world.start()

    async def deliver():
        await world.nc.publish(held.reply, b"-NAK")
        return await world.answer(forget)

    return deliver


@pytest.mark.parametrize(
    ("forgets", "agent", "by_then"),
    [
        ("a session", "clerk", "ended"),
        ("a user", "twice", "parked"),
        ("a user", "waiter", "running"),
        ("a user who shares", "clerk", "ended"),
        ("a user who shares", "waiter", "running"),
    ],
)
async def test_a_run_whose_resume_overtook_the_forget_leaves_nothing(shop, forgets, agent, by_then):
    await (world := shop.world).start()
    if forgets == "a user who shares":
        await world.ask("talk", "bob-one", session="s", user_id="bob")
    gate = {"find": "gate"} if by_then == "running" else {}
    parked = await world.ask(agent, "ann-refund", session="s", user_id="ann", **gate)
    whom = {"session": "s"} if forgets == "a session" else {"user_id": "ann"}
    deliver_forget = await delayed_forget(world, **whom)
    resuming = asyncio.create_task(world.resume(parked, approve=True))
    await (world.running("find") if gate else resuming)
    assert (await deliver_forget()).output["erased"]["runs"] == 1
    codes = {"ended": "ok", "parked": "approval_required", "running": "cancelled"}
    assert (await resuming).code == codes[by_then]
    assert (await world.operate("status", "s")).output["state"] == "idle"
    assert "ann-" not in await everything(shop)


async def test_a_dead_letters_retry_that_overtook_the_forget_is_stopped(shop):
    await (world := shop.world).start()
    await world.send("clerk", "ann-late", session="s", find="gate", fields={"deadline_ms": 0})
    deliver_forget = await delayed_forget(world, session="s")
    retrying = asyncio.create_task(world.cli("dead", "retry", "1"))
    await world.running("find")
    await deliver_forget()
    assert (await world.operate("status", "s")).output["state"] == "idle"
    await retrying
    assert "ann-" not in await everything(shop)


async def test_a_park_that_was_repeated_to_a_message_which_overtook_the_forget_is_erased(shop):
    replica = await (world := shop.world).start()
    sent = await world.send("strict", session="s", refund="gate")
    await world.running("refund")
    replica.kill()
    await world.start()
    park_id = (await world.answer(sent)).output["parked"]["id"]
    deliver_forget = await delayed_forget(world, session="s")
    assert (await world.ask("strict", session="s")).output["parked"]["id"] == park_id
    await deliver_forget()
    assert f'"{park_id}"' not in await world.stored_text()


async def test_a_forget_deletes_results_that_are_too_many_or_too_large_to_fetch_one_by_one(shop):
    await (world := shop.world).start()
    stream, stranger = (
        f"{world.name}-results.results",
        json.dumps({"output": {"run_id": "0-0", "reply": "x" * 9000}}),
    )
    await world.ask("talk", "ann-first", session="s")
    await world.drained()
    for body in (b"not JSON", *[stranger.encode()] * 150):
        await world.js.publish(stream, body)
    run_id = (await world.ask("talk", "ann-second", session="s")).output["run_id"]
    await world.js.publish(
        stream, json.dumps({"output": {"run_id": run_id, "reply": "ann-" * 250_000}}).encode()
    )
    await world.drained()
    assert (await world.operate("forget", "s")).output["erased"]["results"] == 3
    await world.drained()
    assert ("ann-" in await everything(shop), len(await desk.stored(world, "results"))) == (False, 152)


async def test_an_audit_stream_that_allows_no_deletion_is_named_and_the_rest_is_erased(shop):
    name = (world := shop.world).env["AW_SERVE_AUDIT_STREAM"]
    await world.js.add_stream(name=name, subjects=[f"{name}.*"], deny_delete=True)
    await world.start()
    await world.ask("payer", "ann-pays", session="s")
    code, said = await world.cli("forget", "s")
    assert (code, f"Not erased: audit, since the stream {name} allows no deletion." in said) == (1, True)
    assert ("ann-" in await everything(shop), [r["kind"] for r in await desk.audit(world)]) == (
        False,
        ["write", "ended"],
    )


async def test_what_the_last_release_left_is_read_exported_and_forgotten_by_user(shop):
    world = shop.world
    old = await world.start(**previous_release(world.folder / "old", "ceb1dea"))
    expired = await world.ask("payer", "ann-long ago", session="s", user_id="ann")
    await world.ask("clerk", "ann-waiting", session="s", user_id="ann")
    await world.drained()
    await old.terminate()
    async with world.redis() as redis:
        await redis.delete(await world.key(f"journal:{expired.output['run_id']}"))
    await world.start()
    console = Console(world)
    async with console.http:
        await console.start()

        async def whole():
            turns = (await console.get("/v1/conversation", "caller", session="s")).json["turns"]
            return len(turns) == 2 and turns

        first, second = await until(whole)
        assert [item["kind"] for item in first["items"]] == ["user", "tool", "agent"]
        assert (first["run_id"], second["state"]) == (expired.output["run_id"], "parked")
        page = (await console.get("/v1/conversation", session="s", limit=1)).json
        assert (await console.get("/v1/conversation", session="s", before=page["before"])).json["turns"] == [
            first
        ]
        lines = (await console.get("/v1/export", "caller", user_id="ann")).text.splitlines()
        assert [json.loads(line)["kind"] for line in lines[:2]] == ["turn", "run"]
        assert [*(await console.post("/v1/forget", {"user_id": "ann"})).json] == ["forgotten", "erased"]
    assert ("ann-" in await everything(shop), [r["kind"] for r in await desk.audit(world)]) == (
        False,
        ["forgotten"],
    )


async def test_a_users_list_outlasts_its_lifetime_while_others_keep_the_session_alive(shop):
    await (world := shop.world).start()
    await world.ask("talk", "ann-once", session="s", user_id="ann")
    async with world.redis() as redis:
        (user,) = await redis.hkeys(users := await world.key("users"))
        await redis.hset(users, user, f"{1:019} 0")
        await redis.delete(await world.key("sessions"))
    await world.ask("summer", "bob-later", session="s", user_id="bob")
    async with world.redis() as redis:
        assert await redis.ttl(f"{world.name}:{{user.{user.decode()}}}:sessions") > 13 * 86_400
    await world.operate("forget", None, user_id="ann")
    assert "ann-once" not in await everything(shop)


async def test_a_shared_sessions_forget_outlasts_a_restored_backup(world, database_url):
    shop = Shop(world, database_url, summer=SUMMER)
    replica = await world.start()
    await world.ask("summer", "bob-one", session="s", user_id="bob")
    await world.ask("summer", "ann-one", session="s", user_id="ann")
    parked = await world.ask("clerk", "ann-waiting", session="s", user_id="ann")
    await shop.recorded()
    backup = await shop.backup()
    await world.resume(parked, approve=True)
    await world.operate("forget", None, user_id="ann")
    await shop.recorded()
    await shop.restore(backup)
    assert ((await world.resume(parked, approve=True)).code, len(world.effects("refund"))) == (
        "invalid_resume",
        1,
    )
    await shop.recorded()
    await replica.terminate()
    await shop.restore(backup)
    assert (await world.cli("setup", "--restored"))[0] == 0
    await world.start()
    assert asked(await world.ask("talk", "bob-two", session="s", user_id="bob")) == ["bob-one", "bob-two"]
    assert "ann-" not in await everything(shop)


async def test_another_users_first_message_outlasts_a_forget_that_finds_it_queued(shop):
    await (world := shop.world).start()
    running = await world.send("clerk", "ann-running", session="s", user_id="ann", find="gate")
    await world.running("find")
    queued = await world.send("talk", "bob-queued", session="s", user_id="bob")

    async def is_known():
        async with world.redis() as redis:
            return await redis.hlen(await world.key("users")) == 2

    await until(is_known)
    await world.operate("forget", None, user_id="ann")
    assert [(await world.answer(each)).code for each in (running, queued)] == ["cancelled", "ok"]


async def test_another_users_dead_letter_is_neither_exported_nor_erased(shop):
    await (world := shop.world).start()
    await world.ask("talk", "ann-hello", session="s", user_id="ann")
    await world.ask(None, "bob-invalid", session="s", user_id="bob")
    await shop.recorded()
    assert "bob-" not in json.dumps(await export(world, "--user", "ann"))
    await world.operate("forget", None, user_id="ann")
    assert len(await world.dead_letters()) == 1


async def test_turns_that_come_while_a_forget_waits_for_a_write_stay_their_users(shop):
    await (world := shop.world).start()
    first, second = sorted("xy", key=lambda name: session_tag("default", "default", name))
    await world.ask("summer", "ann-early", session=second, user_id="ann")
    await world.send("payer", "ann-pays", session=first, user_id="ann", refund="gate")
    await world.running("refund")
    forget = await world.send("-", fields={"operation": "aw.forget"}, user_id="ann")

    async def is_waiting():
        async with world.redis() as redis:
            return await redis.hget(
                f"{world.name}:{{{session_tag('default', 'default', first)}}}", "forgotten"
            )

    await until(is_waiting)
    for user in ("bob", "ann"):
        await world.ask("summer", f"{user}-later", session=second, user_id=user)
    world.open_gate()
    await world.answer(forget)
    turns = (await world.operate("history", second)).output["turns"]
    assert [turn["user"] for turn in turns] == ["bob-later", "ann-later"]
    assert "ann-" not in json.dumps(await export(world, "--user", "bob"))
    await world.operate("forget", None, user_id="ann")
    assert "ann-" not in await everything(shop)


async def test_a_forget_in_a_shared_session_stops_a_turn_in_its_first_model_call(shop):
    await (world := shop.world).start()
    await world.ask("talk", "bob-one", session="s", user_id="bob")
    running = await world.send("payer", "ann-pays", session="s", user_id="ann", model="gate")
    await world.running("model")
    await world.operate("forget", None, user_id="ann")
    assert ((await world.answer(running)).code, world.effects("refund")) == ("cancelled", [])


async def test_a_forget_gets_its_turn_in_a_shared_session_that_is_never_idle(shop):
    await (world := shop.world).start()
    await world.ask("summer", "ann-once", session="s", user_id="ann")

    async def chat():
        while not forget.done():
            assert (await world.ask("summer", "bob-busy", session="s", user_id="bob")).code == "ok"

    await world.ask("summer", "bob-first", session="s", user_id="bob")
    forget = asyncio.create_task(world.operate("forget", None, user_id="ann"))
    await asyncio.gather(chat(), chat(), chat())
    assert (forget.result().output["erased"]["results"], "ann-" in await everything(shop)) == (1, False)


async def test_a_result_that_is_stored_after_its_forget_is_deleted_once_redis_is_back(shop):
    async def results():
        return str([message.data for message in await desk.stored(world, "results")])

    async def is_stored():
        return "ann-" in await results()

    async def is_deleted():
        return not await is_stored()

    async with Proxy((world := shop.world).nats_url) as nats, Proxy(world.redis_url) as redis:
        await world.start(nats=nats.url, redis=redis.url)
        nats.rewrite = {b"HPUB %b-results.results" % world.name.encode(): b"HPUB nowhere"}
        await world.ask("talk", "ann-late", session="s", user_id="ann")
        assert (await world.operate("forget", None, user_id="ann")).output["erased"]["results"] == 0
        redis.close()
        nats.rewrite = {}
        await until(is_stored)
        redis.open = True
        await until(is_deleted)


async def test_a_replica_that_stops_leaves_its_search_of_the_streams_to_another(shop):
    async with Proxy((world := shop.world).nats_url) as nats:
        replica = await world.start(nats=nats.url, drain_seconds=0)
        await world.ask("talk", "ann-one", session="s", user_id="ann")
        await world.drained()
        nats.deaf_after = b"STREAM.INFO.%b-results" % world.name.encode()
        forget = asyncio.create_task(world.operate("forget", None, user_id="ann"))
        await until(lambda: nats.deafened)
        assert await replica.terminate() == 0
    assert replica.logged("dispatch", outcome="put_back")
    await world.start()
    assert ("not_erased" in (await forget).output, "ann-" in await everything(shop)) == (False, False)


async def test_a_second_forget_deletes_what_the_first_had_to_leave(shop):
    await (world := shop.world).start()
    await world.ask("talk", "ann-hello", session="s", user_id="ann")
    await world.resume(await world.ask("clerk", session="s"), approve=True, reason="ann-reason")
    await shop.recorded()
    records, name = await desk.stored(world, "audit"), world.env["AW_SERVE_AUDIT_STREAM"]
    for denies in (True, False):
        await world.js.delete_stream(name)
        await world.js.add_stream(name=name, subjects=[f"{name}.*"], deny_delete=denies)
        for record in records:
            await world.js.publish(record.subject, record.data)
        assert ("not_erased" in (await world.operate("forget", None, user_id="ann")).output) == denies
    assert "ann-" not in await everything(shop)


async def test_a_forget_that_has_erased_only_redis_still_covers_runs_that_reach_the_record_late(
    world, database_url, monkeypatch
):
    shop = Shop(world, database_url)
    replica = await world.start()
    for session, user in (("own", "ann"), ("shared", "ann"), ("shared", "bob")):
        await world.ask("talk", session=session, user_id=user)
    await shop.recorded()
    await replica.terminate()
    await world.start(database_url="")
    await world.operate("forget", None, user_id="ann")
    await world.ask("talk", session="new", user_id="ann")

    own, shared = (session_tag("default", "default", session) for session in ("own", "shared"))
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)
    async with aclosing(open_stores(Settings())) as stores:
        monkeypatch.setattr(stores.record, "sessions_of", AsyncMock(return_value=set()))
        position = (await stores.ledger.status(own)).forgotten
        scope = await scope_of(stores, None, user_of("default", "default", {"user_id": "ann"}), position)
    assert (scope.whole, scope.shared) == ({own}, {shared})


@pytest.mark.parametrize("damaged", ["its history", "its list of records, which a later turn begins again"])
async def test_a_damaged_shared_session_is_named_and_the_rest_is_erased(shop, damaged):
    await (world := shop.world).start()
    for user in ("ann", "bob"):
        await world.ask("summer", "hello", session="s", user_id=user)
    await shop.recorded()
    async with world.redis() as redis:
        if damaged == "its history":
            await redis.lset(await world.key("history"), 0, b"\0 not compressed")
        else:
            await redis.set(await world.key("records"), "?")
            await world.ask("summer", "hello", session="s", user_id="bob")
    await world.ask("talk", "ann-own", session="own", user_id="ann")
    assert [*(await world.operate("forget", None, user_id="ann")).output["not_erased"]] == ["sessions"]
    await world.operate("forget", "s")
    assert "ann-" not in await everything(shop)


async def test_a_forget_that_was_often_put_back_still_outlasts_a_lost_connection(shop):
    replica = await (world := shop.world).start()
    await world.ask("talk", "ann-hello", session="s", user_id="ann")
    await shop.recorded()
    await replica.terminate()
    forget = await world.send("-", fields={"operation": "aw.forget"}, user_id="ann")
    consumer = (await world.js.consumers_info(world.stream))[0].name
    pulls = await world.js.pull_subscribe_bind(consumer, world.stream)
    for _ in range(6):
        await (await pulls.fetch(timeout=10))[0].nak()
    async with Proxy(world.nats_url) as proxy:
        proxy.cut_on = f"STREAM.MSG.DELETE.{world.env['AW_SERVE_RESULTS_STREAM']}".encode()
        await world.start(nats=proxy.url)
        assert ("not_erased" in (await world.answer(forget)).output, proxy.cuts) == (False, 1)
        assert "ann-" not in await everything(shop)
