"""Greentic's own flow engine, dispatcher, listener and resumer drive the service."""

import json

import pytest

from tests.harness.waiting import until

pytestmark = pytest.mark.greentic
TEXT = {"user_text": "{{entry.text}}"}


def scripted(*steps, **settings):
    return {"tools": ["look", "pay"], "llm": {"provider": "mock", "script": steps}, **settings}


def calls(tool):
    return {"tool_calls": [{"name": tool}]}


def agent_node(agent, conversational=False, **given):
    return {"dw.agent": TEXT | given, "operation": agent, "conversational": conversational}


def call_node(agent, **options):
    return {"agentic.call": {"input": TEXT} | options, "operation": agent}


@pytest.mark.parametrize("node", [agent_node("clerk"), call_node("clerk", deadline_ms=30_000)], ids=str)
async def test_a_one_shot_node(world, runner, node):
    world.serve_agents(clerk=scripted(calls("pay"), "Paid."))
    await world.start()
    await runner.start(node)
    await runner.ask("Refund A-1001.")
    assert await runner.counts() == (1, 1, 1)
    assert (runner.moved_on[0]["output"]["reply"], world.began("pay")) == ("Paid.", ["Refund A-1001."])


ENDS_AT_THE_SECOND_YES = """

class EndAtTheSecondYes:
    async def before_model(self, request, ctx):
        self.said = [message.content for message in request.messages if message.role == "user"]

    async def after_model(self, answer, ctx):
        answer.text = " ".join(self.said)
        if self.said.count("yes") == 2:
            answer.tool_calls = [ToolCall("end", "end_conversation", {"final_message": "Done. Goodbye."})]


from aw_runtime import ToolCall

ending = EndAtTheSecondYes()
"""


async def test_a_user_says_yes_twice_and_the_agent_ends_the_conversation(world, runner):
    world.serve_agents(clerk=scripted("Sure?", middleware=["ending"], conversational=True))
    with (world.folder / "packs/own/tools.py").open("a") as tools:
        tools.write(ENDS_AT_THE_SECOND_YES)
    await world.start_many(2)
    await runner.start(agent_node("clerk", conversational=True))
    replies = [(await runner.ask(text))["output"]["reply"] for text in ("Close my account.", "yes")]
    assert (replies, runner.moved_on) == (["Close my account.", "Close my account. yes"], [])
    await runner.ask("yes")
    assert await runner.counts() == (3, 3, 1)
    output = runner.moved_on[0]["output"]
    assert (output["reply"], output["terminated_by"]) == ("Done. Goodbye.", "conversation_ended")


@pytest.mark.parametrize(("agent", "code"), [("clerk", "max_iterations"), ("nobody", "agent_not_found")])
async def test_a_failure(world, runner, agent, code):
    world.serve_agents(clerk=scripted(calls("look"), limits={"max_iter": 2}))
    await world.start()
    await runner.start(agent_node(agent))
    await runner.ask("Hello")
    assert await runner.counts() == (1, 1, 1)
    assert (runner.moved_on[0]["ok"], runner.moved_on[0]["error"]["code"]) == (False, code)


async def test_an_approval_under_on_park_wait(world, runner):
    world.serve_agents(clerk=scripted(calls("pay"), "Paid.", on_park="wait"))
    await world.start()
    await runner.start(agent_node("clerk", ask_first=True))
    await runner.say("Refund A-1001.")

    async def parked():
        return json.loads((await world.cli("runs", "list", "--parked", "--json", "--tenant", "acme"))[1])

    (run,) = await until(parked)
    await world.drained()
    assert (world.answers, runner.moved_on, world.began("pay")) == ([], [], [])
    code, said = await world.cli("runs", "resume", run["run_id"], "--park", run["parked"]["id"], "--approve")
    assert code == 0, said
    await runner.response()
    assert await runner.counts() == (1, 1, 1)
    assert (runner.moved_on[0]["output"]["reply"], world.began("pay")) == ("Paid.", ["Refund A-1001."])


async def test_fire_and_forget(world, runner):
    world.serve_agents(clerk=scripted(calls("pay"), "Paid."))
    await world.start()
    await runner.start(call_node("clerk", **{"await": False}))
    await runner.say("Refund A-1001.")
    await until(lambda: world.effects("pay", "end"))
    assert (await runner.counts(), world.began("pay")) == ((1, 0, 1), ["Refund A-1001."])


async def test_a_replica_is_killed_mid_turn(world, runner):
    world.serve_agents(clerk=scripted(calls("pay"), calls("look"), "Paid."))
    await world.start_many(2)
    await runner.start(agent_node("clerk", look="gate"))
    await runner.say("Refund A-1001.")
    (await world.running("look")).kill()
    world.open_gate()
    await runner.response()
    assert await runner.counts() == (1, 1, 1)
    assert runner.moved_on[0]["output"]["reply"] == "Paid."
    assert (len(world.began("pay")), len(world.began("look"))) == (1, 2)
