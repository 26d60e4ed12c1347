"""A request's `secrets` and `history`."""

import asyncio
import json
from hashlib import sha256

import pytest

from aw_ledger.packing import expand
from aw_mock import ScriptedModel
from aw_runtime import Agent, Session, ToolContext, tool
from tests.chat.conftest import calling, open_shop, scripted
from tests.harness import desk
from tests.harness.shop import Shop, asked
from tests.harness.streams import listening

TOKEN = "s3cr3t/of ann"
SECRETS, DIGEST, NONE = {"TOKEN": TOKEN}, sha256(TOKEN.encode()).hexdigest(), sha256(b"").hexdigest()
EARLIER = [{"user": "one", "reply": "Mail ann@mail.example."}]


def digests(world):
    return [effect["digest"] for effect in world.effects("act_as")]


async def test_a_secret_reaches_its_tool_and_no_store_log_model_or_reply(world, model):
    shop, seen = Shop(world, f"sqlite:///{world.folder}/record.db"), []
    async with (console := open_shop(world, model)).http:
        await asyncio.gather(console.start(log_level="debug"), world.start(log_level="debug"))
        for slip in ("result", "error", "exception"):
            turn = {"agent": "dictated", "text": "hi", "secrets": SECRETS, "input": {"slip": slip}}
            async with listening(console, "/v1/turns", turn) as stream:
                await (await model.asked()).end("", "act_as")
                if slip != "exception":  # That write is in doubt, so its run parks.
                    await (await model.asked()).end("Done.")
                seen += await stream.to_end()
        for fields in ({"deadline_ms": 0}, {"mode": "no such"}, {"secrets": [TOKEN]}):
            await world.send("plain", fields={"secrets": SECRETS} | fields)
        await world.nc.publish(f"{world.root}.request.v1", json.dumps({"secrets": SECRETS}).encode()[:-1])
        seen.append((await console.turn("plain", secrets={"token": [TOKEN]})).text)
        await shop.recorded()
    assert (digests(world), len(await world.dead_letters())) == ([DIGEST] * 3, 4)
    assert "[SECRET]" in json.dumps(model.requests)
    seen += [
        model.requests,
        await world.stored_text(),
        world.effects("act_as"),
        *(p.text for p in world.replicas + world.consoles),
    ]
    seen += [
        expand(value) if isinstance(value, bytes) else value
        for table in ("runs", "turns", "run_words")
        for row in shop.rows(f"SELECT * FROM {table}")
        for value in row
    ]
    seen += [
        message.data
        for stream in ("results", "audit", "dead")
        for message in await desk.stored(world, stream)
    ]
    assert "s3cr3t" not in str(seen)


async def test_secrets_outlast_a_crash_but_not_a_park_and_a_resume_may_bring_its_own(world, model):
    script = [
        calling("find"),
        calling("act_as"),
        *[calling("refund", amount=150), calling("act_as")] * 2,
        "Done.",
    ]
    async with (console := open_shop(world, model, long=scripted(*script))).http:
        replica, _ = await asyncio.gather(world.start(), console.start())
        turn = asyncio.create_task(console.turn("long", secrets=SECRETS, input={"find": "gate"}))
        await world.running("find")
        replica.kill()
        world.open_gate()
        await world.start()
        route, park = (await turn).park
        route, park = (await console.post(route, park | {"approve": True})).park
        assert (await console.post(route, park | {"approve": True, "secrets": SECRETS})).code == "ok"
    assert (digests(world), "s3cr3t" in await world.stored_text()) == ([DIGEST, NONE, DIGEST], False)


async def test_the_client_and_the_command_send_secrets_and_history(world, console):
    async with world.client() as client:
        await client.call("agent_of", "hi", secrets=SECRETS)
        assert "user: one" in (await client.call("talk", "hi", history=EARLIER)).reply
    assert (await world.cli("call", "agent_of", "hi", "--secret", "TOKEN", TOKEN=TOKEN))[0] == 0
    assert "OTHER isn't set" in (await world.cli("call", "agent_of", "hi", "--secret", "OTHER=s3cr3t"))[1]
    assert digests(world) == [DIGEST] * 2


async def test_a_session_takes_secrets_and_history():
    @tool(effect="read")
    def me(ctx: ToolContext):
        return [ctx.user_id, ctx.secrets["TOKEN"]]

    session = Session(Agent(model=ScriptedModel([calling("me"), "Done."]), tools=[me]), history=EARLIER)
    result = await session.send("hi", input={"user_id": 7}, secrets=SECRETS)
    assert (result.trail[1]["result"], session.history[0].content) == (["7", "[SECRET]"], "one")


@pytest.mark.parametrize("database", [True, False])
async def test_history_begins_only_a_session_with_no_turns_and_is_redacted_kept_and_forgotten(
    world, database
):
    shop = Shop(
        world, f"sqlite:///{world.folder}/record.db" if database else "", talk=desk.agent(redact=["email"])
    )
    await world.start()
    first = await world.ask("talk", "two", session="s", fields={"history": EARLIER}, user_id="ann")
    assert (asked(first), "ann@" in await world.stored_text()) == (["one", "two"], False)
    if database:
        await shop.flush()
    later = await world.ask(
        "talk", "three", session="s", fields={"history": [{"user": "forged", "reply": "x"}]}, user_id="ann"
    )
    assert asked(later) == ["one", "two", "three"]
    await world.operate("forget", None, user_id="ann")
    assert asked(await world.ask("talk", "new", session="s")) == ["new"]
    assert (await world.ask("talk", fields={"history": [{"user": "only"}]})).code == "invalid_request"
