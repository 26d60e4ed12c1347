"""What a model call sees of the history, and what user code sees of the run."""

from typing import Any

from aw_runtime.core.history import History, Window, since_summary, tokens, tokens_in, turns_that_fit
from aw_runtime.core.keys import idempotency_key
from aw_runtime.core.messages import ToolCall, ToolSchema
from aw_runtime.core.state import State
from aw_runtime.engine.tool_types import ToolContext


def visible_history(state: State, history: History, tools: list[ToolSchema], origin: str) -> Window:
    """The newest whole turns that fit the limits. This turn follows them, and is never cut."""
    spec, limits = state.start.spec, state.start.spec.limits
    if limits.compact_at_tokens:
        window = since_summary(history, state.summary).within(limits.compact_at_tokens)
    else:
        window = Window(None, history)
    window = window.newest(min(limits.max_history_turns, turns_that_fit(history, state.fitted, origin)))
    if limit := limits.max_context_tokens:
        window = window.within(limit - tokens([spec.system_prompt, tools]) - tokens_in(state.messages))
    return window


def tool_context(state: State, deps: Any, call: ToolCall | None = None) -> ToolContext:
    start = state.start
    return ToolContext(
        tenant=start.tenant,
        env=start.env,
        session_id=start.session_id,
        run_id=start.run_id,
        input=start.input,
        deps=deps,
        idempotency_key=idempotency_key(state, call) if call else start.run_id,
    )
