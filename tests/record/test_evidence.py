"""Which version answered, what its model was given, which requests were refused, and what each user cost."""

import json
import signal

import pytest

from aw_serve.packs.folder import read_packs
from aw_serve.packs.versions import set_versions
from tests.harness.desk import agent, open_desk
from tests.harness.waiting import until

PACK = {
    "a.yaml": "llm: {provider: mock, script: [Hi]}\nhandoffs: [b]\nknowledge: true\n",
    "b.yaml": "llm: {provider: mock, script: [Hi]}\n",
    "c.yaml": "llm: {provider: mock, script: [Hi]}\n",
    "tools.py": "",
    "knowledge/a.md": "A passage.",
}


@pytest.mark.parametrize(
    ("name", "added", "changes"),
    [
        ("a.yaml", "system_prompt: Be brief.", True),
        ("b.yaml", "system_prompt: Be brief.", True),
        ("tools.py", "x = 1", True),
        ("knowledge/a.md", " More.", True),
        ("knowledge/b.md", "Another.", True),
        ("a.yaml", "# A comment", False),
        ("c.yaml", "system_prompt: Be brief.", False),
        ("notes.txt", "Nothing reads this.", False),
    ],
)
def test_a_version_changes_with_whatever_decides_the_agents_answers(tmp_path, name, added, changes):
    def version(folder, files):
        (folder / "knowledge").mkdir(parents=True)
        for path, text in files.items():
            (folder / path).write_text(text)
        set_versions(pack := read_packs(folder)[0])
        assert not pack.faults
        return pack.listings[0].version

    edited = PACK | {name: PACK.get(name, "") + added}
    assert (version(tmp_path / "before", PACK) != version(tmp_path / "after", edited)) == changes


async def test_a_run_that_is_resumed_under_another_version_has_both(shop, console):
    world = shop.world
    parked = await world.ask("clerk", session="s")
    (world.folder / "packs" / "own" / "more.py").write_text("x = 1")
    world.replicas[0].signal(signal.SIGHUP)
    await until(lambda: world.replicas[0].logged("reloaded"))
    done, later = (await world.resume(parked, approve=True)).output, (await world.ask("clerk")).output
    old, new = parked.output["version"], later["version"]
    assert (old != new, done["version"], done["versions"], "versions" in later) == (
        True,
        new,
        [old, new],
        False,
    )
    await shop.recorded()
    assert [run["versions"] for run in await console.runs(1, version=old)] == [[old, new]]
    assert len(json.loads((await world.cli("runs", "list", "--version", new, "--json"))[1])) == 2


async def test_a_prompt_is_read_from_the_database_alone(shop, console):
    world = shop.world
    await world.ask("talk", "one", session="s")
    answer = await world.ask("lead", "two \x1b[2J", session="s")
    await world.ask("talk", "three", session="s")
    await shop.flush()
    path = f"/v1/runs/{(run_id := answer.output['run_id'])}/prompts"
    first, second = [(await console.get(f"{path}/{step}", "caller")).json for step in (1, 2)]
    shown = [f"{message['role']}: {message['content']}" for message in second["messages"]]
    assert ([line for line in shown if '{"asked"' not in line], len(first["messages"])) == (answer.seen, 3)
    assert [tool["name"] for tool in second["tools"]] == ["find", "refund", "export", "sleep"]
    assert json.loads((await world.cli("runs", "prompt", run_id, "--step", "1", "--json"))[1]) == first
    text = (await world.cli("runs", "prompt", run_id))[1]
    assert ("Model call 2 of 2" in text, "find({})" in text, "\x1b" in text) == (True, True, False)
    assert "has made 2 model calls" in (await console.get(f"{path}/3")).text
    shop.rows("DELETE FROM turns")
    assert "no longer kept" in (await console.get(f"{path}/1")).text


async def test_requests_that_were_refused_before_any_run_are_found(shop, console):
    world = shop.world
    await world.ask("nobody", "Is anyone there?", session="s", user_id="ann")
    await world.ask(None, "No target.", session="s")
    await world.ask("talk", "Hello.", session="s")
    await world.ask("talk", "Whose is this?", tenant="not a tenant")
    await world.operate("resume", "s", park_id="none", approve=True)
    await shop.recorded()
    (found,) = await console.runs(1, outcome="agent_not_found", q="anyone", user_id="ann", agent="nobody")
    assert (found["status"], len(await console.runs(2, outcome="failed")), len(await console.runs(3))) == (
        "agent_not_found",
        2,
        3,
    )
    turns = (await console.get("/v1/conversation", session="s")).json["turns"]
    assert [(turn["items"][0]["text"], turn["items"][-1].get("code")) for turn in turns] == [
        ("Is anyone there?", "agent_not_found"),
        ("No target.", "invalid_request"),
        ("Hello.", None),
    ]
    for command in ("show", "replay"):
        assert (await world.cli("runs", command, found["run_id"]))[0] == 0
    assert "agent_not_found" in (await console.get(f"/runs/{found['run_id']}")).text
    assert "Is anyone there?" not in await world.stored_text()


async def test_redaction_covers_refusals_and_a_redacted_id_still_finds_its_user(shop, console):
    world = shop.world
    await world.replicas[0].terminate()
    open_desk(world, discreet=agent(redact=["email"]))
    await world.start()
    for target in ("nobody", "discreet"):
        await world.ask(target, "I am ann@example.com", user_id="ann@example.com")
    await shop.recorded()
    runs = await console.runs(2, user_id="ann@example.com", q="I am")
    assert not any(["example.com" in (await console.get(f"/v1/runs/{run['run_id']}")).text for run in runs])


async def test_usage_by_user(shop, console):
    world = shop.world
    for more in ({"user_id": "ann"}, {"user_id": "ann"}, {"user_id": "ann", "tenant": "acme"}, {}):
        await world.ask("lead" if more else "talk", **more)
    await world.ask("nobody", user_id="bob")
    await shop.recorded()
    rows = json.loads((await world.cli("usage", "--by", "user", "--json"))[1])
    assert [(row["user"], row["tenant"], row["turns"], row["tokens_in"]) for row in rows] == [
        ("ann", "default", 2, 40),
        ("ann", "acme", 1, 20),
        (None, "default", 1, 10),
    ]
    assert (await console.get("/v1/usage", "acme", by="user")).json == rows[1:2]
    assert "(none)" in (await world.cli("usage", "--by", "user"))[1]
    assert "set AW_SERVE_DATABASE_URL" in (await world.cli("usage", "--by", "user", database_url=""))[1]


@pytest.mark.parametrize(("settings", "days"), [({}, 7), ({"result_ttl_seconds": 86_400}, 1)])
async def test_with_no_database_a_run_lasts_as_a_session_does_and_so_does_its_payment(world, settings, days):
    open_desk(world, payer=agent(50))
    await world.start(**settings)
    paid = await world.ask("payer", session="s", id="order-1")
    async with world.redis() as redis:
        journal, result = await world.key("journal:*"), await world.key("result:*")
        assert [round(await redis.ttl(key) / 86_400) for key in (journal, result)] == [days, 1]
        await redis.delete(result)
        assert (await world.ask("payer", session="s", id="order-1")).body == paid.body
        await redis.delete(journal)
        assert (
            "has run before" in (await world.ask("payer", session="s", id="order-1")).body["error"]["message"]
        )
    assert len(world.effects("refund")) == 1
