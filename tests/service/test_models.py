"""Real providers' answers, fallbacks and compaction, through the whole service."""

import pytest

from aw_mock import FakeProvider
from tests.harness.rememberer import Rememberer
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP
from tests.runtime.kit import call, calls

FILLER = "word " * 60


def llm_at(fake, **more):
    return {"provider": "openai", "model": "gpt-4o-mini", "base_url": f"{fake.url}/v1", **more}


async def test_what_a_caller_is_told(world):
    with FakeProvider(["ok"], quirks=["no_usage"], context_tokens=500) as fake:
        scripts = {
            "cut": [{"text": "Your refund will not", "stop": "length", "tokens_in": 9, "tokens_cached": 4}],
            "prim": [calls(call("pay"), text="I won't.", stop="refusal")],
        }
        agents = {
            name: {"llm": {"provider": "mock", "script": s}, "tools": ["pay"]} for name, s in scripts.items()
        }
        world.serve_agents(**agents, small={"llm": llm_at(fake)})
        await world.start()
        async with world.client() as client:
            cut, refused, small = [await client.call(agent, "go") for agent in ("cut", "prim", "small")]
            assert "cut off by the token limit" in (await world.cli("call", "cut", "go"))[1]
            long = await client.call("small", "word " * 1000)
    assert (cut.ok, cut.output.reply_truncated, cut.output.usage.tokens_cached) == (True, True, 4)
    assert (refused.error.code, refused.output.terminated_by, refused.reply) == (
        "refused",
        "refused",
        "I won't.",
    )
    assert (small.output.usage.estimated, small.output.reply_truncated, world.effects()) == (True, False, [])
    assert (long.error.code, long.error.retryable, refused.error.retryable) == (
        "context_too_long",
        False,
        False,
    )
    for response, shown in (
        (cut, "cut off by the token limit"),
        (refused, "refused: I won't."),
        (small, "estimated"),
    ):
        assert shown in (await world.cli("runs", "show", response.output.run_id))[1]
        assert (await world.cli("runs", "replay", response.output.run_id))[0] == 0


@pytest.mark.parametrize("killed", [False, True])
async def test_a_provider_that_fails_after_a_refund(world, killed):
    script = [calls(call("pay")), "Refunded."]
    with FakeProvider(script) as first, FakeProvider(script) as second:
        spare = {"provider": "anthropic", "model": "claude-sonnet-5-5", "base_url": second.url}
        world.serve_agents(payer={"llm": llm_at(first, fallbacks=[spare]), "tools": ["pay"]})
        replica = await world.start()
        sent = await world.send("payer", id="one", pay="gate")
        await world.running("pay")
        for _ in range(6):
            first.fail(500)
        if killed:
            second.stall()
        world.open_gate()
        if killed:
            await until(lambda: second.requests)
            replica.kill()
            await world.start()
        answer = await world.answer(sent)
        assert (await world.ask("payer", id="one")).body == answer.body
    assert "after HTTP 500" in (await world.cli("runs", "show", answer.output["run_id"]))[1]
    assert (answer.output["reply"], len(world.effects("pay"))) == ("Refunded.", 1)
    assert [entry.get("model") for entry in answer.output["trail"]] == [None, None, "claude-sonnet-5-5", None]


@EACH_SETUP
async def test_a_session_of_300_turns(world, setup):
    with FakeProvider(model := Rememberer()) as fake:
        world.serve_agents(long={"llm": llm_at(fake), "limits": {"compact_at_tokens": 1000}})
        await world.start(**setup)
        async with world.client() as client:
            for turn in range(300):
                assert (await client.call("long", "FACT-a " * (turn == 0) + FILLER, session="s")).ok
            assert (await client.call("long", "Well?", session="s")).reply == "I know FACT-a."
            assert await client.forget("s")
            assert (await client.call("long", "Well?", session="s")).reply == "I know ."
    assert (max(model.sizes) < 1100, 20 < len(model.summaries) < 60) == (True, True)
    assert "FACT-a" not in await world.stored_text()


@pytest.mark.parametrize(("when", "summaries"), [("during", 2), ("after", 1)])
async def test_a_kill_during_compaction_loses_nothing(world, when, summaries):
    with FakeProvider(model := Rememberer()) as fake:
        limits = {"compact_at_tokens": 100_000, "max_history_turns": 4}
        world.serve_agents(long={"llm": llm_at(fake), "limits": limits})
        replica = await world.start()
        for fact in "abcde":
            await world.ask("long", f"FACT-{fact}", session="s")
        model.on_summary = (lambda: "hang") if when == "during" else fake.stall
        sent = await world.send("long", "Well?", session="s")
        await until(lambda: model.summaries and len(model.sizes) == 5 + (when == "after"))
        model.on_summary = None
        replica.kill()
        await world.start()
        answers = [await world.answer(sent), await world.ask("long", "And?", session="s")]
    assert {answer.output["reply"] for answer in answers} == {"I know FACT-a FACT-b FACT-c FACT-d FACT-e."}
    assert len(model.summaries) == summaries
    assert "of all but the last 2 turns" in (await world.cli("runs", "show", answers[0].output["run_id"]))[1]


async def test_turns_from_before_an_agent_had_compaction_are_summed_up_too(world):
    with FakeProvider(Rememberer()) as fake:
        limits = {"compact_at_tokens": 1000, "max_history_turns": 4}
        world.serve_agents(old={"llm": llm_at(fake)}, new={"llm": llm_at(fake), "limits": limits})
        await world.start()
        for turn in range(30):
            await world.ask("old", "FACT-a" if turn == 0 else FILLER, session="s")
        assert (await world.ask("new", "Well?", session="s")).output["reply"] == "I know FACT-a."


@pytest.mark.parametrize("end", ["cancel", "deadline"])
async def test_a_summary_that_hangs_holds_nobody_up(world, end):
    with FakeProvider(model := Rememberer()) as fake:
        world.serve_agents(
            long={"llm": llm_at(fake), "limits": {"compact_at_tokens": 1000, "max_history_turns": 0}}
        )
        await world.start()
        await world.ask("long", "FACT-a", session="s")
        model.on_summary = lambda: "hang"
        sent = await world.send(
            "long", session="s", fields={"deadline_ms": 3000} if end == "deadline" else {}
        )
        await until(lambda: model.summaries)
        if end == "cancel":
            await world.operate("cancel", "s")
        assert (await world.answer(sent)).code == ("cancelled" if end == "cancel" else "ok")
        model.on_summary = None
        assert (await world.ask("long", "Well?", session="s")).output["reply"] == "I know FACT-a."
