"""A request's `secrets` and `history`."""

import asyncio
import json
from hashlib import sha256
from urllib.parse import quote, quote_plus

import pytest

from aw_ledger.packing import expand
from aw_mock import ScriptedModel
from aw_runtime import Agent, Session, ToolContext, tool
from aw_runtime.core.secrets import Secrets
from tests.chat.conftest import calling, open_shop, scripted, token_for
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


@pytest.mark.parametrize("form", [quote, quote_plus, json.dumps, repr])
def test_a_secret_is_masked_however_it_is_encoded(form):
    assert "ss" not in Secrets({"T": "pässword /1"}).mask(f"GET {form('pässword /1')}").replace(
        "[SECRET]", ""
    )


async def test_a_customers_secret_cannot_hide_text_from_the_redaction(world, model):
    script = calling("track", parcel="bob@mail.example"), "Done."
    async with (console := open_shop(world, model, plain=scripted(*script, redact=["email"]))).http:
        await asyncio.gather(console.start(), world.start())
        headers = {"Authorization": f"Bearer {token_for('ann')}"}
        short, long = [
            await console.post(
                "/v1/turns", {"agent": "plain", "text": "hi", "secrets": {"X": value}}, None, headers=headers
            )
            for value in ("@", "@mail.example")
        ]
        run = await console.get(f"/v1/runs/{long.json['output']['run_id']}")
    (result,) = (event["result"] for event in run.json["events"] if event["type"] == "tool_ended")
    assert (short.status, result["parcel"]) == (422, "[REDACTED_EMAIL]")


async def test_a_letter_whose_request_had_secrets_can_be_retried_without_them(world, console):
    await world.send("agent_of", fields={"secrets": SECRETS, "deadline_ms": 0})
    await world.drained()
    assert ((await console.post("/v1/dead-letters/1/retry")).code, digests(world)) == ("ok", [NONE])


async def test_a_message_that_a_guardrail_refused_does_not_come_back_as_history(world):
    guardrail = {"cap_id": "greentic:guardrail/pii", "config": {"blocklist": ["FORBIDDEN"]}}
    desk.open_desk(world, talk=desk.agent(guardrails=[guardrail]))
    await world.start()
    history = [{"user": "FORBIDDEN", "reply": "No."}, {"user": "one", "reply": "Yes."}]
    assert asked(await world.ask("talk", "two", fields={"history": history})) == ["one", "two"]
