"""What any release stored opens, whole, in this one."""

import json
import time
from base64 import b64decode
from pathlib import Path

import pytest

from aw_mock import FakeProvider
from aw_runtime.core.codec import decode_journal, decode_turn
from aw_runtime.core.fold import fold
from aw_runtime.core.replay import first_divergence
from aw_serve.dispatch.rules.responses import response_of
from tests.formats.record import journals_in, stored_value
from tests.harness.desk import RECORDED, open_desk
from tests.harness.support import ANN, BOB, open_support
from tests.harness.waiting import until
from tests.harness.world import Answer


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*.json")), ids=lambda path: path.stem)
def recorded(request):
    return json.loads(request.param.read_text())


def test_journals_replay_to_the_responses_that_were_sent(recorded):
    journals = journals_in(recorded)
    for journal in journals.values():
        assert first_divergence(decode_journal(journal)) is None
    for body in recorded["responses"].values():
        assert json.loads(response_of(fold(decode_journal(journals[body["output"]["run_id"]])))[1]) == body


def test_fields_from_a_later_release_are_ignored(recorded):
    journal = next(iter(journals_in(recorded).values()))
    later = journal.replace(b'{"at":', b'{"new":1,"at":').replace(b'"limits":{', b'"limits":{"new":1,')
    assert later != journal
    assert decode_journal(later) == decode_journal(journal)
    assert (
        decode_turn(b'{"format":1,"new":1,"messages":[{"role":"user","content":"a","new":1}]}')[0].content
        == "a"
    )


async def test_a_replica_carries_on_from_the_stored_records(world, recorded):
    async with world.redis() as redis:
        for key, value in recorded["redis"].items():
            key = key.replace("aw", world.name, 1)
            match value:
                case {"string": text}:
                    await redis.set(key, stored_value(text))
                case {"hash": texts}:
                    fields = {name: stored_value(text) for name, text in texts.items()}
                    await redis.hset(
                        key, mapping=fields | ({"expires": 1} if int(fields.get("expires", 0)) else {})
                    )
                case {"list": items}:
                    await redis.rpush(key, *map(stored_value, items))
                case {"zset": members}:
                    await redis.zadd(key, dict.fromkeys(members, time.time()))
    await world.start()
    world.open_gate()
    sent = {session: Answer({}, body) for session, body in recorded["responses"].items()}
    parked = json.loads((await world.cli("runs", "list", "--parked", "--json"))[1])
    assert len(parked) == 3 + len(sent.keys() & {"side", "kept", "nested", "batch", "half"})

    assert (await world.ask("busy", session="done", id="one")).body == sent["done"].body
    assert (await world.ask("echo", "no id", session="by key", id="")).replayed
    assert (await world.ask("echo", "second", session="done")).seen == ["first", "second"]
    assert (await world.resume(sent["budget"], extend={"steps": 1})).code == "ok"
    assert (await world.resume(sent["doubt"], resolve={"result": 1})).code == "ok"
    assert world.effects() == []
    assert (await world.resume(sent["approval"], approve=True)).code == "ok"
    assert (await world.ask("putter", session="crashed", id="two")).seen == ["cut off"]
    assert [effect["tool"] for effect in world.effects()] == ["pay", "put"]

    if "unsettled" in sent:
        await world.ask("putter", session="unsettled")
        run_id = sent["unsettled"].output["run_id"]
        journal = journals_in(recorded)[run_id].decode()
        assert f'"key":"{world.effects("put")[-1]["key"]}"' in journal

    if "summed" in sent:
        with FakeProvider(["ok"]) as fake:
            llm = {"provider": "openai", "model": "any", "base_url": f"{fake.url}/v1"}
            world.serve_agents(scribe={"llm": llm, "limits": {"compact_at_tokens": 1000}})
            assert await world.replicas[-1].terminate() == 0
            await world.start()
            await world.ask("scribe", "five", session="summed")
        summary, *recent = [m["content"] for m in fake.requests[0]["messages"] if m["role"] == "user"]
        assert (summary.endswith("A summary."), str(recent).count("A note.")) == (True, 2)
        assert [text.split()[-1] for text in recent] == ["three", "four", "five"]

    if "side" in sent:
        await world.listen("_INBOX.flow")
        open_desk(world, **RECORDED)
        assert await world.replicas[-1].terminate() == 0
        await world.start()
        done = await world.resume(sent["completed"], approve=True)
        assert [line for line in done.seen if line.startswith("user")] == ["user: news?", "user: refund"]
        assert '{"amount":80}' in str(done.seen)
        await until(lambda: [answer.body for answer in world.answers].count(done.body) == 2)

    if "kept" in sent:
        done = await world.resume(sent["kept"], approve=True)
        assert ("A passage." in done.seen[0], done.seen[2]) == (True, "user: **** [REDACTED_EMAIL]")
        later = await world.resume(await world.ask("keeper", user_id="u"), approve=False)
        assert '{"fact":"Tea.","saved":"20' in later.seen[0]

    if "nested" in sent:
        done = await world.resume(sent["nested"], approve=True)
        assert (done.output["agent"], [line for line in done.seen if line.startswith("user")]) == (
            "lead",
            ["user: one", "user: two"],
        )
        assert (await world.ask("front", session="team")).output["trail"][0]["agent"] == "lead"

    if "batch" in sent:
        paid = len(world.effects("refund"))
        await world.resume(sent["batch"], approve={"c1": False, "c2": True})
        assert [effect["amount"] for effect in world.effects("refund")[paid:]] == [90]
        assert (await world.operate("status", "withdrawn")).output["state"] == "idle"

    if "half" in sent:
        open_support(world)
        assert await world.replicas[-1].terminate() == 0
        await world.start()
        codes = [(await world.resume(sent["half"], approve=True, **who)).code for who in (ANN, BOB)]
        assert codes == ["invalid_resume", "ok"]
        assert (await world.ask("talk", session="person")).output["terminated_by"] == "with_human"

    await world.js.publish(f"{world.stream}-dead.invalid_request", b64decode(recorded["dead_letter"]))
    letter = json.loads((await world.cli("dead", "show", "1", "--json"))[1])
    assert (letter["session_id"], json.loads(letter["body"])["target"]) == ("dead", None)
