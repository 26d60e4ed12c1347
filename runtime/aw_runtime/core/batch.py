"""Tracks a batch: the tool calls of one model answer, from when they are planned until each has a result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aw_runtime.core.events import Answered, Guarded, ToolEnded
from aw_runtime.core.keys import leave_unsettled, settle, signature
from aw_runtime.core.messages import Message
from aw_runtime.core.state import Ending, PendingCall, State, SubAgentEffect
from aw_runtime.core.values import as_text

NOT_RUN = "not run: the turn ended first"
OUTCOME_UNKNOWN = "outcome unknown: the turn ended while this call was running"
NEVER_CAME = "outcome unknown: the turn ended while this call's result was still to come"
CUT_SHORT = "the turn ended before the agent had answered."
WITHHELD = "(The call was made, and its result is withheld.)"
EDITED = "The approver changed the arguments, so the call was made with:"
TOOL_ERROR_PROMPT = "The call to {tool_names} failed: {error}\nCorrect the call and try again."
_ASK_FOR_DATA = "That call has ended the turn. Now give your answer, as JSON that fits the schema."
_ARGUMENTS_SHOWN = 500


def open_batch(state: State, event: Answered) -> None:
    state.follow_up, state.secret = event.follow_up, state.secret or event.secret
    wave, after_a_read = 0, False
    for checked in event.calls:
        reads = checked.effect == "read" and not (checked.ends_turn or checked.agent)
        wave += not (reads and after_a_read)
        after_a_read = reads
        state.batch.append(PendingCall(checked, wave, checked.needs_approval))
        state.call_ids.append(checked.call.id)


def require_approval(state: State, tools: set[str]) -> None:
    """From now on, a call to any of these tools needs approval, even if it has been approved already."""
    state.unsure |= tools
    for pending in (pending for frame in (*state.callers, state) for pending in frame.batch):
        if pending.checked.call.name in state.unsure and not (pending.outcome or pending.refused):
            pending.needs_approval, pending.approvals = True, []
            if pending.checked.approval and pending.checked.approval.by == "customer":
                pending.checked = replace(pending.checked, approval=None)  # It is for the staff now.


def end_call(state: State, event: ToolEnded, timed_out: bool = False) -> None:
    ended = state.pending(event.call_id)
    ended.outcome = event
    state.tool_calls += event.status != "blocked"
    state.had_failed_call |= event.status != "ok"
    if event.unsure:
        leave_unsettled(state, ended)
    elif ended.intent and not (event.unsettled or timed_out or event.status == "blocked"):
        settle(state, ended)
    if ended.checked.withdraws and event.status == "ok" and state.start.beside:
        state.cancelled_run = state.start.beside.run_id
    state.with_human |= ended.checked.transfers and event.status == "ok"
    if event.unsure:
        require_approval(state, {ended.checked.call.name})
    waves_left = [pending.wave for pending in state.batch if not pending.outcome]
    if ended.wave in waves_left:
        return

    failed = _failures(state) if state.spec.on_tool_error != "report" else []
    if failed and state.spec.on_tool_error == "stop":
        state.ending = Ending("error", message="A tool failed, so the agent stopped.")
    elif ended.checked.ends_turn and event.status == "ok" and not (timed_out or event.withheld):
        if ended.checked.transfers:  # Its words are ours, and no schema or guardrail may undo the transfer.
            _reply_with(state, event)
        elif state.guards_result(ended.checked.ends_turn):
            state.pending_reply, ended.outcome = event, replace(event, result=WITHHELD)
        elif state.spec.output_schema is not None:
            state.pending_reply = event
        else:
            _reply_with(state, event)
    elif not waves_left:
        prompt = _retry_prompt(state, failed) if failed else None
        close_batch(state)
        if prompt is not None:
            state.messages.append(Message("user", prompt))
        if state.follow_up:
            state.messages.append(Message("user", state.follow_up))


def _failures(state: State) -> list[tuple[str, str]]:
    """The tool's name and the error, for each call that failed."""
    return [(p.checked.call.name, o.result) for p in state.batch if (o := p.outcome) and o.status == "error"]


def _retry_prompt(state: State, failed: list[tuple[str, str]]) -> str | None:
    """The message that asks the model to retry its failed calls, apart from those that may have had an effect."""
    acted = state.unsure | {pending.checked.call.name for pending in state.batch if pending.acts}
    if not (failed := [(name, error) for name, error in failed if name not in acted]):
        return None
    prompt = state.spec.tool_error_prompt or TOOL_ERROR_PROMPT
    prompt = prompt.replace("{tool_names}", ", ".join(name for name, _ in failed))
    return prompt.replace("{error}", "; ".join(error for _, error in failed))


def _reply_with(state: State, event: ToolEnded, data: Any = None) -> None:
    state.ending = Ending("end_turn", as_text(event.result), data=data)
    close_batch(state)
    if state.ending.reply.strip():
        state.messages.append(Message("assistant", state.ending.reply))


def accept_reply(state: State, event: Guarded) -> None:
    if not (word := state.pending_reply):
        raise LookupError("no result is waiting to be the reply")
    word = word if event.text is None else replace(word, result=event.text)
    state.pending(word.call_id).outcome, state.pending_reply = word, None
    if event.misfit:
        close_batch(state)
        state.closing = "turn"
        state.messages.append(Message("user", _ASK_FOR_DATA))
    else:
        _reply_with(state, word, event.data)


def close_batch(state: State) -> None:
    """Give every call a result, in call order: providers refuse a history that lacks one."""
    for pending in state.batch:
        call = pending.checked.call
        if not pending.outcome and (unknown := _why_unknown(pending)):
            pending.outcome = ToolEnded(call_id=call.id, status="error", result=unknown, unsure=True)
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
    add_to_trail(state, state.batch)
    state.batch = []


def _why_unknown(pending: PendingCall) -> str | None:
    """What to tell the model about a call that began and has no result. None if the call never began."""
    if pending.acts is not None:
        return with_effects(CUT_SHORT, pending.acts)
    if pending.waits_until is not None:
        return NEVER_CAME
    return OUTCOME_UNKNOWN if pending.intended else None


def add_to_trail(state: State, calls: Sequence[PendingCall]) -> None:
    """Add calls of the batch to the run's trail and counts, once each."""
    state.trail += batch_trail(state, calls)
    for pending in calls:
        call, outcome = pending.checked.call, pending.outcome
        if not (pending.in_trail or pending.refused):
            made = signature(call)
            state.call_counts[made] = state.call_counts.get(made, 0) + 1
            if state.callers and pending.intended and outcome and _may_have_acted(outcome):
                state.acts.append(SubAgentEffect(call, outcome.status == "ok"))
        pending.in_trail = True


def _may_have_acted(outcome: ToolEnded) -> bool:
    """A ToolError, which has no `detail`, says that nothing happened."""
    return bool(outcome.status == "ok" or outcome.unsure or outcome.detail)


def batch_trail(state: State, calls: Sequence[PendingCall] | None = None) -> list[dict[str, Any]]:
    """The entries that the trail lacks, for those calls of the batch that have an outcome."""
    entries: list[dict[str, Any]] = []
    for pending in state.batch if calls is None else calls:
        outcome = None if pending.in_trail else pending.outcome
        if outcome and outcome.status == "blocked":
            name = pending.checked.call.name
            entries.append({"kind": "tool_call_blocked", "name": name, "reason": outcome.result})
        elif outcome:
            result = outcome.result if outcome.status == "ok" else {"error": outcome.result}
            call = pending.shown | {"args": pending.checked.call.args}
            entries.append(
                {"kind": "tool_call", **call, "result": result, "duration_ms": outcome.duration_ms}
            )
    return [entry | state.who for entry in entries]


def with_effects(failure: str, acts: Sequence[SubAgentEffect]) -> str:
    """Add a sub-agent's effects to the text of its failure, since its caller has no other way to learn of them."""
    lines = [f"- {act.call.name}({as_text(act.call.args)[:_ARGUMENTS_SHOWN]}): {act.outcome}" for act in acts]
    return (
        "\n".join([f"{failure} It had made these calls, which must not be repeated:", *lines])
        if acts
        else failure
    )
