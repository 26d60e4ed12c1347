"""With `redact`, nothing of ours has what was redacted."""

import json
from base64 import b64decode

import pytest

from aw_mock import FakeProvider
from tests.harness import desk
from tests.harness.waiting import until

CARD, EMAIL, KEY, ACCOUNT = "4111 1111 1111 1111", "ann@example.com", "sk-proj-" + "a1B2" * 8, "ACC-77"
SECRETS = f"{CARD}, {EMAIL}, {KEY}"
TOOLS = f"""
import asyncio
from aw_runtime import ToolContext, Wait, tool

@tool(effect="read")
def customer():
    return {{"has": {SECRETS!r}, "order": "A-1001"}}

@tool(effect="write", approval=True)
def export(ctx: ToolContext):
    open(ctx.input["file"], "w").write(ctx.wait_token)
    return Wait(timeout=600)

@tool(effect="read")
def broken():
    raise KeyError({SECRETS!r})

failures = [ConnectionError()]

async def remote(text):
    if text == "fails once" and failures:
        raise failures.pop()
    if text == "hangs":
        await asyncio.Event().wait()

def mask_account(text):
    return text.replace("{ACCOUNT}", "[account]")
"""
KINDS = ["card", "email", "secret"]


def serve(world, **agents):
    desk.open_desk(world, **agents)
    for name in ("talk", "finder"):
        (world.folder / "packs" / "own" / f"{name}.json").unlink()
    (world.folder / "packs" / "own" / "tools.py").write_text(TOOLS)


def leaked(text):
    return [secret for secret in ("1111 1111", "example.com", "a1B2", ACCOUNT) if secret in text]


async def letters(world):
    last = (await world.js.stream_info(name := f"{world.stream}-dead")).state.last_seq
    return [(await world.js.get_msg(name, number)).data for number in range(1, last + 1)]


@pytest.mark.parametrize("provider", ["openai", "anthropic", "openai-responses"])
async def test_redacted_text_is_in_no_file_log_span_stream_request_or_event(own_world, spans_of, provider):
    world, events = own_world, []
    looks = {
        "text": f"For {SECRETS}:",
        "tool_calls": [{"name": name} for name in ("customer", "broken", "export")],
    }
    script = [
        looks | {"reasoning": SECRETS if provider == "openai" else "Hm."},
        f"It is {SECRETS} for A-1001.",
    ]
    with FakeProvider(script, quirks=["trickle"]) as fake:
        llm = {"provider": provider, "model": "any", "base_url": fake.url + "/v1" * (provider != "anthropic")}
        tools = ["customer", "broken", "export"]
        serve(world, clerk={"llm": llm, "tools": tools, "redact": KINDS, "memory": {"long_term": True}})
        spans = spans_of(world)
        replica = await world.start(log_level="debug")
        async with world.client() as client:
            given = {
                "user_id": EMAIL,
                "form": [{"paid": SECRETS}],
                "file": str(token := world.folder / "token"),
            }
            parked = await client.call("clerk", SECRETS, session="s", input=given, on_event=events.append)
            waiting = await client.resume(
                "s", parked.parked.id, approve=True, reason=SECRETS, on_event=events.append
            )
            done = await client.complete(token.read_text(), {"sent": SECRETS}, on_event=events.append)
            history = await client.history("s")
    reply = "It is [REDACTED_CARD], [REDACTED_EMAIL], [REDACTED_SECRET] for A-1001."
    deltas = [event.text for event in events if event.text]
    assert (done.reply, "".join(deltas).endswith(reply), len(deltas) > 2) == (reply, True, True)
    await desk.quiet(world)
    assert await replica.terminate() == 0
    files = [path.read_bytes() for path in world.folder.rglob("*.aof")]
    streams = [message.data for name in ("results", "audit") for message in await desk.stored(world, name)]
    places = [files, streams, replica.text, spans, fake.requests, deltas, parked, waiting, done, history]
    assert all(places) and b"A-1001" in b"".join(files)
    assert [leaked(str(place)) for place in places] == [[]] * len(places)


async def test_a_dead_letter_is_redacted_and_then_cant_be_retried(world):
    mock = {"provider": "mock", "script": ["ok"]}
    serve(world, clerk={"llm": mock, "redact": [*KINDS, "mask_account"]}, plain={"llm": mock})
    await world.start()
    late = {"deadline_ms": 0}
    await world.send("clerk", f"{SECRETS} {ACCOUNT}", fields=late, user_id=EMAIL)
    await world.send("clerk", SECRETS, fields={"mode": "odd"})
    await world.send("-", session="s", fields=late | {"operation": "aw.resume"}, reason=SECRETS)
    await world.nc.publish(f"{world.root}.request.v1", f"not JSON: {SECRETS} {ACCOUNT}".encode())
    await world.send("clerk", "Nothing to hide", fields=late, user_id=42)
    await world.send("plain", EMAIL, fields=late)
    await until(lambda: len(world.replicas[0].logged("dispatch")) == 6)
    await world.drained()
    kept = await letters(world)
    assert sorted(len(leaked(str(letter))) for letter in kept) == [0] * 5 + [1]
    assert any(letter.endswith(b'"user_id": 42}, "deadline_ms": 0}') for letter in kept)
    assert leaked(await world.stored_text()) == []
    for listed in await world.dead_letters():
        shown = json.loads((await world.cli("dead", "show", str(listed["number"]), "--json"))[1])
        said = (await world.cli("dead", "retry", str(listed["number"])))[1]
        assert (
            (b"REDACTED" in b64decode(shown["body_base64"]))
            == ("it was redacted" in said)
            == shown["redacted"]
        )


async def test_a_replica_that_is_stopped_before_it_has_redacted_leaves_the_text_to_another(world):
    serve(world, clerk={"llm": {"provider": "mock", "script": ["ok"]}, "redact": ["card", "slow"]})
    (world.folder / "packs" / "own" / "tools.py").write_text(
        "import asyncio, os, pathlib\n"
        "async def slow(text):\n"
        "    (lab := pathlib.Path(os.environ['LAB']) / 'began').touch()\n"
        "    while not lab.with_name('gate').exists():\n"
        "        await asyncio.sleep(0.02)\n"
    )
    first = await world.start(drain_seconds=0)
    sent = await world.send("clerk", f"Pay with {CARD}", session="s")
    await until((world.folder / "began").exists)
    assert await first.terminate() == 0
    world.open_gate()
    await world.start()
    assert (await world.answer(sent)).code == "ok"
    assert (await world.operate("history", "s")).output["turns"][0]["user"] == "Pay with [REDACTED_CARD]"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({}, "crashed"), ({"deadline_ms": 0}, "expired"), ({"mode": "odd"}, "invalid_request")],
)
async def test_a_function_that_kills_replicas_is_at_last_not_run_on_the_dead_letter(world, fields, reason):
    serve(world, clerk={"llm": {"provider": "mock", "script": ["ok"]}, "redact": ["card", "fatal"]})
    (world.folder / "packs" / "own" / "tools.py").write_text("import os\ndef fatal(text): os._exit(1)\n")
    world.configure(lease_seconds=1)
    await world.cli("setup")
    await world.send("clerk", f"Pay with {CARD}", session="s", fields=fields)
    await world.restart_until(lambda: letters(world), at_most=6)
    await world.drained()
    assert [(letter["reason"], letter["redacted"]) for letter in await world.dead_letters()] == [
        (reason, True)
    ]
    assert leaked(str(await letters(world)) + await world.stored_text()) == []


async def test_no_function_is_run_on_the_letter_of_a_write_in_doubt(world):
    desk.open_desk(world, job=desk.agent(50, redact=["fatal"], park_timeout=1))
    with open(world.folder / "packs" / "own" / "tools.py", "a") as tools:
        tools.write("def fatal(text): return os._exit(1) if 'idempotency' in text else text\n")
    await world.start()
    await world.ask("job", session="s", refund="raise")
    (letter,) = await until(lambda: letters(world))
    assert b"idempotency key" in letter


async def test_a_broken_agent_file_doesnt_empty_the_letters_that_may_be_for_it(world):
    serve(world, clerk={"llm": {"provider": "mock", "script": ["ok"]}, "redact": ["card"], "typo": 1})
    await world.start()
    await world.send("-", session="s", fields={"deadline_ms": 0, "operation": "aw.resume"}, reason=CARD)
    await until(lambda: world.replicas[0].logged("dispatch"))
    await world.drained()
    assert b'"reason":"[REDACTED_CARD]"' in (await letters(world))[0]


async def test_a_resume_or_completion_that_a_function_fails_on_can_be_sent_again(world):
    mock = {"provider": "mock", "script": [{"tool_calls": [{"name": "export"}]}, "ok"]}
    limits = {"tool_timeout": 3, "max_tool_output_chars": 100}
    serve(world, clerk={"llm": mock, "tools": ["export"], "redact": ["card", "remote"], "limits": limits})
    await world.start()
    parked = await world.ask("clerk", session="s", file=str(token := world.folder / "token"))
    hangs = {"park_id": parked.output["parked"]["id"], "approve": True, "reason": "hangs"}
    refused = [
        await world.ask("-", session="s", fields={"operation": "aw.resume", "deadline_ms": 1000}, **hangs),
        await world.operate("resume", "s", **hangs),
    ]
    waiting = await world.resume(parked, approve=True, user_id="bob-77", form=f"{'x' * 55} {CARD} {'y' * 50}")
    result = {"token": token.read_text(), "result": "fails once"}
    refused.append(await world.operate("complete", "s", **result))
    assert [(answer.code, answer.body["error"]["retryable"]) for answer in refused] == [
        ("timeout", True),
        *[("invoke_failed", True)] * 2,
    ]
    assert (waiting.code, (await world.operate("complete", "s", **result)).code) == ("waiting", "ok")
    stored = await world.stored_text()
    assert ("x" * 55 in stored, leaked(stored), "bob-77" in stored) == (True, [], False)
