"""What each event does to a run's state."""

from collections.abc import Sequence
from dataclasses import replace

from aw_runtime.core.batch import accept_reply, close_batch, end_call, open_batch
from aw_runtime.core.events import (
    Admitted,
    Answered,
    Compacted,
    Completed,
    Delegated,
    Edited,
    Ended,
    Event,
    Given,
    Guarded,
    HandedOff,
    Intended,
    Opening,
    Parked,
    Recovered,
    Resumed,
    Retrieved,
    Reviewed,
    Started,
    Stopped,
    ToolEnded,
    ToolLost,
    Upgraded,
    Usage,
    Waiting,
    Withdrawn,
)
from aw_runtime.core.frames import delegate, give_answer, hand_off, keep_handoff, leave, undo_handoff
from aw_runtime.core.history import NOT_SHOWN, given_turn
from aw_runtime.core.keys import leave_unsettled
from aw_runtime.core.messages import Message
from aw_runtime.core.side_turn import WITHDRAWN
from aw_runtime.core.state import Ending, FrameAgent, State

APOLOGY = "Sorry, I couldn't finish that. Please try again, or ask in another way."
ASK_AGAIN = "Your answer was empty. Please answer."
_WAS_WITHDRAWN = (
    "(This request came before your message that withdrew it. It is cancelled, and I won't carry it out.)"
)
STOPPED_WITH_IT = "not run, since the approver denied it or a call that was planned with it"


def start(event: Started) -> State:
    spec = event.spec
    state = State(
        event,
        event.at,
        event.format,
        handed=event.handed,
        spec=spec,
        holders={spec.agent_id: FrameAgent(spec)},
    )
    state.unsettled, state.cancelled_run = event.unsettled, event.cancelled_run
    _note_version(state, event)
    for spec in event.route:
        state.spec, state.holders[spec.agent_id] = spec, FrameAgent(spec)
    if act := event.act:
        state.messages = given_turn("", event.text)[:]
        state.ending, state.with_human = Ending("end_turn", event.text), act.kind != "hand_back"
    return state


def fold(events: Sequence[Event]) -> State:
    assert isinstance(events[0], Started)
    state = start(events[0])
    for event in events[1:]:
        apply(state, event)
    return state


def apply(state: State, event: Event) -> State:
    """Update the state in place, and return it."""
    if isinstance(event, Upgraded):
        state.format = event.format
        return state
    # Before a recovery, the run had no replica or was waiting for a provider.
    idle = state.park or isinstance(event, Recovered)
    if not idle and event.at > state.last_at:
        state.elapsed += event.at - state.last_at
    state.last_at = event.at
    if not isinstance(event, Recovered):
        state.park_to_repeat = None
    if isinstance(event, Opening):
        _note_version(state, event)
    elif isinstance(event, Answered | Stopped) and event.given:
        _note_given(state, event.given)
    match event:
        case Admitted():
            _admit(state, state.message if event.text is None else event.text)
        case Answered():
            _answer(state, event)
        case Ended():
            while state.callers:
                leave(state)
            if state.batch:
                close_batch(state)
            if event.reason == "cancelled" and state.detail == WITHDRAWN:
                state.messages.append(Message("assistant", _WAS_WITHDRAWN))
            state.phase = "ended"
            if event.reply:
                state.trail.append({"kind": "reply", "text": event.reply, **state.who})
        case Intended() | Withdrawn():
            pending, step = state.pending(event.call_id), 1 if isinstance(event, Intended) else -1
            pending.intended, pending.check = step > 0, None
            pending.intent = event if isinstance(event, Intended) else pending.intent
            state.effects += step
            state.withdrawn |= step < 0
            state.writes += step * (pending.checked.effect == "write")
            if pending.intended and pending.checked.effect == "idempotent":
                leave_unsettled(state, pending)
        case Reviewed():
            _review(state, event)
        case ToolEnded():
            state.detail = event.detail or state.detail
            end_call(state, event)
        case ToolLost():
            state.detail, state.pending(event.call_id).check = event.detail, event.check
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
            _retrieve(state, event)
        case Guarded():
            accept_reply(state, event)
        case HandedOff():
            hand_off(state, event)
        case Delegated():
            delegate(state, event)
    if state.callers and state.ending and not state.ending.whole:
        give_answer(state, state.ending)
    return state


def _note_version(state: State, event: Opening) -> None:
    if event.version:
        state.versions = [*(other for other in state.versions if other != event.version), event.version]


def _note_given(state: State, given: Given) -> None:
    state.offered = state.offered if given.offered is None else given.offered
    state.made_messages += [part for part in given.messages if isinstance(part, dict)]


def _admit(state: State, text: str) -> None:
    state.admitting = False
    if state.handed_by:
        state.messages[0] = replace(state.messages[0], content=text)
        return keep_handoff(state)
    if state.asked_by:
        return state.messages.append(Message("user", text))
    state.phase = "working"
    state.retrieving, state.compacting = state.spec.retrieves, state.start.compact
    state.messages.append(Message("user", text, attachments=state.start.attachments or None))
    opening = state.start.spec.opening_message
    if state.start.with_human:
        state.ending = Ending("end_turn")
    elif opening and state.start.first and not (state.start.text.strip() or state.start.attachments):
        state.messages.append(Message("assistant", opening))
        state.ending = Ending("end_turn", opening)
        if (schema := state.spec.output_schema) is not None:
            from aw_runtime.core.output import read_output

            state.ending.data = read_output(opening, schema)[0]
    return None


def _retrieve(state: State, event: Retrieved) -> None:
    state.retrieving, state.retrieved, state.detail = False, event, event.detail or state.detail
    state.searches += 1
    if state.spec.knowledge:
        earlier = state.sources or []
        state.sources = earlier + [passage for passage in event.passages if passage not in earlier]


def _count(state: State, usage: Usage) -> None:
    state.tokens_in += usage.tokens_in
    state.tokens_out += usage.tokens_out
    state.tokens_cached += usage.tokens_cached
    state.estimated |= usage.estimated
    if usage.cost_usd is not None:
        state.cost_usd = round((state.cost_usd or 0) + usage.cost_usd, 9)
    elif usage.unpriced:
        state.unpriced = True
    state.elapsed = max(0, state.elapsed - usage.waited_ms / 1000)


def _add_model_call(state: State, kind: str, content: str, usage: Usage) -> None:
    entry = {"kind": kind, "content": content, "tokens_in": usage.tokens_in, "tokens_out": usage.tokens_out}
    if usage.model:
        entry["model"] = usage.model
    state.trail.append(entry | state.who)


def _compact(state: State, event: Compacted) -> None:
    _count(state, event.usage)
    state.compacting, state.compactions = event.more, state.compactions + 1
    state.detail = event.detail or state.detail
    if event.summary:
        state.summary = event.summary
        _add_model_call(state, "compaction", event.summary.text, event.usage)


def _answer(state: State, event: Answered) -> None:
    spoke, holder = bool(event.text.strip()), state.holder
    state.iterations, state.steps, holder.steps = state.iterations + 1, state.steps + 1, holder.steps + 1
    _count(state, event.usage)
    _add_model_call(state, "llm_call", event.text, event.usage)
    state.detail = event.detail or state.detail
    if event.fitted:
        state.fitted = event.fitted
    kept = event.text if spoke and not event.skip_push else ""
    if kept or event.calls:
        calls = tuple(checked.call for checked in event.calls) or None
        reasoning, parts = event.reasoning or None, event.parts or None
        state.messages.append(Message("assistant", kept, calls, reasoning, origin=event.origin, parts=parts))

    if event.ends_conversation:
        state.closing = "conversation"
    if event.calls:
        open_batch(state, event)
    elif (spoke or event.ends_conversation) and not event.follow_up and not event.misfit:
        state.ending = Ending("end_turn", event.text, data=event.data, truncated=event.cut)
        state.ending.ends_conversation = state.closing == "conversation" and not state.had_failed_call
        return

    first = next(iter(state.holders.values()))
    if state.steps >= first.spec.limits.max_iter or holder.steps >= holder.spec.limits.max_iter:
        if event.misfit:
            state.ending = Ending("invalid_output", "", "The agent gave no reply in the required form.", True)
        else:
            state.ending = Ending("max_turn_requests", APOLOGY, APOLOGY)
    elif not event.calls:
        misfit = event.misfit and f"Your answer doesn't fit the JSON schema: {event.misfit}. Answer again."
        state.messages.append(Message("user", event.follow_up or misfit or ASK_AGAIN))


def _review(state: State, event: Reviewed) -> None:
    for call_id, review in event.calls.items():
        pending = state.pending(call_id)
        pending.checked = replace(
            pending.checked,
            args=review.args,
            schema=review.schema,
            defaults_hidden=False,
            approval=review.approval,
        )
        if review.waits:
            pending.needs_approval, pending.approvals = True, []


def _resume(state: State, event: Resumed) -> None:
    if event.extend:
        _extend(state, event.extend)
    if event.approve and all(event.approve.values()) and not isinstance(event, Edited):
        state.park_to_repeat = state.park
    state.park, state.resumed_at, state.secret = None, event.at, state.secret or event.secret
    if isinstance(event, Edited):
        _edit(state, event)
    _decide(state, event)
    if doubted := state.in_doubt:
        if event.retry:
            doubted.intended = False
            if doubted.checked.approval and doubted.checked.approval.by == "staff":
                doubted.approvals = [event]  # To pay again needs as many people as to pay did.
        else:
            end_call(state, ToolEnded(call_id=doubted.checked.call.id, result=event.result))


def _edit(state: State, event: Edited) -> None:
    for call_id, written in event.written.items():
        pending = state.pending(call_id)
        call, args = replace(pending.checked.call, args=written), event.args.get(call_id)
        pending.checked = replace(
            pending.checked, call=call, args=args, defaults_hidden=event.defaults_hidden
        )
        pending.edited, pending.approvals = True, []


def _decide(state: State, event: Resumed) -> None:
    """Apply an approver's decisions.

    A denied call ends at once. A call that is stopped along with it is only marked, since it may be in another
    frame.
    """
    verdicts, because = dict(event.approve), f": {event.reason}" if event.reason else ""
    for pending in state.other_effects:
        if verdicts.pop(pending.checked.call.id, True) is False:
            pending.checked = replace(pending.checked, error=STOPPED_WITH_IT + because, blocked=True)
    for call_id, approved in verdicts.items():
        state.pending(call_id).decided = event
        if approved:
            state.pending(call_id).approvals.append(event)
        else:
            end_call(state, ToolEnded(call_id=call_id, status="blocked", result="denied" + because))


def _extend(state: State, amounts: dict[str, int | float]) -> None:
    """Extend the budgets of the agent that the park names, in each of that agent's frames."""
    named = (state.park.details.get("agent") if state.park else None) or state.start.spec.agent_id
    for holder in (holder for holder in state.everyone if holder.spec.agent_id == named):
        for name, amount in amounts.items():
            holder.extensions[name] = holder.extensions.get(name, 0) + amount


def _complete(state: State, event: Completed) -> None:
    state.park, state.resumed_at = None, event.at
    if event.error is None:
        result = {"timed_out": True} if event.timed_out else event.result
        end_call(state, ToolEnded(call_id=event.call_id, result=result), event.timed_out)
    else:
        end_call(state, ToolEnded(call_id=event.call_id, status="error", result=event.error))


def _stop(state: State, event: Stopped) -> None:
    state.detail = event.detail or state.detail
    if event.usage:
        state.iterations += 1
        _count(state, event.usage)
    if state.in_doubt and not state.park:
        return  # Someone has to hear of that write: the run parks instead of ending.
    state.park = None
    state.ending = Ending(event.reason, event.reply, event.message, event.transient)
    state.ending.interrupted, state.ending.whole = event.interrupted, not event.local
    state.ending.cause, state.ending.superseded_by = event.cause, event.superseded_by
    state.ending.refusal = event.refusal
    state.ending.denial = next((v for v in event.verdicts if v.outcome == "denied"), None)
    if state.handed_by:
        if event.reason in ("error", "guardrail_denied"):
            # The message was denied, or couldn't be judged, though the agent before had let it in.
            state.messages[0] = Message("user", NOT_SHOWN)
        undo_handoff(state, state.handed_by)
