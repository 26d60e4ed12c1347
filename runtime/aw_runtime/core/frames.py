"""Handoffs, which give a frame to another agent, and sub-agents, which have frames of their own."""

from dataclasses import fields, replace

from aw_runtime.core.batch import add_to_trail, close_batch, require_approval, with_effects
from aw_runtime.core.events import Delegated, HandedOff, ToolEnded
from aw_runtime.core.features import MEMORY_WRITES
from aw_runtime.core.state import Ending, Frame, FrameAgent, PendingCall, State
from aw_runtime.core.values import as_text

MAX_DEPTH = 4
"""How deep sub-agents may nest, below the agent that has the conversation."""
MAX_TASKS = 100
"""The most sub-agent tasks in a run. Each task has its own `max_iter`, so nothing else bounds them."""
NOT_HANDED = "not transferred: the turn ended before the other agent had taken the message"
AFTER_HANDOFF = "not run: it came after a transfer to another agent"
_HANDED = "The conversation is now with {}, who carries on from here."
_FIELDS = [field.name for field in fields(Frame)]


def hand_off(state: State, event: HandedOff) -> None:
    name = event.spec.agent_id
    state.pending(event.call_id).outcome = ToolEnded(call_id=event.call_id, result=_HANDED.format(name))
    for pending in state.batch:
        blocked = ToolEnded(call_id=pending.checked.call.id, status="blocked", result=AFTER_HANDOFF)
        pending.outcome = pending.outcome or blocked
    close_batch(state)
    state.tool_calls, state.agent_changes = state.tool_calls + 1, state.agent_changes + 1
    state.handed_by, state.admitting = state.spec.agent_id, name not in state.holders
    state.spec = state.holders.setdefault(name, FrameAgent(event.spec, state.used)).spec
    state.retrieved, state.retrieving = None, state.spec.retrieves
    if not state.admitting:
        keep_handoff(state)


def keep_handoff(state: State) -> None:
    """Make a handoff last, once the next agent has let the message in, so that later messages go there too."""
    before, after, state.handed_by = state.handed_by, state.spec.agent_id, None
    if before and not state.callers:
        others = {one: other for one, other in state.handed.items() if one != after}
        state.handed = others | {before: after}


def undo_handoff(state: State, before: str) -> None:
    """Take a handoff back, since the next agent never let the message in."""
    note = _HANDED.format(state.spec.agent_id)
    place = max(place for place, message in enumerate(state.messages) if message.content == note)
    state.messages[place] = replace(
        state.messages[place], content=as_text({"error": NOT_HANDED}), is_error=True
    )
    state.spec, state.handed_by = state.holders[before].spec, None


def delegate(state: State, event: Delegated) -> None:
    pending, spec = state.pending(event.call_id), event.spec
    add_to_trail(state, [each for each in state.batch if each.wave < pending.wave])
    state.tasks += 1
    state.callers.append(Frame(**{name: getattr(state, name) for name in _FIELDS}))
    holders = {spec.agent_id: FrameAgent(spec, state.used)}
    _enter(state, Frame(spec=spec, holders=holders, asked_by=pending.checked.call, retrieving=spec.retrieves))


def give_answer(state: State, ending: Ending) -> None:
    """Pass an ended sub-agent's answer, or its failure, to its caller."""
    name, began = state.spec.agent_id, next(iter(state.holders.values())).since["wall_time_seconds"]
    pending, state.ending = leave(state), None
    took = int(max(0, state.elapsed - began) * 1000)
    answer = pending.answer = ToolEnded(call_id=pending.checked.call.id, duration_ms=took)
    if ending.reason == "end_turn":
        cut = "\n[cut off at the token limit]" * ending.truncated
        answer.result = ending.reply + cut if ending.data is None else ending.data
        return
    why = "It used all of its steps." if ending.reason == "max_turn_requests" else ending.message
    answer.status, answer.result = "error", with_effects(f"{name} didn't finish: {why}", pending.acts or ())
    # If the sub-agent were asked again, it would know nothing of these calls, and could repeat them.
    if tools := {act.call.name for act in pending.acts or ()} - MEMORY_WRITES:
        state.called_by_failed_agent |= tools
        require_approval(state, tools)


def leave(state: State) -> PendingCall:
    """Go back to the sub-agent's caller. Returns the call that asked it."""
    close_batch(state)
    call, acts, had_failed_call = state.asked_by, state.acts, state.had_failed_call
    assert call
    _enter(state, state.callers.pop())
    (pending := state.pending(call.id)).acts = acts
    state.acts += acts
    state.had_failed_call |= had_failed_call
    return pending


def _enter(state: State, frame: Frame) -> None:
    for name in _FIELDS:
        setattr(state, name, getattr(frame, name))
    state.agent_changes += 1
