"""Types and helpers that the wire formats share."""

import json
import re
from base64 import b64decode
from collections.abc import Collection, Iterator
from typing import Any, Literal, Protocol

from aw_runtime import Attachment, Message, ModelAnswer, ModelRequest, ToolCall

Json = dict[str, Any]
Quirk = Literal[
    "alternating_roles",
    "content_filter",
    "cuts_prompt",
    "empty_function_call",
    "format_blocks_calls",
    "index_zero",
    "interleaved",
    "json_text_values",
    "needs_tools",
    "no_call_ids",
    "no_item_ids",
    "no_stream_options",
    "no_usage",
    "null_arguments",
    "object_arguments",
    "odd_call_ids",
    "repeated_names",
    "signed_calls",
    "think_tags",
    "trickle",
    "unopened_think",
]


class Invalid(Exception):
    """A request that a real provider would answer with a 400."""


class Dialect(Protocol):
    path: str

    def __init__(self, quirks: Collection[Quirk]) -> None: ...

    def read(self, body: Json) -> ModelRequest:
        """Parse a request's body. Raises Invalid."""

    def whole(self, answer: ModelAnswer) -> Json: ...

    def stream(self, answer: ModelAnswer, body: Json) -> Iterator[str]: ...

    def too_long(self, tokens: int, limit: int) -> str:
        """The API's error message for a prompt that is over the limit."""


def history_fault(messages: list[Message]) -> str | None:
    """Why a real provider would refuse these messages, or None if it wouldn't."""
    unanswered: set[str] = set()
    seen: set[str] = set()
    for message in messages:
        if message.role == "tool":
            if message.call_id not in unanswered:
                return f"the result for {message.call_id} follows no such call"
            unanswered.remove(message.call_id)
            continue
        if unanswered:
            break
        if message.role == "assistant" and not message.content.strip() and not message.tool_calls:
            return "an assistant message is empty"
        for call in message.tool_calls or ():
            if call.id in seen or not all(
                re.fullmatch(r"[\w-]{1,64}", s, re.ASCII) for s in (call.id, call.name)
            ):
                return f"the call {call.id!r} has a repeated or malformed id or name"
            if not isinstance(call.args, dict):
                return f"the arguments of {call.id} are not an object"
            seen.add(call.id)
            unanswered.add(call.id)
    return f"these tool calls have no result: {sorted(unanswered)}" if unanswered else None


def file_at(url: str, media_type: str, name: str | None = None) -> Attachment:
    if found := re.match(r"data:([^;]+);base64,", url):
        return Attachment(found[1], name, data=b64decode(url[found.end() :], validate=True))
    return Attachment(media_type, name, url=url)


def arguments(call: ToolCall, quirks: Collection[Quirk]) -> str:
    """A call's arguments as JSON text. A script's string is sent as it is, so it may be broken or cut off."""
    args = call.args
    if "json_text_values" in quirks and isinstance(args, dict):
        args = {name: json.dumps(v) if isinstance(v, list | dict) else v for name, v in args.items()}
    return args if isinstance(args, str) else json.dumps(args)


def pieces(text: str) -> list[str]:
    return [text[at : at + 7] for at in range(0, len(text), 7)]


def thought_of(answer: ModelAnswer) -> str:
    return answer.reasoning[0]["content"] if answer.reasoning else ""


def in_order(answer: ModelAnswer, quirks: Collection[Quirk]) -> Iterator[tuple[str, Any]]:
    """Yield an answer's parts as (kind, part). With the quirk `interleaved`, reasoning comes before each call too."""
    if thought := thought_of(answer):
        yield "reasoning", thought
    if answer.text:
        yield "text", answer.text
    for number, call in enumerate(answer.tool_calls):
        if thought and "interleaved" in quirks and (number or answer.text):
            yield "reasoning", f"Now {call.name}."
        yield "call", call


def event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
