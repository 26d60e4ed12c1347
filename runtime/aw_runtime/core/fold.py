"""What each event does to a run's state."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aw_runtime.core.events import (
    Admitted,
    Answered,
    Compacted,
    Completed,
    Edited,
    Ended,
    Event,
    Guarded,
    Intended,
    Parked,
    Recovered,
    Resumed,
    Retrieved,
    Started,
    Stopped,
    ToolEnded,
    ToolLost,
    Usage,
    Waiting,
    Withdrawn,
)
from aw_runtime.core.keys import signature
from aw_runtime.core.messages import Message
from aw_runtime.core.state import Ending, PendingCall, State
from aw_runtime.core.values import as_text

APOLOGY = "Sorry, I couldn't finish that. Please try again, or ask in another way."
NOT_RUN = "not run: the turn ended first"
OUTCOME_UNKNOWN = "outcome unknown: the turn ended while this call was running"
NEVER_CAME = "outcome unknown: the turn ended while this call's result was still to come"
WITHHELD = "(The call was made, and its result is withheld.)"
EDITED = "The approver changed the arguments, so the call was made with:"
ASK_AGAIN = "Your answer was empty. Please answer."
TOOL_ERROR_PROMPT = "The call to {tool_names} failed: {error}\nCorrect the call and try again."


def start(event: Started) -> State:
    return State(event, event.at)


def fold(events: Sequence[Event]) -> State:
    assert isinstance(events[0], Started)
    state = start(events[0])
    for event in events[1:]:
        apply(state, event)
    return state


def apply(state: State, event: Event) -> State:
    """Update the state in place, so that a step costs the same however long the turn, and return it."""
    if not state.park:
        state.elapsed += max(0, event.at - state.last_at)
    state.last_at = event.at
    match event:
        case Admitted():
            _admit(state, state.start.text if event.text is None else event.text)
        case Answered():
            _answer(state, event)
        case Ended():
            _close_batch(state)
            state.phase = "ended"
            if event.reply:
                state.trail.append({"kind": "reply", "text": event.reply})
        case Intended() | Withdrawn():
            pending, step = state.pending(event.call_id), 1 if isinstance(event, Intended) else -1
            pending.intended = step > 0
            pending.intent = event if isinstance(event, Intended) else pending.intent
            state.effects += step
            state.writes += step * (pending.checked.effect == "write")
        case ToolEnded():
            state.detail = event.detail or state.detail
            _end_call(state, event)
        case ToolLost():
            state.detail = event.detail
        case Waiting():
            state.pending(event.call_id).waits_until = event.at + event.timeout
        case Completed():
            _complete(state, event)
        case Recovered():
            state.secret = state.secret or event.secret
        case Parked():
            state.park = event
            state.parks += 1
        case Resumed():
            _resume(state, event)
        case Stopped():
            _stop(state, event)
        case Compacted():
            _compact(state, event)
        case Retrieved():
            state.retrieving, state.retrieved, state.detail = False, event, event.detail or state.detail
            state.searches += 1
        case Guarded():
            _let_last_word_pass(state, event)
    return state


def _admit(state: State, text: str) -> None:
    state.phase = "working"
    state.retrieving, state.compacting = state.start.spec.retrieves, bool(state.start.compact)
    state.messages.append(Message("user", text, attachments=state.start.attachments))
    opening = state.start.spec.opening_message
    if opening and state.start.first and not (state.start.text.strip() or state.start.attachments):
        state.messages.append(Message("assistant", opening))
        state.ending = Ending("end_turn", opening)


def _count(state: State, usage: Usage) -> None:
    state.tokens_in += usage.tokens_in
    state.tokens_out += usage.tokens_out
    state.tokens_cached += usage.tokens_cached or 0
    state.estimated |= bool(usage.estimated)
    if usage.cost_usd is not None:
        state.cost_usd = round((state.cost_usd or 0) + usage.cost_usd, 9)


def _trail_entry(kind: str, content: str, usage: Usage) -> dict[str, Any]:
    entry = {"kind": kind, "content": content, "tokens_in": usage.tokens_in, "tokens_out": usage.tokens_out}
    return entry | {"model": usage.model} if usage.model else entry


def _compact(state: State, event: Compacted) -> None:
    _count(state, event.usage)
    state.compacting, state.compactions = event.more, state.compactions + 1
    state.detail = event.detail or state.detail
    if event.summary:
        state.summary = event.summary
        state.trail.append(_trail_entry("compaction", event.summary.text, event.usage))


def _answer(state: State, event: Answered) -> None:
    spoke = bool(event.text.strip())
    state.iterations += 1
    _count(state, event.usage)
    state.trail.append(_trail_entry("llm_call", event.text, event.usage))
    state.detail = event.detail or state.detail
    if event.fitted:
        state.fitted = event.fitted
    kept = event.text if spoke and not event.skip_push else ""
    if kept or event.calls:
        calls = tuple(checked.call for checked in event.calls) if event.calls else None
        state.messages.append(
            Message("assistant", kept, calls, event.reasoning, origin=event.origin, parts=event.parts)
        )

    if event.calls:
        _open_batch(state, event)
    elif (spoke or event.ends_conversation) and not event.follow_up and not event.misfit:
        state.ending = Ending("end_turn", event.text, data=event.data, truncated=bool(event.cut))
        if event.ends_conversation:
            state.ending.ends_conversation = not state.troubled
        return

    if state.iterations >= state.start.spec.limits.max_iter:
        if event.misfit:
            state.ending = Ending("invalid_output", "", "The agent gave no reply in the required form.", True)
        else:
            state.ending = Ending("max_turn_requests", APOLOGY, APOLOGY)
    elif not event.calls:
        misfit = event.misfit and f"Your answer doesn't fit the JSON schema: {event.misfit}. Answer again."
        state.messages.append(Message("user", event.follow_up or misfit or ASK_AGAIN))


def _open_batch(state: State, event: Answered) -> None:
    state.follow_up, state.secret = event.follow_up, state.secret or event.secret
    wave, after_a_read = 0, False
    for checked in event.calls:
        reads = checked.effect == "read" and not checked.ends_turn
        wave += not (reads and after_a_read)
        after_a_read = reads
        state.batch.append(PendingCall(checked, wave, checked.needs_approval))


def _end_call(state: State, event: ToolEnded, timed_out: bool = False) -> None:
    ended = state.pending(event.call_id)
    ended.outcome = event
    state.tool_calls += event.status != "blocked"
    state.troubled |= event.status != "ok"
    if event.unsure:
        state.unsure |= {ended.checked.call.name}
        for pending in state.batch:
            if pending.checked.call.name in state.unsure and not (pending.outcome or pending.refused):
                pending.needs_approval, pending.approved = True, False
    if any(not pending.outcome and pending.wave == ended.wave for pending in state.batch):
        return

    spec = state.start.spec
    failed = [
        (p.checked.call.name, o.result) for p in state.batch if (o := p.outcome) and o.status == "error"
    ]
    if failed and spec.on_tool_error == "stop":
        state.ending = Ending("error", message="A tool failed, so the agent stopped.")
    elif ended.checked.ends_turn and event.status == "ok" and not (timed_out or event.withheld):
        if spec.guardrails:
            state.last_word, ended.outcome = event, replace(event, result=WITHHELD)
        else:
            _reply_with(state, event)
    elif all(pending.outcome for pending in state.batch):
        _close_batch(state)
        failed = [(name, error) for name, error in failed if name not in state.unsure]
        if failed and spec.on_tool_error == "retry":
            prompt = spec.tool_error_prompt or TOOL_ERROR_PROMPT
            prompt = prompt.replace("{tool_names}", ", ".join(name for name, _ in failed))
            state.messages.append(Message("user", prompt.replace("{error}", "; ".join(e for _, e in failed))))
        if state.follow_up:
            state.messages.append(Message("user", state.follow_up))


def _reply_with(state: State, event: ToolEnded) -> None:
    state.ending = Ending("end_turn", as_text(event.result))
    _close_batch(state)
    if state.ending.reply.strip():
        state.messages.append(Message("assistant", state.ending.reply))


def _let_last_word_pass(state: State, event: Guarded) -> None:
    if not (word := state.last_word):
        raise LookupError("no result is waiting to be the reply")
    word = word if event.text is None else replace(word, result=event.text)
    state.pending(word.call_id).outcome, state.last_word = word, None
    _reply_with(state, word)


def _close_batch(state: State) -> None:
    """Give every call a result, in call order: providers refuse a history that lacks one."""
    for pending in state.batch:
        call = pending.checked.call
        if not pending.outcome and (pending.intended or pending.waits_until is not None):
            unknown = OUTCOME_UNKNOWN if pending.under_way else NEVER_CAME
            pending.outcome = ToolEnded(call_id=call.id, status="error", result=unknown)
        if pending.outcome and pending.outcome.status == "ok":
            content, failed = as_text(pending.outcome.result), None
        else:
            content, failed = as_text({"error": pending.outcome.result if pending.outcome else NOT_RUN}), True
        if pending.edited and pending.outcome:
            content += f"\n\n{EDITED} {as_text(call.args)}"
            content += (
                f"\nTheir reason: {reason}" if (reason := pending.decided and pending.decided.reason) else ""
            )
        state.messages.append(Message("tool", content, call_id=call.id, name=call.name, is_error=failed))
        if not pending.refused:
            made = signature(call)
            state.made[made] = state.made.get(made, 0) + 1
    state.trail += batch_trail(state)
    state.batch = []


def batch_trail(state: State) -> list[dict[str, Any]]:
    """The trail's entries for those calls of the current batch that have an outcome."""
    entries: list[dict[str, Any]] = []
    for pending in state.batch:
        outcome = pending.outcome
        if outcome and outcome.status == "blocked":
            name = pending.checked.call.name
            entries.append({"kind": "tool_call_blocked", "name": name, "reason": outcome.result})
        elif outcome:
            result = outcome.result if outcome.status == "ok" else {"error": outcome.result}
            entries.append(
                {"kind": "tool_call", **pending.shown, "result": result, "duration_ms": outcome.duration_ms}
            )
    return entries


def _resume(state: State, event: Resumed) -> None:
    state.park, state.resumed_at, state.secret = None, event.at, state.secret or event.secret
    for call_id, changes in event.edit.items() if isinstance(event, Edited) else ():
        pending = state.pending(call_id)
        call = replace(pending.checked.call, args=pending.checked.call.args | changes)
        pending.checked, pending.edited = replace(pending.checked, call=call), True
    for name, amount in (event.extend or {}).items():
        state.extensions[name] = state.extensions.get(name, 0) + amount
    for call_id, approved in (event.approve or {}).items():
        state.pending(call_id).approved, state.pending(call_id).decided = approved, event
        if not approved:
            denial = f"denied: {event.reason}" if event.reason else "denied"
            _end_call(state, ToolEnded(call_id=call_id, status="blocked", result=denial))
    if doubted := state.in_doubt:
        if event.retry:
            doubted.intended = False
        else:
            _end_call(state, ToolEnded(call_id=doubted.checked.call.id, result=event.result))


def _complete(state: State, event: Completed) -> None:
    state.park, state.resumed_at = None, event.at
    if event.error is None:
        result = {"timed_out": True} if event.timed_out else event.result
        _end_call(state, ToolEnded(call_id=event.call_id, result=result), bool(event.timed_out))
    else:
        _end_call(state, ToolEnded(call_id=event.call_id, status="error", result=event.error))


def _stop(state: State, event: Stopped) -> None:
    state.detail = event.detail or state.detail
    if event.usage:
        state.iterations += 1
        _count(state, event.usage)
    if state.in_doubt and not state.park:
        return  # Someone has to hear of that write: the run parks instead of ending.
    state.park = None
    state.ending = Ending(event.reason, event.reply or "", event.message, event.transient, code=event.code)
    state.ending.interrupted = bool(event.interrupted)
    state.ending.denial = next((v for v in event.verdicts or () if v.outcome == "denied"), None)
