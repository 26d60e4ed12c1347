"""Drives the planner through random turns. It needs no event loop."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from aw_mock.dialects import history_fault
from aw_runtime import ToolCall
from aw_runtime.core import events as e
from aw_runtime.core.codec import decode_journal, decode_turn, encode_event, encode_turn
from aw_runtime.core.fold import apply, fold, start
from aw_runtime.core.plan import Admit, CallAgent, CallModel, RunTools, plan
from aw_runtime.core.replay import first_divergence
from aw_runtime.core.result import result_of
from aw_runtime.core.resume import check_resume
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State

STATE = TypeAdapter(State)
SPECS = st.builds(
    AgentSpec,
    agent_id=st.sampled_from("abc"),
    handoffs=st.sampled_from([None, ["a", "b", "c"]]),
    on_tool_error=st.sampled_from(["report", "retry", "stop"]),
    opening_message=st.sampled_from([None, "Hello"]),
    limits=st.fixed_dictionaries({"max_iter": st.integers(1, 6)}),
    budgets=st.fixed_dictionaries(
        {}, optional={"max_steps": st.integers(1, 4), "max_tokens": st.integers(1, 50)}
    ),
)


def checked_call(rng, state, index):
    call = ToolCall(f"c{state.iterations}_{index}", "tool", {"task": str(index)})
    if state.start.spec.colleagues and state.iterations < 12 and rng.random() < 0.3:
        return e.CheckedCall(
            replace(call, name="agent"), agent=rng.choice("abc"), hands_off=rng.random() < 0.3
        )
    effect = rng.choice(["read", "read", "idempotent", "write"])
    return e.CheckedCall(call, effect, needs_approval=rng.random() < 0.2, ends_turn=rng.random() < 0.1)


def answer(rng, state):
    checked = tuple(checked_call(rng, state, index) for index in range(rng.choice([0, 1, 1, 2, 5])))
    return e.Answered(
        text=rng.choice(["", " ", "text", "é\n"]),
        usage=e.Usage(rng.randrange(20), 1, rng.choice([None, 0.1])),
        calls=checked,
        skip_push=rng.random() < 0.2,
        follow_up=rng.choice([None, None, None, "more"]),
        misfit=None if checked else rng.choice([None, None, None, "no"]),
    )


def outcome(rng, call_id):
    status = rng.choice(["ok", "ok", "ok", "error", "blocked"])
    return e.ToolEnded(
        call_id=call_id, status=status, result=rng.choice([None, "", {"a": 1}]) if status == "ok" else "no"
    )


def next_event(rng, state):
    action = plan(state)
    if not state.ending and rng.random() < 0.04:
        return e.Stopped(reason=rng.choice(["cancelled", "timeout", "error"]), message="stopped")
    if state.callers and not (state.ending or state.park) and rng.random() < 0.08:
        return e.Stopped(reason="error", message="failed", local=True)
    if park := state.park:
        answers = {
            "approve": {made["call_id"]: rng.random() < 0.7 for made in park.details.get("calls", ())},
            "extend": {"steps": 1, "tokens": 30},
            "resolve": {"retry": True} if state.parks < 5 and rng.random() < 0.5 else {"result": 1},
        }
        return check_resume(state, {"park_id": park.id, **answers})
    if state.in_doubt and not state.ending and rng.random() < 0.8:
        return outcome(rng, state.in_doubt.checked.call.id)
    match action:
        case Admit():
            return e.Admitted()
        case CallModel():
            return answer(rng, state)
        case CallAgent(pending) if pending.answer:
            return replace(pending.answer)
        case CallAgent(pending):
            limits = {"max_iter": rng.randint(1, 4)}
            spec = AgentSpec(
                agent_id=pending.checked.agent, limits=limits, budgets={"max_steps": rng.randint(1, 9)}
            )
            return (e.HandedOff if pending.checked.hands_off else e.Delegated)(
                call_id=pending.checked.call.id, spec=spec
            )
        case RunTools(calls):
            assert len(calls) == 1 or all(pending.checked.effect == "read" for pending in calls)
            assert all(p.approved or not p.checked.needs_approval for p in state.batch if not p.outcome)
            pending = rng.choice(calls)
            assert not (pending.intended and pending.checked.effect == "write"), "a write would run twice"
            if pending.checked.effect == "read" or pending.intended:
                return outcome(rng, pending.checked.call.id)
            return e.Intended(call_id=pending.checked.call.id)
    return action


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(SPECS, st.sampled_from(["", "hi"]), st.randoms(use_true_random=True))
def test_every_turn_ends_with_a_history_that_providers_accept(spec, text, rng):
    events = [e.Started(run_id="r", tenant="t", env="e", session_id="s", text=text, first=True, spec=spec)]
    state = start(events[0])
    while state.phase != "ended":
        assert len(events) < 2000
        events.append(event := next_event(rng, state))
        event.at = len(events)
        state = STATE.validate_json(STATE.dump_json(apply(state, event)))
    assert not state.messages or history_fault(decode_turn(encode_turn(state.messages))) is None
    assert (state.callers, state.steps <= spec.limits.max_iter) == ([], True)
    assert len(ids := [entry["call_id"] for entry in state.trail if "call_id" in entry]) == len(set(ids))
    stored = decode_journal(b"".join(map(encode_event, events)))
    assert first_divergence(stored) is None
    assert result_of(fold(stored)) == result_of(state)
