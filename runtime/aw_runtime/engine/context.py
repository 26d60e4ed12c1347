"""What a model call sees of the history, and what user code sees of the run."""

from typing import Any

from aw_runtime.core.attachments import shown_to
from aw_runtime.core.history import (
    History,
    Transcript,
    Window,
    since_summary,
    tokens,
    tokens_in,
    turns_that_fit,
    with_earlier_results_cut,
)
from aw_runtime.core.keys import idempotency_key, user_id_of
from aw_runtime.core.messages import Message, ToolCall, ToolSchema
from aw_runtime.core.prompts import own_messages
from aw_runtime.core.state import State
from aw_runtime.core.tokens import wait_token
from aw_runtime.engine.tool_types import Approved, ToolContext


def visible_history(state: State, history: History, tools: list[ToolSchema], origin: str) -> Window:
    """The newest whole turns that fit the limits. This turn follows them."""
    if state.callers:
        return Window(None, _earlier_files(state, history))
    spec, limits = state.spec, state.start.spec.limits  # The history was loaded by the first agent's.
    history = with_earlier_results_cut(history, state.fitted, origin)
    if limits.compact_at_tokens:
        window = since_summary(history, state.summary).within(limits.compact_at_tokens)
    else:
        window = Window(None, history)
    window = window.newest(min(limits.max_history_turns, turns_that_fit(history, state.fitted, origin)))
    if limit := spec.limits.max_context_tokens:
        window = window.within(limit - tokens([spec.system_prompt, tools]) - tokens_in(own_messages(state)))
    return window


def _earlier_files(state: State, history: History) -> History:
    """For a sub-agent that takes files, the last that the user sent: a question often follows its photo."""
    turns = Window(None, history).newest(state.start.spec.limits.max_history_turns).turns
    files = next(filter(None, (turn.shown[0].attachments for turn in reversed(turns) if turn.shown)), None)
    if not (files and shown_to(state)) or state.start.attachments:
        return []
    sent = Message("user", "These files came earlier in the conversation.", attachments=files)
    return [Transcript([sent, Message("assistant", "Understood.")])]


def tool_context(state: State, deps: Any, call: ToolCall | None = None) -> ToolContext:
    start = state.start
    pending = next((pending for pending in state.batch if pending.checked.call is call), None)
    decided = pending.decided if pending else None
    names = tuple(each.by for each in pending.counted if each.by) if pending else ()
    return ToolContext(
        tenant=start.tenant,
        env=start.env,
        session_id=start.session_id,
        run_id=start.run_id,
        agent=state.spec.agent_id,
        user_id=user_id_of(start.input),
        input=start.input,
        deps=deps,
        idempotency_key=idempotency_key(state, call) if call else start.run_id,
        approval=Approved(decided.by, decided.reason, names) if decided else None,
        wait_token=wait_token(state, pending.checked.call.id) if pending else "",
    )
