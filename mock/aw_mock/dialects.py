"""The two providers' wire formats, as far as the fake provider speaks them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from aw_mock.scripted import words
from aw_runtime import Message, ModelAnswer, ToolCall

Json = dict[str, Any]


def history_fault(messages: list[Message]) -> str | None:
    """Why a real provider would refuse these messages."""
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


def _arguments(call: ToolCall) -> str:
    return call.args if isinstance(call.args, str) else json.dumps(call.args)


def _thought(answer: ModelAnswer) -> str:
    return answer.reasoning[0]["content"] if answer.reasoning else ""


class OpenAI:
    path = "/v1/chat/completions"

    def read(self, body: Json) -> list[Message]:
        return [
            Message(
                message["role"],
                message.get("content") or "",
                tuple(
                    ToolCall(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
                    for call in message.get("tool_calls", ())
                ),
                call_id=message.get("tool_call_id"),
            )
            for message in body["messages"]
            if message["role"] not in ("system", "developer")
        ]

    def whole(self, answer: ModelAnswer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text}
        if answer.reasoning:
            message["reasoning_content"] = _thought(answer)
        if answer.tool_calls:
            message["tool_calls"] = [
                {
                    "index": i,
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": _arguments(c)},
                }
                for i, c in enumerate(answer.tool_calls)
            ]
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if answer.tool_calls else "stop",
        }
        usage = {
            "prompt_tokens": answer.tokens_in,
            "completion_tokens": answer.tokens_out,
            "total_tokens": answer.tokens_in + answer.tokens_out,
        }
        return {
            "id": "fake",
            "object": "chat.completion",
            "created": 1,
            "model": "fake",
            "choices": [choice],
            "usage": usage,
        }

    def stream(self, answer: ModelAnswer) -> Iterator[str]:
        whole = self.whole(answer)
        choice = whole["choices"][0]

        def chunk(delta: Json, finish: str | None = None, usage: Json | None = None) -> str:
            choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
            body = whole | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
            return f"data: {json.dumps(body)}\n\n"

        yield chunk({"role": "assistant", "reasoning_content": _thought(answer) or None})
        for word in words(answer.text):
            yield chunk({"content": word})
        for call in choice["message"].get("tool_calls", ()):
            yield chunk({"tool_calls": [call]})
        yield chunk({}, choice["finish_reason"], whole["usage"])
        yield "data: [DONE]\n\n"


class Anthropic:
    path = "/v1/messages"

    def read(self, body: Json) -> list[Message]:
        messages = []
        for message in body["messages"]:
            blocks = message["content"]
            blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
            if message["role"] == "assistant":
                calls = (ToolCall(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use")
                messages.append(
                    Message("assistant", "".join(b.get("text", "") for b in blocks), tuple(calls))
                )
                continue
            for block in blocks:
                if block["type"] == "tool_result":
                    content = block["content"]
                    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
                    messages.append(Message("tool", text, call_id=block["tool_use_id"]))
                else:
                    messages.append(Message("user", block["text"]))
        return messages

    def whole(self, answer: ModelAnswer) -> Json:
        blocks: list[Json] = []
        if answer.reasoning:
            blocks.append({"type": "thinking", "thinking": _thought(answer), "signature": "signed"})
        if answer.text:
            blocks.append({"type": "text", "text": answer.text})
        blocks += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": c.args} for c in answer.tool_calls
        ]
        return {
            "id": "fake",
            "type": "message",
            "role": "assistant",
            "model": "fake",
            "content": blocks,
            "stop_reason": "tool_use" if answer.tool_calls else "end_turn",
            "usage": {"input_tokens": answer.tokens_in, "output_tokens": answer.tokens_out},
        }

    def stream(self, answer: ModelAnswer) -> Iterator[str]:
        def event(kind: str, **fields: Any) -> str:
            return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

        whole = self.whole(answer)
        yield event("message_start", message=whole | {"content": [], "stop_reason": None})
        for index, block in enumerate(whole["content"]):
            empty: Json
            if block["type"] == "text":
                empty, deltas = (
                    {"text": ""},
                    [{"type": "text_delta", "text": w} for w in words(block["text"])],
                )
            elif block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
            else:
                arguments = _arguments(ToolCall("", "", block["input"]))
                empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
            yield event("content_block_start", index=index, content_block=block | empty)
            for delta in deltas:
                yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        yield event("message_delta", delta={"stop_reason": whole["stop_reason"]}, usage=whole["usage"])
        yield event("message_stop")
