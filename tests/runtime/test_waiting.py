"""Waits, edits, side turns and interruptions, in a Session and from every prefix of a journal."""

import asyncio
import math
from dataclasses import replace

import pytest

from aw_runtime import InvalidResume, ModelRequest, ToolContext, Wait, tool
from aw_runtime.core import events as e
from aw_runtime.core.fold import fold
from aw_runtime.core.parks import at_expiry
from aw_runtime.core.replay import first_divergence
from aw_runtime.core.result import result_of
from aw_runtime.core.resume import check_completion, check_resume
from aw_runtime.core.side_turn import beside
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.stops import interrupted
from aw_runtime.core.tokens import wait_token
from aw_runtime.engine.recorder import open_run
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.turn import Turn
from tests.runtime.kit import ADD, Chat, Spy, call, calls
from tests.runtime.test_recovery import Journal, stored

SCRIPT = [
    calls(call("ask", n=1), call("ask", n=2), call("look", n=3)),
    calls(call("start", n=4), call("pay", n=500)),
    "All done.",
]


class Bench:
    """Call 1 times out, 2 fails, 4 succeeds, and 500 is lowered to 80."""

    def __init__(self, journal):
        self.journal, self.model, self.made = journal, Spy(SCRIPT), []

        def make(name, effect, returns):
            async def function(ctx: ToolContext, n: int):
                self.made.append((n, ctx.wait_token, ctx.approval))
                assert fold(stored(journal[: journal.flushed])).secret
                return returns(n)

            function.__name__ = name
            return tool(effect=effect, approval=lambda args, ctx: args["n"] > 100)(function)

        kinds = (
            ("ask", "read", Wait),
            ("look", "read", int),
            ("start", "write", Wait),
            ("pay", "write", int),
        )
        self.tools = [make(*kind) for kind in kinds]

    async def equip(self):
        return Resources(Toolkit.build(AgentSpec(), self.tools, ()), self.model)

    def answer(self, state):
        park = state.park
        if park.reason == "approval_required":
            edit = {park.details["calls"][0]["call_id"]: {"n": 80}}
            return check_resume(state, {"park_id": park.id, "approve": True, "by": "Sam", "edit": edit})
        waiting = park.details["call"]
        given = {1: None, 2: {"error": "no"}, 4: {"result": 4}, 80: {"result": 80}}[waiting["args"]["n"]]
        token = wait_token(state, waiting["call_id"])
        return check_completion(state, {"token": token, **given}) if given else at_expiry(state)

    async def finish(self, turn):
        await turn.run([], self.equip)
        while turn.state.park:
            turn.record(self.answer(turn.state))
            await turn.run([], self.equip)
        result = result_of(turn.state)
        return replace(result, trail=[entry | {"duration_ms": 0} for entry in result.trail])


def begin(journal, **more):
    started = e.Started(
        run_id="r", tenant="t", env="e", session_id="s", text="go", first=True, spec=AgentSpec(), **more
    )
    return Turn(open_run(started, journal), journal)


@pytest.fixture
async def whole():
    bench = Bench(Journal())
    bench.result = await bench.finish(begin(bench.journal))
    results = [entry["result"] for entry in bench.result.trail if "result" in entry]
    assert results == [{"timed_out": True}, {"error": "no"}, 3, 4, 80]
    assert {e.Waiting, e.Completed, e.Edited} <= set(map(type, bench.journal))
    return bench


async def test_every_prefix_resumes_to_the_same_result_with_the_same_tokens(whole):
    for length in range(3, len(whole.journal) + 1):
        prefix = stored(whole.journal[:length])
        bench = Bench(Journal(prefix))
        assert await bench.finish(Turn(fold(prefix), bench.journal)) == whole.result, length
        begun = {event.call_id for event in prefix if isinstance(event, e.Intended | e.Waiting | e.ToolEnded)}
        numbers = {"c1": 1, "c2": 2, "c3": 3, "c4": 4, "c5": 80}
        left = [made for made in whole.made if made[0] not in map(numbers.get, begun)]
        assert sorted(bench.made) == sorted(left), length
        assert first_divergence(bench.journal) is None


async def test_at_every_prefix_an_interruption_or_an_expiry_replays_and_leaves_a_whole_history(whole):
    for length in range(2, len(whole.journal) - 1):
        journal = Journal(stored(whole.journal[:length]))
        turn = Turn(state := fold(journal), journal)
        expires = state.park and state.park.reason != "waiting"
        turn.stop(at_expiry(state) if expires else interrupted())
        assert first_divergence(stored(journal)) is None
        assert state.final
        if not state.park:
            await Spy(["ok"]).complete(ModelRequest("", [*state.transcript], []), None)


async def test_every_prefix_of_a_side_turn_resumes(whole):
    parked = fold(
        whole.journal[: next(i for i, event in enumerate(whole.journal) if isinstance(event, e.Parked)) + 1]
    )
    side = Bench(Journal())
    result = await side.finish(begin(side.journal, beside=beside(parked)))
    assert [entry["kind"] for entry in result.trail].count("tool_call_blocked") == 4
    for length in range(3, len(side.journal) + 1):
        bench = Bench(Journal(stored(side.journal[:length])))
        assert (await bench.finish(Turn(fold(bench.journal), bench.journal))).response == "All done."
        assert (first_divergence(bench.journal), {n for n, *_ in bench.made} <= {1, 2, 3}) == (None, True)


@pytest.mark.parametrize(
    ("kind", "alter", "said"),
    [
        (e.Waiting, {"call_id": "c9"}, "`waiting` for call c9"),
        (e.Completed, {"call_id": "c3"}, "`completed` for call c3"),
        (e.Edited, {"edit": {"c4": {"n": 1}}}, "`merged`"),
    ],
)
async def test_replay_notices_an_altered_event(whole, kind, alter, said):
    events = stored(whole.journal)
    index = next(index for index, event in enumerate(events) if isinstance(event, kind))
    events[index] = replace(events[index], **alter)
    assert str(first_divergence(events)).startswith(f"event {index + 1} is {said}")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"edit": {"c1": {"amount": "80"}}}, "is not of type 'number'"),
        ({"edit": {"c1": {"amout": 80}}}, "has no argument `amout`"),
        ({"edit": {"c1": {"amount": None}}}, "doesn't fit refund"),
        ({"edit": {"c1": {"amount": math.nan}}}, "no NaN"),
        ({"edit": {"c2": {"amount": 80}}}, "only calls that this resume approves: c1"),
        ({"edit": {"amount": 80}}, "must be like"),
        ({"edit": [80]}, "must be like"),
        ({"edit": {"c1": {"amount": 80}}, "approve": False}, "approves: none"),
    ],
)
async def test_an_edit_that_doesnt_fit_changes_nothing(given, said):
    chat = Chat([calls(call("refund", amount=150)), "Done."])
    park = (await chat.send("Refund.")).parked
    with pytest.raises(InvalidResume, match=said):
        await chat.resume(park["id"], **{"approve": True} | given)
    assert (await chat.resume(park["id"], approve=True, edit={"c1": {"amount": 80}})).success
    assert (chat.refunds, chat.history[1].tool_calls[0].args) == ([80], {"amount": 150})


@pytest.mark.parametrize("timeout", [-1, 91 * 86_400, math.nan, "60", True, None])
def test_a_wait_needs_a_time_of_at_most_90_days(timeout):
    with pytest.raises(ValueError, match="90 days"):
        Wait(timeout=timeout)


async def test_a_session_completes_the_later_of_two_waits_first_and_times_the_other_out():
    @tool(effect="read")
    def ask(ctx: ToolContext, seconds: int):
        ctx.deps.append((seconds, ctx.wait_token))
        return Wait(seconds)

    chat = Chat([calls(call("ask", seconds=60), call("ask", seconds=30)), "Done."], [ask])
    assert (await chat.send("Go.")).parked["call"]["args"] == {"seconds": 30}
    assert (await chat.complete(dict(chat.refunds)[60], "slow")).stop_reason == "waiting"
    assert ((await chat.time_out()).response, chat.results) == ("Done.", ["slow", '{"timed_out":true}'])
    with pytest.raises(InvalidResume):
        await chat.time_out()


async def test_a_park_expires_in_a_session():
    chat = Chat([calls(call("refund", amount=150)), "Done."], park_timeout=1e-9)
    park = (await chat.send("Refund.")).parked
    with pytest.raises(InvalidResume):
        await chat.resume(park["id"], approve=True)
    await chat.send("Again.")
    assert ((await chat.time_out()).stop_reason, chat.refunds) == ("park_expired", [])


async def test_a_side_turn_ends_at_a_budget_and_a_summary_still_stands_for_the_same_turns():
    limits = {"compact_at_tokens": 10_000, "max_history_turns": 4}
    chat = Chat(["Noted."], on_text_while_parked="side_turn", limits=limits, budgets={"max_steps": 2})
    for number in range(5):
        await chat.send(f"turn {number}")
    chat.model._script = Spy([calls(call("refund", amount=150)), "Done."])._script
    park = (await chat.send("refund")).parked
    kept = chat.model.shown()[2]
    chat.model._script = Spy([ADD])._script
    assert (await chat.send("news?")).stop_reason == "token_budget_exceeded"
    chat.model._script = Spy(["Done."])._script
    await chat.send("well?")
    await chat.resume(park["id"], approve=True)
    assert chat.model.shown()[2] == kept


async def test_a_new_message_interrupts_a_sessions_turn():
    began = asyncio.Event()

    @tool(effect="read")
    async def hang():
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()

    chat = Chat([calls(call("hang")), "Done."], [hang], on_busy="interrupt")
    first = asyncio.create_task(chat.send("one"))
    await began.wait()
    results = await asyncio.gather(first, chat.send("two"), chat.send("three"))
    assert [result.stop_reason for result in results] == ["cancelled", "cancelled", "end_turn"]
    assert [message.content for message in chat.history if message.role == "user"] == ["one", "two", "three"]
