"""Builds the body of a Chat Completions request. Pydantic AI's profile of the model says what it accepts."""

from base64 import b64encode
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from pydantic_ai._special_tokens import break_special_tokens, restore_special_tokens
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.settings import ModelSettings

from aw_digits import dumps
from aw_runtime.core.messages import Attachment, Message, ModelAnswer, ModelRequest
from aw_runtime.providers.chat.reader import REASONING_FIELDS
from aw_runtime.providers.files import as_prompt_text, is_text
from aw_runtime.providers.parameters import ToolsetCache, parameters_of
from aw_runtime.providers.shaping import NO_TEXT

Json = dict[str, Any]
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""The signature that Gemini accepts on a call that another model made."""
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")


class _FixedParts(NamedTuple):
    """The parts of a request that depend only on its tools and output schema."""

    fields: Json
    instructions: str | None
    """The output schema in words, for a model that has no native response format."""


class Writer:
    def __init__(self, model: OpenAIChatModel, settings: ModelSettings) -> None:
        self._model, self._settings = model, settings
        self._profile = profile = cast(Json, model.profile)
        self._fixed_parts = ToolsetCache(self._build_fixed_parts)
        self._asks_for_usage, self._signs_calls = True, False
        has_newer_field = (
            profile.get("openai_chat_supports_max_completion_tokens", True) and model.system != "ollama"
        )
        self._limit_field = "max_completion_tokens" if has_newer_field else "max_tokens"
        # A server may mistake special tokens in a user's text for its chat template's own, so they are escaped.
        self._escapes = bool(profile.get("may_tokenize_special_tokens_in_content"))
        self._escape: Callable[[str], str] = break_special_tokens if self._escapes else str
        self._thinking = thinking = model.prepare_request(settings, ModelRequestParameters())[1].thinking
        always = profile.get("thinking_always_enabled")
        self.reasons = bool(
            profile.get("thinking_enabled_by_default") if thinking is None else thinking or always
        )

    def body(self, request: ModelRequest, stream: bool) -> Json:
        fixed = self._fixed_parts.get(request)
        messages = [*map(self._message, request.messages)]
        self._fill_in_reasoning(messages)
        for message in messages if self._signs_calls else ():
            if calls := message.get("tool_calls"):
                calls[0].setdefault("extra_content", _UNSIGNED)
        if prompt := "\n\n".join(filter(None, (request.system_prompt, fixed.instructions))):
            messages.insert(
                0, {"role": self._profile.get("openai_system_prompt_role") or "system", "content": prompt}
            )
        body = fixed.fields | {"messages": messages, "stream": stream}
        if stream and self._asks_for_usage:
            body["stream_options"] = {"include_usage": True}
        if cache_options := self._settings.get("openai_prompt_cache_options"):
            body["prompt_cache_options"] = cache_options
        if limit := self._settings.get("max_tokens"):
            body[self._limit_field] = limit
        return body

    def adapt(self, sent: Json, refusal: str) -> bool:
        """Change later bodies to avoid what the server refused in `sent`. Returns whether to try again."""
        if "missing a thought_signature" in refusal and not self._signs_calls:
            self._signs_calls = True
        elif "stream_options" in refusal and "stream_options" in sent:
            self._asks_for_usage = False
        elif "max_completion_tokens" in refusal and "max_completion_tokens" in sent:
            if any(word in refusal.lower() for word in ("too large", "at most", "exceed", "less than")):
                return False
            self._limit_field = "max_tokens"
        else:
            return False
        return True

    def unescape(self, text: str) -> str:
        """Restore special tokens, since the model may repeat the escaped forms that it was shown."""
        return restore_special_tokens(text) if self._escapes else text

    def unescape_answer(self, answer: ModelAnswer) -> None:
        answer.text = self.unescape(answer.text)
        for call in answer.tool_calls:
            call.args = self.unescape(call.args)

    def _build_fixed_parts(self, request: ModelRequest) -> _FixedParts:
        profile, parameters = self._profile, parameters_of(request, self._model)
        _, parameters = self._model.prepare_request(self._settings, parameters)
        fields: Json = {"model": self._model.model_name}
        if "temperature" in self._settings and not (
            (profile.get("openai_supports_reasoning") and self.reasons)
            or "temperature" in profile.get("openai_unsupported_model_settings", ())
        ):
            fields["temperature"] = self._settings["temperature"]
        fields |= self._reasoning_fields()
        if tools := parameters.function_tools:
            functions = (
                {"name": t.name, "description": t.description or "", "parameters": t.parameters_json_schema}
                for t in tools
            )
            fields["tools"] = [{"type": "function", "function": function} for function in functions]
            fields["tool_choice"] = "auto"
        if (output := parameters.output_object) and parameters.output_mode == "native":
            described: Json = {"name": output.name, "schema": output.json_schema}
            if profile.get("openai_supports_strict_tool_definition", True):
                described["strict"] = output.strict
            fields["response_format"] = {"type": "json_schema", "json_schema": described}
        elif output and profile.get("supports_json_object_output"):
            fields["response_format"] = {"type": "json_object"}
        return _FixedParts(fields, parameters.prompted_output_instructions)

    def _reasoning_fields(self) -> Json:
        profile, thinking = self._profile, self._thinking
        if thinking is False and "openai_chat_thinking_false_body" in profile:
            return dict(profile["openai_chat_thinking_false_body"])
        offered = profile.get("openai_reasoning_efforts")
        if thinking is None or (thinking is False and not offered and profile.get("thinking_always_enabled")):
            return {}
        if offered is None:
            offered = set(_EFFORTS) - (
                set() if profile.get("openai_supports_minimal_reasoning_effort", True) else {"minimal"}
            )
        wanted = {True: "medium", False: "none"}[thinking] if isinstance(thinking, bool) else thinking
        efforts = [effort for effort in _EFFORTS if effort in offered]
        enough = [effort for effort in efforts if _EFFORTS.index(effort) >= _EFFORTS.index(wanted)]
        return {"reasoning_effort": (enough or efforts[-1:])[0]} if efforts else {}

    def _message(self, message: Message) -> Json:
        text = self._escape(message.content)
        if message.role == "tool":
            return {"role": "tool", "tool_call_id": message.call_id, "content": text}
        if message.role == "user":
            text = text if text.strip() else NO_TEXT
            return {
                "role": "user",
                "content": self._with_files(text, message.attachments) if message.attachments else text,
            }
        written: Json = {"role": "assistant", "content": text or None}
        if message.tool_calls:
            written["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": self._escape(dumps(call.args).decode())},
                }
                for call in message.tool_calls
            ]
        for block in message.reasoning or ():
            self._add_reasoning(written, block)
        return written

    def _add_reasoning(self, written: Json, block: Json) -> None:
        details = block["provider_details"] or {}
        send_as = self._profile.get("openai_chat_send_back_thinking_parts", "auto")
        if "call_id" in block:
            for call in written.get("tool_calls", ()):
                if call["id"] == block["call_id"] and "extra_content" in details:
                    call["extra_content"] = details["extra_content"]
        elif block["id"] == "reasoning_details":
            written |= details
        elif send_as == "tags":
            written["content"] = (
                f"<think>\n{self._escape(block['content'])}\n</think>\n\n{written['content'] or ''}"
            )
        elif send_as == "field":
            written[self._profile["openai_chat_thinking_field"]] = self._escape(block["content"])
        elif send_as and block["id"] in REASONING_FIELDS:
            written[block["id"]] = self._escape(block["content"])

    def _fill_in_reasoning(self, messages: list[Json]) -> None:
        """Add an empty reasoning field to messages with calls. DeepSeek and Kimi need it even on another model's."""
        profile = self._profile
        if profile.get("openai_chat_send_back_thinking_parts") != "field":
            return
        field = profile["openai_chat_thinking_field"]
        needed = self.reasons and profile.get("openai_chat_thinking_requires_field_on_tool_calls")
        for message in messages:
            needed = needed or field in message
            if needed and "tool_calls" in message:
                message.setdefault(field, "")

    def _with_files(self, text: str, files: tuple[Attachment, ...]) -> str | list[Json]:
        """A user message's content. With only text it is a string, since some servers take nothing else."""
        blocks = [*map(self._file, files), {"type": "text", "text": text}]
        return blocks if any(b["type"] != "text" for b in blocks) else "\n\n".join(b["text"] for b in blocks)

    def _file(self, file: Attachment) -> Json:
        image = file.media_type.startswith("image/")
        if is_text(file) or (file.url and not image):
            return {"type": "text", "text": self._escape(as_prompt_text(file))}
        url = file.url or f"data:{file.media_type};base64,{b64encode(file.data or b'').decode()}"
        if image:
            return {"type": "image_url", "image_url": {"url": url}}
        return {"type": "file", "file": {"filename": file.name or "attachment.pdf", "file_data": url}}
