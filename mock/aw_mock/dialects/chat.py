"""OpenAI's Chat Completions, and the dialects of servers that copy it."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import pairwise

from aw_mock.dialects.common import Invalid, Json, Quirk, arguments, file_at, pieces, thought_of
from aw_mock.scripted import words
from aw_runtime import Attachment, Message, ModelAnswer, ModelRequest, ToolCall
from aw_runtime.core.messages import ToolSchema

_SIGNATURE = {"google": {"thought_signature": "signed"}}
_SKIPPED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Chat:
    path = "chat/completions"

    def __init__(self, quirks: Collection[Quirk]) -> None:
        self._quirks = quirks

    def read(self, body: Json) -> ModelRequest:
        self._check_settings(body)
        system = [_message(m).content for m in body["messages"] if m["role"] in ("system", "developer")]
        sent = [m for m in body["messages"] if m["role"] not in ("system", "developer")]
        self._check_history(sent, "mistral" in body.get("model", "").lower())
        functions = (tool["function"] for tool in body.get("tools", ()))
        return ModelRequest(
            "\n\n".join(system),
            [*map(_message, sent)],
            [ToolSchema(f["name"], f.get("description", ""), f["parameters"]) for f in functions],
            body.get("response_format", {}).get("json_schema", {}).get("schema"),
        )

    def too_long(self, tokens: int, limit: int) -> str:
        return f"This model's maximum context length is {limit} tokens. However, your messages came to {tokens} tokens."

    def _check_settings(self, body: Json) -> None:
        model = body.get("model", "")
        usual = "medium" if model.startswith(("gpt-5.6", "gpt-6")) else "none"
        reasons = body.get("reasoning_effort", usual) != "none"
        if body.get("tools") and reasons and model.startswith(("gpt-5.4", "gpt-5.6", "gpt-6")):
            raise Invalid(
                f"Function tools with reasoning_effort are not supported for {model}. Use /v1/responses."
            )
        if re.match(r"gpt-[\d.]+-(pro|codex)", model):
            raise Invalid("This model is only supported in v1/responses.")
        if "max_tokens" in body and re.match(r"o\d|gpt-[5-9]", model):
            raise Invalid("Unsupported parameter: 'max_tokens' is not supported with this model.")
        if "stream_options" in body and ("no_stream_options" in self._quirks or not body.get("stream")):
            raise Invalid("Unrecognized request argument supplied: stream_options")
        if body.get("tools") == []:
            raise Invalid("Invalid 'tools': empty array.")

    def _check_history(self, messages: list[Json], mistral: bool) -> None:
        for before, message in pairwise(messages):
            strict = mistral or "alternating_roles" in self._quirks
            if strict and message["role"] == "user" and before["role"] != "assistant":
                raise Invalid(f"Unexpected role 'user' after role '{before['role']}'")
        for message in messages:
            calls = message.get("tool_calls", ())
            for call in calls:
                if len(call["id"]) > 40 or (mistral and not re.fullmatch(r"[A-Za-z0-9]{9}", call["id"])):
                    raise Invalid(f"The tool call id {call['id']} has the wrong length or characters.")
        latest = max(
            (place for place, message in enumerate(messages) if message["role"] == "user"), default=0
        )
        firsts = (message["tool_calls"][0] for message in messages[latest:] if message.get("tool_calls"))
        if "signed_calls" in self._quirks and any(
            call.get("extra_content") not in (_SIGNATURE, _SKIPPED) for call in firsts
        ):
            raise Invalid("Function call is missing a thought_signature in functionCall parts.")

    def whole(self, answer: ModelAnswer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text or None}
        finish = "length" if answer.stop == "length" else "tool_calls" if answer.tool_calls else "stop"
        if thought := thought_of(answer):
            if "think_tags" in self._quirks or "unopened_think" in self._quirks:
                closed = answer.stop != "length" or answer.text or answer.tool_calls
                opening = "<think>\n" if "think_tags" in self._quirks else ""
                closing = "\n</think>\n\n" if closed else ""
                message["content"] = opening + thought + closing + answer.text
            else:
                message["reasoning_content"] = thought
        if "empty_function_call" in self._quirks:
            message["function_call"] = {"name": "", "arguments": ""}
        if answer.tool_calls:
            message["tool_calls"] = [
                self._call(call, number) for number, call in enumerate(answer.tool_calls)
            ]
        if answer.stop == "refusal" and ("content_filter" in self._quirks or not answer.text):
            finish = "content_filter"
        elif answer.stop == "refusal":
            message |= {"content": None, "refusal": answer.text}
        choice = {"index": 0, "message": message, "finish_reason": finish}
        whole: Json = {
            "id": "fake",
            "object": "chat.completion",
            "created": 1,
            "model": "fake",
            "choices": [choice],
        }
        whole["provider"] = "fake"  # OpenRouter adds this.
        if "no_usage" not in self._quirks:
            whole["usage"] = {
                "prompt_tokens": answer.tokens_in,
                "completion_tokens": answer.tokens_out,
                "total_tokens": answer.tokens_in + answer.tokens_out,
                "prompt_tokens_details": {"cached_tokens": answer.tokens_cached},
            }
        return whole

    def _call(self, call: ToolCall, number: int) -> Json:
        quirks = self._quirks
        function: Json = {"name": call.name, "arguments": arguments(call, quirks)}
        if "null_arguments" in quirks and not call.args:
            function["arguments"] = None
        elif "object_arguments" in quirks and isinstance(call.args, dict):
            function["arguments"] = call.args
        written: Json = {"type": "function", "function": function}
        if "no_call_ids" not in quirks:
            written["id"] = f"functions.{call.name}:{number}" if "odd_call_ids" in quirks else call.id
        if "signed_calls" in quirks and number == 0:
            written["extra_content"] = _SIGNATURE
        return written

    def stream(self, answer: ModelAnswer, body: Json) -> Iterator[str]:
        whole = self.whole(answer)
        (choice,), usage = whole.pop("choices"), whole.pop("usage", None)
        whole["object"] = "chat.completion.chunk"

        def chunk(delta: Json, finish: str | None = None) -> str:
            choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
            return f"data: {json.dumps(whole | {'choices': choices})}\n\n"

        yield chunk(
            {"role": "assistant", "content": "", "function_call": choice["message"].get("function_call")}
        )
        for field in ("reasoning_content", "content", "refusal"):
            for word in words(choice["message"].get(field) or ""):
                yield chunk({field: word})
        for number, call in enumerate(choice["message"].get("tool_calls", ())):
            for piece in self._pieces(call):
                yield chunk(
                    {"tool_calls": [{"index": 0 if "index_zero" in self._quirks else number, **piece}]}
                )
        yield chunk({}, choice["finish_reason"])
        if usage and body.get("stream_options", {}).get("include_usage"):
            yield f"data: {json.dumps(whole | {'choices': [], 'usage': usage})}\n\n"
        yield "data: [DONE]\n\n"

    def _pieces(self, call: Json) -> Iterator[Json]:
        name, text = call["function"]["name"], call["function"]["arguments"]
        if not isinstance(text, str):
            yield call
            return
        yield call | {"function": {"name": name, "arguments": ""}}
        for piece in pieces(text):
            yield {
                "function": {"arguments": piece}
                | ({"name": name} if "repeated_names" in self._quirks else {})
            }


def _message(sent: Json) -> Message:
    content = sent.get("content") or ""
    blocks: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    files = [_file(block) for block in blocks if block["type"] != "text"]
    calls = (
        ToolCall(_plain(call["id"]), call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in sent.get("tool_calls", ())
    )
    text = "".join(block.get("text", "") for block in blocks)
    call_id = sent.get("tool_call_id")
    return Message(
        sent["role"], text, tuple(calls), call_id=call_id and _plain(call_id), attachments=tuple(files)
    )


def _file(block: Json) -> Attachment:
    if block["type"] == "image_url":
        return file_at(block["image_url"]["url"], "image/*")
    return file_at(block["file"]["file_data"], "", block["file"]["filename"])


def _plain(call_id: str) -> str:
    """An id that `history_fault` accepts. Chat Completions, unlike the other APIs, allows any character in one."""
    return re.sub(r"[.:]", "_", call_id)
