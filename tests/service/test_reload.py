"""Reloading packs."""

import json
import re
import signal

import pytest

from aw_serve.local_servers import ports_for
from tests.harness.desk import agent, open_desk
from tests.harness.replica import Replica
from tests.harness.waiting import until

REFUSED = "a pack wasn't reloaded, so its last good version stays"
VERSIONED = """
from contextlib import asynccontextmanager


@asynccontextmanager
async def lifespan():
    yield
    (LAB / "closed-VERSION").touch()


@tool(effect="read")
async def version():
    return "VERSION"
"""


def release(world, version, **more):
    lead = agent("find", "ask_aide") | {"middleware": []}
    open_desk(world, lead=lead, aide=agent("version", tools=["version"], middleware=[]), **more)
    with (world.folder / "packs" / "own" / "tools.py").open("a") as tools:
        tools.write(VERSIONED.replace("VERSION", version))


def version_in(answer):
    return next(entry["result"] for entry in answer.output["trail"] if entry.get("name") == "version")


async def reloaded(replica, event="reloaded"):
    count = len(replica.logged(event))
    replica.signal(signal.SIGHUP)
    await until(lambda: len(replica.logged(event)) > count)


@pytest.mark.parametrize("setup", [{}, {"jetstream": "off", "redis": ""}], ids=["default", "core and memory"])
async def test_a_running_turn_ends_on_the_old_pack_which_is_then_closed(world, setup):
    release(world, "one")
    replica = await world.start(**setup)
    running = await world.send("lead", find="gate")
    await world.running("find")
    release(world, "two")
    await reloaded(replica)
    assert (version_in(await world.ask("lead")), (world.folder / "closed-one").exists()) == ("two", False)
    world.open_gate()
    assert version_in(await world.answer(running)) == "one"
    await until((world.folder / "closed-one").exists)
    assert not (world.folder / "closed-two").exists()
    assert (await replica.terminate(), (world.folder / "closed-two").exists()) == (0, True)


async def test_a_request_that_waited_through_a_reload_runs_on_the_new_pack(world):
    release(world, "one")
    replica = await world.start()
    await world.send("lead", session="s", find="gate")
    await world.running("find")
    waiting = await world.send("lead", session="s")
    await replica.reaches("aw_waiting", 1)
    release(world, "two")
    await reloaded(replica)
    world.open_gate()
    assert version_in(await world.answer(waiting)) == "two"


async def test_a_bad_edit_leaves_the_old_pack_serving_and_is_shown(world):
    release(world, "one", clerk=agent(150))
    replica, pack = await world.start(), world.folder / "packs" / "own"
    parked = await world.ask("clerk", session="s")
    (rival := world.folder / "packs" / "another").mkdir()
    edits = {
        pack / "lead.json": ("{", "not valid JSON"),
        pack / "tools.py": ("1 / 0", "ZeroDivisionError"),
        rival / "lead.json": (
            json.dumps({"llm": {"provider": "mock", "script": ["Mine."]}}),
            "has the id `lead` too",
        ),
    }
    for path, (text, fault) in edits.items():
        path.write_text(text)
        await reloaded(replica, REFUSED)
        assert fault in replica.logged(REFUSED)[-1]["error"]
        assert (version_in(await world.ask("lead")), await replica.is_ready()) == ("one", True)
        path.unlink()
        release(world, "one")
    code, status = await world.cli("status")
    assert (code, bool(re.search("Not reloaded .* has the id `lead` too", status))) == (0, True)

    release(world, "two")
    await reloaded(replica)
    assert "Not reloaded" not in (await world.cli("status"))[1]
    assert ((await world.resume(parked, approve=True)).code, len(world.effects("refund"))) == ("ok", 1)


async def test_no_agent_is_lost_or_replaced_while_a_pack_is_refused(world):
    def say(path, text):
        (path := world.folder / "packs" / path).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"llm": {"provider": "mock", "script": [text]}}))
        return path

    async def replies():
        return [(await world.ask(name)).output["reply"] for name in "abc"]

    _, moving, last = say("own/a.json", "A"), say("own/b.json", "B"), say("z/c.json", "C")
    replica = await world.start(packs=world.folder / "packs")
    moving.rename(last.with_name("b.json"))
    last.with_name("tools.py").write_text("1 / 0")
    await reloaded(replica, REFUSED)
    assert await replies() == ["A", "B", "C"]
    last.with_name("tools.py").unlink()
    await reloaded(replica)

    for path, text in (("another/a.json", "Rival"), ("own/a.json", "A2"), ("z/c.json", "C2")):
        say(path, text)
    await reloaded(replica, REFUSED)
    assert await replies() == ["A", "B", "C2"]


async def test_a_replaced_packs_memory_is_freed(world):
    release(world, "one")
    with (world.folder / "packs" / "own" / "tools.py").open("a") as tools:
        tools.write("import weakref\nclass Big: ...\nweakref.finalize(BIG := Big(), (LAB / 'freed').touch)")
    replica = await world.start()
    await world.ask("lead")
    release(world, "two")
    await reloaded(replica)
    await until((world.folder / "freed").exists)


async def test_with_reload_on_a_replica_follows_changes_to_agents_documents_and_packs(world):
    open_desk(world, reader=agent(knowledge={"path": "help"}))
    (help := world.folder / "packs" / "own" / "help").mkdir()
    (help / "a.md").write_text("Apples are red.")
    replica = await world.start(reload="on")

    async def sources():
        return [found["source"] for found in (await world.ask("reader", "bananas")).output["sources"]]

    async def has(name):
        return (await world.ask(name)).code == "ok"

    assert await sources() == []
    (help / "b.md").write_text("Bananas are yellow.")
    assert await until(sources) == ["b.md"]
    (other := world.folder / "packs" / "other").mkdir()
    (other / "new.yaml").write_text("llm: {provider: mock, script: [Hello.]}")
    await until(lambda: has("new"))
    (other / "new.yaml").unlink()
    await until(lambda: len(replica.logged("reloaded")) == 3)
    assert [line["packs"] for line in replica.logged("reloaded")] == [["own"], ["other"], ["other"]]
    assert not await has("new")


async def test_dev_reloads_and_keeps_its_ports(tmp_path):
    (packs := tmp_path / "packs").mkdir()
    addresses = []
    for number in range(2):
        (packs / "a.yaml").write_text("llm: {provider: mock, script: [One.]}")
        dev = Replica({}, tmp_path / f"{number}.log", args=["dev", "--packs", str(packs)])
        try:
            await until(lambda: dev.logged("console listening"))
            addresses.append(re.findall(r"(?:nats|redis|http)://[\d.:]+", dev.text))
            with ports_for(packs, 3) as others:
                assert not any(f":{port}" in dev.text for port in others)
            (packs / "a.yaml").write_text("llm: {provider: mock, script: [Two.]}")
            await until(lambda: dev.logged("reloaded"))
        finally:
            assert await dev.terminate() == 0
    assert (len(addresses[0]), addresses[0]) == (3, addresses[1])
