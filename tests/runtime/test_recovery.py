"""Recovery is a fold of the journal, so it is tested here from every prefix, with no server."""

import asyncio
import re
from dataclasses import replace

import pytest

from aw_runtime import ToolContext, tool
from aw_runtime.core.codec import decode_journal, encode_event
from aw_runtime.core.events import Answered, Intended, Parked, Started, ToolEnded
from aw_runtime.core.fold import fold
from aw_runtime.core.replay import first_divergence
from aw_runtime.core.result import result_of
from aw_runtime.core.resume import check_resume
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.stops import cancelled
from aw_runtime.engine.recorder import open_run
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.turn import Turn
from tests.runtime.kit import Spy, call, calls

SCRIPT = [
    calls(call("look", n=1), call("look", n=2), call("put", n=3), text="Looking.", tokens_in=5),
    calls(call("pay", n=4), call("look", n=5), call("pay", n=600), call("nope"), tokens_in=6),
    calls(call("put", n=7), tokens_in=7),
    {"text": "All done.", "tokens_out": 8},
]
SPEC = AgentSpec(budgets={"max_steps": 3})
ANSWERS = {"approval_required": {"approve": True}, "budget_exceeded": {"extend": {"steps": 5}}}


class Journal(list):
    """Remembers how much of it had been flushed."""

    flushed = 0

    async def flush(self, state):
        self.flushed = len(self)
        return True


class Bench:
    def __init__(self, journal):
        self.journal, self.model, self.made = journal, Spy(SCRIPT), []
        journal.flushed = len(journal)

        def make(name, effect):
            async def function(ctx: ToolContext, n: int):
                self.made.append((n, ctx.idempotency_key))
                stored = journal[: journal.flushed]
                assert any(
                    isinstance(e, Answered) and {"n": n} in [c.call.args for c in e.calls] for e in stored
                )
                assert effect != "write" or isinstance(stored[-1], Intended)
                return n

            function.__name__ = name
            return tool(effect=effect, approval=lambda args, ctx: args["n"] > 100)(function)

        self.tools = [make("look", "read"), make("put", "idempotent"), make("pay", "write")]

    async def equip(self):
        return Resources(Toolkit.build(SPEC, self.tools, ()), self.model)

    async def finish(self, turn):
        await turn.run([], self.equip)
        while (park := turn.state.park) and park.reason in ANSWERS:
            turn.record(check_resume(turn.state, {"park_id": park.id, **ANSWERS[park.reason]}))
            await turn.run([], self.equip)
        result = result_of(turn.state)
        return replace(result, trail=[entry | {"duration_ms": 0} for entry in result.trail])


def begin(journal):
    started = Started(run_id="r", tenant="t", env="e", session_id="s", text="go", first=True, spec=SPEC)
    return Turn(open_run(started, journal), journal)


def stored(events):
    return decode_journal(b"".join(map(encode_event, events)))


@pytest.fixture
async def whole():
    bench = Bench(Journal())
    bench.result = await bench.finish(begin(bench.journal))
    assert bench.result.response == "All done."
    assert [event.reason for event in bench.journal if isinstance(event, Parked)] == list(ANSWERS)
    assert [entry["result"] for entry in bench.result.trail if "result" in entry][:6] == [1, 2, 3, 4, 5, 600]
    return bench


async def test_every_prefix_resumes_to_the_same_result(whole):
    reconciled = []
    for length in range(1, len(whole.journal) + 1):
        prefix = stored(whole.journal[:length])
        bench = Bench(Journal(prefix))
        turn = Turn(fold(prefix), bench.journal)
        result = await bench.finish(turn)
        numbers = {
            c.call.id: c.call.args.get("n") for e in prefix if isinstance(e, Answered) for c in e.calls
        }
        done = {numbers[event.call_id] for event in prefix if isinstance(event, ToolEnded)}
        if isinstance(prefix[-1], Intended) and (number := numbers[prefix[-1].call_id]) in (4, 600):
            assert (result.stop_reason, result.parked["call"]["args"]) == (
                "needs_reconciliation",
                {"n": number},
            )
            reconciled.append(number)
            done.add(number)
            turn.record(
                check_resume(turn.state, {"park_id": result.parked["id"], "resolve": {"result": number}})
            )
            result = await bench.finish(turn)
        assert result == whole.result, length
        assert sorted(bench.made) == sorted(made for made in whole.made if made[0] not in done), length
        assert len(bench.model.requests) == len(SCRIPT) - sum(isinstance(event, Answered) for event in prefix)
        assert first_divergence(bench.journal) is None
    assert reconciled == [4, 600]


@pytest.mark.parametrize(
    ("alter", "said"),
    [
        (lambda e: e.pop(2), "event 3 is `tool_ended` for call c., but the planner expected a model call"),
        (lambda e: e.pop(5), "event 6 is `tool_ended` for call c3, but the planner expected a call to put"),
        (
            lambda e: setattr(e[0], "spec", AgentSpec(budgets={"max_steps": 1})),
            "event 8 is `answered`.*budget_exceeded",
        ),
        (lambda e: setattr(e[-1], "reply", "Other."), "is an end by end_turn with the reply 'Other.'"),
        (lambda e: e.append(e[-2]), "expected no further step"),
    ],
)
async def test_replay_names_the_first_altered_event(whole, alter, said):
    events = stored(whole.journal)
    alter(events)
    assert re.search(said, str(first_divergence(events)))


async def test_a_write_whose_intent_meets_an_interruption_is_withdrawn():
    class Interrupting(Journal):
        async def flush(self, state):
            await super().flush(state)
            if isinstance(self[-1], Intended) and self[-1].call_id == "c4":
                turn.interrupt(cancelled())
                await asyncio.sleep(0)
            return True

    bench = Bench(Interrupting())
    result = await bench.finish(turn := begin(bench.journal))
    assert (result.stop_reason, turn.state.writes) == ("cancelled", 0)
    assert [number for number, _ in bench.made] == [1, 2, 3]


async def test_a_tool_whose_effect_changed_since_it_was_planned_is_not_run(whole):
    bench = Bench(Journal(stored(whole.journal[:3])))
    bench.tools[0] = replace(bench.tools[0], effect="write")
    result = await bench.finish(Turn(fold(bench.journal), bench.journal))
    assert "changed or removed" in result.trail[1]["result"]["error"]
    assert bench.made[0][0] == 3


@pytest.mark.parametrize("result", [{"paid": 5}, "Paid."])
async def test_a_crash_after_the_turns_last_write_still_gives_data_and_repeats_nothing(result):
    paid, spec = [], AgentSpec(output_schema={"type": "object"})

    @tool(effect="write", ends_turn=True)
    def pay():
        paid.append(result)
        return result

    async def equip():
        return Resources(Toolkit.build(spec, [pay], ()), Spy([calls(call("pay")), '{"paid": 5}']))

    started = Started(run_id="r", tenant="t", env="e", session_id="s", text="go", first=True, spec=spec)
    await Turn(open_run(started, journal := Journal()), journal).run([], equip)
    written = next(place for place, event in enumerate(journal, 1) if isinstance(event, ToolEnded))
    for length in range(written, len(journal) + 1):
        prefix = Journal(stored(journal[:length]))
        await (turn := Turn(fold(prefix), prefix)).run([], equip)
        assert (result_of(turn.state).data, len(paid), first_divergence(prefix)) == ({"paid": 5}, 1, None)
