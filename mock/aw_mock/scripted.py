"""The model behind `provider: mock`, and the canned agent."""

import asyncio
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from aw_runtime import ModelAnswer, ModelRequest, ToolCall
from aw_runtime.core.spec import AgentSpec, Llm, ScriptedAnswer

Script = Iterable[str | Mapping[str, Any] | ScriptedAnswer]
_NUMBERED = re.compile(r"c\d+")


def read_script(script: Script) -> list[ScriptedAnswer]:
    answers = [
        ScriptedAnswer.model_validate(entry) for entry in ([script] if isinstance(script, str) else script)
    ]
    if not answers:
        raise ValueError("a script needs at least one entry")
    return answers


def words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


class ScriptedModel:
    """A model that follows a script: the Nth call of each turn gets the Nth entry, and the last entry repeats.

    An entry is a text, or a mapping of `text`, `tool_calls`, `reasoning`, `stop`, `delay`, `tokens_in`,
    `tokens_out` and `tokens_cached`. A call for a summary gets the last entry.
    """

    def __init__(self, script: Script) -> None:
        self._script = read_script(script)

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None] | None) -> ModelAnswer:
        entry = self._script[min(request.step, len(self._script) - 1)]
        await asyncio.sleep(entry.delay)  # Even a delay of 0 lets other tasks run, as a real model does.
        if on_text:
            for word in words(entry.text):
                on_text(word)
        answer = ModelAnswer(entry.text, [], entry.tokens_in, entry.tokens_out)
        answer.stop, answer.tokens_cached = entry.stop or "complete", entry.tokens_cached or 0
        if entry.reasoning:
            block = {"id": None, "signature": None, "provider_name": None, "provider_details": None}
            answer.reasoning = ({"content": entry.reasoning, **block},)
        if entry.tool_calls:
            made = next((_number(m.call_id) for m in reversed(request.messages) if m.call_id), 0)
            for number, call in enumerate(entry.tool_calls, made + 1):
                answer.tool_calls.append(ToolCall(call.id or f"c{number}", call.name, call.args))
        return answer


def _number(call_id: str) -> int:
    return int(call_id[1:]) if _NUMBERED.fullmatch(call_id) else 0


def canned_agent(agent_id: str, reply: str) -> AgentSpec:
    return AgentSpec(agent_id=agent_id, llm=Llm(provider="mock", script=[ScriptedAnswer(text=reply)]))
