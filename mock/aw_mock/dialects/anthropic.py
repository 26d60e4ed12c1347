"""Anthropic's Messages API."""

import json
from base64 import b64decode
from collections.abc import Collection, Iterator
from typing import Any

from aw_mock.dialects.common import Invalid, Json, Quirk, arguments, event, in_order, pieces
from aw_mock.scripted import words
from aw_runtime import Attachment, Message, ModelAnswer, ModelRequest, ToolCall
from aw_runtime.core.messages import ToolSchema

_LARGEST_IMAGE = 5 * 2**20
"""The limit on an image's size, measured in base64."""
_STOPS = {"length": "max_tokens", "refusal": "refusal"}


class Anthropic:
    path = "messages"

    def __init__(self, quirks: Collection[Quirk]) -> None:
        self._quirks = quirks

    def read(self, body: Json) -> ModelRequest:
        if "max_tokens" not in body:
            raise Invalid("max_tokens: Field required")
        return ModelRequest(
            _text(_blocks(body.get("system", []))),
            [message for sent in body["messages"] for message in _messages(sent)],
            [
                ToolSchema(t["name"], t.get("description", ""), t["input_schema"])
                for t in body.get("tools", ())
            ],
            body.get("output_config", {}).get("format", {}).get("schema"),
        )

    def too_long(self, tokens: int, limit: int) -> str:
        return f"prompt is too long: {tokens} tokens > {limit} maximum"

    def whole(self, answer: ModelAnswer) -> Json:
        filtered = answer.stop == "refusal" and "content_filter" in self._quirks
        blocks: list[Json] = []
        for kind, part in () if filtered else in_order(answer, self._quirks):
            if kind == "reasoning":
                blocks.append({"type": "thinking", "thinking": part, "signature": _signature(len(blocks))})
            elif kind == "text":
                blocks.append({"type": "text", "text": part})
            else:
                given = _object(arguments(part, self._quirks))
                blocks.append({"type": "tool_use", "id": part.id, "name": part.name, "input": given})
        usage = {
            "input_tokens": answer.tokens_in - answer.tokens_cached,
            "cache_read_input_tokens": answer.tokens_cached,
            "output_tokens": answer.tokens_out,
        }
        return {
            "id": "fake",
            "type": "message",
            "role": "assistant",
            "model": "fake",
            "content": blocks,
            "stop_reason": _STOPS.get(answer.stop, "tool_use" if answer.tool_calls else "end_turn"),
            "usage": None if "no_usage" in self._quirks else usage,
        }

    def stream(self, answer: ModelAnswer, body: Json) -> Iterator[str]:
        whole, calls = self.whole(answer), iter(answer.tool_calls)
        yield event("message_start", message=whole | {"content": [], "stop_reason": None})
        yield event("ping")
        for index, block in enumerate(whole["content"]):
            empty: Json
            if block["type"] == "text":
                empty = {"text": ""}
                deltas = [{"type": "text_delta", "text": word} for word in words(block["text"])]
            elif block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
            else:
                text = arguments(next(calls), self._quirks)
                empty = {"input": {}}
                deltas = [
                    {"type": "input_json_delta", "partial_json": p} for p in ("", *pieces(text)) if p != "{}"
                ]
            yield event("content_block_start", index=index, content_block=block | empty)
            for delta in deltas:
                yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        yield event("message_delta", delta={"stop_reason": whole["stop_reason"]}, usage=whole["usage"])
        yield event("message_stop")


def _signature(place: int) -> str:
    return f"signed-{place}" if place else "signed"


def _object(text: str) -> Any:
    """Parse a call's arguments. A call that was cut off gets an empty object, as it may from Anthropic."""
    try:
        return json.loads(text)
    except ValueError:
        return {}


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(blocks: list[Json]) -> str:
    return "".join(block.get("text", "") for block in blocks)


def _messages(sent: Json) -> Iterator[Message]:
    blocks = _blocks(sent["content"])
    for place, block in enumerate(blocks):
        if block["type"] == "text" and not block["text"].strip():
            raise Invalid("messages: text content blocks must contain non-whitespace text")
        if block["type"] == "thinking" and block.get("signature") != _signature(place):
            raise Invalid("Invalid `signature` in `thinking` block: these blocks must remain as they were")
        if block["type"] == "tool_result" and place and blocks[place - 1]["type"] != "tool_result":
            raise Invalid("`tool_result` blocks must come first in their message")
    if sent["role"] == "assistant":
        calls = (ToolCall(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use")
        yield Message("assistant", _text(blocks), tuple(calls))
        return
    files: list[Attachment] = []
    for block in blocks:
        if block["type"] == "tool_result":
            text = _text(_blocks(block["content"]))
            yield Message("tool", text, call_id=block["tool_use_id"], is_error=block.get("is_error"))
        elif block["type"] == "text":
            yield Message("user", block["text"], attachments=tuple(files))
            files = []
        else:
            source = block["source"]
            if block["type"] == "image" and (size := len(source.get("data", ""))) > _LARGEST_IMAGE:
                raise Invalid(f"image exceeds 5 MB maximum: {size} bytes > {_LARGEST_IMAGE} bytes")
            data = b64decode(source["data"], validate=True) if "data" in source else None
            files.append(Attachment(source.get("media_type", ""), url=source.get("url"), data=data))
