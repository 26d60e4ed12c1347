"""OpenAI's chat completions. What they have no field for is under `aw`."""

import time
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, Literal

from openai.types import CompletionUsage
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ChatCompletionMessage, chat_completion
from openai.types.chat.chat_completion_chunk import Choice, ChoiceDelta

from aw_serve.console.protocols.errors import error_of
from aw_serve.console.protocols.parts import Began, Finished, Part, Text, TextEnded, ToolBegan, ToolEnded

Json = dict[str, Any]
WITHDRAWN = "\n\n[That answer was withdrawn.]"


class Completion:
    def __init__(self, message_id: str, agent: str, session: str, *, with_usage: bool = False) -> None:
        self._about: Json = {"id": f"chatcmpl-{message_id}", "created": int(time.time()), "model": agent}
        self._session, self._with_usage, self._has_said = session, with_usage, False

    def whole(self, end: Finished) -> Json:
        text = end.park["message"] if end.park else end.output.get("reply", "")
        message = ChatCompletionMessage(role="assistant", content=text)
        choice = chat_completion.Choice(index=0, message=message, finish_reason=_finish_reason(end))
        made = ChatCompletion(object="chat.completion", choices=[choice], usage=_usage(end), **self._about)
        return made.to_dict() | {"aw": self._outcome(end)}

    def chunks_of(self, part: Part) -> Iterator[Json]:
        match part:
            case Began():
                yield self._chunk(ChoiceDelta(role="assistant", content=""))
            case Text(text=text, is_first=is_first):
                yield self._chunk(ChoiceDelta(content="\n\n" * (is_first and self._has_said) + text))
                self._has_said = True
            case TextEnded(withdrawn=True):
                yield self._chunk(ChoiceDelta(content=WITHDRAWN)) | {"aw": {"type": "text.withdrawn"}}
            case ToolBegan() | ToolEnded():  # As `tool_calls`, they would be the client's to run.
                kind = "tool.started" if isinstance(part, ToolBegan) else "tool.completed"
                yield self._chunk(ChoiceDelta()) | {
                    "aw": {"type": kind, **{f.name: getattr(part, f.name) for f in fields(part)}}
                }
            case Finished(error=error) if error:
                yield {"error": error_of(error["code"], error["message"], 500)}
            case Finished():
                yield self._chunk(ChoiceDelta(), _finish_reason(part)) | {"aw": self._outcome(part)}
                if self._with_usage and (usage := _usage(part)):
                    yield ChatCompletionChunk(
                        object="chat.completion.chunk", choices=[], usage=usage, **self._about
                    ).to_dict()

    def _chunk(
        self, delta: ChoiceDelta, reason: Literal["stop", "length", "content_filter"] | None = None
    ) -> Json:
        choice = Choice(index=0, delta=delta, finish_reason=reason)
        return ChatCompletionChunk(object="chat.completion.chunk", choices=[choice], **self._about).to_dict()

    def _outcome(self, end: Finished) -> Json:
        more: Json = {
            name: end.output[name]
            for name in ("run_id", "terminated_by", "sources", "data")
            if name in end.output
        }
        return {
            "type": "response",
            "session": self._session,
            **more,
            **({"park": end.park} if end.park else {}),
        }


def _finish_reason(end: Finished) -> Literal["stop", "length", "content_filter"]:
    if end.output.get("terminated_by") in ("guardrail_denied", "refused"):
        return "content_filter"
    return "length" if end.output.get("reply_truncated") else "stop"


def _usage(end: Finished) -> CompletionUsage | None:
    if not (usage := end.output.get("usage")):
        return None
    given, made = usage["tokens_in"], usage["tokens_out"]
    return CompletionUsage(prompt_tokens=given, completion_tokens=made, total_tokens=given + made)
