import json
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from aw_ledger.packing import expand
from aw_serve.local_servers import free_port, is_listening
from tests.harness import desk
from tests.harness.replica import AW_SERVE, Replica
from tests.harness.waiting import until

EXAMPLES = Path(__file__).parents[2] / "examples"
ESCAPES = "\x1b[2J\x9b\r\u202e[bold]"


async def test_the_call_and_chat_commands_print_replies(world):
    await world.start()
    assert await world.cli("call", "plain", "hi") == (0, "It is all done.\n[look]\n")
    assert await world.cli("call", "nobody", "hi") == (
        1,
        "agent_not_found: There is no agent called 'nobody'.\n",
    )
    code, said = await world.cli("chat", "echo", "--session", "s", "--tenant", "acme", stdin="one\n\ntwo\n")
    assert (code, '["one", "two"]' in said) == (0, True)
    said = (await world.cli("call", "echo", "three", "--session", "s", "--tenant", "acme", "--json"))[1]
    assert json.loads(json.loads(said)["output"]["reply"])["asked"] == ["one", "two", "three"]
    code, said = await world.cli("chat", "thrifty", stdin="go\nwhat?\ny\n")
    assert (code, "Allow 1 more? [y/N]" in said, '["go"]' in said) == (0, True, True)


@pytest.mark.parametrize(("answer", "tools"), [("y", "[find_order]\n[refund]"), ("", "[find_order]")])
async def test_chat_asks_at_an_approval(world, answer, tools):
    await world.start(packs=EXAMPLES / "packs")
    code, said = await world.cli("chat", "support", stdin=f"refund please\n{answer}\n")
    assert (code, 'refund({"order_id": "A-1001", "amount": 120})\nApprove?' in said) == (0, True)
    assert "\n".join(re.findall(r"\[(?:find_order|refund)\]", said)) == tools


async def test_the_runs_commands_take_a_run_from_its_park_to_its_end(world):
    await world.start()
    await world.ask("echo", session="other", headers={"Greentic-Tenant": "acme"})
    parked = await world.ask("payer", ESCAPES, session="s\x1b[0m", ask_first=True, pay="raise")
    run_id = parked.output["run_id"]

    async def listed(*options):
        return [row["agent"] for row in json.loads((await world.cli("runs", "list", "--json", *options))[1])]

    async def both_listed():
        return len(await listed()) == 2

    assert await listed("--parked") == ["payer"]
    await until(both_listed)
    assert (await listed(), await listed("--tenant", "acme"), await listed("--session", "other")) == (
        ["payer", "echo"],
        ["echo"],
        ["echo"],
    )
    assert json.loads((await world.cli("status", "--json"))[1])["parked"] == 1
    cut, whole = [(await world.cli("runs", "list", "--limit", limit))[1] for limit in "12"]
    assert ("echo" in cut, "Raise --limit" in cut, "echo" in whole, "--limit" in whole) == (
        False,
        True,
        True,
        False,
    )

    shown = (await world.cli("runs", "show", run_id))[1]
    assert "30 tokens in, 3 out" in shown
    assert not re.search("[\x1b\x9b\r\u202e]", shown + (await world.cli("runs", "list"))[1])
    approve = shlex.split(next(line for line in shown.splitlines() if "--approve" in line))[1:]
    code, said = await world.cli(*approve)
    assert (code, "needs_reconciliation" in said) == (1, True)
    assert "use --result or --retry" in (await world.cli(*approve))[1]
    assert "invalid_resume" in (await world.cli(*approve[:-1], "--retry"))[1]
    assert world.effects("pay")[0]["key"] in (await world.cli("runs", "show", run_id))[1]
    happened = shlex.split(next(line for line in said.splitlines() if "--result" in line))[1:]
    assert (await world.cli(*happened))[0] == 0
    assert (await listed("--parked"), len(world.effects("pay"))) == ([], 1)

    assert (await world.cli("runs", "replay", run_id))[0] == 0
    async with world.redis() as redis:
        (key,) = await redis.keys(f"{world.name}:*:journal:{run_id}")
        await redis.set(
            key, expand(await redis.get(key)).replace(b'"needs_approval":true', b'"needs_approval":false')
        )
    code, said = await world.cli("runs", "replay", run_id)
    assert (code, said.startswith("Diverged: event 4 is a park for approval_required")) == (1, True)


async def test_runs_cancel_needs_no_replica(world):
    replica = await world.start()
    run_id = (await world.ask("thrifty")).output["run_id"]
    replica.kill()
    assert await world.cli("runs", "cancel", run_id) == (0, "Cancelled.\n")
    assert await world.cli("runs", "cancel", run_id) == (1, "Not cancelled: its status is cancelled.\n")
    assert "Status   cancelled" in (await world.cli("runs", "show", run_id))[1]
    assert "there is no journal" in (await world.cli("runs", "show", "nope"))[1]


async def test_the_status_dead_and_forget_commands_show_and_erase_letters(world):
    assert "run `aw-serve setup`" in (await world.cli("status"))[1]
    assert (await world.cli("setup"))[0] == 0
    await world.send("payer", session="a", fields={"deadline_ms": 2000})
    await world.send(None, ESCAPES, session="b")
    await world.nc.publish(f"{world.root}.request.v1", b"\xff\x1b[2J")

    async def overdue():
        found = json.loads((await world.cli("status", "--json"))[1])
        return (found["waiting"], found["pulls"]) == (3, 0) and found["oldest_seconds"] > 2

    await until(overdue)
    await world.start(warm="*")
    await world.drained()
    said = (await world.cli("status"))[1]
    assert all(part in said for part in ("0 waiting", "1 expired", "2 invalid_request"))
    numbers = {letter["session_id"][0:2]: str(letter["number"]) for letter in await world.dead_letters()}
    shown = (await world.cli("dead", "show", numbers["ag"]))[1]
    assert shown.endswith("\\xff\\x1b[2J\n")

    assert (await world.cli("dead", "retry", numbers["a"]))[0] == 0
    assert len(world.effects("pay")) == 1
    assert await world.cli("forget", "b") == (0, "Forgotten. Dead letters erased: 1.\n")
    code, said = await world.cli("forget", "a", "--tenant", "other")
    assert (code, "nothing is stored for that session in tenant other" in said) == (1, True)
    assert await world.cli("forget", "a") == (0, "Forgotten. Sessions erased: 1. Runs erased: 1.\n")
    assert len(await world.dead_letters()) == 1


@pytest.mark.parametrize("command", ["setup", "dead list", "runs list", "forget s", "call a b"])
async def test_a_command_reports_an_unreachable_server_in_one_line(world, command):
    nowhere = f"me:hunter2@127.0.0.1:{free_port()}"
    code, said = await world.cli(*command.split(), nats=f"nats://{nowhere}", redis=f"redis://{nowhere}")
    assert (code, said.count("\n"), said.startswith("aw-serve: can't"), "hunter2" in said) == (
        1,
        1,
        True,
        False,
    )


async def test_check_lists_agents_and_faults_with_no_server_key_or_lifespan(world):
    for name, agent, tools in (
        ("good", "llm: {provider: openai, model: gpt-4o-mini}", "def lifespan(): raise SystemExit"),
        ("bad", "llm: {provider: mock, script: [{}]}", "import policy"),
        ("extra", "llm: {provider: groq, model: m}", ""),
    ):
        (pack := world.folder / "packs" / name).mkdir(parents=True)
        for file, content in ((f"{name}.yaml", agent), ("tools.py", tools), ("policy.py", "")):
            (pack / file).write_text(content)
    code, said = await world.cli("check", packs=pack.parent, nats="", redis="")
    assert code == 1
    assert all(
        part in said
        for part in ("ok     good: openai gpt-4o-mini", "`from . import policy`", "pydantic-ai-slim[groq]")
    )
    assert (await world.cli("check", "--packs", str(EXAMPLES / "packs")))[0] == 0


async def test_dev_serves_the_examples_until_it_is_stopped(world):
    elsewhere = {"GREENTIC_EVENTS_NATS_URL": f"nats://127.0.0.1:{free_port()}", "PYTHONUNBUFFERED": "1"}
    dev = Replica(elsewhere, world.folder / "dev.log", [AW_SERVE, "dev", "--packs", str(EXAMPLES / "packs")])
    try:
        exported = (await until(lambda: re.search("export (.*)\n", dev.text)))[1]
        assert '"reply": "The answer is 4."' in dev.text
        world.env = dict(pair.split("=") for pair in exported.split())
        assert '"timezone": "Europe/Oslo"' in (await world.cli("call", "clock", "time?", "--json"))[1]
        caller = [sys.executable, str(EXAMPLES / "plain_caller.py"), "support", " "]
        plain = Replica(world.env, world.folder / "caller.log", caller)
        assert (await plain.exited(), plain.text) == (0, "Hello! Which order can I help with?\n")
    finally:
        dev.signal(signal.SIGINT)
    assert await dev.exited() == 0
    assert "can't reach NATS" in (await world.cli("setup"))[1]


async def test_a_dev_that_is_killed_leaves_no_server_and_no_data(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    env = {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
    dev = Replica(env, tmp_path / "dev.log", [AW_SERVE, "dev", "--no-sample"])
    try:
        exported = (await until(lambda: re.search("export (.*)\n", dev.text)))[1]
        assert any(scratch.iterdir())
    finally:
        dev.kill()

    ports = [int(port) for port in re.findall(r":(\d+)", exported)]
    assert len(ports) == 2
    await until(lambda: not any(map(is_listening, ports)) and not any(scratch.iterdir()))


async def test_a_retry_that_seemed_to_fail_isnt_run_twice(world):
    await world.cli("setup")
    await world.send("payer", fields={"deadline_ms": 0})
    replica = await world.start()
    await world.drained()
    await replica.terminate()
    assert "it may yet run" in (await world.cli("dead", "retry", "1", "--timeout", "0.5"))[1]
    await world.start()
    assert ((await world.cli("dead", "retry", "1"))[0], len(world.effects("pay"))) == (0, 1)


def test_a_free_port_is_not_handed_out_twice():
    assert len({free_port() for _ in range(1000)}) == 1000


@pytest.mark.parametrize("step", ["export", "sleep"], ids=["in doubt", "waiting"])
async def test_call_says_where_to_look_when_a_call_has_parked_its_run(world, step):
    desk.open_desk(world, job=desk.agent(step))
    tools = world.folder / "packs" / "own" / "tools.py"
    tools.write_text(tools.read_text().replace('await act("export", ctx)', "forgotten_import"))
    await world.start()
    command = re.search("See: aw-serve (.*)", (await world.cli("call", "job", "hi"))[1])[1]
    assert ("NameError" in (await world.cli(*command.split()))[1]) == (step == "export")


async def test_the_commands_report_a_failed_call_and_a_pack_that_will_not_load(world):
    script = [{"tool_calls": [{"name": "missing"}]}, "Done."]
    world.serve_agents(clumsy={"llm": {"provider": "mock", "script": script}})
    (keyless := world.folder / "packs" / "keyless").mkdir()
    (keyless / "real.yaml").write_text("llm: {provider: openai, model: gpt-4o-mini}")
    await world.start()
    said = (await world.cli("call", "clumsy", "hi"))[1]
    assert "[missing failed]" in said
    assert "missing" in (await world.cli(*said.partition("See: aw-serve ")[2].split()))[1]
    assert (await world.ask("real")).code == "invoke_failed"
    assert re.search(r"Won't load .*OPENAI_API_KEY", (await world.cli("status"))[1])
