"""OpenAI's Responses API."""

import json
from collections.abc import Collection, Iterator
from itertools import count, pairwise

from aw_mock.dialects.common import (
    Invalid,
    Json,
    Quirk,
    arguments,
    event,
    file_at,
    in_order,
    pieces,
)
from aw_mock.scripted import words
from aw_runtime import Message, ModelAnswer, ModelRequest, ToolCall
from aw_runtime.core.messages import ToolSchema


class Responses:
    """The Responses API. An item that follows the reasoning `rs_N` gets an id that ends in `_after_N`, to check
    the order.
    """

    path = "responses"

    def __init__(self, quirks: Collection[Quirk]) -> None:
        self._quirks, self._numbers = quirks, count(1)

    def read(self, body: Json) -> ModelRequest:
        items = body["input"]
        _check_links(items, stored=body.get("store", True))
        system = [body.get("instructions") or ""]
        messages: list[Message] = []
        for item in items:
            if item.get("role") in ("system", "developer"):
                system.append(_user(item).content)
            elif item.get("role") == "user":
                messages.append(_user(item))
            elif item.get("type") == "function_call_output":
                messages.append(Message("tool", item["output"], call_id=item["call_id"]))
            elif item.get("type") != "reasoning":
                _add_to_answer(messages, item)
        return ModelRequest(
            "\n\n".join(filter(None, system)),
            messages,
            [
                ToolSchema(t["name"], t.get("description") or "", t["parameters"])
                for t in body.get("tools", ())
            ],
            body.get("text", {}).get("format", {}).get("schema"),
        )

    def too_long(self, tokens: int, limit: int) -> str:
        return "Your input exceeds the context window of this model. Please adjust your input and try again."

    def whole(self, answer: ModelAnswer) -> Json:
        filtered = answer.stop == "refusal" and ("content_filter" in self._quirks or not answer.text)
        why = "content_filter" if filtered else "max_output_tokens" if answer.stop == "length" else None
        items: list[Json] = []
        for kind, part in in_order(answer, self._quirks):
            number = str(next(self._numbers))
            if items and items[-1]["type"] == "reasoning":
                number = f"after_{items[-1]['id'][3:]}"
            if kind == "reasoning":
                summary = [{"type": "summary_text", "text": part}]
                items.append(
                    {"type": kind, "id": f"rs_{number}", "summary": summary, "encrypted_content": "sealed"}
                )
            elif kind == "text":
                block: Json = {"type": "output_text", "text": part, "annotations": []}
                if answer.stop == "refusal" and not filtered:
                    block = {"type": "refusal", "refusal": part}
                items.append(
                    {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [block]}
                )
            else:
                call = {"call_id": part.id, "name": part.name, "arguments": arguments(part, self._quirks)}
                own = {} if "no_item_ids" in self._quirks else {"id": f"fc_{number}"}
                items.append({"type": "function_call", **own, **call})
            items[-1]["status"] = "completed"
        if why and items:
            items[-1]["status"] = "incomplete"
        usage = {
            "input_tokens": answer.tokens_in,
            "input_tokens_details": {"cached_tokens": answer.tokens_cached},
            "output_tokens": answer.tokens_out,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.tokens_in + answer.tokens_out,
        }
        return {
            "id": "resp_fake",
            "object": "response",
            "created_at": 1,
            "model": "fake",
            "status": "incomplete" if why else "completed",
            "incomplete_details": why and {"reason": why},
            "output": items,
            "usage": None if "no_usage" in self._quirks else usage,
        }

    def stream(self, answer: ModelAnswer, body: Json) -> Iterator[str]:
        for number, (kind, fields) in enumerate(_events(self.whole(answer))):
            yield event(f"response.{kind}", sequence_number=number, **fields)


def _events(whole: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = whole | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": begun}
    for index, item in enumerate(whole["output"]):
        empty = {name: type(item[name])() for name in ("summary", "content", "arguments") if name in item}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        for kind, fields in _item_events(item):
            yield kind, {"item_id": item.get("id") or item["call_id"], "output_index": index, **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        for piece in pieces(item["arguments"]):
            yield "function_call_arguments.delta", {"delta": piece}
        yield "function_call_arguments.done", {"arguments": item["arguments"], "name": item["name"]}
        return
    reasons = item["type"] == "reasoning"
    (block,) = item["summary" if reasons else "content"]
    at = {"summary_index" if reasons else "content_index": 0}
    part, kind = (
        ("reasoning_summary_part", "reasoning_summary_text") if reasons else ("content_part", block["type"])
    )
    field = "refusal" if kind == "refusal" else "text"
    yield f"{part}.added", {"part": block | {field: ""}, **at}
    for word in words(block[field]):
        yield f"{kind}.delta", {"delta": word, "logprobs": [], **at}
    yield f"{kind}.done", {field: block[field], "logprobs": [], **at}
    yield f"{part}.done", {"part": block, **at}


def _check_links(items: list[Json], stored: bool) -> None:
    for item, following in pairwise([{}, *items, {}]):
        own, after = item.get("id") or "", (following.get("id") or "").partition("_after_")[2]
        if item.get("type") == "reasoning":
            if not (stored or item.get("encrypted_content") == "sealed"):
                raise Invalid(
                    f"Item with id '{own}' not found. Items are not persisted when `store` is false."
                )
            if own != f"rs_{after}":
                raise Invalid(
                    f"Item '{own}' of type 'reasoning' was provided without its required following item."
                )
        elif after:
            raise Invalid(f"Item '{following['id']}' was provided without its required 'reasoning' item.")


def _user(item: Json) -> Message:
    content = item["content"]
    blocks = [{"text": content}] if isinstance(content, str) else content
    files = (
        file_at(
            block.get("image_url") or block.get("file_data") or block["file_url"], "", block.get("filename")
        )
        for block in blocks
        if "text" not in block
    )
    return Message("user", "".join(block.get("text", "") for block in blocks), attachments=tuple(files))


def _add_to_answer(messages: list[Message], item: Json) -> None:
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant", ""))
    if item.get("type") == "function_call":
        call = ToolCall(item["call_id"], item["name"], json.loads(item["arguments"]))
        messages[-1].tool_calls = (*(messages[-1].tool_calls or ()), call)
    else:
        messages[-1].content += _user(item).content
