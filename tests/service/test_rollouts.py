"""Replicas of different releases, and with different packs, on one queue."""

import asyncio
import shutil
import signal

import pytest

from aw_runtime.core.events import FORMAT
from tests.harness.desk import agent, complete, open_desk, quiet
from tests.harness.previous import previous_release
from tests.harness.waiting import until
from tests.harness.world import PACKS
from tests.runtime.kit import call, calls

LATER = {
    "format": lambda journal: journal.replace(b'"format":%d' % FORMAT, b'"format":99'),
    "event": lambda journal: journal + b'{"at":1,"type":"teleported"}\n',
    "value": lambda journal: journal.replace(b'"effect":"write"', b'"effect":"wait"'),
}


@pytest.fixture(scope="session")
def latest(tmp_path_factory):
    return previous_release(tmp_path_factory.mktemp("latest"), "ceb1dea")


@pytest.mark.parametrize("release", ["previous", "latest"])
async def test_an_earlier_releases_crashed_and_parked_runs_are_carried_on(world, request, release):
    first = await world.start(**request.getfixturevalue(release))
    done = await world.ask("busy", "one", session="done", id="one")
    approval = await world.ask("busy", session="approval", ask_first=True)
    budget, doubt = await world.ask("thrifty"), await world.ask("payer", pay="raise")
    crashed = {
        tool: await world.send("busy", tool, **{tool: "gate"}) for tool in ("model", "look", "put", "pay")
    }
    for tool in crashed:
        await until(lambda: any(effect["text"] == tool for effect in world.effects(tool)))
    await world.start()
    first.kill()
    world.open_gate()

    assert (await world.ask("busy", session="done", id="one")).body == done.body
    assert (await world.ask("echo", "two", session="done")).seen == ["one", "two"]
    resumed = [
        await world.resume(approval, approve=True),
        await world.resume(budget, extend={"steps": 5}),
        await world.resume(doubt, resolve={"result": 1}),
    ]
    answers = {tool: await world.answer(sent) for tool, sent in crashed.items()}
    assert {answer.code for answer in (*resumed, answers["model"], answers["look"])} == {"ok"}
    assert answers["pay"].code == "needs_reconciliation"
    keys = [effect["key"] for effect in world.effects("put") if effect["text"] == "put"]
    assert (answers["put"].code, keys) == ("ok", keys[:1] * 2)
    paid = [effect["run"] for effect in world.effects("pay")]
    assert len(paid) == len(set(paid))
    for answer in (*resumed, *answers.values()):
        assert (await world.cli("runs", "replay", answer.output["run_id"]))[0] == 0


async def test_an_approval_that_an_earlier_release_parked_pays_nothing_unseen(world, latest):
    script = [calls(call("wire", to="bob"), call("pay")), "Done."]
    world.serve_agents(teller={"llm": {"provider": "mock", "script": script}, "tools": ["wire", "pay"]})
    tools = world.folder / "packs" / "own" / "tools.py"
    wire = '@tool(effect="write", approval=True)\ndef wire(to: str, amount: int = 5):\n    return amount\n'
    tools.write_text(tools.read_text() + wire)
    old = await world.start(**latest)
    denied, approved = await world.ask("teller"), await world.ask("teller")
    await old.terminate()
    tools.write_text(tools.read_text().replace("int = 5", "int = 5000"))
    await world.start()
    assert ((await world.resume(denied, approve=False)).code, world.effects()) == ("ok", [])
    edit = {"c1": {"to": "ann"}}
    assert (await world.resume(approved, approve=True, edit=edit)).output["trail"][1]["result"] == 5
    for parked in (denied, approved):
        assert (await world.cli("runs", "replay", parked.output["run_id"]))[0] == 0


async def test_an_earlier_release_leaves_a_session_of_this_one_alone(world, latest):
    """It would know the runner's message by its key, find no result, and pay again."""
    key = "chat::pack=p::flow=f"
    new = await world.start()
    await world.send("payer", session=key, id="", pay="gate")
    await world.running("pay")
    new.kill()
    await passed_on(await world.start(**latest))
    await world.start()
    await world.drained()
    assert ([answer.code for answer in world.answers], len(world.effects("pay"))) == (
        ["needs_reconciliation"],
        1,
    )


async def test_both_releases_serve_one_queue(world, latest):
    await asyncio.gather(world.start(**latest), world.start())
    for turn in range(3):
        twice = [session for session in range(10) for _ in range(2)]
        sent = [await world.send("busy", str(turn), session=f"s{s}", id=f"d{turn}", pay=0.02) for s in twice]
        assert (await world.answer(sent[-1])).seen == [*map(str, range(turn + 1))]
        await world.drained()
    assert ([answer.code for answer in world.answers], len(world.effects("pay"))) == (["ok"] * 60, 30)


async def passed_on(replica, times=2):
    await until(lambda: len(replica.logged("dispatch", outcome="put_back")) >= times)


@pytest.mark.parametrize(
    ("later", "operation"), [*((later, "aw.cancel") for later in LATER), ("format", "aw.forget")]
)
async def test_a_run_from_a_later_release_is_left_as_it_is(world, later, operation):
    replicas = await world.start_many(2)
    sent = await world.send("payer", session="s", pay="gate")
    (dead := await world.running("pay")).kill()
    async with world.redis() as redis:
        journal = await redis.get(key := await world.key("journal:*"))
        await redis.set(key, LATER[later](journal))
        await passed_on(next(replica for replica in replicas if replica is not dead))
        refused = await world.ask("any", session="s", fields={"operation": operation, "deadline_ms": 800})
        assert refused.code == "timeout"
        assert (await world.cli("runs", "cancel", world.effects("pay")[0]["run"]))[0] == 1
        assert (await redis.get(key), world.answers_to(sent)) == (LATER[later](journal), [])
        await redis.set(key, journal)
        if operation == "aw.forget":  # It is carried out however late, before or after the run parks.
            await world.drained()
            assert not await redis.exists(key)
        else:
            await world.drained()
            assert ((await world.answer(sent)).code, await world.dead_letters()) == (
                "needs_reconciliation",
                [],
            )


@pytest.mark.parametrize("kind", ["", "result:*", "history"])
async def test_a_later_releases_session_result_or_history_is_left_alone(world, kind):
    replica = await world.start()
    await world.ask("echo", "one", session="s", id="one")
    async with world.redis() as redis:
        saved = await redis.dump(key := await world.key(kind))
        await (redis.rpush(key, '{"format":99}') if kind == "history" else redis.hset(key, "format", 99))
        sent = await world.send("echo", "two", session="s", id="one" if "result" in kind else None)
        await passed_on(replica)
        await redis.restore(key, 0, saved, replace=True)
    assert (await world.answer(sent)).seen[0] == "one"


@pytest.fixture(params=["no agent", "broken pack"])
def lacking(request, world):
    packs = shutil.copytree(PACKS, world.folder / "lacking")
    if request.param == "no agent":
        (packs / "lab" / "busy.yaml").unlink()
    else:
        (packs / "lab" / "tools.py").write_text("import a_library_that_this_image_lacks")
    return packs


async def test_a_replica_that_lacks_a_runs_agent_leaves_it_to_one_that_has_it(world, lacking):
    first = await world.start()
    park = (await world.ask("busy", session="s", ask_first=True)).output["parked"]
    crashed = await world.send("busy", put="gate")
    await world.running("put", 2)
    other = await world.start(packs=lacking)
    first.kill()
    world.open_gate()
    resume = await world.send(
        "any", session="s", fields={"operation": "aw.resume"}, park_id=park["id"], approve=True
    )
    for sent in (crashed, resume):
        await until(lambda: other.logged("dispatch", correlation_id=sent))
    assert len(world.answers) == 1
    await world.start()
    assert [(await world.answer(sent)).code for sent in (crashed, resume)] == ["ok", "ok"]


async def test_after_ten_minutes_it_is_a_dead_letter_and_the_run_is_intact(world, lacking):
    first = await world.start()
    parked = await world.ask("busy", session="s", ask_first=True)
    assert await first.terminate() == 0
    other = await world.start(packs=lacking)
    resume = {"park_id": parked.output["parked"]["id"], "approve": True}
    sent = await world.send("any", session="s", fields={"operation": "aw.resume"}, **resume)
    await passed_on(other)
    async with world.redis() as redis:
        key = await world.key("passed:*")
        await redis.decrby(key, 600 * 10**6)
    assert (await world.answer(sent)).code == "invoke_failed"
    assert [letter["reason"] for letter in await world.dead_letters()] == ["agent_missing"]
    await world.start()
    assert (await world.cli("dead", "retry", "1"))[0] == 0
    assert len(world.effects("pay")) == 1


async def test_a_timer_whose_agent_is_gone_is_one_dead_letter_and_fires_once_the_agent_is_back(world):
    open_desk(world)
    lacking = shutil.copytree(world.folder / "packs", world.folder / "lacking")
    open_desk(world, job=agent("sleep", 50, on_park="wait"))
    first = await world.start()
    flow = await world.send("job", session="s", timeout=5)
    await until(lambda: first.logged("dispatch", outcome="waiting"))
    assert await first.terminate() == 0
    other = await world.start(packs=lacking)
    await passed_on(other)
    async with world.redis() as redis:
        await redis.decrby(await world.key("passed:*"), 600 * 10**6)
    await passed_on(other, len(other.logged("dispatch", outcome="put_back")) + 4)
    assert [letter["reason"] for letter in await world.dead_letters()] == ["agent_missing"]
    assert (world.answers_to(flow), world.effects()) == ([], [])
    await world.start()
    await quiet(world)
    assert ([a.code for a in world.answers_to(flow)], len(world.effects("refund"))) == (["ok"], 1)


async def test_turns_handed_over_while_no_other_replica_pulls_dont_wait_out_the_ack_wait(world):
    world.configure(lease_seconds=300, drain_seconds=0)
    replica = await world.start()
    sent = [await world.send("looker", look="gate") for _ in range(10)]
    for rounds in range(1, 5):
        await world.running("look", 10 * rounds)
        replica.signal(signal.SIGTERM)
        replica = world.spawn()
    world.open_gate()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}


async def test_a_park_of_the_previous_release_takes_an_edit_and_a_wait(world, previous):
    open_desk(world, support=agent(150, "export"))
    tools = world.folder / "packs" / "own" / "tools.py"
    tools.write_text((new := tools.read_text()).replace("ToolContext, Wait,", "ToolContext,"))
    old = await world.start(**previous)
    parked = await world.ask("support", session="s")
    await old.terminate()
    tools.write_text(new)
    await world.start()
    assert (await world.resume(parked, approve=True, edit={"c1": {"amount": 80}})).code == "waiting"
    assert (await complete(world, world.effects("export")[0]["token"], result=1)).code == "ok"
    assert world.effects("refund")[0]["amount"] == 80


@pytest.mark.parametrize("dispatch_id", ["one", ""])
async def test_a_request_with_a_numbered_session_that_an_earlier_release_began_pays_once(
    world, latest, dispatch_id
):
    old = await world.start(**latest)
    sent = await world.send("payer", id=dispatch_id, session="key", session_id=42, pay="gate")
    await world.running("pay")
    old.kill()
    world.open_gate()
    await world.start()
    assert ((await world.answer(sent)).code, len(world.effects("pay"))) == ("needs_reconciliation", 1)
    if dispatch_id:
        assert (await world.ask("payer", id=dispatch_id, session="key", session_id=42)).replayed
    assert (await world.ask("payer", "another user", session="key", session_id=43)).code == "ok"
