"""What a model call sees of the history, and what user code sees of the run."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from aw_runtime.core.keys import idempotency_key
from aw_runtime.core.messages import Message, ToolCall, ToolSchema
from aw_runtime.core.state import State
from aw_runtime.engine.tools import ToolContext

History = Sequence[Sequence[Message]]
"""A session's earlier turns, oldest first."""

_BYTES_PER_TOKEN = 4


def visible_messages(state: State, history: History, tools: list[ToolSchema]) -> list[Message]:
    """The newest whole turns that fit the limits, then this turn, which is never cut."""
    spec = state.start.spec
    turns = history[max(0, len(history) - spec.limits.max_history_turns) :]
    if limit := spec.limits.max_context_tokens:
        room = limit - _tokens([spec.system_prompt, tools, state.messages])
        first = len(turns)
        while first and (room := room - _tokens(turns[first - 1])) >= 0:
            first -= 1
        turns = turns[first:]
    return [message for turn in turns for message in turn] + state.messages


def _tokens(value: Any) -> int:
    return len(to_json(value, exclude_none=True)) // _BYTES_PER_TOKEN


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
